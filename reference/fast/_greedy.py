"""Greedy MAP inference in a DPP, a pick at a time and in blocks. Both give the same picks.

Picking j replaces L with its Schur complement L − L[:, j]·L[j, :] / Lⱼⱼ. Only the diagonal (the
*gains*) and row j of that are ever needed, and row j follows from the rows of the earlier picks.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from tokensieve.reference.cdpruner import SPENT

MOST_BATCHED = 256
"""Up to this many tokens, blocks save less than a loop over the whole batch does."""


class Kernel(NamedTuple):
    """Lᵢⱼ = Kᵢⱼ·exp(−(hᵢ + hⱼ) / 2) over N tokens.

    Such a scaling commutes with Schur complements. So the steps run on K, the *handicap* h only
    ranks the gains, and no exponential can overflow or vanish.
    """

    entries: Callable[[Tensor | None, bool], Tensor]
    """`entries(tokens, square)` is those rows of K, or only their square block. None means all."""
    diagonal: Tensor
    """`[N]`, K's own. NaN marks a token that comes last of all."""
    handicap: Tensor
    """`[N]` float64."""
    group: Tensor
    """`[N]` int64. Tokens of one group are known to be exact copies."""


def greedy(kernels: Iterable[Kernel], keep: int) -> Tensor:
    """The CPU path for kernels of one size: `[B, keep]` picks, in order."""
    kernels = iter(kernels)  # Each holds a copy of its tokens, so take one at a time.
    first = next(kernels)
    n = len(first.diagonal)
    if n <= MOST_BATCHED:
        return batched(chain([first], kernels), keep)
    candidates = min(max(n // 24, 64), 192)  # More of them give fewer rounds, at a square's cost.
    return torch.stack([blocked(kernel, keep, candidates) for kernel in chain([first], kernels)])


def batched(kernels: Iterable[Kernel], keep: int) -> Tensor:
    """One pick at a time, in all of some kernels of one size."""
    whole = [(k.entries(None, True), k.diagonal, k.handicap, k.group) for k in kernels]
    matrix, diagonal, handicap, group = (torch.stack(field) for field in zip(*whole, strict=True))
    batch, n = diagonal.shape

    gains, floor = diagonal, SPENT * diagonal
    place = torch.full_like(gains, keep, dtype=torch.int64)
    rows, pivots = matrix.new_zeros(batch, keep, n), matrix.new_ones(batch, keep, 1)
    for step in range(keep):
        score, j = rank(gains, floor, handicap).max(1, keepdim=True)
        place = torch.where(score > -torch.inf, place.scatter(1, j, step), place)
        pivot, earlier = gains.gather(1, j), rows[:, :step]
        shares = earlier.gather(2, j[:, None].expand(batch, step, 1)) / pivots[:, :step]
        row = matrix.gather(1, j[:, None].expand(batch, 1, n))[:, 0] - (shares * earlier).sum(1)
        rows[:, step], pivots[:, step] = row, pivot
        gains = torch.where(score > -torch.inf, gains - row * (row / pivot), 0).scatter(1, j, 0)
    return _fill(place, diagonal, handicap, group)[:, :keep]


def blocked(kernel: Kernel, keep: int, candidates: int) -> Tensor:
    """`batched`'s `[keep]` picks, many to a round. `docs/cdpruner.md` proves them equal."""
    gains, floor = kernel.diagonal.clone(), SPENT * kernel.diagonal
    place = torch.full_like(gains, keep, dtype=torch.int64)
    rows, pivots = gains.new_empty(keep, len(gains)), gains.new_empty(keep, 1)
    done = 0
    while done < keep:
        scores = rank(gains, floor, kernel.handicap)
        ranking = scores.argsort(descending=True, stable=True)
        at, outsiders = ranking[:candidates].sort().values, ranking[candidates:][:1].tolist()
        bound = (float(scores[outsiders[0]]), -outsiders[0]) if outsiders else (-torch.inf, 0)

        earlier = rows[:done].index_select(1, at)
        shares = (earlier / pivots[:done]).T
        schur = kernel.entries(at, True) - shares @ earlier
        chosen, new_pivots, transform = _certified_steps(
            schur, at.tolist(), gains[at], floor[at], kernel.handicap[at], bound, keep - done
        )
        if not chosen:
            break

        picks, end = at[chosen], done + len(chosen)
        place[picks] = torch.arange(done, end, device=place.device)
        if end < keep:
            new_rows = transform @ (kernel.entries(picks, False) - shares[chosen] @ rows[:done])
            rows[done:end], pivots[done:end] = new_rows, new_pivots
            gains -= (new_rows * (new_rows / new_pivots)).sum(0)
            gains[picks] = 0
        done = end
    return _fill(place, kernel.diagonal, kernel.handicap, kernel.group)[:keep]


def rank(gains: Tensor, floor: Tensor, handicap: Tensor) -> Tensor:
    """The logarithm of each gain of L, or −∞ for a token that is spent, picked or NaN."""
    return torch.where(gains > floor, gains.double().log() - handicap, -torch.inf)


def _certified_steps(
    schur: Tensor,
    block: list[int],
    gains: Tensor,
    floor: Tensor,
    handicap: Tensor,
    bound: tuple[float, int],
    most: int,
) -> tuple[list[int], Tensor, Tensor]:
    """Greedy steps among the candidates `block`, while each pick's (score, −index) beats `bound`.

    Returns the picks' places in the block, their pivots, and W. The row operations also act on an
    identity matrix, which becomes W: it turns the picks' rows at the round's start into their
    rows at the moment that each is picked.
    """
    size = len(block)
    augmented = torch.cat([schur, torch.eye(size, dtype=schur.dtype, device=schur.device)], 1)
    chosen: list[int] = []
    rows = [augmented[:0]]
    while len(chosen) < min(size, most):
        best, at = rank(gains, floor, handicap).max(0)
        score, j = float(best), int(at)
        if score == -torch.inf or (chosen and (score, -block[j]) < bound):
            break
        row = augmented[j : j + 1].clone()
        row[0, j] = pivot = float(gains[j])
        shares = row[0, :size] / pivot
        augmented.addr_(shares, row[0], alpha=-1)
        gains.addcmul_(shares, row[0, :size], value=-1)
        gains[j] = 0
        chosen.append(j)
        rows.append(row)
    schur_rows, transform = torch.cat(rows).split(size, 1)
    return chosen, schur_rows[:, chosen].diagonal()[:, None], transform[:, chosen]


def _fill(place: Tensor, diagonal: Tensor, handicap: Tensor, group: Tensor) -> Tensor:
    """All tokens: the picks by their `place`, and then the others by L's diagonal.

    Copies tie, but a CPU's products round by where a token stands and may prefer a later one.
    So each group's places go to its members in the order of their indices.
    """
    radix = place.shape[-1] + 1
    places_by_group = (group * radix + place).sort().values % radix
    place = place.scatter(-1, group.argsort(stable=True), places_by_group)
    size = (diagonal.double().log() - handicap).clamp(min=-1e300).nan_to_num(-torch.inf)
    by_size = size.argsort(descending=True, stable=True)
    return by_size.gather(-1, place.gather(-1, by_size).argsort(stable=True))
