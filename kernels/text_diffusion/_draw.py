"""The second launch, which predicts a token for each position and scores its confidence.

A token is drawn by inverse CDF, in two levels: first a chunk by its total probability, and then a
class within that chunk. This takes one uniform number, where Gumbel noise takes one for each class.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensieve.autotune import Config, Gpu, tunable
from tokensieve.kernels._logits import LOG2_E, first_at
from tokensieve.kernels._primitives import INFINITY, Constant, is_finite
from tokensieve.kernels._settings import Setting, value_of
from tokensieve.kernels._vectors import entry, step_of, with_stride
from tokensieve.kernels.text_diffusion._source import (
    Source,
    is_closed,
    load_block,
    own_index,
    own_sharpness,
    own_token,
)
from tokensieve.kernels.text_diffusion._sums import (
    ONE,
    VANISHED,
    Sums,
    chunking,
    load_chunks,
    load_tops,
    weigh,
)

LN_2 = Constant(math.log(2))


@tunable("text_diffusion.draw", "num_warps")
def draw_config(gpu: Gpu, dtype: torch.dtype, chunk: int) -> Config:
    return {"num_warps": max(chunk // 512, 1)}


def draw(
    gpu: Gpu,
    source: Source,
    temperatures: Setting,
    score: str,
    whole: Sums,
    kept: Sums,
    floors: Tensor | None,
    seeds: Tensor | None,
    step: int,
    row_steps: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`kept` is over the classes from `floors` up.

    With no `seeds`, and in a row that has its own temperature of 0, the token is the likeliest.
    """
    rows, positions = source.tokens.shape
    predicted = kept.tops.new_empty((rows, positions), dtype=torch.int64)
    confidence, sizes = kept.tops.new_empty((rows, positions)), chunking(source)
    _draw_kernel[positions, rows](
        source, temperatures, whole, kept, floors, *with_stride(seeds), *with_stride(row_steps),
        step, predicted, confidence, SCORE=score, **sizes,
        **draw_config(gpu, source.c.dtype, sizes["CHUNK"]), enable_fp_fusion=True,
    )  # fmt: skip
    return predicted, confidence


@triton.jit
def _uniform(seed: tl.tensor, step: tl.tensor) -> tl.tensor:
    """52 bits. With 24, classes below 6·10⁻⁸ would be drawn far too seldom or too often."""
    zero = tl.full((), 0, tl.int32)
    high, low, _, _ = tl.philox(seed, tl.program_id(0), step, zero, zero)
    return ((high.to(tl.int64) << 20) | (low.to(tl.int64) >> 12)).to(tl.float64) * 2.0**-52


@triton.jit
def _locate(weights: tl.tensor, fraction: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The lane that holds `fraction` of the way through the weights, and how far through it.

    That lane's weight is never 0.
    """
    ends = tl.cumsum(weights, 0)
    total = tl.max(ends, 0)
    point = tl.minimum((fraction * total.to(tl.float64)).to(tl.int64), total - 1)
    passed = ends <= point
    start, end = tl.max(tl.where(passed, ends, 0), 0), tl.min(tl.where(passed, total, ends), 0)
    within = ((point - start).to(tl.float64) + 0.5) / (end - start).to(tl.float64)
    return tl.sum(passed.to(tl.int32), 0), within


@triton.jit
def _total(amounts: tl.tensor, tops: tl.tensor, top: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    """The chunks' sums on one scale, in which the likeliest class counts 1."""
    return tl.sum(weigh(amounts, tops, top, sharpness), 0).to(tl.float64) / ONE


@triton.jit
def _without_first(values: tl.tensor, top: tl.tensor) -> tl.tensor:
    """The second largest, which may equal `top`."""
    lane = tl.arange(0, values.shape[0])
    return tl.max(tl.where(lane == first_at(values, top, lane), -INFINITY, values), 0)


@triton.jit(do_not_specialize=["seeds_ptr", "seeds_stride", "steps_ptr", "steps_stride", "step"])
def _draw_kernel(
    source: Source,
    temperatures: Setting,
    whole: Sums,
    kept: Sums,
    floors_ptr: tl.tensor | None,
    seeds_ptr: tl.tensor | None,
    seeds_stride: tl.tensor,
    steps_ptr: tl.tensor | None,
    steps_stride: tl.tensor,
    step: tl.tensor,
    predicted_ptr: tl.tensor,
    confidence_ptr: tl.tensor,
    SCORE: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """One program owns a position. Its bits depend on that position's logits and noise alone."""
    if is_closed(source):
        tl.store(predicted_ptr + own_index(), own_token(source))
        tl.store(confidence_ptr + own_index(), 0.0)
        return
    tops = load_tops(kept, V, CHUNK, CHUNKS)
    top = tl.max(tops, 0)
    if not is_finite(top):
        tl.store(predicted_ptr + own_index(), (tl.cast(source.mask_id, tl.int32) == 0).to(tl.int64))
        tl.store(confidence_ptr + own_index(), -INFINITY)
        return

    masses, lane = load_chunks(kept.masses, 0.0, V, CHUNK, CHUNKS), tl.arange(0, CHUNK)
    row, sharpness = tl.program_id(1).to(tl.int64), own_sharpness(temperatures)
    if seeds_ptr is None or temperatures.vector is not None or SCORE == "margin":
        start = first_at(tops, top, tl.arange(0, CHUNKS)) * CHUNK
        x = load_block(source, floors_ptr, start, V, CHUNK)
        token, logit = start + first_at(x, top, lane), top
        second = tl.maximum(_without_first(x, top), _without_first(tops, top))
    if seeds_ptr is not None and (temperatures.vector is None or value_of(temperatures, row) > 0):
        seed = entry(seeds_ptr, seeds_stride, row, 0)
        fraction = _uniform(seed, step_of(steps_ptr, steps_stride, row, step))
        chunk, fraction = _locate(weigh(masses, tops, top, sharpness), fraction)
        x = load_block(source, floors_ptr, chunk * CHUNK, V, CHUNK)
        place, _ = _locate(weigh(1.0, x, tl.max(x, 0), sharpness), fraction)
        token, logit = chunk * CHUNK + place, tl.max(tl.where(lane == place, x, -INFINITY), 0)

    total = _total(masses, tops, top, sharpness)
    if SCORE == "probability":
        confidence = tl.exp2((logit - top) * sharpness) / total
    elif SCORE == "margin":
        confidence = (-tl.exp2((second - top) * sharpness) + 1.0) / total
    elif SCORE == "untempered":
        plain = load_chunks(whole.extras, 0.0, V, CHUNK, CHUNKS)
        total = _total(plain, load_tops(whole, V, CHUNK, CHUNKS), top, LOG2_E)
        confidence = tl.exp2((logit - top) * LOG2_E) / total
    else:
        drops = -tl.maximum((tops - top) * sharpness, VANISHED)
        bits = tl.fma(drops, masses, load_chunks(kept.extras, 0.0, V, CHUNK, CHUNKS))
        confidence = -(_total(bits, tops, top, sharpness) / total * LN_2 + tl.log(total))
    tl.store(predicted_ptr + own_index(), token)
    tl.store(confidence_ptr + own_index(), confidence.to(tl.float32))
