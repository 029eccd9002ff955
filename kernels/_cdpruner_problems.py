"""How a CDPruner call divides into independent problems, so that they can share launches.

A problem is an item of a batch or of a list, or with `split` half of one. Scratch is laid out by
token and by pick, so no problem needs an offset of its own into it.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensieve.kernels._primitives import cdiv


class Problems(NamedTuple):
    """All the problems of a call on `[B, N, D]` tokens. A list is one item of ΣNᵢ tokens."""

    total: int
    longest: int
    most_kept: int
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


def of_batch(items: int, n: int, keep: int, split: bool) -> Problems:
    parts = 1 + split
    return Problems(items * parts, cdiv(n, parts), cdiv(keep, parts), (None, n, keep, parts))


def of_list(
    lengths: Sequence[int], keeps: Sequence[int], split: bool, device: torch.device
) -> Problems:
    firsts, outs = accumulate(lengths, initial=0), accumulate(keeps, initial=0)
    rows = [row for row in zip(firsts, lengths, keeps, outs, strict=False) if row[2]]
    table = torch.tensor(rows, dtype=torch.int32, device="cpu").to(device, non_blocking=True)
    problems = of_batch(len(rows), max(row[1] for row in rows), max(keeps), split)
    return problems._replace(layout=(table, sum(lengths), 0, 1 + split))


@triton.jit
def locate(
    index: tl.tensor, table_ptr: tl.tensor | None, n: tl.tensor, keep: tl.tensor, parts: tl.tensor
) -> Problem:
    """A first half has ⌊n/2⌋ tokens and ⌊keep/2⌋ places, and the second half has the rest."""
    item, part = index // parts, index % parts
    if table_ptr is None:
        first, start, out = item * 0, item * n, item * keep
    else:
        row_ptr = table_ptr + item * 4
        first, n, keep = tl.load(row_ptr), tl.load(row_ptr + 1), tl.load(row_ptr + 2)
        item, start, out = item * 0, first, tl.load(row_ptr + 3)
    shift = part * (n // 2)
    return Problem(
        item.to(tl.int64),
        (first + shift).to(tl.int64),
        (start + shift).to(tl.int64),
        (n + part) // parts,
        (keep + part) // parts,
        out + part * (keep // 2),
        shift,
    )
