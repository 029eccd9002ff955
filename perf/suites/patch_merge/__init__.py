"""Patch merging's parity checks and benchmark workloads."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tokensieve import _validate, patch_merge
from tokensieve._ops import Backend
from tokensieve.perf import data
from tokensieve.perf.harness import streams
from tokensieve.perf.harness.parity import require_equal
from tokensieve.perf.harness.suite import ORIGINAL, Case, Goal, Suite, Workload, dtype_name
from tokensieve.perf.suites.patch_merge.original import eager_merge
from tokensieve.perf.suites.patch_merge.parity import verify
from tokensieve.reference import patch_merge as reference


def sizes_for(rows: Tensor) -> Tensor:
    """Return `[B, N]` sizes from 1 to 5."""
    items, n, _ = rows.shape
    return (torch.arange(items * n, device=rows.device) ** 2 % 7).view(items, n).float() + 1


def _real(device: torch.device) -> Tensor:
    """Return a copy of the photo's `[1, 1088, 576]` tokens."""
    tokens: Tensor = data.load("features.pt")["astronaut"].to(device, copy=True)
    return tokens[None]


def _case(name: str, count: int, make: Callable[[Tensor], Tensor], needs_gpu: bool = False) -> Case:
    """`make` derives the rows from the photo's tokens, which it may change."""

    def run(device: torch.device, backend: Backend) -> str:
        rows = make(_real(device))
        return verify(rows, sizes_for(rows), count, backend=backend)

    return Case(name, run, needs_gpu=needs_gpu)


def _random(*shape: int) -> Callable[[Tensor], Tensor]:
    return lambda real: data.seeded_normal(real.device)(shape).bfloat16()


def _with_special_rows(real: Tensor) -> Tensor:
    rows = real[:, :60, :70].view(3, 20, 70)
    rows[0, 0, 5], rows[0, 1, 69], rows[0, 4:8] = math.nan, math.inf, 0
    rows[1], rows[2, 2:] = math.nan, -math.inf
    return rows


def _near_neighbours(device: torch.device, backend: Backend) -> str:
    """Pairs are a thousandth apart at a norm of 1,300, and the later a pair, the closer it is."""
    rows = (data.seeded_normal(device)(1, 20, 768) * 47).repeat_interleave(2, 1)
    rows[0, 1::2, 0] += torch.arange(20, 0, -1, device=device) * 1e-3
    sizes = rows.new_ones((1, 40))
    expected = torch.cat([torch.arange(30), torch.arange(30, 35).repeat_interleave(2)])[None]
    require_equal("index", patch_merge.merge(rows, sizes, 5, backend=backend).index, expected)
    return verify(rows, sizes, 5, backend=backend)


def _copies_tie(device: torch.device, backend: Backend) -> str:
    """The rows are wide and of one sign, so a bias in the sums would tell copies apart."""
    rows = (data.seeded_normal(device)(1, 1, 2048) + 2).bfloat16().repeat(1, 140, 1)
    found = patch_merge.merge(rows, sizes_for(rows), 3, backend=backend)
    require_equal("index", found.index[0], torch.tensor([0, 0, 0, 1, 0, *range(2, 137)]))
    return "the first even rows join row 1"


def _over_two_billion_elements(device: torch.device, backend: Backend) -> str:
    rows = data.seeded_normal(device)(1, 512, 4096).bfloat16()
    sizes = sizes_for(rows)
    alone = patch_merge.merge(rows, sizes, 16, backend=backend)
    many = patch_merge.merge(rows.repeat(1100, 1, 1), sizes.repeat(1100, 1), 16, backend=backend)
    for name, part, one in zip(alone._fields, many, alone, strict=True):
        require_equal(name, part[-1:], one)
    return "the last of 1,100 items equals one alone"


def _scene(device: torch.device, backend: Backend) -> streams.Scene:
    rows = _real(device)
    sizes = sizes_for(rows)
    return lambda x: list(patch_merge.merge(x, sizes, 80, backend=backend)), rows, rows.flip(1)


def _workload(
    shape: tuple[int, ...], count: int, dtype: torch.dtype, *goals: Goal, on_cpu: bool = False
) -> Workload:
    def make(device: torch.device) -> tuple[Tensor, Tensor, int]:
        rows = data.seeded_normal(device)(shape).to(dtype)
        return rows, sizes_for(rows), count

    items, n, channels = shape
    row = channels * dtype.itemsize + 4
    return Workload(
        f"{items}×({n}→{n - count}), D={channels} {dtype_name(dtype)}",
        make,
        input_bytes=items * n * row,
        floor_bytes=items * ((2 * n - count) * row + 8 * n),
        flops=2 * items * (n - n // 2) * (n // 2) * channels,
        goals=goals,
        on_cpu=on_cpu,
    )


def _given(rows: Tensor, sizes: Tensor | None = None, count: int | None = None) -> list[Workload]:
    """By default each row stands for one patch, and an eighth of the rows merge."""
    _, n, _ = _validate.tensor("rows", rows, "[B, N, D]").shape
    count = _validate.integer("count", math.ceil(n / 8) if count is None else count, 1, n // 2)
    sizes = rows.new_ones(rows.shape[:2], dtype=torch.float32) if sizes is None else sizes
    return [_workload(rows.shape, count, rows.dtype).on(rows, sizes, count)]


_FIVEFOLD = Goal("Hopper", "graph", ORIGINAL, 5)
# A block of SmolVLM2's encoder has 283 GFLOP on those rows, which is about 500 µs.
_TENTH_OF_A_BLOCK = Goal("Hopper", "graph", "a budget of 50 µs", 1, rival_us=50)
_NO_SLOWER = Goal("CPU", "eager", ORIGINAL, 1)

SUITE = Suite(
    cases=[
        _case("real tokens, float16", 30, lambda x: x[:, :150, :200]),
        _case("real tokens, bfloat16, an odd number", 9, lambda x: x[:, -67:].bfloat16()),
        _case("real tokens, float32, halved", 20, lambda x: x[:, :40, :100].float()),
        _case("two rows of one channel", 1, lambda x: x[:, :2, :1]),
        _case("a transposed batch", 9, lambda x: x.view(16, 68, -1).permute(1, 2, 0)[1:4, 3:70:2]),
        _case("NaN, infinite and zero rows", 7, _with_special_rows),
        _case("float16 near 13,000", 10, lambda x: x[:, :40] * (13_000 / x[:, :40].abs().max())),
        Case("near neighbours with large norms", _near_neighbours),
        Case("copies in 2,048 channels", _copies_tie),
        _case("16 tiles of 1,024", 75, _random(16, 1024, 768), needs_gpu=True),
        _case("a frame of 9,001", 4500, _random(1, 9001, 1280), needs_gpu=True),
        _case("452 windows", 2, _random(452, 64, 1280), needs_gpu=True),
        *streams.cases(_scene),
        Case("more than 2³¹ elements", _over_two_billion_elements, needs_gpu=True),
    ],
    workloads=[
        _workload((4, 64, 1280), 2, torch.float32, on_cpu=True),
        _workload((4, 1024, 768), 75, torch.float32, _NO_SLOWER, on_cpu=True),
        _workload((16, 1024, 768), 75, torch.bfloat16, _FIVEFOLD, _TENTH_OF_A_BLOCK),
        _workload((452, 64, 1280), 2, torch.bfloat16),
        _workload((1, 8192, 1024), 299, torch.bfloat16),
    ],
    op=patch_merge.merge,
    verify=verify,
    reference=reference.merge,
    original=lambda: ("the same rule in eager PyTorch, for a whole batch", eager_merge),
    original_syncs=False,
    scaled=lambda x: _workload((round(16 * x), 1024, 768), 75, torch.bfloat16),
    shaped=lambda s, dtype: [_workload(s[:3], s[3], dtype)],
    dimensions="ITEMSxROWSxCHANNELSxCOUNT",
    small_shape=(2, 40, 48, 6),
    given=_given,
)
