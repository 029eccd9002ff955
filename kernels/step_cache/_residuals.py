"""This kernel copies, subtracts or adds all streams in one launch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensieve.autotune import Config, Gpu, tunable
from tokensieve.kernels.step_cache._tiles import PairLayout, blocks, groups, layout_of, load_tile


@tunable("step_cache.combine", "TILE", "TILE num_warps")
def combine_config(gpu: Gpu, dtype: torch.dtype, elements: int) -> Config:
    return {"TILE": 8192 // dtype.itemsize, "num_warps": 4}


def new_like(streams: Sequence[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in streams]


def combine(gpu: Gpu, a: Sequence[Tensor], b: Sequence[Tensor], sign: int) -> list[Tensor]:
    """a + sign·b, contiguous and in a's dtype. With a sign of 0, it is a copy of a's bits."""
    config, results = combine_config(gpu, a[0].dtype, a[0].numel()), new_like(a)
    for group in groups(a, b, config["TILE"], config["TILE"]):
        _combine_kernel[(group.tiles,)](
            group.a, group.b, tuple(results[group.streams]), group.layouts,
            SIGN=sign, COLUMNS=group.columns, **config, enable_fp_fusion=True,
        )  # fmt: skip
    return results


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 to `dtype`. float16 saturates, and NaN stays NaN on every backend."""
    if dtype == tl.float16:
        x = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))
    return x.to(dtype)


@triton.jit
def _combine_pair(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor | None,
    result_ptr: tl.tensor,
    layout: PairLayout,
    SIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile, across = tl.program_id(0), blocks(layout.width, COLUMNS)
    if tile < blocks(layout.rows, ROWS) * across:
        a, b, offsets, inside = load_tile(
            a_ptr, b_ptr, layout, tile // across, tile % across, ROWS, COLUMNS
        )
        if SIGN != 0:
            a = rounded(a.to(tl.float32) + b.to(tl.float32) * SIGN, a.dtype)
        tl.store(result_ptr + offsets, a, inside)


@triton.jit
def _combine_kernel(
    a_ptrs: tl.tuple,
    b_ptrs: tl.tuple,
    result_ptrs: tl.tuple,
    layouts: tl.tuple,
    SIGN: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Program n owns tile n of each stream that has one. It rounds as PyTorch does, bit for bit."""
    for i in tl.static_range(len(a_ptrs)):
        _combine_pair(
            a_ptrs[i], b_ptrs[i] if SIGN != 0 else None, result_ptrs[i], layout_of(layouts, i),
            SIGN, TILE // COLUMNS[i], COLUMNS[i],
        )  # fmt: skip
