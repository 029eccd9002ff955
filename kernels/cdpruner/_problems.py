"""How a CDPruner call divides into independent problems, so that they can share launches.

A problem is an item of a batch or of a list, or with `split` half of one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensieve.kernels._primitives import Constant, cdiv

WIDTH_STEP = Constant(64)


class Problems(NamedTuple):
    """All the problems of a call on `[B, N, D]` tokens. A list is one item of ΣNᵢ tokens."""

    total: int
    longest: int
    entries: int
    """The sum of n·width: the selection remembers one entry per token and pick."""
    layout: tuple[Tensor | None, int, int, int]
    """The arguments of `locate`: a list's table, N, a batch's `keep`, and the parts of an item."""


class Problem(NamedTuple):
    """One problem, as a program sees it."""

    item: tl.tensor
    first: tl.tensor
    """Its first token, within the item."""
    start: tl.tensor
    """The same token, counted through the whole call."""
    n: tl.tensor
    keep: tl.tensor
    out: tl.tensor
    """Its first pick, counted through the whole call."""
    shift: tl.tensor
    """From its own token numbers to the caller's."""
    width: tl.tensor
    """Room for its picks, a multiple of `WIDTH_STEP`. An item's two halves have the same."""
    entry: tl.tensor
    """The first of its n·width entries, counted through the whole call."""


def of_batch(items: int, n: int, keep: int, split: bool) -> Problems:
    parts = 2 if split else 1
    entries = items * n * _steps(keep, parts) * WIDTH_STEP.value
    return Problems(items * parts, cdiv(n, parts), entries, (None, n, keep, parts))


def of_list(
    lengths: Sequence[int], keeps: Sequence[int], split: bool, device: torch.device
) -> Problems:
    """The table has a row for each item that keeps anything."""
    parts, rows = 2 if split else 1, []
    first = out = steps = 0
    for n, keep in zip(lengths, keeps, strict=True):
        if keep:
            rows.append((first, n, keep, out, steps))
        first, out, steps = first + n, out + keep, steps + n * _steps(keep, parts)
    table = torch.tensor(rows, dtype=torch.int32, device="cpu").to(device, non_blocking=True)
    longest = cdiv(max(row[1] for row in rows), parts)
    return Problems(len(rows) * parts, longest, steps * WIDTH_STEP.value, (table, first, 0, parts))


def _steps(keep: int, parts: int) -> int:
    return cdiv(keep, parts * WIDTH_STEP.value)


@triton.jit
def locate(
    index: tl.tensor, table_ptr: tl.tensor | None, n: tl.tensor, keep: tl.tensor, parts: tl.tensor
) -> Problem:
    """A first half has ⌊n/2⌋ tokens and ⌊keep/2⌋ places, and the second half has the rest."""
    item, part = index // parts, index % parts
    if table_ptr is None:
        first, start, out = item * 0, item * n, item * keep
        steps = start.to(tl.int64) * tl.cdiv(keep, parts * WIDTH_STEP)
    else:
        row_ptr = table_ptr + item * 5
        first, n, keep = tl.load(row_ptr), tl.load(row_ptr + 1), tl.load(row_ptr + 2)
        item, start, out = item * 0, first, tl.load(row_ptr + 3)
        steps = tl.load(row_ptr + 4).to(tl.int64)
    width = tl.cdiv(keep, parts * WIDTH_STEP) * WIDTH_STEP
    shift = part * (n // 2)
    return Problem(
        item.to(tl.int64),
        (first + shift).to(tl.int64),
        (start + shift).to(tl.int64),
        (n + part) // parts,
        (keep + part) // parts,
        out + part * (keep // 2),
        shift,
        width,
        steps * WIDTH_STEP + shift.to(tl.int64) * width,
    )
