"""The first launch, in which one program computes the softmax sums of a chunk of the vocabulary.

A block of text has few positions, so one program for each would leave most of a GPU idle.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensieve.autotune import Config, Gpu, bucket, tunable
from tokensieve.kernels._logits import LOG2_E, exact_sum
from tokensieve.kernels._primitives import INFINITY, Constant, cdiv, is_finite
from tokensieve.kernels._settings import Setting
from tokensieve.kernels.text_diffusion._source import (
    Source,
    is_closed,
    load_block,
    own_index,
    own_sharpness,
)

ONE = Constant(2.0**40)
"""The weight of a position's likeliest class. The weights of 2²⁰ classes fit in an int64."""
VANISHED = Constant(-200.0)  # Its power of two is 0, and unlike −inf it can multiply that.


class Sums(NamedTuple):
    """`[B, L, chunks]` each. With z = (x − top) / τ in bits, a class's term is 2ᶻ."""

    tops: Tensor
    masses: Tensor
    """The sum of the terms."""
    extras: Tensor | None
    """What the score needs: the sum at τ = 1 for `"untempered"`, and of −z·2ᶻ for `"entropy"`."""


def chunk_size(vocabulary: int) -> int:
    """Not tuned, as it sets the sums' bits. A chunk that is read again costs a 32nd or so."""
    return min(max(bucket(vocabulary) // 32, 64), 4096)


def chunking(source: Source) -> dict[str, int]:
    vocabulary = source.c.shape[-1]
    chunk = chunk_size(vocabulary)
    return {"V": vocabulary, "CHUNK": chunk, "CHUNKS": bucket(cdiv(vocabulary, chunk))}


@tunable("text_diffusion.sums", "num_warps")
def sums_config(gpu: Gpu, dtype: torch.dtype, chunk: int) -> Config:
    return {"num_warps": max(chunk // 1024, 1)}


def sum_chunks(
    gpu: Gpu, source: Source, temperatures: Setting, score: str, floors: Tensor | None
) -> Sums:
    """Over the classes from each position's floor up."""
    rows, positions, vocabulary = source.c.shape
    chunk = chunk_size(vocabulary)
    shape = rows, positions, cdiv(vocabulary, chunk)
    tops = source.c.new_empty(shape, dtype=torch.float32)
    has_extras = score == "entropy" or (score == "untempered" and floors is None)
    sums = Sums(tops, torch.empty_like(tops), torch.empty_like(tops) if has_extras else None)
    _sums_kernel[positions, rows, shape[2]](
        source, temperatures, floors, sums, V=vocabulary, CHUNK=chunk, ENTROPY=score == "entropy",
        **sums_config(gpu, source.c.dtype, chunk), enable_fp_fusion=True,
    )  # fmt: skip
    return sums


@triton.jit
def _sums_kernel(
    source: Source,
    temperatures: Setting,
    floors_ptr: tl.tensor | None,
    sums: Sums,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    ENTROPY: tl.constexpr,
) -> None:
    """One program owns a chunk of an open position. Maxima and integer sums have no order."""
    if is_closed(source):
        return
    x = load_block(source, floors_ptr, tl.program_id(2) * CHUNK, V, CHUNK)
    top = tl.max(x, 0)
    mass, extra = tl.full((), 0, tl.float32), tl.full((), 0, tl.float32)
    if is_finite(top):
        z = (x - top) * own_sharpness(temperatures)
        terms = tl.exp2(z)
        mass = exact_sum(terms)
        if ENTROPY:
            extra = exact_sum(terms * -tl.maximum(z, VANISHED))
        elif sums.extras is not None:
            extra = exact_sum(tl.exp2((x - top) * LOG2_E))
    at = own_index() * tl.num_programs(2) + tl.program_id(2)
    tl.store(sums.tops + at, top)
    tl.store(sums.masses + at, mass)
    if sums.extras is not None:
        tl.store(sums.extras + at, extra)


@triton.jit
def load_chunks(
    values_ptr: tl.tensor,
    other: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    """One field of `Sums` for this program's position, padded to `CHUNKS`."""
    COUNT: tl.constexpr = (V + CHUNK - 1) // CHUNK
    chunk = tl.arange(0, CHUNKS)
    return tl.load(values_ptr + own_index() * COUNT + chunk, chunk < COUNT, other)


@triton.jit
def load_tops(sums: Sums, V: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr) -> tl.tensor:
    return load_chunks(sums.tops, -INFINITY, V, CHUNK, CHUNKS)


@triton.jit
def weigh(amount: tl.tensor, x: tl.tensor, top: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    """`amount` classes of logit `x`, as an int64 weight. So running sums of weights are exact."""
    return (tl.exp2((x - top) * sharpness) * ONE * amount).to(tl.int64)
