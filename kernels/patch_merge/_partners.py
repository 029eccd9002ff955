"""The first stage of a merge: each even row's cheapest odd row, and the cost of joining it.

The search takes squared distances from ‖x‖² + ‖y‖² − 2x·y on tensor cores, and stores none of them.
That sum cancels for near neighbours, so it only chooses the partner. The cost of that one pair,
which decides whether the row merges, is then computed from the difference of the two rows.

A cost is stored as an int32 *key*, which holds the bits of the float32 and sorts as it does.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensieve.autotune import Config, Gpu, tunable
from tokensieve.kernels import _cosines
from tokensieve.kernels._cosines import load_block, product_tile
from tokensieve.kernels._primitives import INFINITY, Constant, cdiv

NOISE = Constant(2e-6)
"""A squared distance below this share of ‖x‖² + ‖y‖² counts as 0, so that copies tie."""
LAST_KEY = Constant(0x7F800000)  # The bits of infinity.


@tunable("patch_merge.norms", "BLOCK_N num_warps", "STAGES")
def norms_config(gpu: Gpu, dtype: torch.dtype, channels: int) -> Config:
    return _cosines.norms_heuristic(channels)


@tunable("patch_merge.search", "BLOCK_N num_warps", "num_stages", BLOCK_N=(32, 128))
def search_config(gpu: Gpu, dtype: torch.dtype, items: int, odds: int) -> Config:
    fills = odds > 128 and items * cdiv(odds, 128) ** 2 >= gpu.multiprocessors
    return _cosines.tile_heuristic(gpu, dtype, fills)


@tunable("patch_merge.costs", "BLOCK_N num_warps", "STAGES")
def costs_config(gpu: Gpu, dtype: torch.dtype, channels: int) -> Config:
    return _cosines.norms_heuristic(channels)


def find_partners(gpu: Gpu, rows: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Return two `[B, evens]` int32 tensors: the row that each even row would join, and its key."""
    items, n, channels = rows.shape
    evens = cdiv(n, 2)
    squares = rows.new_empty((items, n), dtype=torch.float32)
    best = rows.new_empty((items, evens), dtype=torch.int64)
    partners, keys = (rows.new_empty((items, evens), dtype=torch.int32) for _ in range(2))
    shared, weights = (rows, *rows.stride(), n, best), (sizes, *sizes.stride())

    config = norms_config(gpu, rows.dtype, channels)
    _norms_kernel[(items * cdiv(n, config["BLOCK_N"]),)](
        *shared, squares, D=channels, **config, enable_fp_fusion=True
    )
    config = search_config(gpu, rows.dtype, items, n // 2)
    tiles = cdiv(evens, config["BLOCK_N"])
    _search_kernel[(items * tiles, cdiv(n // 2, config["BLOCK_N"]))](
        *shared, *weights, squares,
        D=channels, **_cosines.dot_options(gpu, rows.dtype), **config, enable_fp_fusion=True,
    )  # fmt: skip
    config = costs_config(gpu, rows.dtype, channels)
    _costs_kernel[(items * cdiv(evens, config["BLOCK_N"]),)](
        *shared, *weights, partners, keys, D=channels, **config, enable_fp_fusion=True
    )
    return partners, keys


@triton.jit
def owned(count: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's item, and the first of the `BLOCK` that it owns among `count` rows."""
    blocks = tl.cdiv(count, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK


@triton.jit
def load_sizes(sizes_ptr: tl.tensor, stride: tl.tensor, row: tl.tensor, n: tl.tensor) -> tl.tensor:
    return tl.load(sizes_ptr + row.to(tl.int64) * stride, row < n, 1.0)


@triton.jit
def _key(distance: tl.tensor, inverse_sizes: tl.tensor) -> tl.tensor:
    """Return the key of Ward's cost, from a squared distance and 1/sᵢ + 1/sⱼ. NaN ranks last."""
    root = tl.rsqrt(inverse_sizes)  # This is one instruction, and a division is several.
    bits = (distance * root * root).to(tl.int32, bitcast=True)
    return tl.minimum(bits & 0x7FFFFFFF, LAST_KEY)


@triton.jit(do_not_specialize=["n"])
def _norms_kernel(
    rows_ptr: tl.tensor,
    stride_b: tl.tensor,
    stride_n: tl.tensor,
    stride_d: tl.tensor,
    n: tl.tensor,
    best_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One program owns a few rows, and writes their squared norms.

    It starts each even row's search with row 1 as its partner, at an infinite cost.
    """
    item, first = owned(n, BLOCK_N)
    row = first + tl.arange(0, BLOCK_N)
    rows_ptr += item * stride_b + row.to(tl.int64) * stride_n
    squares = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    for start in tl.range(0, D, BLOCK_D, num_stages=STAGES):
        x = load_block(rows_ptr, row < n, stride_d, start + tl.arange(0, BLOCK_D), D)
        squares = tl.fma(x, x, squares)
    tl.store(squares_ptr + item * n + row, tl.sum(squares, 1), row < n)
    worst = tl.full((BLOCK_N,), LAST_KEY, tl.int64) << 32 | 1
    tl.store(best_ptr + item * tl.cdiv(n, 2) + row // 2, worst, (row < n) & (row % 2 == 0))


@triton.jit(do_not_specialize=["n", "sizes_stride_b"])
def _search_kernel(
    rows_ptr: tl.tensor,
    stride_b: tl.tensor,
    stride_n: tl.tensor,
    stride_d: tl.tensor,
    n: tl.tensor,
    best_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    sizes_stride_b: tl.tensor,
    sizes_stride_n: tl.tensor,
    squares_ptr: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program owns a tile of even rows by odd rows, and offers each even row its cheapest.

    An offer holds the key above the odd row's number. So the integer minimum of the offers is the
    cheapest row with the lowest index, in whatever order the programs run.
    """
    evens = tl.cdiv(n, 2)
    item, first = owned(evens, BLOCK_N)
    i = 2 * (first + tl.arange(0, BLOCK_N))
    j = 2 * (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)) + 1
    rows_ptr += item * stride_b
    products = product_tile(rows_ptr, stride_n, stride_d, i, j, n, D, BLOCK_D, PRECISION)

    squares_ptr += item * n
    left, right = tl.load(squares_ptr + i, i < n, 0.0), tl.load(squares_ptr + j, j < n, INFINITY)
    both = left[:, None] + right[None, :]
    distances = tl.fma(products, -2.0, both)
    distances = tl.where(distances - NOISE * both < 0, 0.0, distances)  # An infinity gives NaN.
    sizes_ptr += item * sizes_stride_b
    left = 1 / load_sizes(sizes_ptr, sizes_stride_n, i, n)
    right = 1 / load_sizes(sizes_ptr, sizes_stride_n, j, n)
    keys = _key(distances, left[:, None] + right[None, :])
    key = tl.min(keys, 1)
    partner = tl.min(tl.where(keys == key[:, None], j[None, :], n), 1)
    offer = key.to(tl.int64) << 32 | partner
    tl.atomic_min(best_ptr + item * evens + i // 2, offer, i < n, sem="relaxed")


@triton.jit(do_not_specialize=["n", "sizes_stride_b"])
def _costs_kernel(
    rows_ptr: tl.tensor,
    stride_b: tl.tensor,
    stride_n: tl.tensor,
    stride_d: tl.tensor,
    n: tl.tensor,
    best_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    sizes_stride_b: tl.tensor,
    sizes_stride_n: tl.tensor,
    partners_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One program owns a few even rows. It reads them with their partners, and writes the costs."""
    evens = tl.cdiv(n, 2)
    item, first = owned(evens, BLOCK_N)
    even = first + tl.arange(0, BLOCK_N)
    at, i = item * evens + even, 2 * even
    j = tl.load(best_ptr + at, i < n, 1).to(tl.int32)  # The low half of the offer.
    left_ptr = rows_ptr + item * stride_b + i.to(tl.int64) * stride_n
    right_ptr = rows_ptr + item * stride_b + j.to(tl.int64) * stride_n
    squares = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    for start in tl.range(0, D, BLOCK_D, num_stages=STAGES):
        column = start + tl.arange(0, BLOCK_D)
        x = load_block(left_ptr, i < n, stride_d, column, D)
        x -= load_block(right_ptr, i < n, stride_d, column, D)
        squares = tl.fma(x, x, squares)
    sizes_ptr += item * sizes_stride_b
    left = 1 / load_sizes(sizes_ptr, sizes_stride_n, i, n)
    key = _key(tl.sum(squares, 1), left + 1 / load_sizes(sizes_ptr, sizes_stride_n, j, n))
    tl.store(partners_ptr + at, j, i < n)
    tl.store(keys_ptr + at, key, i < n)
