"""Patch merging's parity rule: judge a backend's own joins in float64, and then replay them."""

import torch
from torch import Tensor

from tokensieve import patch_merge
from tokensieve._ops import Backend
from tokensieve.perf.harness.parity import ParityError, require_close, require_equal, require_form
from tokensieve.reference import patch_merge as reference
from tokensieve.reference.patch_merge import Merged

SEARCH_ERROR = 4e-6
"""The error allowed in a squared distance when a partner is chosen, as a share of ‖x‖² + ‖y‖²."""
COST_ERROR = 1e-5
"""The relative error allowed in the cost by which a row is picked."""


def verify(rows: Tensor, sizes: Tensor, count: int, *, backend: Backend) -> str:
    return judge(rows, sizes, count, patch_merge.merge(rows, sizes, count, backend=backend))


def judge(rows: Tensor, sizes: Tensor, count: int, found: Merged) -> str:
    """Raise unless `found` follows the rule."""
    require_form("index", found.index, sizes.shape, torch.int64)
    for item in zip(rows, sizes, found.index, strict=True):
        require_joins(*item, count)
    expected, oracle = (
        reference.averaged(x, sizes, found.index, count) for x in (rows, rows.double())
    )
    require_close("sizes", found.sizes, expected.sizes, expected.sizes.double())
    require_form("rows", found.rows, expected.rows.shape, rows.dtype)
    is_finite = oracle.rows.isfinite()
    require_equal("finite values", found.rows.isfinite(), is_finite)
    ours, plain, exact = (x.rows.where(is_finite, 0) for x in (found, expected, oracle))
    error = require_close("rows", ours, plain, exact)
    return f"{len(rows) * count:,} joins follow the rule, and the means are within {error:.0e}"


def require_joins(rows: Tensor, sizes: Tensor, index: Tensor, count: int) -> None:
    """Judge one item's `[N]` index."""
    is_joined = index[::2, None] == index[None, 1::2]
    leaves, partners = is_joined.any(1), is_joined.int().argmax(1) if count else index[::2]
    replayed = reference.new_rows(-leaves[None].int(), partners[None], len(rows), count)[0]
    if int(leaves.sum()) != count or not torch.equal(index, replayed):
        raise ParityError(f"index: it does not number the rows in order after {count} joins")
    if not count:
        return
    x, s = rows.double(), sizes.double()
    costs, squares = reference.ward_costs(x[None], s[None])[0], x.square().sum(1)
    slack = (squares[::2, None] + squares[1::2]) * reference.ward_weight(s[::2, None], s[1::2])
    slack = (SEARCH_ERROR * slack).nan_to_num(0, 0)
    is_allowed = costs - slack <= (costs + slack).amin(1, keepdim=True)
    if (is_joined & ~is_allowed).any():
        even, odd = (is_joined & ~is_allowed).nonzero()[0].tolist()
        raise ParityError(f"index: row {2 * even} joined {2 * odd + 1}, which is not its cheapest")
    # A row that stays may have had any partner that is allowed.
    left = costs.where(is_allowed, 0).amax(1).masked_fill(leaves, torch.inf).min()
    if not (taken := costs[is_joined].max()) <= left * (1 + COST_ERROR):
        raise ParityError(f"index: took a cost of {taken:.9g} and left {left:.9g}")
