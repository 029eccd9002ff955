"""Patch merging for a CPU. It finds partners by a matrix product, and averages only what joins.

As in the kernels, the product only chooses each row's partner. The cost of that one pair is then
computed from its difference, in which nothing cancels.
"""

import torch
from torch import Tensor

from tokensieve.reference import patch_merge as reference
from tokensieve.reference._dtypes import no_autocast
from tokensieve.reference.fast._cosines import matmul_dtype
from tokensieve.reference.patch_merge import Merged, finite_or_last, ward_weight

VALUES_AT_ONCE = 2**20  # Of rows or of costs, so that they stay in the cache.
NOISE = 2e-6  # A squared distance below this share of ‖x‖² + ‖y‖² counts as 0, so that copies tie.


def merge(rows: Tensor, sizes: Tensor, count: int) -> Merged:
    _, n, channels = rows.shape
    at_once = max(1, VALUES_AT_ONCE // (n * max(n // 4, channels)))
    with no_autocast(rows):
        found = list(map(_partners, rows.split(at_once), sizes.split(at_once)))
    costs, partners = map(torch.cat, zip(*found, strict=True))
    return _averaged(rows, sizes, reference.new_rows(costs, partners, n, count), count)


def _partners(rows: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cost of each even row's cheapest partner, and that partner."""
    x, s = (values.to(matmul_dtype(rows)) for values in (rows, sizes))
    squares, inverses, odd = x.square().sum(2), 1 / s, x[:, 1::2]
    noise, partners = NOISE if x.dtype == torch.float32 else NOISE * 2**-29, []
    step = 2 * max(1, VALUES_AT_ONCE // odd.shape[1])
    for start in range(0, x.shape[1], step):
        even = slice(start, start + step, 2)
        both = squares[:, even, None] + squares[:, None, 1::2]
        costs = torch.baddbmm(both, x[:, even], odd.mT, alpha=-2)
        costs.masked_fill_(costs < both.mul_(noise), 0)
        costs /= inverses[:, even, None] + inverses[:, None, 1::2]
        partners.append(finite_or_last(costs).min(2).indices)
    chosen = torch.cat(partners, 1)
    at = torch.arange(len(x), device=x.device)[:, None], 2 * chosen + 1
    distances = x[at].sub_(x[:, ::2]).square_().sum(2)
    return finite_or_last(distances * ward_weight(s[:, ::2], s[at])), chosen


def _averaged(rows: Tensor, sizes: Tensor, index: Tensor, count: int) -> Merged:
    """Copy each row that stays, and then replace those that others have joined by their mean."""
    items, n, _ = rows.shape
    item = torch.arange(items, device=index.device)[:, None]
    totals = sizes.new_zeros((items, n - count)).scatter_add_(1, index, sizes)
    result = rows[item, reference.survivors(index, count)]
    members = torch.zeros_like(totals).scatter_add_(1, index, torch.ones_like(sizes))
    at = (members.gather(1, index) > 1).nonzero(as_tuple=True)
    groups, group = (at[0] * (n - count) + index[at]).unique(return_inverse=True)
    parts = rows[at] * (sizes[at].to(matmul_dtype(rows)) / totals.flatten()[groups][group])[:, None]
    means = parts.new_zeros((len(groups), parts.shape[1])).index_add_(0, group, parts)
    result = result.contiguous()
    result.flatten(0, 1).index_copy_(0, groups, means.to(rows.dtype))
    return Merged(result, totals, index)
