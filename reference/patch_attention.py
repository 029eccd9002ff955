"""Attention within groups of rows, in plain PyTorch.

This module is the definition of the op and, in float64, the oracle that judges the other backends.
Queries, keys and values are rows of H heads with D channels each. Two tables list the rows of one
group after another, and a row may be listed any number of times.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from tokensieve.reference._dtypes import no_autocast, wide


class Attention(NamedTuple):
    """The result for each of the M entries in the table of queries."""

    output: Tensor
    """`[M, H, D]`, in the queries' dtype."""
    log_sum_exp: Tensor
    """`[M, H]` float32, the natural logarithm of the softmax's denominator."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_rows: Tensor,
    key_rows: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    bias: Tensor | None,
    scale: float,
) -> Attention:
    """Let the queries of each group attend to the keys of that group."""
    query_rows, key_rows = query_rows.clamp(0, len(query) - 1), key_rows.clamp(0, len(key) - 1)
    result = empty(query, len(query_rows))
    groups = zip(spans(query_bounds, query_rows), spans(key_bounds, key_rows), strict=True)
    for queries, keys in groups:
        rows = query[query_rows[queries]], key[key_rows[keys]], value[key_rows[keys]]
        found = softmax_attention(*rows, None if bias is None else bias[keys], scale)
        result.output[queries], result.log_sum_exp[queries] = found
    return result


def softmax_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float
) -> Attention:
    """Attend from `[..., Q, H, D]` queries to `[..., K, H, D]` keys with a `[..., K]` bias."""
    q, k, v = (x.to(wide(query)).transpose(-3, -2) for x in (query, key, value))
    with no_autocast(query):
        scores = scale * (q @ k.mT)
        if bias is not None:
            scores = scores + bias.to(scores.dtype)[..., None, None, :]
        log_sum_exp = scores.logsumexp(-1, keepdim=True)
        weights = scores.softmax(-1).masked_fill(log_sum_exp == -torch.inf, 0)
        output = weights @ v
    return Attention(output.transpose(-3, -2).to(query.dtype), log_sum_exp[..., 0].mT)


def spans(bounds: Tensor, table: Tensor) -> list[slice]:
    """Return each group's part of a table. Together they cover it, whatever the bounds hold."""
    inner = bounds[1:-1].clamp(0, len(table)).tolist()
    return [slice(start, max(start, end)) for start, end in pairwise([0, *inner, len(table)])]


def empty(query: Tensor, count: int) -> Attention:
    """Allocate the result for `count` queries."""
    output = query.new_empty((count, *query.shape[1:]))
    return Attention(output, query.new_empty(output.shape[:2], dtype=wide(query)))
