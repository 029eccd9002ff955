"""Top-k and top-p without a sort. Both come down to finding the lowest logit that stays.

That is the largest logit for which the classes at or above it weigh more than a target. For top-k
each class weighs 1, and for top-p it weighs its probability. The kernel bisects a *bracket*, a
range of logits that holds the answer. After each split, the bracket's new end moves to the nearest
logit that occurs, so ties and gaps cost no rounds. The first rounds read the whole row. Once few
logits are left in the bracket they are copied out, and the other rounds run in registers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensieve.autotune import Config, Gpu, tunable
from tokensieve.kernels._keys import compact
from tokensieve.kernels._logits import LOWEST_FLOAT32
from tokensieve.kernels._primitives import INFINITY, is_finite
from tokensieve.kernels._settings import Setting, value_of
from tokensieve.kernels.text_diffusion._source import (
    Source,
    is_closed,
    load_block,
    own_index,
    own_sharpness,
)
from tokensieve.kernels.text_diffusion._sums import Sums, chunking, load_chunks, load_tops, weigh


class Floors(NamedTuple):
    """`[B, L]` each."""

    lowest: Tensor
    """The lowest logit that stays."""
    counts: Tensor
    """At most this many classes stay."""


class Bracket(NamedTuple):
    """The answer is in [`low`, `high`]. If all classes weigh too little, `low` never moves."""

    low: tl.tensor
    high: tl.tensor
    from_low: tl.tensor
    """At most this many classes are at `low` or above."""
    above: tl.tensor
    weight_above: tl.tensor
    """The count and the weight of those above `high`."""


class Split(NamedTuple):
    """The count and weight of the classes from a pivot up, and the logits on either side of it."""

    count: tl.tensor
    weight: tl.tensor
    up: tl.tensor
    down: tl.tensor


@tunable("text_diffusion.cut", "BLOCK num_warps", "num_warps")
def cut_config(gpu: Gpu, dtype: torch.dtype, vocabulary: int) -> Config:
    block = min(max(vocabulary, 64), 4096)
    return {"BLOCK": block, "num_warps": max(block // 256, 1)}


def cut(
    gpu: Gpu,
    source: Source,
    temperatures: Setting,
    sums: Sums,
    earlier: Floors | None,
    limit: float,
    by_mass: bool,
    always: bool,
) -> Floors:
    """`limit` is p if `by_mass`, and otherwise k. `sums` are over what an `earlier` cut left.

    Unless `always` is true, a row that has its own temperature of 0 keeps all of its classes.
    """
    rows, positions, vocabulary = source.c.shape
    config = cut_config(gpu, source.c.dtype, vocabulary)
    lowest = sums.tops.new_empty((rows, positions))
    floors = Floors(lowest, torch.empty_like(lowest, dtype=torch.int32))
    _cut_kernel[positions, rows](
        source, temperatures, sums, *(earlier or (None, None)), float(limit), floors,
        lowest.new_empty((rows, positions, config["BLOCK"])),
        BY_MASS=by_mass, EVERY_ROW=always or temperatures.vector is None,
        **chunking(source), **config, enable_fp_fusion=True,
    )  # fmt: skip
    return floors


@triton.jit
def _middle(bracket: Bracket) -> tl.tensor:
    """A pivot in (`low`, `high`], so that each round leaves a logit out."""
    middle = bracket.low * 0.5 + bracket.high * 0.5
    return tl.where((middle > bracket.low) & (middle < bracket.high), middle, bracket.high)


@triton.jit
def _lanes(x: tl.tensor, weights: tl.tensor, pivot: tl.tensor) -> Split:
    over = x >= pivot
    up, down = tl.where(over, x, INFINITY), tl.where(over, -INFINITY, x)
    return Split(over.to(tl.int32), tl.where(over, weights, 0), up, down)


@triton.jit
def _narrow(
    bracket: Bracket, lanes: Split, count: tl.tensor, weight: tl.tensor, target: tl.tensor
) -> Bracket:
    """`count` and `weight` are of classes above the pivot that the lanes do not hold."""
    count, weight = tl.sum(lanes.count, 0) + count, tl.sum(lanes.weight, 0).to(tl.int64) + weight
    enough = weight > target
    nearest = tl.max(tl.where(enough, -lanes.up, lanes.down), 0)
    return Bracket(
        tl.where(enough, -nearest, bracket.low),
        tl.where(enough, bracket.high, nearest),
        tl.where(enough, count, bracket.from_low),
        tl.where(enough, bracket.above, count),
        tl.where(enough, bracket.weight_above, weight),
    )


@triton.jit
def _weights(
    x: tl.tensor, top: tl.tensor, sharpness: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tensor:
    return weigh(1.0, x, top, sharpness) if BY_MASS else tl.full(x.shape, 1, tl.int32)


@triton.jit
def _cut_kernel(
    source: Source,
    temperatures: Setting,
    sums: Sums,
    earlier_lowest_ptr: tl.tensor | None,
    earlier_counts_ptr: tl.tensor | None,
    limit: tl.tensor,
    floors: Floors,
    spare_ptr: tl.tensor,
    BY_MASS: tl.constexpr,
    EVERY_ROW: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program owns an open position. Weights are integers, so no config changes its cut."""
    if is_closed(source):
        return
    low, count = tl.full((), LOWEST_FLOAT32, tl.float32), tl.full((), V, tl.int32)
    if earlier_lowest_ptr is not None:
        low = tl.load(earlier_lowest_ptr + own_index())
        count = tl.load(earlier_counts_ptr + own_index())
    tops = load_tops(sums, V, CHUNK, CHUNKS)
    top, sharpness = tl.max(tops, 0), own_sharpness(temperatures)

    if is_finite(top) and (EVERY_ROW or value_of(temperatures, tl.program_id(1)) > 0):
        if BY_MASS:
            masses = load_chunks(sums.masses, 0.0, V, CHUNK, CHUNKS)
            total = tl.sum(weigh(masses, tops, top, sharpness), 0)
            target = (total.to(tl.float64) * limit).to(tl.int64)
        else:
            target = tl.cast(limit, tl.int64) - 1
        bracket = Bracket(low, top, count, tl.full((), 0, tl.int32), tl.full((), 0, tl.int64))
        guess = tl.min(tl.where(tops > -INFINITY, tops, INFINITY), 0)  # Few classes beat it.

        if V > BLOCK:  # Also, Triton 3.6 crashes on a loop of one block within a `while`.
            while (bracket.low < bracket.high) & (bracket.from_low - bracket.above > BLOCK):
                fresh = (guess > bracket.low) & (guess <= bracket.high)
                pivot = tl.where(fresh, guess, _middle(bracket))
                lanes = _split_row(source, top, sharpness, pivot, BY_MASS, V, BLOCK)
                bracket = _narrow(bracket, lanes, 0, 0, target)

        if bracket.low < bracket.high:
            x = _copy_bracket(source, bracket, spare_ptr + own_index() * BLOCK, V, BLOCK)
            weights = _weights(x, top, sharpness, BY_MASS)
            above, weight_above = bracket.above, bracket.weight_above
            while bracket.low < bracket.high:
                lanes = _lanes(x, weights, _middle(bracket))
                bracket = _narrow(bracket, lanes, above, weight_above, target)
        low, count = bracket.low, bracket.from_low

    tl.store(floors.lowest + own_index(), low)
    tl.store(floors.counts + own_index(), count)


@triton.jit
def _split_row(
    source: Source,
    top: tl.tensor,
    sharpness: tl.tensor,
    pivot: tl.tensor,
    BY_MASS: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Split:
    nothing = tl.full((BLOCK,), -INFINITY, tl.float32)
    count, weight, up, down = _lanes(nothing, _weights(nothing, top, sharpness, BY_MASS), pivot)
    for start in tl.range(0, V, BLOCK, num_stages=3):
        x = load_block(source, None, start, V, BLOCK)
        lanes = _lanes(x, _weights(x, top, sharpness, BY_MASS), pivot)
        count, weight = count + lanes.count, weight + lanes.weight
        up, down = tl.minimum(up, lanes.up), tl.maximum(down, lanes.down)
    return Split(count, weight, up, down)


@triton.jit
def _copy_bracket(
    source: Source, bracket: Bracket, spare_ptr: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The logits within a bracket of at most `BLOCK`, padded with −inf."""
    copied = tl.full((), 0, tl.int32)
    for start in tl.range(0, V, BLOCK, num_stages=3):
        x = load_block(source, None, start, V, BLOCK)
        copied += compact(spare_ptr + copied, x, (x >= bracket.low) & (x <= bracket.high))
    tl.debug_barrier()
    lane = tl.arange(0, BLOCK)
    return tl.load(spare_ptr + lane, lane < copied, -INFINITY)
