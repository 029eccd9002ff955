"""Tiles of the products and cosines between tokens, for CDPruner, DivPrune and patch merging.

The tensor cores multiply the tokens as they are stored, and each product is scaled by the two
inverse norms afterwards. No normalised copy of the tokens is ever written.
"""

import torch
import triton
import triton.language as tl

from tokensieve.autotune import Config, Gpu
from tokensieve.kernels import _device
from tokensieve.kernels._primitives import Constant, cdiv

MIN_NORM, MAX_NORM = Constant(1e-15), Constant(1e19)

# The stock interpreter multiplies the bit patterns of bfloat16.
WIDEN = Constant(_device.INTERPRETING)


def norms_heuristic(channels: int) -> Config:
    """The config of a kernel that reads each token once, and sums over its channels."""
    width = min(max(channels, 64), 512)
    return {"BLOCK_N": 2048 // width, "BLOCK_D": width, "STAGES": 4, "num_warps": 4}


def matrix_heuristic(gpu: Gpu, dtype: torch.dtype, longest: int) -> Config:
    """The config of a kernel in which a program computes one square tile of the matrix."""
    return tile_heuristic(gpu, dtype, longest > 2048)


def tile_heuristic(gpu: Gpu, dtype: torch.dtype, has_many_tiles: bool) -> Config:
    """Large tiles read half as much from the L2 cache, and pay once they fill the GPU."""
    if not gpu.tensor_cores:
        return {"BLOCK_N": 64, "num_warps": 8, "num_stages": 2}
    large = has_many_tiles and dtype.itemsize == 2 and gpu.shared_bytes >= 128 * 1024
    return {
        "BLOCK_N": 128 if large else 64,
        "num_warps": 8 if large else 4,
        "num_stages": 4 if gpu.shared_bytes >= 128 * 1024 else 2,
    }


def dot_options(gpu: Gpu, dtype: torch.dtype) -> dict[str, int | str]:
    """The `BLOCK_D` and `PRECISION` of `product_tile`. They set its rounding, and are not tuned.

    Without tensor cores a thread holds all the operands of its share of a dot in registers, so the
    dots must be short.
    """
    depth = 128 // dtype.itemsize if gpu.tensor_cores else 16
    return {"BLOCK_D": depth, "PRECISION": gpu.float32_dot}


def matrix_width(n: int) -> int:
    """The length of a stored row. It is padded, so that rows are aligned whatever `n` is."""
    return cdiv(n, 16) * 16


@triton.jit
def load_block(
    rows_ptr: tl.tensor, inside: tl.tensor, stride: tl.tensor, column: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    at = rows_ptr[:, None] + column.to(tl.int64)[None, :] * stride
    return tl.load(at, mask=inside[:, None] & (column < D)[None, :], other=0.0).to(tl.float32)


@triton.jit
def inverse_of(norm: tl.tensor) -> tl.tensor:
    """Return 1 / norm, or 0 for the norm of a zero or non-finite token."""
    return tl.where((norm > MIN_NORM) & (norm < MAX_NORM), tl.div_rn(1.0, norm), 0.0)


@triton.jit
def cosine_tile(
    tokens_ptr: tl.tensor,
    stride_n: tl.tensor,
    stride_d: tl.tensor,
    scales_ptr: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    n: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return the float32 cosines of tokens `i` with tokens `j`, given their inverse norms."""
    products = product_tile(tokens_ptr, stride_n, stride_d, i, j, n, D, BLOCK_D, PRECISION)
    return products * outer(scales_ptr, i, j, n)


@triton.jit
def product_tile(
    tokens_ptr: tl.tensor,
    stride_n: tl.tensor,
    stride_d: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    n: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return the float32 products of tokens `i` with tokens `j`. Those from `n` on count as zeros.

    Products of 16-bit values are exact in float32, but tensor cores truncate as they accumulate.
    Over thousands of channels that bias would make a repeated token look new. So each dot starts
    from zero, and the dots are added up outside the tensor cores. They are subtracted, because the
    compiler would fold an addition back into the dot.
    """
    left_ptr = tokens_ptr + i.to(tl.int64) * stride_n
    right_ptr = tokens_ptr + j.to(tl.int64) * stride_n
    total = tl.zeros((i.shape[0], j.shape[0]), tl.float32)
    for start in range(0, D, BLOCK_D):
        column = start + tl.arange(0, BLOCK_D)[None, :]
        offset = column.to(tl.int64) * stride_d
        left = tl.load(left_ptr[:, None] + offset, (i < n)[:, None] & (column < D), 0.0)
        right = tl.load(right_ptr[:, None] + offset, (j < n)[:, None] & (column < D), 0.0)
        if WIDEN and left.dtype == tl.bfloat16:
            left, right = left.to(tl.float32), right.to(tl.float32)
        total -= tl.dot(left, tl.trans(right), input_precision=PRECISION)
    return -total


@triton.jit
def outer(values_ptr: tl.tensor, i: tl.tensor, j: tl.tensor, n: tl.tensor) -> tl.tensor:
    left = tl.load(values_ptr + i.to(tl.int64), mask=i < n, other=0.0)
    return left[:, None] * tl.load(values_ptr + j.to(tl.int64), mask=j < n, other=0.0)[None, :]


@triton.jit
def store_tile(
    matrix_ptr: tl.tensor,
    width: tl.tensor,
    n: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    tile: tl.tensor,
) -> None:
    """It fills a row's padding too, because a mask that ends at a multiple of 16 stores wide."""
    at = matrix_ptr + i.to(tl.int64)[:, None] * width + j[None, :]
    tl.store(at, tile, mask=(i < n)[:, None] & (j < width)[None, :])
