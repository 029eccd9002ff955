"""DivPrune for a CPU. It works in float32, and computes each pair's cosine only once."""

import numpy as np
import torch
from torch import Tensor

from tokensieve.reference._cosines import MAX_NORM, Picks
from tokensieve.reference.divprune import FAR
from tokensieve.reference.fast._cosines import (
    Array,
    as_array,
    inverse_norms,
    later_copies,
    picks_of,
    row_products,
    token_products,
)

LEAST = 2e-6
"""Smaller distances are rounding noise in float32. They are raised to this, so that copies tie."""
NEAR = 1e-3
"""Tokens are searched for exact copies only if two of them are nearer than this."""
NON_FINITE, PICKED = 0.0, -1.0
"""These take the place of a token's distance, and rank it after all the others."""
STRIP = 64
"""The matrix is computed in strips of 1 to 4 times this many rows, from the diagonal on."""


def select(tokens: Tensor, keep: int) -> Picks:
    """Pick `[B, keep]` of the `[B, N, D]` tokens. Only one item's matrix exists at a time."""
    with np.errstate(all="ignore"):
        picks = [_picks(as_array(tokens[item]), keep) for item in range(len(tokens))]
    return picks_of(np.array(picks, np.int64), tokens.device)


def _picks(x: Array, keep: int) -> list[int]:
    squares = row_products(x, x)
    scales, finite = inverse_norms(squares), squares < MAX_NORM**2
    distances = _distances(x, np.where(finite, np.fmax(scales, 0), np.nan))
    diagonal = distances.reshape(-1)[:: len(x) + 1]
    diagonal[:] = FAR
    to_others = distances.min(1)

    nearest = np.where(finite, FAR, NON_FINITE).astype(x.dtype)
    # A product rounds by where a token stands, and could prefer a copy to its original.
    if to_others.min() < NEAR:
        nearest[later_copies(x, 0 * scales)] = LEAST
    picks = [int(np.minimum(to_others, nearest).argmax())]

    diagonal[:] = PICKED
    while len(picks) < keep:
        picks.append(int(np.minimum(nearest, distances[picks[-1]], out=nearest).argmax()))
    return picks


def _distances(x: Array, scales: Array) -> Array:
    """Return 1 − cosine for the `[N, D]` tokens, as a matrix that is symmetric to the bit.

    `scales` are their inverse norms. A token whose scale is NaN is `FAR` from every other.
    """
    distances = np.empty((len(x), len(x)), x.dtype)
    width = min(max(len(x) // 4, STRIP), 4 * STRIP)
    for first in range(0, len(x), width):
        own = slice(first, first + width)
        strip = token_products(x[own], x[first:])
        strip *= scales[own, None] * scales[first:]
        np.fmin(np.maximum(np.subtract(1, strip, strip), LEAST, out=strip), FAR, strip)
        strip[:, :width] = np.minimum(strip[:, :width], strip[:, :width].T)
        distances[own, first:] = strip
        if len(below := strip[:, width:].T):  # PyTorch's threads share the slow, transposed copy.
            torch.from_numpy(distances[first + width :, own]).copy_(torch.from_numpy(below))
    return distances
