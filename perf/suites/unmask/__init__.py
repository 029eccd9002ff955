"""The unmask step's parity checks and benchmark workloads."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokensieve import _validate, unmask
from tokensieve._ops import Backend
from tokensieve.perf import data
from tokensieve.perf.harness import streams
from tokensieve.perf.harness.parity import ParityError, require_equal
from tokensieve.perf.harness.suite import (
    COMPILED,
    FLOOR,
    ORIGINAL,
    Case,
    Goal,
    Suite,
    Workload,
    dtype_name,
)
from tokensieve.perf.suites.unmask import original, whole_step
from tokensieve.perf.suites.unmask.parity import (
    DEFAULTS,
    kind_of,
    require_confidence,
    verify_step,
    with_tensors,
)
from tokensieve.reference import unmask as reference
from tokensieve.reference._settings import is_used

GOLDEN = data.load("golden/unmask.pt")
OMNIVOICE = (8, 250, 1025)
REVEALS = 20
KINDS = ("greedy", "sampled")
MIXED = {
    "guidance_scale": [2.0, 1.5, 0.0, 3.0],
    "class_temperature": [0.0, 0.7, 1.0],
    "layer_penalty_factor": [5.0, 5.0, 2.5, 0.0, 5.0],
    "position_temperature": [5.0, 0.0],
}
"""The settings that the requests of a mixed batch take in turn."""


def logits(shape: tuple[int, ...], device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """Return seeded conditional and unconditional logits, `[B, C, T, V]`, which are correlated.

    They have OmniVoice's strides, in which the frames come before the codebooks.
    """
    rows, codebooks, frames, vocabulary = shape
    both = data.seeded_normal(device)(2, rows, frames, codebooks, vocabulary).transpose(2, 3)
    return both[0].mul_(3), both[1].add_(both[0], alpha=0.7)


def _case(
    name: str,
    shape: tuple[int, int, int, int],
    change: Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]] = lambda c, u: (c, u),
    slow: bool = False,
    exact: bool = False,
    **options: Any,
) -> Case:
    """Make a case that reveals half of a masked canvas. `change` may alter or replace the logits.

    With `exact`, the canvas must equal the reference's, because the usual tolerance would let a
    wrongly broken tie pass.
    """

    def run(device: torch.device, backend: Backend) -> str:
        rows, codebooks, frames, vocabulary = shape
        settings = {
            "mask_id": vocabulary - 1,
            "reveal_counts": [(codebooks * frames + 1) // 2] * rows,
            "seeds": [2**40 - row for row in range(rows)],
            "step_index": 3,
            **options,
        }
        tokens = torch.full(shape[:3], settings["mask_id"], device=device)
        on_device, pair = with_tensors(settings, device), change(*logits(shape, device))
        if exact:
            expected = unmask.step(tokens.clone(), *pair, backend="reference", **on_device)
            actual = unmask.step(tokens.clone(), *pair, backend=backend, **on_device)
            require_equal("canvas", actual, expected)
        return verify_step(tokens, *pair, backend=backend, **on_device)

    return Case(name, run, slow=slow)


def _golden_case(number: int, run: dict[str, Any]) -> Case:
    guidance, temperature = run["guidance_scale"], run["class_temperature"]
    ranking = run["layer_penalty_factor"], run["position_temperature"]

    def replay(device: torch.device, backend: Backend) -> str:
        c, u = (GOLDEN[name].to(device, torch.float32) for name in ("c_logits", "u_logits"))
        mask_id, generator = GOLDEN["mask_id"], torch.Generator().manual_seed(run["seed"])
        oracle = reference.guided_log_probs(c.double(), u.double(), mask_id, guidance).amax(-1)
        canvas = torch.full(c.shape[:3], mask_id, device=device)
        for i, count in enumerate(run["schedule"]):
            predicted, confidence = unmask.predict_tokens_with_scoring(
                c, u, mask_id, guidance, temperature, generator, backend=backend
            )
            require_equal(f"step {i}'s tokens", predicted, run["predicted"][i])
            require_confidence(confidence, run["confidence"][i].to(device), oracle)
            unmask.apply_reveal(
                canvas, predicted, confidence, count, mask_id, *ranking, generator, backend=backend
            )
            require_equal(f"step {i}'s canvas", canvas, run["canvas"][i])
        return f"{len(run['schedule'])} canvases equal the original's"

    name = f"golden g={guidance:g}, temperatures {temperature:g} and {ranking[1]:g}"
    return Case(name, replay, slow=number != 2)


def _golden_schedules(device: torch.device, backend: Backend) -> str:
    for case in GOLDEN["schedules"]:
        if unmask.build_reveal_schedule(*case["args"]) != tuple(case["counts"]):
            raise ParityError(f"the schedule for {case['args']} differs")
    return f"{len(GOLDEN['schedules'])} equal the original's"


def _with_faults(c: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    c, u = c.half(), u.half()
    u[..., ::3], c[..., 1::5] = -math.inf, math.nan
    u[..., 2::7] = torch.finfo(u.dtype).min
    c[0, 0, 0], u[0, 0, 1, :-1], c[0, 1, 0, 4] = math.nan, -math.inf, math.inf
    return c, u


def _mixed(rows: int) -> dict[str, Any]:
    return {name: (values * rows)[:rows] for name, values in MIXED.items()}


def _with_unguided_nan(c: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    u[MIXED["guidance_scale"].index(0)] = math.nan
    return c, u


def _decode(c: Tensor, u: Tensor, backend: Backend) -> tuple[Tensor]:
    """Run a sampled step and a mixed one, with the step on the device as a graph needs it."""
    rows = torch.arange(len(c), device=c.device)
    canvas = torch.full(c.shape[:3], 1024, device=c.device)
    mixed: dict[str, Any] = dict.fromkeys(MIXED, rows / 2)
    for step, settings in ((rows, {"class_temperature": 1.0}), (rows + 1, mixed)):
        unmask.step(
            canvas, c, u, mask_id=1024, reveal_counts=rows + REVEALS, seeds=rows, step_index=step,
            backend=backend, **settings,
        )  # fmt: skip
    return (canvas,)


def _scene(device: torch.device, backend: Backend) -> streams.Scene:
    c, u = logits((3, *OMNIVOICE), device)
    return lambda x: _decode(x, u, backend), c, c.flip(2)


def _over_two_billion_elements(device: torch.device, backend: Backend) -> str:
    """Check a short canvas whose logits lie at the far end of a very long tensor."""
    frames = 2**31 // (8 * 1025) + 20
    c = torch.zeros(1, frames, 8, 1025, dtype=torch.bfloat16, device=device).transpose(1, 2)
    c[:, :, -10:], u = logits((1, 8, 10, 1025), device)
    counts, offsets = torch.tensor([[30], [frames - 10]], device=device)
    return verify_step(
        torch.full((1, 8, 10), 1024, device=device), c, u.bfloat16(), backend=backend,
        mask_id=1024, reveal_counts=counts, seeds=counts, step_index=0, c_offsets=offsets,
    )  # fmt: skip


class _Batch(NamedTuple):
    """A workload's settings. Our op reads them on the device, and the original on the host."""

    options: dict[str, Any]
    """The keyword arguments of `step`."""
    requests: tuple[original.Request, ...]


def _batch(options: dict[str, Any], tokens: Tensor) -> _Batch:
    """An option with an entry for each row may be a list or a tensor."""
    rows, _, frames = tokens.shape

    def on_host(name: str) -> list[Any]:
        value = options.get(name, DEFAULTS.get(name))
        value = value.tolist() if isinstance(value, Tensor) else value
        if value is None:
            value = frames if name == "lengths" else 0
        return value if isinstance(value, list) else [value] * rows

    requests = tuple(map(original.Request, *map(on_host, original.Request._fields)))
    return _Batch(with_tensors(options, tokens.device), requests)


def _step(
    tokens: Tensor, c: Tensor, u: Tensor | None, batch: _Batch, backend: Backend = "auto"
) -> None:
    unmask.step(tokens, c, u, backend=backend, **batch.options)


def _verify(tokens: Tensor, c: Tensor, u: Tensor | None, batch: _Batch, *, backend: Backend) -> str:
    """Check 32 rows at a time, and require that the whole batch gives what those parts give."""
    whole, notes = tokens.clone(), []
    _step(whole, c, u, batch, backend)
    for rows in (slice(start, start + 32) for start in range(0, len(tokens), 32)):
        options: dict[str, Any] = {
            k: v[rows] if getattr(v, "ndim", 0) else v for k, v in batch.options.items()
        }
        pair = c[rows], u if u is None else u[rows]
        notes.append(verify_step(tokens[rows], *pair, backend=backend, **options))
        part = unmask.step(tokens[rows].clone(), *pair, backend=backend, **options)
        require_equal("the batch against its parts", whole[rows], part)
    return "; ".join(notes)


def _reference(tokens: Tensor, c: Tensor, u: Tensor, batch: _Batch) -> None:
    options = {**DEFAULTS, **batch.options, "row_steps": None}
    options["top_k"] = math.ceil(options.pop("top_k_ratio") * c.shape[-1])
    if torch.is_tensor(options["step_index"]):
        options["row_steps"], options["step_index"] = options["step_index"], 0
    reference.step(tokens, c, u if is_used(options["guidance_scale"]) else None, **options)


def _original(tokens: Tensor, c: Tensor, u: Tensor | None, batch: _Batch) -> None:
    ratio = batch.options.get("top_k_ratio", DEFAULTS["top_k_ratio"])
    original.eager_step(tokens, c, u, batch.requests, batch.options["mask_id"], ratio)


def _mask_all(tokens: Tensor, c: Tensor, *_: object) -> None:
    tokens.fill_(c.shape[-1] - 1)


def _workload(rows: int, canvas: tuple[int, ...], dtype: torch.dtype, kind: str) -> Workload:
    """Make a fully masked canvas, whose conditional logits follow prompts of 9 to 40 frames.

    `kind` is "greedy", "sampled" or "mixed".
    """
    codebooks, frames, vocabulary = canvas
    starts = [40 - row % 32 for row in range(rows)]
    settings = _mixed(rows) if kind == "mixed" else {"class_temperature": float(kind == "sampled")}

    def make(device: torch.device) -> tuple[Any, ...]:
        c, u = (x.to(dtype) for x in logits((rows, codebooks, 40 + frames, vocabulary), device))
        for row, start in enumerate(starts):
            u[row] = u[row].roll(-start, 1)
        tokens = torch.full((rows, codebooks, frames), vocabulary - 1, device=device)
        options = {
            "mask_id": vocabulary - 1,
            "reveal_counts": [REVEALS] * rows,
            "seeds": list(range(rows)),
            "step_index": 0,
            "c_offsets": starts,
        }
        return tokens, c, u, _batch(options | settings, tokens)

    goals = []
    if canvas == OMNIVOICE and dtype == torch.float32 and kind != "mixed":
        goals = [Goal("Hopper", "eager", ORIGINAL, 5 if rows == 1 else 25)]
        if rows > 1 and kind == "greedy":
            goals += [Goal("Hopper", "graph", FLOOR, 0.75), Goal("Hopper", "graph", COMPILED, 1.5)]
    branches = 2 * rows - (_mixed(rows)["guidance_scale"].count(0) if kind == "mixed" else 0)
    size = math.prod(canvas) * dtype.itemsize
    name = f"{'×'.join(map(str, (rows, *canvas)))} {dtype_name(dtype)}, {kind}"
    on_cpu = rows <= 4 and canvas == OMNIVOICE
    return Workload(name, make, 2 * rows * size, branches * size, goals, on_cpu, reset=_mask_all)


def _given(
    c_logits: Tensor, u_logits: Tensor | None = None, tokens: Tensor | None = None, **options: Any
) -> list[Workload]:
    """Make a workload from a user's own logits.

    By default the canvas is fully masked and the mask is the last class. Without `u_logits` there
    is no guidance. An argument with an entry for each row may also be a list, or one number for
    all.
    """
    rows, *canvas = _validate.tensor("c_logits", c_logits, "[B, C, T, V]").shape
    device, branches = c_logits.device, 1 if u_logits is None else 2
    defaults = {"mask_id": canvas[2] - 1, "reveal_counts": REVEALS, "seeds": list(range(rows))}
    options = {**defaults, "step_index": 0, "guidance_scale": 2.0 * (branches - 1), **options}
    for name in ("reveal_counts", "seeds", "lengths", "c_offsets", "u_offsets"):
        if isinstance(options.get(name), int):
            options[name] = [options[name]] * rows
    if tokens is None:
        mask_id = _validate.integer("mask_id", options["mask_id"], 0)
        tokens = torch.full(c_logits.shape[:3], mask_id, device=device)
    before = _validate.tensor("tokens", tokens, "[B, C, T]").clone()
    batch = _batch(options, tokens)
    kind = kind_of(batch.options, "class_temperature")
    workload = _workload(rows, (*tokens.shape[1:], canvas[2]), c_logits.dtype, kind)
    size = workload.input_bytes * branches // 2
    workload = replace(
        workload, input_bytes=size, floor_bytes=size, reset=lambda x, *_: x.copy_(before)
    )
    return [workload.on(tokens, c_logits, u_logits, batch)]


_RAGGED: dict[str, Any] = {
    "lengths": [3, 0, 9, 1],
    "reveal_counts": [2, 5, 99, -1],
    "c_offsets": [0, 1, 2, 99],
    "u_offsets": [1, 0, -4, 3],
    "step_index": [0, 1, 2, 3],
}

SUITE = Suite(
    cases=[
        *(_golden_case(*numbered) for numbered in enumerate(GOLDEN["runs"])),
        Case("golden schedules", _golden_schedules),
        _case("greedy, float32", (2, 4, 2, 1025)),
        _case("sampled, bfloat16", (1, 4, 4, 1025), lambda c, u: (c.bfloat16(), u.bfloat16()),
              class_temperature=0.7),
        _case("sampled, flat, no guidance", (1, 4, 4, 1025), lambda c, u: (c.half() / 30, None),
              class_temperature=1.0, guidance_scale=0.0),
        _case("ragged, with offsets", (4, 2, 4, 37), class_temperature=1.0, **_RAGGED),
        _case("settings for each request", (4, 2, 2, 37), _with_unguided_nan, **_mixed(4)),
        _case("settings for each request, 9,000 classes", (3, 1, 2, 9000), _with_unguided_nan,
              slow=True, **_mixed(3)),
        _case("two classes, mask first", (1, 1, 1, 2), mask_id=0, class_temperature=1.0),
        _case("NaN, infinite and minimum logits", (1, 2, 4, 100), _with_faults,
              class_temperature=1.0),
        _case("logits near 1,000 and −500", (1, 2, 4, 1025), lambda c, u: (c + 1000, u - 500)),
        _case("all classes tied", (1, 2, 3, 70), lambda c, u: (c * 0, u * 0), exact=True,
              mask_id=3, class_temperature=1.0),
        _case("9,000 classes tied", (1, 1, 4, 9000), lambda c, u: (c * 0, u * 0), exact=True,
              class_temperature=1.0, top_k_ratio=0.3),
        _case("20,001 classes, sampled", (1, 1, 4, 20_001), lambda c, u: (c / 9, u / 9),
              mask_id=777, class_temperature=1.0),
        _case("262,144 classes, greedy", (1, 1, 2, 262_144), slow=True),
        _case("262,144 classes, sampled", (1, 1, 2, 262_144), slow=True, class_temperature=1.0),
        *streams.cases(_scene),
        Case("a model's whole step in a graph", whole_step.graph_equals_the_plain_loop,
             needs_gpu=True, streams=True),
        Case("more than 2³¹ elements", _over_two_billion_elements, needs_gpu=True),
    ],
    workloads=[
        *(
            _workload(rows, OMNIVOICE, dtype, kind)
            for rows in (1, 32)
            for dtype in (torch.float32, torch.bfloat16)
            for kind in KINDS
        ),
        *(_workload(rows, OMNIVOICE, torch.float32, "mixed") for rows in (4, 32)),
        *(_workload(1, (1, 256, 262_144), torch.bfloat16, kind) for kind in KINDS),
    ],
    op=_step,
    verify=_verify,
    reference=_reference,
    original=lambda: (original.DESCRIPTION, _original),
    scaled=lambda x: _workload(round(32 * x), OMNIVOICE, torch.float32, "greedy"),
    shaped=lambda s, dtype: [_workload(s[0], s[1:], dtype, kind) for kind in KINDS],
    dimensions="REQUESTSxCODEBOOKSxFRAMESxCLASSES",
    given=_given,
    small_shape=(1, 7, 3, 1025),
    original_syncs=False,
)  # fmt: skip
