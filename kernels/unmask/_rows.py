"""What both unmask kernels know of a request: its entries in `[B]` vectors, and its noise."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tokensieve.kernels._primitives import Constant

TINY = Constant(1e-10)
POSITION_GROUP = Constant(-1)


class Noise(NamedTuple):
    """Where uniforms come from: a contiguous tensor, Philox, or nowhere."""

    uniforms: Tensor | None
    seeds: Tensor | None = None
    seeds_stride: int = 0
    row_steps: Tensor | None = None
    row_steps_stride: int = 0


class Philox(NamedTuple):
    """The Philox key, and the counter's last three words, of one cell or a block of them."""

    seed: tl.tensor
    frame: tl.tensor
    codebook: tl.tensor
    step: tl.tensor


def with_stride(vector: Tensor | None) -> tuple[Tensor | None, int]:
    return vector, 0 if vector is None else vector.stride(0)


@triton.jit
def entry(
    vector_ptr: tl.tensor | None, stride: tl.tensor, row: tl.tensor, default: tl.tensor
) -> tl.tensor:
    """A row's entry as an int64, or `default` if there is no vector."""
    return tl.cast(default if vector_ptr is None else tl.load(vector_ptr + row * stride), tl.int64)


@triton.jit
def clamp(value: tl.tensor, most: tl.tensor) -> tl.tensor:
    """An entry brought into [0, `most`], as an int32."""
    return tl.minimum(tl.maximum(value, 0), most).to(tl.int32)


@triton.jit
def philox_of(
    noise: Noise, step: tl.tensor, row: tl.tensor, codebook: tl.tensor, frame: tl.tensor
) -> Philox:
    row_step = (entry(noise.row_steps, noise.row_steps_stride, row, 0) + step).to(tl.int32)
    return Philox(entry(noise.seeds, noise.seeds_stride, row, 0), frame, codebook, row_step)


@triton.jit
def _uniform(word: tl.tensor) -> tl.tensor:
    return (word >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def class_uniforms(philox: Philox, start: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """For the classes from `start`, a multiple of 4. Each Philox call serves four of them."""
    groups = tl.arange(0, BLOCK // 4) + start // 4
    a, b, c, d = tl.philox(philox.seed, groups, philox.frame, philox.codebook, philox.step)
    return _uniform(tl.interleave(tl.interleave(a, c), tl.interleave(b, d)))


@triton.jit
def position_uniforms(philox: Philox) -> tl.tensor:
    group = tl.full((), POSITION_GROUP, tl.int32)
    return _uniform(tl.philox(philox.seed, group, philox.frame, philox.codebook, philox.step)[0])


@triton.jit
def exponential(uniforms: tl.tensor) -> tl.tensor:
    """Positive and finite for any uniform in [0, 1]. Gumbel noise is minus its logarithm."""
    return -tl.log(uniforms + TINY) + TINY
