"""Patch merging: join a picture's most alike patches, so that later blocks have fewer rows.

It is Token Merging (ToMe; Bolya et al., ICLR 2023), with Ward's criterion (1963) in place of the
cosine of the attention's keys.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tokensieve import _ops, _validate
from tokensieve._ops import Backend
from tokensieve.reference import patch_merge as reference
from tokensieve.reference.fast import patch_merge as fast
from tokensieve.reference.patch_merge import Merged

if TYPE_CHECKING:
    import tokensieve.kernels.patch_merge as kernels
else:
    kernels = _ops.LazyModule("tokensieve.kernels.patch_merge")

__all__ = ["Merged", "merge"]

SHARE = 0.875
"""The share of a picture's patches that the commands merge away, unless they are given another."""
MAX_ROWS, MAX_ROWS_IN_ALL = 2**17, 2**25  # The kernels' grids must stay below 2³¹ programs.


@_ops.public()
def merge(rows: Tensor, sizes: Tensor, count: int, *, backend: Backend = "auto") -> Merged:
    """Let `count` even rows of each item join the odd rows that they are most alike.

    Joining row i to row j costs ‖xᵢ − xⱼ‖² · sᵢsⱼ / (sᵢ + sⱼ), which is how much the squared error
    within the groups grows. Each even row's partner is its cheapest odd row, and the `count` even
    rows with the cheapest partners join them. Ties go to the lowest index, and a cost that is not
    finite ranks last. A group's row is the mean of its members, weighted by their sizes.

    The kernels and the CPU path take a distance below 0.2% of the two rows' norm for none when
    they choose a partner, so such near-copies tie.

    Args:
        rows: `[B, N, D]` for B frames or tiles, each of which is merged by itself. They may be
            float32, float16 or bfloat16, with any strides. The PyTorch backends also take float64.
        sizes: `[B, N]` float32, the positive number of patches that each row stands for.
        count: The number of rows by which each item shrinks, from 0 to ⌊N / 2⌋.
        backend: `"auto"` runs Triton on GPU tensors and tuned PyTorch on others. `"triton"` and
            `"reference"` force one implementation.

    Returns:
        The `[B, N − count, D]` new `rows`, which keep their order, their `sizes`, and the `[B, N]`
        int64 `index` of each old row's new row.

    Example:
        >>> rows = torch.tensor([0.0, 9.0, 7.0, 3.0]).view(1, 4, 1)
        >>> merged = merge(rows, torch.ones(1, 4), 1)
        >>> merged.rows.flatten(), merged.index
        (tensor([0., 8., 3.]), tensor([[0, 1, 1, 2]]))
    """
    _validate.tokens("rows", rows, "[B, N, D]", backend)
    items, n, _ = rows.shape
    _validate.on_device("sizes", _validate.tensor("sizes", sizes, "[B, N]"), rows.device)
    if sizes.dtype != torch.float32:
        raise TypeError(f"sizes must be float32, got {sizes.dtype}")
    if sizes.shape != (items, n):
        raise ValueError(f"sizes must have shape {[items, n]}, got {list(sizes.shape)}")
    _validate.integer("the number of rows in an item", n, 0, MAX_ROWS)
    _validate.integer("the number of rows in all", items * n, 0, MAX_ROWS_IN_ALL)
    count = _validate.integer("count", count, 0, n // 2)
    rows, sizes = _ops.detached(rows), _ops.detached(sizes)
    if items == 0:
        return _empty(rows, sizes, count)
    if count == 0:
        index = torch.arange(n, device=rows.device).repeat(items, 1)
        return Merged(rows.clone(), sizes.clone(), index)
    return Merged(*_merge(rows, sizes, count, backend))


def _empty(rows: Tensor, sizes: Tensor, count: int) -> Merged:
    items, n, channels = rows.shape
    index = rows.new_empty((items, n), dtype=torch.int64)
    left = items, n - count
    return Merged(rows.new_empty((*left, channels)), sizes.new_empty(left), index)


_merge = _ops.define(
    "patch_merge_merge(Tensor rows, Tensor sizes, SymInt count, str backend)"
    " -> (Tensor, Tensor, Tensor)",
    fake=lambda rows, sizes, count, _: tuple(_empty(rows, sizes, count)),
    reference=reference.merge,
    triton=kernels.merge,
    fast=fast.merge,
)
