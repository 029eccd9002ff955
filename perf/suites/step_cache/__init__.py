"""These are the parity checks and the benchmark workloads of the step caches."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokensieve import _validate, step_cache
from tokensieve._ops import Backend
from tokensieve.perf import data
from tokensieve.perf.harness import streams
from tokensieve.perf.harness.parity import ParityError, require_close, require_equal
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
from tokensieve.reference import step_cache as reference
from tokensieve.step_cache import _streams

Streams = Sequence[Tensor]
Shapes = Sequence[tuple[int, ...]]

KANDINSKY6_PRO = [(1, 47_616, 4096), (1, 218, 4096)]
SMALL = [(1, 1024, 2048), (1, 218, 512)]


class Pass(NamedTuple):
    """One pass over two lists of streams."""

    ours: Callable[[Streams, Streams, Backend], Any]
    reference: Callable[[Streams, Streams], Any]
    original: Callable[[Streams, Streams], Any]
    """Eager PyTorch in the streams' dtype, as caches in engines are written."""
    moves: int
    """Reads and writes of one list."""
    sums: Callable[[Streams, Streams], Any] | None = None
    """The reference less its copy, for the oracle."""
    compared: Callable[[Streams, Streams], tuple[Streams, Streams]] = lambda a, b: (a, b)
    """The two lists that its sums are of."""
    lists: int = 2
    """With three, the second argument is the other two, end to end."""
    rounds_twice_on_a_cpu: bool = False
    """If so, the tuned CPU code's bfloat16 results follow the rule for values."""


def _eager_l1(a: Streams, b: Streams) -> Any:
    change = sum((x - y).abs().sum() for x, y in zip(a, b, strict=True))
    return change / sum(y.abs().sum() for y in b)


def _eager_ratio(a: Streams, b: Streams) -> Tensor:
    ratios = [(x.norm(dim=-1) / y.norm(dim=-1)).flatten() for x, y in zip(a, b, strict=True)]
    return torch.cat(ratios).mean()


def _three(a: Streams, b: Streams) -> tuple[Streams, Streams, Streams]:
    """Split a pass's arguments into three lists. The last one holds the earlier residuals."""
    return a, b[: len(a)], b[-len(a) :]


def _first_block_residuals(a: Streams, b: Streams) -> tuple[Streams, Streams]:
    outputs, inputs, earlier = _three(a, b)
    return reference.first_block_residuals(outputs, inputs), earlier


def _eager_first_block(a: Streams, b: Streams) -> Any:
    residuals, earlier = _first_block_residuals(a, b)
    return _eager_l1(residuals, earlier), residuals


def _forecast_arguments(a: Streams, b: Streams) -> tuple[Streams, Streams, Streams, int, int]:
    """The forecast reaches 2 steps past residuals that are 3 apart, which makes it round."""
    residuals, inputs, earlier = _three(a, b)
    return residuals, earlier, inputs, 2, 3


def _eager_forecast(a: Streams, b: Streams) -> list[Tensor]:
    *lists, ahead, gap = _forecast_arguments(a, b)
    return [x + r2 + (r2 - r1) * (ahead / gap) for r2, r1, x in zip(*lists, strict=True)]


PASSES = {
    "relative_l1": Pass(
        lambda a, b, backend: step_cache.relative_l1(a, b, backend=backend),
        reference.relative_l1,
        _eager_l1,
        moves=2,
    ),
    "L1 sums with a copy": Pass(
        lambda a, b, backend: _streams.l1_sums(a, b, True, backend),
        lambda a, b: reference.l1_sums(a, b, True),
        lambda a, b: (_eager_l1(a, b), [x.clone() for x in a]),
        moves=3,
        sums=lambda a, b: reference.l1_sums(a, b, False),
    ),
    "magnitude_ratio": Pass(
        lambda a, b, backend: step_cache.magnitude_ratio(a, b, backend=backend),
        reference.magnitude_ratio,
        _eager_ratio,
        moves=2,
    ),
    "copy inputs": Pass(
        lambda a, b, backend: _streams.snapshot(a, backend),
        lambda a, b: reference.snapshot(a),
        lambda a, b: [x.clone() for x in a],
        moves=2,
    ),
    "store residuals": Pass(
        _streams.store_residuals,
        reference.store_residuals,
        lambda a, b: list(map(torch.sub, a, b)),
        moves=3,
    ),
    "apply residuals": Pass(
        _streams.apply_residuals,
        reference.apply_residuals,
        lambda a, b: list(map(torch.add, a, b)),
        moves=3,
    ),
    "apply a forecast": Pass(
        lambda a, b, backend: _streams.apply_forecast(*_forecast_arguments(a, b), backend),
        lambda a, b: reference.apply_forecast(*_forecast_arguments(a, b)),
        _eager_forecast,
        moves=4,
        lists=3,
        rounds_twice_on_a_cpu=True,
    ),
    "first block's residuals and L1 sums": Pass(
        lambda a, b, backend: _streams.residual_sums(*_three(a, b), backend),
        lambda a, b: reference.residual_sums(*_three(a, b)),
        _eager_first_block,
        moves=4,
        sums=lambda a, b: reference.l1_sums(a, b, False),
        compared=_first_block_residuals,
        lists=3,
    ),
}


def arguments(name: str, a: Streams, b: Streams) -> tuple[Streams, Streams]:
    """A pass's two, from the streams of two steps."""
    earlier = [(x * 0.1).contiguous() for x in b] if PASSES[name].lists == 3 else []
    return a, [*b, *earlier]


def verify_pass(name: str, a: Streams, b: Streams, backend: Backend) -> float:
    """Sums follow the rule for values, and streams must be exact. Returns the relative error."""
    each, error = PASSES[name], 0.0
    (sums, results), (plain, expected) = (
        _parts(each.ours(a, b, backend)),
        _parts(each.reference(a, b)),
    )
    is_tuned = backend == "auto" and not a[0].is_cuda and each.rounds_twice_on_a_cpu
    for index, (ours, right) in enumerate(zip(results, expected, strict=True)):
        if is_tuned and ours.dtype == torch.bfloat16 and ours.numel():
            exact = each.reference(*([x.double() for x in side] for side in (a, b)))[index]
            require_close(f"{name}, stream {index}", ours, right, exact)
        else:
            require_equal(f"{name}, stream {index}", ours, right)
    if sums:
        # In pieces, which pool to the same sums, so that its temporaries are small.
        wide = ([y.double() for x in side for y in _pieces(x)] for side in each.compared(a, b))
        (oracle,), _ = _parts((each.sums or each.reference)(*wide))
        error = require_close(name, sums[0], plain[0], oracle) / (float(oracle.max()) or 1)
    return error


def verify(a: Streams, b: Streams, backend: Backend) -> str:
    error = max(verify_pass(name, *arguments(name, a, b), backend) for name in PASSES)
    return f"residuals exact, distances within a relative {error:.1e}"


def neighbours(shapes: Shapes, device: torch.device | str = "cpu") -> tuple[Streams, Streams]:
    """Seeded float32 streams of two steps that are a little apart."""
    normal = data.seeded_normal(device)
    previous = [normal(shape) for shape in shapes]
    return [normal(x.shape).mul_(0.1).add_(x, alpha=1.02) for x in previous], previous


def _pieces(x: Tensor) -> Streams:
    return torch.split(torch.atleast_2d(x), 2**15, dim=-2)


def _parts(result: Any) -> tuple[list[Tensor], list[Tensor]]:
    """A pass's sums, if it has any, and its streams."""
    if isinstance(result, tuple):
        return [result[0]], result[1]
    return ([result], []) if isinstance(result, Tensor) else ([], result)


def _case(name: str, shapes: Shapes, *changes: Callable[[Tensor], Tensor]) -> Case:
    """Each stream has its own change, or all have the one."""

    def run(device: torch.device, backend: Backend) -> str:
        a, b = (
            [changes[i % len(changes)](x) for i, x in enumerate(side)]
            for side in neighbours(shapes, device)
        )
        return verify(a, b, backend)

    return Case(name, run)


def _real_tokens(device: torch.device, backend: Backend) -> str:
    frames = data.load("features.pt")["bunny"].to(device)
    return verify([frames[1], frames[3, :9]], [frames[0], frames[2, :9]], backend)


def _golden_schedules(device: torch.device, backend: Backend) -> str:
    golden, x = data.load("golden/step_cache.json"), torch.zeros(1, 2, device=device)
    for run in golden["runs"]:
        names = ("num_steps", "threshold", "max_skip_steps", "retention_ratio")
        settings, steps = {name: run[name] for name in names}, range(run["num_steps"])
        cache = step_cache.MagCache(
            golden["ratios"], **settings, last_steps=0, forecast=None, backend=backend
        )
        for branch, computed in enumerate(run["computed"]):
            # Blocks that add the step leave, on each step, the last one that was computed.
            sums = [cache.run(lambda x, i=i: x + i, (x,), step=i, branch=branch)[0] for i in steps]
            latest = [max(j for j in computed if j <= i) for i in steps]
            require_equal(f"branch {branch}", torch.cat(sums)[:, 0].long(), torch.tensor(latest))
        for rule, computed in (
            ("magcache", run["computed"][0]),
            ("vllm-omni", run["computed_by_vllm_omni"]),
        ):
            velocity = step_cache.VelocityCache(golden["ratios"], **settings, rule=rule)  # type: ignore[arg-type]
            for i in steps:
                if not velocity.should_skip(i):
                    velocity.store(x, x)
            if velocity.skipped_steps() != [i for i in steps if i not in computed]:
                raise ParityError(f"rule {rule} skips {velocity.skipped_steps()} with {settings}")
    return f"{len(golden['runs'])} equal the originals', under both rules"


def _linear_residuals(device: torch.device, backend: Backend) -> str:
    """The values are small integers, so the right forecast has no rounding error."""
    start, slope, x = (data.seeded_normal(device)(3, 5, 40) * 50).round()
    for first, second, step in [(0, 1, 2), (4, 7, 9), (31, 38, 45), (0, 41, 42)]:
        r1, r2, right = (start + slope * s for s in (first, second, step))
        (result,) = _streams.apply_forecast([r2], [r1], [x], step - second, second - first, backend)
        require_equal(f"step {step} from steps {first} and {second}", result, x + right)
    return "forecast exactly"


def _float16_saturates(device: torch.device, backend: Backend) -> str:
    """FLUX clips its float16 stream, so a sum or a difference of two values can overflow."""
    x = torch.tensor([65504, -65504, 4e4, 1, torch.nan], dtype=torch.float16, device=device)
    zero, doubled = torch.zeros_like(x), x.new_tensor([65504, -65504, 65504, 2, torch.nan])
    for name, (result,), right in [
        ("residual", _streams.store_residuals([x], [-x], backend), doubled),
        ("sum", _streams.apply_residuals([x], [x], backend), doubled),
        ("forecast", _streams.apply_forecast([x], [zero], [zero], 1, 1, backend), doubled),
        ("forecast and input", _streams.apply_forecast([x], [zero], [-x], 1, 1, backend), x),
    ]:
        require_equal(name, result.nan_to_num(7, 8, 9), right.nan_to_num(7))
    return "finite, and NaN is kept"


def _every_pass(video: Tensor, backend: Backend) -> list[Tensor]:
    a, b = [video, video[:, :9] * 2], [video.flip(1), video[:, 9:18]]
    results = (_parts(PASSES[name].ours(*arguments(name, a, b), backend)) for name in PASSES)
    return [tensor for sums, tensors in results for tensor in (*sums, *tensors)]


def _scene(device: torch.device, backend: Backend) -> streams.Scene:
    (first,), (second,) = neighbours([(2, 500, 512)], device)
    return lambda x: _every_pass(x, backend), first, second


def _over_two_billion_elements(device: torch.device, backend: Backend) -> str:
    """Ones, but for the last token, so that the answers are known without an oracle."""
    rows = 2**31 // 4096 + 3
    b = torch.ones(rows, 4096, dtype=torch.bfloat16, device=device)
    (a,) = _streams.snapshot([b], backend)
    a[-1] = 2**20
    (residual,) = _streams.store_residuals([a], [b], backend)
    require_equal("residual", residual.amax(1), a[:, 0] - 1)
    (forecast,) = _streams.apply_forecast([b], [b], [a], 1, 1, backend)
    require_equal("forecast", forecast.amax(1), a[:, 0] + 1)
    for name, wanted in (("relative_l1", 0), ("magnitude_ratio", 1)):
        oracle = torch.tensor(wanted + (2**20 - 1) / rows, dtype=torch.float64, device=device)
        require_close(name, PASSES[name].ours([a], [b], backend), oracle.float(), oracle)
    return "the last token counts"


def _flat(name: str, a: Streams, b: Streams) -> tuple[Any, ...]:
    return name, *(x for side in arguments(name, a, b) for x in side)


def _split(name: str, tensors: Streams) -> tuple[Streams, Streams]:
    count = len(tensors) // PASSES[name].lists
    return tensors[:count], tensors[count:]


def _verify(name: str, *tensors: Tensor, backend: Backend) -> str:
    return f"within a relative {verify_pass(name, *_split(name, tensors), backend):.1e}"


def _workload(
    name: str, shapes: Shapes, *goals: Goal, dtype: torch.dtype = torch.bfloat16
) -> Workload:
    size = sum(map(math.prod, shapes)) * dtype.itemsize
    sizes = " + ".join("×".join(map(str, shape[1:])) for shape in shapes)
    return Workload(
        name=f"{name}, {sizes} {dtype_name(dtype)}",
        make=lambda device: _flat(
            name, *([x.to(dtype) for x in side] for side in neighbours(shapes, device))
        ),
        input_bytes=PASSES[name].lists * size,
        floor_bytes=PASSES[name].moves * size,
        goals=goals,
        on_cpu=all(goal.device == "CPU" for goal in goals),
    )


def _given(current: Tensor | Streams, previous: Tensor | Streams | None = None) -> list[Workload]:
    """Each is a tensor, or a list of streams. `previous` defaults to `current` with 10% noise."""

    def listed(name: str, value: Tensor | Streams) -> list[Tensor]:
        entries = value if isinstance(value, list | tuple) else [value]
        return [_validate.tensor(name, x, "[..., D]") for x in entries]

    a = listed("current", current)
    if previous is None:
        previous = [x + (0.1 * x * data.seeded_normal(x.device)(x.shape)).to(x.dtype) for x in a]
    b = listed("previous", previous)
    if len(a) != len(b):
        raise ValueError(f"previous must have {len(a)} streams, as current has, got {len(b)}")
    shapes = [(1, math.prod(x.shape[:-1]), x.shape[-1]) for x in a]
    return [_workload(name, shapes, dtype=a[0].dtype).on(*_flat(name, a, b)) for name in PASSES]


_BANDWIDTH = Goal("Hopper", "graph", FLOOR, 0.85)
_GOALS = {
    "relative_l1": [
        _BANDWIDTH,
        Goal("Hopper", "eager", ORIGINAL, 3.5),
        Goal("Hopper", "graph", COMPILED, 1),
    ],
    "apply a forecast": [Goal("Hopper", "graph", FLOOR, 0.87)],  # It is 1.15 times the floor.
}
_NO_SLOWER = Goal("CPU", "eager", ORIGINAL, 1)

SUITE = Suite(
    cases=[
        Case("golden schedules", _golden_schedules, slow=True),
        Case("real tokens, float16", _real_tokens),
        Case("residuals that are linear in the step", _linear_residuals),
        Case("float16 at its largest value", _float16_saturates),
        _case("video and audio, bfloat16", [(1, 70, 128), (1, 9, 48)], Tensor.bfloat16),
        _case("a dtype for each stream", [(5, 33)] * 3, Tensor.half, Tensor.float, Tensor.bfloat16),
        _case("one element, and an empty stream", [(1,), (0, 8)], Tensor.float),
        _case("sliced and transposed", [(2, 9, 40)] * 2, lambda x: x[:, 2:7, 1:], lambda x: x.mT),
        _case("float16 near 5,000", [(6, 300)], lambda x: (x * 20 + 5000).half()),
        _case("zero tokens", [(6, 20)], lambda x: x.index_fill(0, x.new_ones(1).long(), 0)),
        _case("17 streams", [(2, 3)] * 17, Tensor.float),
        *streams.cases(_scene),
        Case("more than 2³¹ elements", _over_two_billion_elements, needs_gpu=True),
    ],
    workloads=[
        _workload("relative_l1", SMALL),
        _workload("apply a forecast", SMALL, _NO_SLOWER),
        _workload("apply a forecast", SMALL, _NO_SLOWER, dtype=torch.float32),
        *(_workload(name, KANDINSKY6_PRO, *_GOALS.get(name, [_BANDWIDTH])) for name in PASSES),
    ],
    op=lambda name, *tensors, backend="auto": PASSES[name].ours(*_split(name, tensors), backend),
    verify=_verify,
    reference=lambda name, *tensors: PASSES[name].reference(*_split(name, tensors)),
    original=lambda: (
        "plain tensor ops in the streams' dtype",
        lambda name, *tensors: PASSES[name].original(*_split(name, tensors)),
    ),
    scaled=lambda x: _workload("relative_l1", [(1, round(47_616 * x), 4096), KANDINSKY6_PRO[1]]),
    shaped=lambda s, dtype: [_workload(name, [(1, *s)], dtype=dtype) for name in PASSES],
    dimensions="TOKENSxCHANNELS",
    given=_given,
    small_shape=(70, 320),
    original_syncs=False,
)
