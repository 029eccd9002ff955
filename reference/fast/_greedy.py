"""Greedy MAP inference in a DPP for a CPU.

Picking j replaces L with its Schur complement L − L[:, j]·L[j, :] / Lⱼⱼ. Only the diagonal (the
*gains*) and row j of that are ever needed, and row j follows from the rows of the earlier picks.

Two guesses save time on a large problem, and a wrong one costs only time:

- When a pick needs its row, the same matrix product computes those of the next likely picks.
- The last picks, which cost the most, are first tried among the tokens that still have a chance.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokensieve.reference.cdpruner import SPENT
from tokensieve.reference.fast._cosines import Array, product

Tokens = Array | slice
ALL = slice(None)
LARGE = 2**17
"""From this product of the tokens and the picks, the last picks are tried among fewer tokens."""


class Kernel(NamedTuple):
    """Lᵢⱼ = Kᵢⱼ·exp(−(hᵢ + hⱼ) / 2) over N tokens.

    Such a scaling commutes with Schur complements. So the steps run on K, the *handicap* h only
    ranks the gains, and no exponential can overflow or vanish.
    """

    entries: Callable[[Tokens, Tokens], Array]
    """`entries(rows, columns)` is that block of K."""
    diagonal: Array
    """`[N]`, K's own. NaN marks a token that comes last of all."""
    handicap: Array | None
    """`[N]` float64, or None if it is 0."""
    copies: list[int]
    """The tokens that are exact copies of an earlier token."""
    batch: int
    """How many rows to compute at a time. With N or more, all of K is computed at the start."""


class Factor(NamedTuple):
    """What the steps update in place."""

    gains: Array
    """`[N]`. That of a token which can no longer be picked is −inf."""
    rows: Array
    """`[keep, N]`, each pick's row of the Schur complement at the step that picked it."""
    pivots: Array
    """`[keep]`, each pick's gain at that step."""
    spare: Array
    """Room for the rows that are computed ahead."""


def greedy(kernel: Kernel, keep: int) -> list[int]:
    """Return `keep` picks, in order. The caller must have NumPy's warnings off."""
    factor = _empty_factor(kernel, kernel.diagonal.copy(), keep, 0)
    # A copy is spent once its original is picked. Before that, rounding could let it win their tie.
    factor.gains[kernel.copies] = -np.inf
    first = keep - keep // 3 if factor.rows.size >= LARGE and kernel.handicap is None else keep
    picks = _steps(kernel, factor, 0, first)
    if len(picks) == first < keep:
        picks += _last_picks(kernel, factor, first) or _steps(kernel, factor, first, keep)
    return picks if len(picks) == keep else picks + _fill(kernel, picks)[: keep - len(picks)]


def _empty_factor(kernel: Kernel, gains: Array, keep: int, done: int) -> Factor:
    """Make one allocation for all rows, since the pages of many would be mapped anew in each call.

    The rows start at a cache line, which those of a NumPy array need not do.
    """
    n = len(gains)
    size = n * (keep if kernel.batch >= n else keep + 3 * (keep - done) + 2)
    flat = np.empty(size + 16, gains.dtype)
    memory = flat[-flat.ctypes.data % 64 // flat.itemsize :][:size].reshape(-1, n)
    return Factor(gains, memory[:keep], np.empty(keep, gains.dtype), memory[keep:])


def _steps(kernel: Kernel, factor: Factor, start: int, stop: int) -> list[int]:
    """Return the picks of the steps from `start` to `stop`, or fewer if all tokens are spent."""
    gains, rows, pivots, spare = factor
    floor, handicap, picks = SPENT * kernel.diagonal, kernel.handicap, []
    drop, wasteful = np.empty_like(gains), False
    whole = kernel.entries(ALL, ALL) if kernel.batch >= len(gains) else None
    ahead: dict[int, tuple[Array, int]] = {}  # A token's row, and the step that computed it.
    # NumPy multiplies a vector by a matrix of this size on the calling thread.
    multiply: Callable[..., Array] = np.ndarray.dot if rows.size <= 400_000 else product

    for step in range(start, stop):
        j = int((gains if handicap is None else _scores(gains, handicap)).argmax())
        if not (pivot := gains[j]) > floor[j]:  # Spent tokens leave only once one would win.
            gains[~(gains > floor)] = -np.inf
            j = int(_scores(gains, handicap).argmax())
            if (pivot := gains[j]) == -np.inf:
                break
        picks.append(j)
        pivots[step] = pivot
        if step == len(rows) - 1:
            break

        if whole is None and j not in ahead:
            if len(spare) < (count := min(kernel.batch, stop - step + 2)):
                ahead, spare = {}, factor.spare
            wasteful |= len(ahead) > step - start + 4 * kernel.batch
            at = _likely(kernel, factor, step, j, count, list(ahead), wasteful)
            new, spare = spare[: len(at)], spare[len(at) :]
            explained = product(_shares(factor, step, at), rows[:step], new)
            np.subtract(kernel.entries(at, ALL), explained, new)
            ahead |= {token: (row, step) for token, row in zip(at.tolist(), new, strict=True)}
        stale, since = ahead.pop(j) if whole is None else (whole[j], 0)
        recent, row = rows[since:step], rows[step]
        np.subtract(stale, multiply(recent[:, j] / pivots[since:step], recent, row), row)
        gains -= np.multiply(np.divide(row, pivot, drop), row, drop)
        gains[j] = -np.inf
    return picks


def _scores(gains: Array, handicap: Array | None) -> Array:
    """Return values in the order of L's gains. A gain that is not positive comes last."""
    if handicap is None:
        return gains
    return np.where(gains > 0, np.log(gains, dtype=np.float64) - handicap, -np.inf)


def _likely(
    kernel: Kernel,
    factor: Factor,
    step: int,
    pick: int,
    count: int,
    unused: list[int],
    wasteful: bool,
) -> Array:
    """Choose up to `count` tokens: `pick`, and the best of those that have no `unused` row."""
    gains, order = factor.gains, -_scores(factor.gains, kernel.handicap)
    order[pick] = -np.inf
    if not wasteful:
        order[unused] = np.inf
        return order.argpartition(count)[:count]

    # Most guesses have been wrong, as they are among near copies. So look at more tokens, and leave
    # out each that one better token would mostly explain.
    at = order.argsort()[: 3 * count]
    block = kernel.entries(at, at) - product(_shares(factor, step, at), factor.rows[:step, at])
    explained = np.triu(block / gains[at, None] * block, 1).max(0)
    likely: Array = at[~(explained > gains[at] / 2) & ~np.isin(at, unused)]
    return likely[:count]


def _shares(factor: Factor, step: int, tokens: Array) -> Array:
    """Return the multiples of the earlier picks' rows to subtract from the tokens' rows of K."""
    return (factor.rows[:step].take(tokens, 1) / factor.pivots[:step, None]).T


def _last_picks(kernel: Kernel, factor: Factor, done: int) -> list[int]:
    """Return the picks after the first `done`, or none if they cannot be found among few tokens.

    The bar is a little below where the best gain will end if it keeps falling at its recent rate.
    Gains only fall, so picks that stay above the bar beat all the tokens that are left out.
    """
    keep, best = len(factor.rows), np.fmax.reduce(factor.gains)
    bar = 0.97 * best * (best / factor.pivots[done - (keep - done) // 2]) ** 2
    among = np.flatnonzero(factor.gains > bar)
    if not keep - done <= len(among) <= len(factor.gains) * 2 // 3:
        return []

    def entries(rows: Tokens, columns: Tokens) -> Array:
        return kernel.entries(among[rows], among[columns])

    batch = max(kernel.batch, 48) if kernel.batch < len(factor.gains) else 48
    smaller = Kernel(entries, kernel.diagonal[among], None, [], batch)
    part = _empty_factor(smaller, factor.gains[among], keep, done)
    factor.rows[:done].take(among, 1, part.rows[:done], "clip")  # Other modes write to a buffer.
    part.pivots[:done] = factor.pivots[:done]
    picks: list[int] = among[_steps(smaller, part, done, keep)].tolist()
    return picks if done + len(picks) == keep and part.pivots[-1] > bar else []


def _fill(kernel: Kernel, picks: list[int]) -> list[int]:
    """Return the tokens that were not picked, by L's diagonal and then by index."""
    sizes = np.log(kernel.diagonal, dtype=np.float64)
    if kernel.handicap is not None:
        sizes -= kernel.handicap
    order = np.argsort(-sizes, kind="stable")  # NaN comes last.
    others: list[int] = order[~np.isin(order, picks)].tolist()
    return others
