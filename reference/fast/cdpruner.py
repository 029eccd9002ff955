"""CDPruner for a CPU. It works in float32, and computes few more rows of L than it picks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokensieve.reference._cosines import Picks
from tokensieve.reference._dpp import item_by_item, parts
from tokensieve.reference._dtypes import wide
from tokensieve.reference.cdpruner import FLAT
from tokensieve.reference.fast._cosines import (
    Array,
    as_array,
    inverse_norms,
    later_copies,
    picks_of,
    product,
    row_products,
    token_products,
)
from tokensieve.reference.fast._greedy import Kernel, Tokens, greedy


def select(
    tokens: Tensor,
    text: Tensor | None,
    keep: int,
    relevance: Tensor | None,
    relevance_weight: float,
    weighting: str,
    negate: bool,
    split: bool,
) -> Picks:
    """Pick `[B, keep]` of `[B, N, D]`. A `[B, N]` `relevance` replaces `text` and `negate`."""
    order = np.empty((len(tokens), keep), np.int64)
    with np.errstate(all="ignore"):
        direction = _direction(text if relevance is None else None, tokens, negate)
        for item, picks in enumerate(order):  # One item is widened at a time, to save memory.
            whole = as_array(tokens[item])
            for part, places in parts(len(whole), keep, split):
                x, count = whole[part], places.stop - places.start
                scales = inverse_norms(row_products(x, x))
                if relevance is None:
                    r = _scaled_cosines(x, scales, direction)
                else:
                    r = _supplied(as_array(relevance[item, part]), scales)
                kernel = token_kernel(x, scales, r, relevance_weight, weighting, count)
                picks[places] = greedy(kernel, count)
                picks[places] += part.start
    return picks_of(order, tokens.device)


def select_ragged(*arguments: Any) -> Picks:
    return item_by_item(select, *arguments)


def relevance(tokens: Tensor, text: Tensor | None, negate: bool) -> Tensor:
    """Return the `[B, N]` relevance of `[B, N, D]`. It is 0 for a zero or non-finite token."""
    with np.errstate(all="ignore"):
        direction = _direction(text, tokens, negate)
        items = map(as_array, tokens)
        r = [_scaled_cosines(x, inverse_norms(row_products(x, x)), direction) for x in items]
    return torch.as_tensor(np.nan_to_num(r), device=tokens.device)


def greedy_map(kernel: Tensor, keep: int) -> Tensor:
    """Return `[B, keep]` picks for the `[B, N, N]` kernel matrices, in the order picked."""
    with np.errstate(all="ignore"):
        picks = [greedy(matrix_kernel(as_array(matrix), keep), keep) for matrix in kernel]
    return kernel.new_tensor(picks, dtype=torch.int64)


def token_kernel(
    x: Array, scales: Array, r: Array, weight: float, weighting: str, keep: int
) -> Kernel:
    """Return L for `[N, D]` tokens, from their inverse norms and their relevance."""
    copies, handicap = later_copies(x, r * (weight > 0)), None
    if weighting == "exp" and weight < 1:
        handicap = weight / (1 - weight) * (np.fmax.reduce(r) - r.astype(np.float64))
        weight = 0
    # Kᵢⱼ is xᵢ·xⱼ times sᵢ·sⱼ·(1 − w + w·rᵢ·rⱼ), and that factor is a product of rank 2.
    right = np.array([scales, scales * r])
    left = right.T * np.array([1 - weight, weight], x.dtype)

    def entries(rows: Tokens, columns: Tokens) -> Array:
        block = token_products(x[rows], x[columns])
        block *= product(left[rows], right[:, columns])
        return block

    # Each product reads all of x, so the larger that is, the more rows are worth a guess.
    batch = len(x) if len(x) <= min(2 * keep + 32, 256) else min(max(x.size >> 15, 32), 128)
    return Kernel(entries, _usable(1 - weight + weight * r * r), handicap, copies, batch)


def matrix_kernel(matrix: Array, keep: int) -> Kernel:
    def entries(rows: Tokens, columns: Tokens) -> Array:
        return matrix[rows] if isinstance(columns, slice) else matrix[rows].take(columns, 1)

    diagonal, n = _usable(matrix.diagonal().copy()), len(matrix)
    batch = n if n * keep <= 400_000 else 64  # While the picks' rows fit the cache, no guess pays.
    return Kernel(entries, diagonal, None, later_copies(matrix, diagonal), batch)


def _direction(text: Tensor | None, tokens: Tensor, negate: bool) -> Array | None:
    """Return the text's mean unit vector, `[D]`. A zero or non-finite row counts as zeros."""
    if text is None or not len(text):
        return None
    rows = as_array(text.to(wide(tokens)))
    scales = inverse_norms(row_products(rows, rows))
    usable = scales > 0
    return product(scales[usable], rows[usable]) / (-len(rows) if negate else len(rows))


def _scaled_cosines(x: Array, scales: Array, direction: Array | None) -> Array:
    """Return r, which is NaN where a token is zero or non-finite."""
    cosines = 0 * scales if direction is None else row_products(x, direction) * scales
    low, high = np.fmin.reduce(cosines), np.fmax.reduce(cosines)
    r: Array = (cosines - low) / (high - low + FLAT) if high - low > FLAT else 0 * scales + 1
    return r


def _supplied(r: Array, scales: Array) -> Array:
    """Return the caller's r, or ones if it is constant. NaN marks an unusable token or value."""
    r = r.astype(scales.dtype)
    r = np.where(np.isfinite(r) & (scales > 0), r, np.nan)
    return r if np.fmax.reduce(r) > np.fmin.reduce(r) else 0 * r + 1


def _usable(diagonal: Array) -> Array:
    """Mark the tokens with a negative or non-finite diagonal entry as unusable."""
    return np.where((diagonal >= 0) & (diagonal < np.inf), diagonal, np.nan)
