"""Attention within groups for a CPU, which multiplies each pair of rows as few times as it can.

Under patch reuse, one frame's group lists mostly the same rows as the frame before. So a run of
groups of one size first attends to the keys that all of them list, once for each distinct query.
Each half of the run then does the same with the keys that remain, down to single groups. The parts
of a softmax are merged by their log-sum-exp. Nothing is ever subtracted, so nothing cancels.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tokensieve._torch import flash_attention_on_cpu
from tokensieve.reference import patch_attention as reference
from tokensieve.reference._dtypes import no_autocast, wide
from tokensieve.reference.patch_attention import Attention

LONGEST_RUN = 32  # A longer run saves little more, and its partial results take more memory.
COST_OF_A_PART = 24  # Gathering a query and merging its result cost as much as this many keys.
KEYS_IN_A_BATCH = 2**11  # Small groups share a call, as long as the copies stay in the cache.
FEWEST_SHARED_KEYS = 128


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
    if not (query.is_cpu and flash_attention_on_cpu()):
        tables = query_rows, key_rows, query_bounds, key_bounds
        return reference.attend(query, key, value, *tables, bias, scale)
    query_rows, key_rows = query_rows.clamp(0, len(query) - 1), key_rows.clamp(0, len(key) - 1)
    call = _Call(query, key, value, scale, reference.empty(query, len(query_rows)))
    starts_by_size = defaultdict(list)
    spans = reference.spans(query_bounds, query_rows), reference.spans(key_bounds, key_rows)
    for q, k in zip(*spans, strict=True):
        if q.stop > q.start:
            starts_by_size[q.stop - q.start, k.stop - k.start].append((q.start, k.start))

    with no_autocast(query):
        for (queries, keys), starts in starts_by_size.items():
            may_share = bias is None and keys >= FEWEST_SHARED_KEYS
            at_once = LONGEST_RUN if may_share else max(1, KEYS_IN_A_BATCH // max(queries, keys))
            for run in key_rows.new_tensor(starts, dtype=torch.int64).split(at_once):
                at, key_at = _entries(run[:, :1], queries), _entries(run[:, 1:], keys)
                rows = query_rows[at], key_rows[key_at]
                if may_share:
                    call.attend_to_shared_keys(at, *rows, None)
                else:
                    call.store(at, call.batched(*rows, None if bias is None else bias[key_at]))
    return call.result


class _Part(NamedTuple):
    """The attention of a run's distinct queries to some of their keys."""

    attention: Attention
    rows: Tensor
    """The row of `attention` for each query."""


@dataclass
class _Call:
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    result: Attention

    def attend_to_shared_keys(
        self, at: Tensor, query_rows: Tensor, key_rows: Tensor, done: _Part | None
    ) -> None:
        """Finish G groups, given their `[G, Q]` queries and the `[G, K]` keys not yet `done`."""
        if len(at) == 1:
            return self.store(at, self._extended(query_rows[0], key_rows[0], done))
        shared, middle = (key_rows == key_rows[0]).all(0), len(at) // 2
        distinct, index = query_rows.unique(return_inverse=True)
        # Leaving the shared keys to the two halves would repeat them for these queries.
        in_both = int(torch.isin(query_rows[:middle].unique(), query_rows[middle:]).sum())
        if in_both * int(shared.sum()) > COST_OF_A_PART * len(distinct):
            if done:
                earlier = index.new_empty(len(distinct)).index_put_((index,), done.rows)
                done = done._replace(rows=earlier)
            done = _Part(self._extended(distinct, key_rows[0, shared], done), index)
            key_rows = key_rows[:, ~shared]
        for half in (slice(middle), slice(middle, None)):
            part = done._replace(rows=done.rows[half]) if done else None
            self.attend_to_shared_keys(at[half], query_rows[half], key_rows[half], part)

    def _extended(self, query_rows: Tensor, key_rows: Tensor, done: _Part | None) -> Attention:
        """Let some queries attend to more keys, and merge that with what is `done` for them."""
        if done is None:
            return self.batched(query_rows[None], key_rows[None], None)
        output, log_sum = (x.index_select(0, done.rows.flatten()) for x in done.attention)
        if not len(key_rows):
            return Attention(output, log_sum)
        new, new_log_sum = self.batched(query_rows[None], key_rows[None], None)
        share = (new_log_sum - log_sum).sigmoid_()[..., None]
        output = output.to(share.dtype).lerp_(new.to(share.dtype), share)
        return Attention(output, log_sum.logaddexp(new_log_sum))

    def batched(self, query_rows: Tensor, key_rows: Tensor, bias: Tensor | None) -> Attention:
        """Attend within G groups of one size, and return the results of their G·Q queries."""
        q, k, v = (
            _gathered(x, rows.flatten()).unflatten(0, rows.shape)
            for x, rows in ((self.query, query_rows), (self.key, key_rows), (self.value, key_rows))
        )
        # PyTorch's kernel can turn a NaN or an infinity in the scores into a finite result.
        if not (key_rows.numel() and _has_finite_scores(q, k, bias)):
            found = reference.softmax_attention(q, k, v, bias, self.scale)
            return Attention(*(x.flatten(0, 1) for x in found))
        output, log_sum = flash_attention_on_cpu()(
            *(x.transpose(1, 2) for x in (q, k, v)),
            attn_mask=None if bias is None else bias.to(self.result[1].dtype)[:, None, None],
            scale=self.scale,
        )
        if bias is not None:  # The kernel gives 0 where it hides every key.
            log_sum[(bias == -torch.inf).all(1)] = -torch.inf
        return Attention(output.transpose(1, 2).flatten(0, 1), log_sum.mT.flatten(0, 1))

    def store(self, at: Tensor, found: Attention) -> None:
        span = _as_slice(at.flatten())
        for whole, part in zip(self.result, found, strict=True):
            if span is None:
                whole.index_copy_(0, at.flatten(), part.to(whole.dtype))
            else:
                whole[span] = part


def _gathered(x: Tensor, rows: Tensor) -> Tensor:
    """Return those rows with their channels side by side, as a view if they are consecutive."""
    span = _as_slice(rows) if x.stride(-1) == 1 else None
    return x.index_select(0, rows).contiguous() if span is None else x[span]


def _as_slice(rows: Tensor) -> slice | None:
    if not len(rows) or (rows.diff() != 1).any():
        return None
    return slice(int(rows[0]), int(rows[-1]) + 1)


def _has_finite_scores(query: Tensor, key: Tensor, bias: Tensor | None) -> bool:
    """A bias of −inf counts as finite, since it only hides its key."""
    # A sum is the cheapest way to look, and one that overflows only costs time.
    total = query.sum(dtype=wide(query)) + key.sum(dtype=wide(key))
    return bool(total.isfinite()) and (bias is None or bool((bias < torch.inf).all()))


def _entries(starts: Tensor, count: int) -> Tensor:
    return starts + torch.arange(count, device=starts.device)
