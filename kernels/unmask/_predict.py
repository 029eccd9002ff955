"""The unmask step's first launch, which gives each masked cell a token and a confidence.

The *candidates* are all classes but the mask. The mask class is needed only in the softmax's
denominator, so OmniVoice's 1,025 classes fit a block of 1,024.

Sampling uses an exponential race. Each class has the *odds* exp(x / τ) / E, where x is its logit
and E is exponential noise. The class with the largest odds wins, and it is the same class that the
Gumbel-max trick gives. If k or more classes have a higher logit than the winner, then the top k are
all among them, so the race is repeated between those classes with the same noise. The first winner
that lies in the top k is exactly the token that top-k sampling gives, and nothing is sorted.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensieve.autotune import Config, Gpu, tunable
from tokensieve.kernels._logits import (
    LOG2_E,
    LOWEST_FLOAT32,
    Cell,
    exact_sum,
    first_at,
    guide,
    load_pair,
)
from tokensieve.kernels._primitives import INFINITY, Constant, is_finite
from tokensieve.kernels._settings import Setting, factor_of, inverse_of, inverted, setting, value_of
from tokensieve.kernels._vectors import entry, with_stride
from tokensieve.kernels.unmask._branch import BranchLogits, first_class
from tokensieve.kernels.unmask._noise import (
    Noise,
    Philox,
    class_uniforms,
    philox_of,
    quick_exponential,
)

HALF_LOG2_E = Constant(LOG2_E.value / 2)


class Tally(NamedTuple):
    """The running state of one cell, after some of its blocks of classes have been read."""

    c_max: tl.tensor
    u_max: tl.tensor
    """Each branch's maximum is subtracted first, so that a large offset costs no precision."""
    best: tl.tensor
    token: tl.tensor
    """The class of the best candidate, whose guided logit is `best`."""
    total: tl.tensor
    """The sum of exp(x − best) over the candidates."""
    odds: tl.tensor
    winner: tl.tensor
    """The class that leads the race, whose odds are `odds`."""


class Race(NamedTuple):
    """One cell's noise, which is the supplied uniforms if there are any, and otherwise Philox's."""

    uniforms_ptr: tl.tensor | None
    philox: Philox
    sharpness: tl.tensor
    """The inverse temperature, scaled to log₂(e) / 2τ.

    The race compares the square roots of the odds, which can be computed without a division.
    """


# A config must not depend on the batch size, because the block size affects a cell's rounding.
@tunable("unmask.greedy", "num_warps")
def greedy_config(gpu: Gpu, dtype: torch.dtype, candidates: int) -> Config:
    block = min(max(candidates, 32), 8192)
    return {"BLOCK": block, "num_warps": max(block // 1024, 1)}


@tunable("unmask.sampled", "num_warps")
def sampled_config(gpu: Gpu, dtype: torch.dtype, candidates: int) -> Config:
    if candidates > 8192:
        return {"BLOCK": 2048, "num_warps": 8}
    return {"BLOCK": max(candidates, 32), "num_warps": max(candidates // 512, 1)}


def predict(
    gpu: Gpu,
    c: BranchLogits,
    u: BranchLogits,
    shape: torch.Size,
    mask_id: int,
    guidance_scale: float | Tensor,
    temperature: float | Tensor,
    top_k: int,
    noise: Noise,
    step: int = 0,
    tokens: Tensor | None = None,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return tokens and confidence of `shape`.

    If the canvas `tokens` is given, only the entries for its masked cells are written. A tensor of
    temperatures takes two launches, so that each row runs with the config that it has alone.
    """
    logits = c.logits
    assert logits is not None
    c_frames, vocabulary = logits.shape[2:]
    candidates = vocabulary - 1 if mask_id == vocabulary - 1 else vocabulary
    predicted = logits.new_empty(shape, dtype=torch.int64)
    confidence = logits.new_empty(shape, dtype=torch.float32)
    for sample in (False, True) if isinstance(temperature, Tensor) else (temperature > 0,):
        _predict_kernel[shape[2], shape[1], shape[0]](
            c, c_frames, u, 0 if u.logits is None else u.logits.shape[2], setting(guidance_scale),
            tokens, *((0, 0, 0) if tokens is None else tokens.stride()), *with_stride(lengths),
            noise, step, inverted(temperature, HALF_LOG2_E.value), top_k, predicted, confidence,
            V=vocabulary, MASK_ID=mask_id, END=candidates, SAMPLE=sample,
            **(sampled_config if sample else greedy_config)(gpu, logits.dtype, candidates),
            enable_fp_fusion=True,
        )  # fmt: skip
    return predicted, confidence


@triton.jit
def _logit(cell: Cell, c_max: tl.tensor, u_max: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return one class's guided logit, with exactly the bits that it has as part of a block."""
    c, u = load_pair(cell, index)
    return guide(cell, c - c_max, u - u_max)


@triton.jit
def _odds(
    race: Race, x: tl.tensor, start: tl.tensor, inside: tl.tensor | None, BLOCK: tl.constexpr
) -> tl.tensor:
    """Return the square roots of a block's odds, for logits `x` that are relative to the best.

    The best class's odds are never 0, so a class with a logit of −inf cannot win.
    """
    if race.uniforms_ptr is None:
        uniforms = class_uniforms(race.philox, start, BLOCK)
    else:
        at = race.uniforms_ptr + start + tl.arange(0, BLOCK)
        uniforms = tl.load(at) if inside is None else tl.load(at, inside, 0.0)
    return tl.exp2(x * race.sharpness) * tl.rsqrt(quick_exponential(uniforms))


@triton.jit
def _overtake(
    lead: tl.tensor, leader: tl.tensor, values: tl.tensor, classes: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Update a running maximum and its class with a later block. Ties go to the lowest class."""
    top = tl.max(values, 0)
    return tl.maximum(top, lead), tl.where(top > lead, first_at(values, top, classes), leader)


@triton.jit
def _absorb(
    tally: Tally,
    cell: Cell,
    race: Race,
    start: tl.tensor,
    inside: tl.tensor | None,
    MASK_ID: tl.constexpr,
    SAMPLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[Tally, tl.tensor, tl.tensor]:
    """Add one block to the tally. Return the new tally, and the block's guided logits and odds."""
    classes = tl.arange(0, BLOCK) + start
    c, u = load_pair(cell, classes, inside)
    c_max, u_max = tl.maximum(tally.c_max, tl.max(c, 0)), tl.maximum(tally.u_max, tl.max(u, 0))
    x = guide(cell, c - c_max, u - u_max)
    x = tl.where(classes == MASK_ID, -INFINITY, x)

    held = _logit(cell, c_max, u_max, tally.token)  # Recomputed, so equal logits still tie.
    top = tl.maximum(tl.max(x, 0), LOWEST_FLOAT32)  # If no class is allowed, the largest is −inf.
    best, token = _overtake(held, tally.token, x, classes)
    level = tl.maximum(best, LOWEST_FLOAT32)
    mass = exact_sum(tl.exp2((x - top) * LOG2_E))
    total = tl.fma(tally.total, tl.exp(held - level), mass * tl.exp(top - level))

    odds, lead, winner = x, tally.odds, token
    if SAMPLE:
        odds = _odds(race, x - level, start, inside, BLOCK)
        lead *= tl.exp2((held - level) * race.sharpness)
        lead, winner = _overtake(lead, tally.winner, odds, classes)
    return Tally(c_max, u_max, best, token, total, lead, winner), x, odds


@triton.jit
def _ahead_of(index: tl.tensor, bar: tl.tensor, x: tl.tensor, classes: tl.tensor) -> tl.tensor:
    """Mark the classes that rank ahead of class `index`, whose guided logit is `bar`."""
    return (x > bar) | ((x == bar) & (classes < index))


@triton.jit
def _winner_of_top_k(
    tally: Tally,
    cell: Cell,
    race: Race,
    top_k: tl.tensor,
    last_x: tl.tensor,
    last_odds: tl.tensor,
    LAST: tl.constexpr,
    MASK_ID: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Repeat the race until its winner lies in the top k, and return that winner.

    Each round counts the classes ahead of the winner, and also races them in case there are k or
    more. A class with probability p has fewer than 1 / p classes ahead of it, so a likely winner
    needs no round. The last block is still in registers, and any earlier ones are read again.
    """
    winner = tally.winner
    bar = _logit(cell, tally.c_max, tally.u_max, winner)
    doubt = tl.exp(bar - tally.best) * top_k < tally.total * 1.01
    while doubt:
        count, lead, leader = tl.full((), 0, tl.int32), tl.full((), 0, tl.float32), tally.token
        for start in range(0, LAST, BLOCK):
            classes = tl.arange(0, BLOCK) + start
            c, u = load_pair(cell, classes)
            x = guide(cell, c - tally.c_max, u - tally.u_max)
            x = tl.where(classes == MASK_ID, -INFINITY, x)
            ahead = _ahead_of(winner, bar, x, classes)
            odds = _odds(race, x - tally.best, start, None, BLOCK)
            count += tl.sum(ahead.to(tl.int32), 0)
            lead, leader = _overtake(lead, leader, tl.where(ahead, odds, 0.0), classes)
        classes = tl.arange(0, BLOCK) + LAST
        ahead = _ahead_of(winner, bar, last_x, classes)
        doubt = count + tl.sum(ahead.to(tl.int32), 0) >= top_k
        if doubt:
            _, winner = _overtake(lead, leader, tl.where(ahead, last_odds, 0.0), classes)
            bar = _logit(cell, tally.c_max, tally.u_max, winner)
    return winner


@triton.jit
def _confidence(tally: Tally, mask_logit: tl.tensor) -> tl.tensor:
    """Return the best candidate's log-probability, or −inf if it is not finite.

    The mask class counts in the softmax's denominator.
    """
    gap = mask_logit - tally.best
    excess = tl.maximum(gap, 0.0)
    confidence = -excess - tl.log(tally.total * tl.exp(-excess) + tl.exp(gap - excess))
    sound = is_finite(tally.c_max) & is_finite(tally.u_max) & is_finite(tally.best)
    return tl.where(sound & is_finite(confidence), confidence, -INFINITY)


@triton.jit(
    do_not_specialize=[
        "c_frames", "u_frames", "tokens_ptr", "row_stride", "codebook_stride", "frame_stride",
        "lengths_ptr", "lengths_stride", "step", "top_k",
    ]
)  # fmt: skip
def _predict_kernel(
    c: BranchLogits,
    c_frames: tl.tensor,
    u: BranchLogits,
    u_frames: tl.tensor,
    scales: Setting,
    tokens_ptr: tl.tensor | None,
    row_stride: tl.tensor,
    codebook_stride: tl.tensor,
    frame_stride: tl.tensor,
    lengths_ptr: tl.tensor | None,
    lengths_stride: tl.tensor,
    noise: Noise,
    step: tl.tensor,
    temperatures: Setting,
    top_k: tl.tensor,
    predicted_ptr: tl.tensor,
    confidence_ptr: tl.tensor,
    V: tl.constexpr,
    MASK_ID: tl.constexpr,
    END: tl.constexpr,
    SAMPLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program owns a cell, and skips it unless it is masked. Candidates lie below `END`.

    The result depends only on that cell's logits and noise, because maxima and integer sums come
    out the same in any order.
    """
    frame, codebook, row = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    if temperatures.vector is not None and (value_of(temperatures, row) > 0) != SAMPLE:
        return  # The other launch owns this row.
    frames, guidance = tl.num_programs(0), factor_of(scales, row)
    index = (row * tl.num_programs(1) + codebook) * frames + frame
    cell = Cell(
        first_class(c, c_frames, row, codebook, frame),
        c.class_stride,
        None if u.logits is None else first_class(u, u_frames, row, codebook, frame),
        u.class_stride,
        guidance,
        None if scales.vector is None else guidance != 0,
    )
    race = Race(
        None if noise.uniforms is None else noise.uniforms + index * V,
        philox_of(noise, step, row, codebook, frame),
        inverse_of(temperatures, row, HALF_LOG2_E),
    )
    if tokens_ptr is not None:
        tokens_ptr += row * row_stride + codebook.to(tl.int64) * codebook_stride
        current = tl.load(tokens_ptr + frame.to(tl.int64) * frame_stride)
        if (current != MASK_ID) | (frame >= entry(lengths_ptr, lengths_stride, row, frames)):
            return

    LAST: tl.constexpr = (END - 1) // BLOCK * BLOCK
    lowest = tl.full((), 1 if MASK_ID == 0 else 0, tl.int32)
    zero = tl.full((), 0, tl.float32)
    mask_c, mask_u = load_pair(cell, tl.full((), MASK_ID, tl.int32))
    tally = Tally(mask_c, mask_u, zero, lowest, zero, zero, lowest)
    for start in range(0, LAST, BLOCK):
        tally = _absorb(tally, cell, race, start, None, MASK_ID, SAMPLE, BLOCK)[0]
    inside = None if END % BLOCK == 0 else tl.arange(0, BLOCK) + LAST < END
    tally, x, odds = _absorb(tally, cell, race, LAST, inside, MASK_ID, SAMPLE, BLOCK)

    confidence = _confidence(tally, guide(cell, mask_c - tally.c_max, mask_u - tally.u_max))
    token = lowest
    if confidence > -INFINITY:
        token = tally.token
        if SAMPLE:
            token = _winner_of_top_k(tally, cell, race, top_k, x, odds, LAST, MASK_ID, BLOCK)
    tl.store(predicted_ptr + index, token)
    tl.store(confidence_ptr + index, confidence)
