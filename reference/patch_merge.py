"""One step of patch merging, in plain PyTorch.

This module is the definition of the op and, in float64, the oracle that judges the other backends.
An item has N rows of D channels, and a row's *size* is the number of patches that it stands for.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tokensieve.reference._dtypes import no_autocast, wide


class Merged(NamedTuple):
    """The rows of B items after `count` of each item's N rows have joined others."""

    rows: Tensor
    """`[B, N − count, D]`, in the input's dtype."""
    sizes: Tensor
    """`[B, N − count]` float32, the number of patches that each new row stands for."""
    index: Tensor  # type: ignore[assignment]  # It hides the tuple's method.
    """`[B, N]` int64, the new row of each old one."""


def merge(rows: Tensor, sizes: Tensor, count: int) -> Merged:
    """Let the `count` even rows with the cheapest odd partners join those partners."""
    costs, partners = ward_costs(rows, sizes).min(2)
    return averaged(rows, sizes, new_rows(costs, partners, rows.shape[1], count), count)


def ward_costs(rows: Tensor, sizes: Tensor) -> Tensor:
    """Return `[B, evens, odds]`: how much each join would add to the squared error of the groups.

    A cost that is not finite becomes infinity. The distances come from differences, since
    ‖x‖² + ‖y‖² − 2x·y cancels for near neighbours.
    """
    x, s = rows.to(wide(rows)), sizes.to(wide(rows))
    with no_autocast(rows):
        distances = torch.cdist(x[:, ::2], x[:, 1::2], compute_mode="donot_use_mm_for_euclid_dist")
    return finite_or_last(distances.square() * ward_weight(s[:, ::2, None], s[:, None, 1::2]))


def ward_weight(first: Tensor, second: Tensor) -> Tensor:
    """Return the factor of the squared distance between two rows of these sizes."""
    return first * second / (first + second)


def finite_or_last(costs: Tensor) -> Tensor:
    return costs.nan_to_num(torch.inf, torch.inf, torch.inf)


def new_rows(costs: Tensor, partners: Tensor, n: int, count: int) -> Tensor:
    """Return the `[B, N]` index, given each even row's cost and its partner among the odd rows."""
    leaving = costs.sort(stable=True).indices[:, :count]
    stays = partners.new_ones((len(costs), n)).scatter(1, 2 * leaving, 0)
    index = stays.cumsum(1) - 1
    return index.scatter(1, 2 * leaving, index.gather(1, 2 * partners.gather(1, leaving) + 1))


def averaged(rows: Tensor, sizes: Tensor, index: Tensor, count: int) -> Merged:
    """Give each group the mean of its rows, weighted by their sizes."""
    items, n, channels = rows.shape
    groups = torch.arange(items, device=index.device)[:, None], index
    # Unlike `scatter_add`, an `index_put` adds in a fixed order on a GPU.
    totals = sizes.new_zeros((items, n - count)).index_put(groups, sizes, accumulate=True)
    shares = sizes.to(wide(rows)) / totals.gather(1, index)
    parts = rows * shares[..., None]
    means = parts.new_zeros((items, n - count, channels)).index_put(groups, parts, accumulate=True)
    return Merged(means.to(rows.dtype), totals, index)


def survivors(index: Tensor, count: int) -> Tensor:
    """Return `[B, N − count]`: for each new row, the old row that stayed, which others joined."""
    items, n = index.shape
    old = torch.arange(n, device=index.device).expand(items, n)
    # Any group of several rows has exactly one odd row, which overwrites the even ones.
    found = index.new_empty((items, n - count)).scatter_(1, index[:, ::2], old[:, ::2])
    return found.scatter_(1, index[:, 1::2], old[:, 1::2])
