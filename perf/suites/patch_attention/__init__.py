"""The parity checks and benchmark workloads of the attention within groups."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from tokensieve import _validate, patch_attention
from tokensieve._ops import Backend
from tokensieve.patch_attention import Attention
from tokensieve.perf import data
from tokensieve.perf.harness import streams
from tokensieve.perf.harness.suite import ORIGINAL, Case, Goal, Suite, Workload, dtype_name
from tokensieve.perf.suites.patch_attention.original import batched_attention, gathered
from tokensieve.perf.suites.patch_attention.parity import require_attention
from tokensieve.reference import patch_attention as reference


@dataclass
class Problem:
    """The arguments of one call."""

    query: Tensor
    key: Tensor
    value: Tensor
    query_rows: Tensor
    key_rows: Tensor
    query_bounds: Tensor
    key_bounds: Tensor
    bias: Tensor | None = None
    scale: float | None = None

    def attend(self, backend: Backend) -> Attention:
        return patch_attention.attend(**vars(self), backend=backend)

    def judge(self, found: Attention, on_cpu_path: bool = False) -> float:
        rows, scale = (self.query, self.key, self.value), self.scale or self.query.shape[2] ** -0.5
        tables = self.query_rows, self.key_rows, self.query_bounds, self.key_bounds
        return require_attention(rows, tables, self.bias, scale, found, on_cpu_path)

    def verify(self, backend: Backend) -> str:
        on_cpu_path = backend == "auto" and self.query.is_cpu
        return f"within {self.judge(self.attend(backend), on_cpu_path):.1e}"


def ragged(
    sizes: Sequence[tuple[int, int]],
    channels: int,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> Problem:
    """Return a seeded problem of two heads, whose groups have these counts of queries and keys."""
    normal, rows = data.seeded_normal(device), 150
    query, key, value = normal(rows, 3, 2, channels).to(dtype).unbind(1)  # As a fused projection.
    bounds = [[0, *accumulate(counts)] for counts in zip(*sizes, strict=True)]
    query_rows, key_rows = ((normal(x[-1]) * 1e4).long() % rows for x in bounds)
    query_bounds, key_bounds = torch.tensor(bounds, device=device)
    return Problem(query, key, value, query_rows, key_rows, query_bounds, key_bounds)


def table_of(frames: int, places: int, every: int, device: torch.device | str) -> Tensor:
    """Return `[T, P]` rows, in which each frame after the first has one new row in `every`.

    As before a still camera, the new rows are in a region that moves: by a third of its size in
    each frame.
    """
    new = places // every
    frame, place = (torch.arange(size, device=device) for size in (frames, places))
    offset = (place - frame[:, None] * (0 if every == 1 else new // 3)) % places
    rows = torch.where(offset < new, places + (frame[:, None] - 1) * new + offset, -1)
    return torch.cat([place[None], rows[1:]]).cummax(0).values


def _regular(query: Tensor, key: Tensor, value: Tensor, table: Tensor, bounds: Tensor) -> Problem:
    """A workload's groups have one size, and one `[G, P]` table lists their queries and keys."""
    return Problem(query, key, value, table.view(-1), table.view(-1), bounds, bounds)


def _video(
    shape: tuple[int, ...], dtype: torch.dtype, every: int, device: torch.device
) -> tuple[Tensor, ...]:
    groups, places, heads, channels = shape
    rows = data.seeded_normal(device)(3, _row_count(shape, every), heads, channels).to(dtype)
    bounds = torch.arange(groups + 1, device=device) * places
    return *rows, table_of(groups, places, every, device), bounds


def _row_count(shape: tuple[int, ...], every: int) -> int:
    return shape[1] + (shape[0] - 1) * (shape[1] // every)


def _case(
    name: str,
    sizes: Sequence[tuple[int, int]],
    channels: int,
    dtype: torch.dtype = torch.float32,
    change: Callable[[Problem], None] = lambda _: None,
) -> Case:
    def run(device: torch.device, backend: Backend) -> str:
        change(problem := ragged(sizes, channels, dtype, device))
        return problem.verify(backend)

    return Case(name, run)


def _with_a_bias(problem: Problem) -> None:
    """It hides a whole tile at the start of the first group, and all of the last group."""
    problem.bias = (problem.key_rows % 7 + 1).log()
    problem.bias[:64] = problem.bias[problem.key_bounds[-2] :] = -math.inf


def _with_a_huge_bias(problem: Problem) -> None:
    """A whole tile is all but hidden, so its scores' rounding errors are large."""
    problem.bias = problem.key_rows.new_zeros(len(problem.key_rows), dtype=torch.float32)
    problem.bias[:64] = -1e9


def _with_large_scores(problem: Problem) -> None:
    problem.query, problem.key, problem.scale = problem.query * 300, problem.key * 300, 1e-4


def _with_a_broken_row(problem: Problem) -> None:
    """Row 0 is a key of the first group only, and the last query of the last."""
    problem.query[0] = problem.key[0] = problem.value[0] = math.nan
    problem.query_rows.clamp_(min=1)[-1] = 0
    problem.key_rows.clamp_(min=1)[3] = 0


def _out_of_range(problem: Problem) -> None:
    problem.query_rows[:2] = problem.key_rows[:2] = problem.key_rows.new_tensor([-5, 2**40])
    problem.query_bounds[0], problem.key_bounds[-1] = 3, 2**40


def _relaid(problem: Problem) -> None:
    problem.key = problem.key.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    problem.key_rows = problem.key_rows.int().repeat_interleave(2)[::2]
    problem.query_bounds = problem.query_bounds.int()


def _reused_rows(device: torch.device, backend: Backend) -> str:
    return _regular(*_video((5, 160, 1, 16), torch.float32, 5, device)).verify(backend)


def _over_two_billion_elements(device: torch.device, backend: Backend) -> str:
    """Each group has one key, so its output is that key's value."""
    rows = data.seeded_normal(device)(1000, 16, 128).bfloat16().repeat(1050, 1, 1)
    table, bounds = torch.arange(len(rows), device=device), torch.arange(2, device=device)
    found = Problem(rows, rows, rows, table, table[-1:], bounds * len(rows), bounds).attend(backend)
    torch.testing.assert_close(found.output[-5000:], rows[-1].expand(5000, -1, -1), rtol=0, atol=0)
    return "the last rows are read and written"


def _scene(device: torch.device, backend: Backend) -> streams.Scene:
    first, _, _, *tables = _video((8, 256, 4, 64), torch.bfloat16, 5, device)
    return lambda x: _regular(x, x, x, *tables).attend(backend), first, first.flip(0)


def _workload(
    shape: tuple[int, ...], dtype: torch.dtype, *goals: Goal, every: int = 1, on_cpu: bool = False
) -> Workload:
    row_bytes = shape[2] * shape[3] * dtype.itemsize
    read = 3 * _row_count(shape, every) * row_bytes
    new = "" if every == 1 else f", 1 row in {every} new"
    return Workload(
        name=f"{'×'.join(map(str, shape))} {dtype_name(dtype)}{new}",
        make=lambda device: _video(shape, dtype, every, device),
        input_bytes=read,
        floor_bytes=read + shape[0] * shape[1] * row_bytes,
        flops=4 * math.prod(shape) * shape[1],  # Two matrix products in each group and head.
        goals=goals,
        on_cpu=on_cpu,
    )


def _given(query: Tensor, key: Tensor | None = None, value: Tensor | None = None) -> list[Workload]:
    """Each is `[G, P, H, D]`, for G groups of P patches. `key` and `value` default to `query`."""
    named = {"query": query, "key": query if key is None else key}
    named["value"] = query if value is None else value
    for name, x in named.items():
        if _validate.tensor(name, x, "[G, P, H, D]").shape != query.shape:
            raise ValueError(f"{name} must have shape {list(query.shape)}, got {list(x.shape)}")
    groups, places = query.shape[:2]
    bounds = torch.arange(groups + 1, device=query.device) * places
    tables = table_of(groups, places, 1, query.device), bounds
    rows = (x.flatten(0, 1) for x in named.values())
    return [_workload(query.shape, query.dtype).on(*rows, *tables)]


def _plain(query: Tensor, key: Tensor, value: Tensor, table: Tensor, _: Tensor) -> Attention:
    """The reference's equations on all the groups at once, which needs no sync."""
    q, k, v = (gathered(x, table) for x in (query, key, value))
    return reference.softmax_attention(q, k, v, None, query.shape[2] ** -0.5)


_MIXED = [(70, 130), (1, 1), (0, 9), (5, 0), (64, 64)]
_NEAR_FLASH = Goal("Hopper", "graph", ORIGINAL, 1 / 1.3)

SUITE = Suite(
    cases=[
        _case("heads of 64, bfloat16", _MIXED, 64, torch.bfloat16),
        _case("heads of 72, float16", _MIXED, 72, torch.float16),
        _case("heads of 80, float32", [(20, 70), (3, 16)], 80),
        _case("heads of 128, bfloat16", [(200, 75)], 128, torch.bfloat16),
        _case("one query, one key and one channel", [(1, 1)], 1),
        _case("a long softmax in float32", [(8, 1500)], 16),
        Case("frames that reuse most rows", _reused_rows),
        _case("a bias that hides keys", [(9, 100), (4, 7), (3, 5)], 24, change=_with_a_bias),
        _case("a bias of −10⁹", [(4, 70)], 64, torch.float16, _with_a_huge_bias),
        _case("scores beyond float16's range", [(9, 40)], 64, torch.float16, _with_large_scores),
        _case("a NaN stays in its group", [(4, 9), (4, 3)], 16, change=_with_a_broken_row),
        _case("rows and bounds out of range", [(6, 9), (4, 21)], 16, change=_out_of_range),
        _case("odd strides, int32 tables", [(17, 33), (2, 3)], 19, change=_relaid),
        *streams.cases(_scene),
        Case("more than 2³¹ elements", _over_two_billion_elements, needs_gpu=True),
    ],
    workloads=[
        _workload((8, 64, 2, 80), torch.float32, on_cpu=True),
        _workload((8, 1024, 12, 64), torch.float32, on_cpu=True),
        _workload(
            (8, 1024, 12, 64),
            torch.float32,
            Goal("CPU", "eager", ORIGINAL, 1),
            every=5,
            on_cpu=True,
        ),
        _workload((16, 1024, 12, 64), torch.bfloat16, _NEAR_FLASH),
        _workload((16, 729, 16, 72), torch.bfloat16, _NEAR_FLASH, every=5),
        _workload((452, 64, 16, 80), torch.bfloat16, _NEAR_FLASH),
    ],
    op=lambda *arguments, backend="auto": _regular(*arguments).attend(backend),
    verify=lambda *arguments, backend: _regular(*arguments).verify(backend),
    reference=_plain,
    original=lambda: (
        "PyTorch's scaled_dot_product_attention, after a gather if rows repeat",
        batched_attention,
    ),
    scaled=lambda x: _workload((round(16 * x), 1024, 12, 64), torch.bfloat16),
    shaped=lambda shape, dtype: [_workload(shape, dtype)],
    dimensions="GROUPSxPATCHESxHEADSxCHANNELS",
    given=_given,
    small_shape=(2, 40, 2, 24),
    original_syncs=False,
)
