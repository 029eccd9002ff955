"""The rival: the rule in eager PyTorch, as one would write it for a batch, with no host sync."""

import torch
from torch import Tensor


def eager_merge(rows: Tensor, sizes: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """It takes float32 distances from a matrix product, and adds up the groups with atomics."""
    items, n, channels = rows.shape
    x, left, right = rows.float(), sizes[:, ::2, None], sizes[:, None, 1::2]
    costs = torch.cdist(x[:, ::2], x[:, 1::2]).square() * (left * right / (left + right))
    costs, partners = costs.nan_to_num(torch.inf, torch.inf).min(2)
    leaving = costs.sort(stable=True).indices[:, :count]
    index = partners.new_ones((items, n)).scatter_(1, 2 * leaving, 0).cumsum(1) - 1
    index.scatter_(1, 2 * leaving, index.gather(1, 2 * partners.gather(1, leaving) + 1))
    totals = sizes.new_zeros((items, n - count)).scatter_add_(1, index, sizes)
    sums = x.new_zeros((items, n - count, channels))
    sums.scatter_add_(1, index[..., None].expand_as(x), x * sizes[..., None])
    return (sums / totals[..., None]).to(rows.dtype), totals, index
