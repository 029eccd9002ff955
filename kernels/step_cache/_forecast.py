"""This module adds the linear forecast of its residual to every stream, in one launch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensieve.autotune import Config, Gpu, tunable
from tokensieve.kernels.step_cache._residuals import new_like, rounded
from tokensieve.kernels.step_cache._tiles import PairLayout, blocks, groups, layout_of, load_tile


@tunable("step_cache.forecast", "TILE", "TILE num_warps")
def forecast_config(gpu: Gpu, dtype: torch.dtype, elements: int) -> Config:
    """Each thread has six 16-byte loads in flight, two from each of the three tensors."""
    return {"TILE": 4096 // dtype.itemsize, "num_warps": 4}


def extrapolate(
    gpu: Gpu,
    residuals: Sequence[Tensor],
    earlier: Sequence[Tensor],
    inputs: Sequence[Tensor],
    ahead: int,
    gap: int,
) -> list[Tensor]:
    """Return input + forecast for each stream. The tensors in `earlier` must be contiguous."""
    config = forecast_config(gpu, residuals[0].dtype, residuals[0].numel())
    results = new_like(residuals)
    for group in groups(residuals, inputs, config["TILE"], config["TILE"]):
        _forecast_kernel[(group.tiles,)](
            group.a, group.b, tuple(earlier[group.streams]), tuple(results[group.streams]),
            group.layouts, ahead, gap, COLUMNS=group.columns, **config, enable_fp_fusion=False,
        )  # fmt: skip
    return results


@triton.jit
def _forecast_stream(
    residual_ptr: tl.tensor,
    input_ptr: tl.tensor,
    earlier_ptr: tl.tensor,
    result_ptr: tl.tensor,
    layout: PairLayout,
    ahead: tl.tensor,
    inverse_gap: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile, across = tl.program_id(0), blocks(layout.width, COLUMNS)
    if tile < blocks(layout.rows, ROWS) * across:
        residual, x, offsets, inside = load_tile(
            residual_ptr, input_ptr, layout, tile // across, tile % across, ROWS, COLUMNS
        )
        earlier = tl.load(earlier_ptr + offsets, inside, 0.0).to(tl.float32)
        latest = residual.to(tl.float32)
        change = (((latest - earlier) * ahead).to(tl.float64) * inverse_gap).to(tl.float32)
        result = latest + change + x.to(tl.float32)
        tl.store(result_ptr + offsets, rounded(result, residual.dtype), inside)


@triton.jit(do_not_specialize=["ahead", "gap"])
def _forecast_kernel(
    residual_ptrs: tl.tuple,
    input_ptrs: tl.tuple,
    earlier_ptrs: tl.tuple,
    result_ptrs: tl.tuple,
    layouts: tl.tuple,
    ahead: tl.tensor,
    gap: tl.tensor,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Program n owns tile n of each stream that has one. It reads three tiles and writes one.

    The result has the reference's bits. A float32 value times the float64 reciprocal of a small
    integer rounds to the same float32 as their quotient, unless that is subnormal. The product
    takes three instructions, where an exact float32 division takes about ten and a branch. GPUs
    with few float64 units, such as GeForce cards, may be limited by those rather than by memory.
    """
    inverse_gap = 1.0 / tl.cast(gap, tl.float64)
    for i in tl.static_range(len(residual_ptrs)):
        _forecast_stream(
            residual_ptrs[i], input_ptrs[i], earlier_ptrs[i], result_ptrs[i], layout_of(layouts, i),
            tl.cast(ahead, tl.float32), inverse_gap, TILE // COLUMNS[i], COLUMNS[i],
        )  # fmt: skip
