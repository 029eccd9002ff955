"""The second stage of a merge: pick the even rows that leave, and average each group."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensieve.autotune import Config, Gpu, tunable
from tokensieve.kernels._cosines import load_block
from tokensieve.kernels._keys import apply_cut, find_cut, load_keys
from tokensieve.kernels._primitives import Constant, cdiv
from tokensieve.kernels.patch_merge._partners import load_sizes, owned

STAYS = Constant(-1)
"""The partner of an even row that was not picked."""


@tunable("patch_merge.picks", "num_warps")
def picks_config(gpu: Gpu, dtype: torch.dtype, evens: int) -> Config:
    block = 512 if evens <= 512 else 2048
    return {"BLOCK": block, "num_warps": 4 if evens <= 512 else 8}


@tunable("patch_merge.means", "BLOCK_N num_warps", "BLOCK_D", BLOCK_N=(2, 64))
def means_config(gpu: Gpu, dtype: torch.dtype, channels: int, n: int) -> Config:
    """One warp needs no barrier. But every program scans the partners, so many rows want fewer."""
    width, warps = min(max(channels, 64), 256), 1 if n <= 2048 else 4
    rows = 1024 * warps // width
    return {"BLOCK_N": rows, "BLOCK_D": width, "BLOCK_SCAN": 512 * warps, "num_warps": warps}


def pick(gpu: Gpu, partners: Tensor, keys: Tensor, n: int, count: int) -> Tensor:
    """Return the `[B, N]` index, and set the partner of each even row that stays to `STAYS`."""
    items, evens = keys.shape
    index = keys.new_empty((items, n), dtype=torch.int64)
    _picks_kernel[(items,)](
        keys, partners, index, n, count,
        **picks_config(gpu, keys.dtype, evens), enable_fp_fusion=True,
    )  # fmt: skip
    return index


def average(
    gpu: Gpu, rows: Tensor, sizes: Tensor, partners: Tensor, index: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Return the new rows and their sizes, given what `pick` wrote."""
    items, n, channels = rows.shape
    means = rows.new_empty((items, n - count, channels))
    totals = sizes.new_empty((items, n - count))
    config = means_config(gpu, rows.dtype, channels, n)
    _means_kernel[(items * cdiv(n, config["BLOCK_N"]), cdiv(channels, config["BLOCK_D"]))](
        rows, *rows.stride(), n, sizes, *sizes.stride(), partners, index, n - count, means, totals,
        D=channels, **config, enable_fp_fusion=True,
    )  # fmt: skip
    return means, totals


@triton.jit(do_not_specialize=["n", "count"])
def _picks_kernel(
    keys_ptr: tl.tensor,
    partners_ptr: tl.tensor,
    index_ptr: tl.tensor,
    n: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program owns an item. It numbers the rows that stay, and then looks up the others."""
    item, evens = tl.program_id(0).to(tl.int64), tl.cdiv(n, 2)
    keys_ptr += item * evens
    partners_ptr += item * evens
    index_ptr += item * n
    cut, ties = find_cut(keys_ptr, evens, count, 31, BLOCK)
    gone = tl.full((), 0, tl.int32)
    for start in range(0, evens, BLOCK):
        even = start + tl.arange(0, BLOCK)
        leaves, ties = apply_cut(load_keys(keys_ptr, even, evens), cut, ties)
        row = 2 * even
        new_row = row - gone - tl.cumsum(leaves.to(tl.int32), 0)
        tl.store(index_ptr + row, new_row, (row < n) & ~leaves)
        tl.store(index_ptr + row + 1, new_row + 1, row + 1 < n)
        tl.store(partners_ptr + even, STAYS, (row < n) & ~leaves)
        gone += tl.sum(leaves.to(tl.int32), 0)
    tl.debug_barrier()  # Another thread has numbered the partner.

    for start in range(0, evens, BLOCK):
        even = start + tl.arange(0, BLOCK)
        partner = tl.load(partners_ptr + even, even < evens, STAYS)
        leaves = partner != STAYS
        tl.store(index_ptr + 2 * even, tl.load(index_ptr + partner, leaves), leaves)


@triton.jit(do_not_specialize=["n", "sizes_stride_b", "left"])
def _means_kernel(
    rows_ptr: tl.tensor,
    stride_b: tl.tensor,
    stride_n: tl.tensor,
    stride_d: tl.tensor,
    n: tl.tensor,
    sizes_ptr: tl.tensor,
    sizes_stride_b: tl.tensor,
    sizes_stride_n: tl.tensor,
    partners_ptr: tl.tensor,
    index_ptr: tl.tensor,
    left: tl.tensor,
    means_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_SCAN: tl.constexpr,
) -> None:
    """One program owns some channels of a few old rows, and writes those of them that stay.

    It looks through the partners for the rows that join its own, and adds them in ascending order,
    so no sum depends on the config. A row that nobody joins is copied exactly.
    """
    item, first = owned(n, BLOCK_N)
    evens, row = tl.cdiv(n, 2), first + tl.arange(0, BLOCK_N)
    column = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    rows_ptr += item * stride_b
    sizes_ptr += item * sizes_stride_b
    partners_ptr += item * evens
    own_partner = tl.load(partners_ptr + row // 2, (row < n) & (row % 2 == 0), STAYS)
    stays = (row < n) & (own_partner == STAYS)
    own = load_block(rows_ptr + row.to(tl.int64) * stride_n, stays, stride_d, column, D)
    own_size = load_sizes(sizes_ptr, sizes_stride_n, row, n)

    sums, joined = tl.zeros_like(own), tl.zeros_like(own_size)
    for start in range(0, evens, BLOCK_SCAN):
        even = start + tl.arange(0, BLOCK_SCAN)
        partner = tl.load(partners_ptr + even, even < evens, STAYS)
        members = tl.where((partner >= first) & (partner < first + BLOCK_N), 2 * even, n)
        member = tl.min(members, 0)
        while member < n:
            is_partner = row == tl.load(partners_ptr + member // 2)
            size = load_sizes(sizes_ptr, sizes_stride_n, member, n)
            at = member.to(tl.int64) * stride_n + column.to(tl.int64) * stride_d
            x = tl.load(rows_ptr + at, column < D, 0.0).to(tl.float32)
            sums += tl.where(is_partner[:, None], (size * x)[None, :], 0.0)
            joined += tl.where(is_partner, size, 0.0)
            member = tl.min(tl.where(members > member, members, n), 0)

    total = own_size + joined
    means = tl.fma(own, own_size[:, None], sums) * tl.div_rn(1.0, total)[:, None]
    means = tl.where((joined != 0)[:, None], means, own)
    at_row = item * left + tl.load(index_ptr + item * n + row, stays, 0)
    tl.store(
        means_ptr + at_row[:, None] * D + column[None, :],
        means.to(means_ptr.dtype.element_ty),
        stays[:, None] & (column < D)[None, :],
    )
    tl.store(totals_ptr + at_row, total, stays & (tl.program_id(1) == 0))
