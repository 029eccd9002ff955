"""Text diffusion's parity checks and benchmark workloads."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tokensieve import _validate, text_diffusion
from tokensieve._ops import Backend
from tokensieve.perf import data
from tokensieve.perf.harness import streams
from tokensieve.perf.harness.parity import ParityError, require_equal
from tokensieve.perf.harness.suite import FLOOR, ORIGINAL, Case, Goal, Suite, Workload, dtype_name
from tokensieve.perf.suites.text_diffusion.original import find_original
from tokensieve.perf.suites.text_diffusion.parity import DEFAULTS, verify_step
from tokensieve.perf.suites.unmask.parity import kind_of, with_tensors
from tokensieve.reference import text_diffusion as reference
from tokensieve.reference._settings import is_used

LLADA_2 = (1, 32, 157_184)
TAIL_CLASSES, TAIL_SHARE = 126_000, 4e-8
KINDS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampled": {"temperature": 1.0},
    "top-k": {"temperature": 1.0, "top_k": 50},
    "top-p": {"temperature": 1.0, "top_p": 0.9},
}


def logits(shape: tuple[int, ...], device: torch.device | str = "cpu") -> Tensor:
    return data.seeded_normal(device)(shape).mul_(3)


def long_tail(device: torch.device | str = "cpu") -> Tensor:
    """`[V]` logits: one likely class, then the tail, then the mask."""
    shares = [1 - TAIL_CLASSES * TAIL_SHARE, *[TAIL_SHARE] * TAIL_CLASSES, 0]
    return torch.tensor(shares, device=device).log()


def _masked(x: Tensor, **options: Any) -> tuple[Tensor, dict[str, Any]]:
    """Tokens that are all masks, and options. By default the mask is the last class."""
    seeds = 2**40 - torch.arange(len(x), device=x.device)
    defaults = {"mask_id": x.shape[-1] - 1, "seeds": seeds, "step_index": 3}
    options = with_tensors(defaults | options, x.device)
    mask_id = _validate.integer("mask_id", options["mask_id"], 0)
    return torch.full(x.shape[:2], mask_id, device=x.device), options


def _case(
    name: str,
    shape: tuple[int, int, int],
    change: Callable[[Tensor], Tensor] = lambda x: x,
    slow: bool = False,
    **options: Any,
) -> Case:
    """`change` derives the logits, and may overwrite its own. Every third position is revealed."""

    def run(device: torch.device, backend: Backend) -> str:
        x = change(logits(shape, device))
        tokens, settings = _masked(x, **options)
        tokens[:, 2::3] = 1
        if options.get("guidance_scale"):
            settings["u_logits"] = x.flip(2).roll(1, 1)
            settings["u_logits"][settings["guidance_scale"] == 0] = math.nan
        return verify_step(tokens, x, backend=backend, **settings)

    return Case(name, run, slow=slow)


def _with_faults(x: Tensor) -> Tensor:
    x = x.half()
    x[..., ::3], x[..., 1::5], x[..., 2::7] = -math.inf, math.nan, torch.finfo(x.dtype).min
    x[0, 0], x[0, 1, 4] = math.nan, math.inf
    return x


def _tail_is_drawn_at_its_rate(device: torch.device, backend: Backend) -> str:
    x = long_tail(device).expand(64, 1024, -1)
    tokens, options = _masked(x, temperature=1.0)
    drawn = int(text_diffusion.step(tokens, x, backend=backend, **options).predicted.bool().sum())
    expected = tokens.numel() * TAIL_CLASSES * TAIL_SHARE
    if abs(drawn - expected) > 4 * math.sqrt(expected):
        raise ParityError(f"the tail was drawn {drawn} times, where {expected:.0f} are expected")
    return f"{drawn} draws, where {expected:.0f} are expected"


def _scene(device: torch.device, backend: Backend) -> streams.Scene:
    """A sampled step and a mixed one. The step and the counts are on the device, for a graph."""

    def decode(x: Tensor) -> list[Tensor]:
        tokens, options = _masked(x, temperature=1.0, top_k=500, top_p=0.9, edit_threshold=0.1)
        rows = torch.arange(len(x), device=device)
        for index in (rows, rows + 1):
            options |= {"step_index": index, "reveal_counts": index + 5}
            result = text_diffusion.step(tokens, x, backend=backend, **options)
            options |= {"temperature": rows / 2, "threshold": rows / 9, "edit_threshold": rows / 9}
        return [tokens, *result]

    x = logits((3, 32, 20_000), device)
    return decode, x, x.flip(2)


def _over_two_billion_elements(device: torch.device, backend: Backend) -> str:
    """A short block at the far end of very long logits."""
    x = torch.zeros(2, 4200, 2**18, dtype=torch.bfloat16, device=device)
    x[1, -4:] = logits((4, 2**18), device)
    tokens, options = _masked(x, temperature=1.0, top_p=0.5)
    tokens[0], tokens[1, :-4] = 1, 1
    return verify_step(tokens, x, backend=backend, **options)


def _step(tokens: Tensor, x: Tensor, options: dict[str, Any], backend: Backend = "auto") -> None:
    text_diffusion.step(tokens, x, backend=backend, **options)


def _verify(tokens: Tensor, x: Tensor, options: dict[str, Any], *, backend: Backend) -> str:
    return verify_step(tokens, x, backend=backend, **options)


def _alone_as_in_a_batch(device: torch.device, backend: Backend) -> str:
    x = logits((3, 2, 301), device).bfloat16()
    tokens, options = _masked(x, temperature=0.8, top_p=0.9, score="entropy")
    together = text_diffusion.step(tokens.clone(), x, backend=backend, **options)
    options["seeds"] = options["seeds"][1:2]
    alone = text_diffusion.step(tokens[:1], x[1:2].clone(), backend=backend, **options)
    for name, batch, one in zip(alone._fields, together, alone, strict=True):
        require_equal(name, batch[1:2], one)
    return "the same bits"


def _reference(tokens: Tensor, x: Tensor, options: dict[str, Any]) -> None:
    o: dict[str, Any] = DEFAULTS | options | {"row_steps": None, "row_counts": None}
    o["reveal_count"] = o.pop("reveal_counts")
    for number, rows in (("step_index", "row_steps"), ("reveal_count", "row_counts")):
        if isinstance(o[number], Tensor):
            o[rows], o[number] = o[number].expand(len(x)), 0
    reference.step(tokens, x, **o)


def _workload(shape: tuple[int, ...], dtype: torch.dtype, kind: str, *goals: Goal) -> Workload:
    """A fully masked block, with LLaDA 2's threshold."""

    def make(device: torch.device) -> tuple[Tensor, Tensor, dict[str, Any]]:
        x = logits(shape, device).to(dtype)
        tokens, options = _masked(x, threshold=0.95, **KINDS[kind])
        return tokens, x, DEFAULTS | options

    size = math.prod(shape) * dtype.itemsize
    name = f"{'×'.join(map(str, shape))} {dtype_name(dtype)}, {kind}"
    return Workload(
        name, make, size, size, goals, on_cpu=shape == LLADA_2 and kind != "top-p",
        reset=lambda tokens, *_: tokens.fill_(shape[-1] - 1),
    )  # fmt: skip


def _given(logits: Tensor, tokens: Tensor | None = None, **options: Any) -> list[Workload]:
    """By default all is masked, and the mask is the last class. A `[B]` argument may be a list."""
    masks, options = _masked(_validate.tensor("logits", logits, "[B, L, V]"), **options)
    before = masks if tokens is None else _validate.tensor("tokens", tokens, "[B, L]")
    workload = _workload(tuple(logits.shape), logits.dtype, kind_of(options, "temperature"))
    size = workload.input_bytes * (2 if is_used(options.get("guidance_scale", 0)) else 1)
    workload = replace(
        workload, input_bytes=size, floor_bytes=size, reset=lambda x, *_: x.copy_(before)
    )
    return [workload.on(before.clone(), logits, DEFAULTS | options)]


_EAGER, _BANDWIDTH = Goal("Hopper", "eager", ORIGINAL, 5), Goal("Hopper", "graph", FLOOR, 0.6)

SUITE = Suite(
    cases=[
        _case("greedy, float32", (2, 3, 300), threshold=0.6),
        _case("greedy with ties, margin", (1, 5, 200), torch.round, score="margin"),
        _case("sampled, bfloat16, untempered", (1, 4, 500), Tensor.bfloat16, temperature=0.7,
              score="untempered", reveal_counts=2),
        _case("top-k and top-p, entropy", (1, 2, 500), temperature=2.0, top_k=40, top_p=0.8,
              score="entropy", mask_id=70),
        _case("greedy after top-p, entropy", (1, 3, 500), top_p=0.95, always_cut=True,
              score="entropy"),
        _case("guidance and edits", (2, 3, 100), guidance_scale=1.5, temperature=1.0,
              edit_threshold=0.3, editable=[[True, True, True], [True, True, False]]),
        _case("a count and a step for each row", (3, 4, 37), temperature=1.0,
              reveal_counts=[2, 99, -1], step_index=[0, 2**40, -3]),
        _case("settings for each row", (3, 3, 100), temperature=[0.7, 0.0, 1.3], top_k=30,
              guidance_scale=[0.0, 1.5, 0.0], threshold=[0.5, math.inf, 0.9],
              edit_threshold=[math.inf, 0.3, 0.1]),
        _case("two classes, mask first", (1, 1, 2), mask_id=0, temperature=1.0, top_p=0.5),
        _case("NaN, infinite and minimum logits", (1, 5, 100), _with_faults, temperature=1.0,
              top_k=90, reveal_counts=3),
        _case("logits near 1,000", (1, 2, 300), lambda x: x + 1000, temperature=0.5, top_p=0.95),
        _case("9,000 classes tied", (1, 1, 9000), torch.zeros_like, temperature=1.0, top_k=5),
        Case("a request alone and in a batch", _alone_as_in_a_batch),
        _case("157,184 classes, top-p", (1, 1, 157_184), Tensor.bfloat16, slow=True,
              temperature=2.0, top_p=0.9, mask_id=156_895),
        _case("262,144 classes, sampled", (1, 1, 262_144), slow=True, temperature=1.0),
        Case("a long tail's rate", _tail_is_drawn_at_its_rate, needs_gpu=True),
        *streams.cases(_scene),
        Case("more than 2³¹ elements", _over_two_billion_elements, needs_gpu=True),
    ],
    workloads=[
        _workload((1, 2, 32_000), torch.bfloat16, "greedy"),
        *(_workload(LLADA_2, torch.bfloat16, kind, _EAGER) for kind in KINDS),
        *(_workload((8, 32, 2**18), torch.bfloat16, kind, _BANDWIDTH) for kind in [*KINDS][:2]),
    ],
    op=_step,
    verify=_verify,
    reference=_reference,
    original=find_original,
    scaled=lambda x: _workload((1, round(32 * x), LLADA_2[2]), torch.bfloat16, "greedy", _EAGER),
    shaped=lambda s, dtype: [_workload(s, dtype, kind) for kind in ("greedy", "top-p")],
    dimensions="ROWSxPOSITIONSxCLASSES",
    given=_given,
    small_shape=(1, 3, 200),
)  # fmt: skip
