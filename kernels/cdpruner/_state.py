"""What CDPruner's greedy selection remembers between rounds, and how it ranks tokens.

The steps run on a matrix K. It is the DPP's kernel L, except that the `exp` weighting stays out
of it as a *handicap*, which only the ranking sees: a gain of L is that of K times 2^−handicap.

A token's int32 *key* is its rank, smallest first, and can only rise:

| Keys | Tokens | Ordered by |
|---|---|---|
| negative | live | gain |
| up to `INFINITY_BITS` | spent | L's diagonal |
| `BROKEN_KEY` | zero or non-finite | index |
| `PICKED_KEY` | picked, or padding | |

So the places that exhaustion leaves are filled by the same steps that make the other picks.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensieve.kernels import _rounds
from tokensieve.kernels._primitives import Constant, cdiv, is_finite
from tokensieve.kernels.cdpruner._problems import Problems

SPENT = Constant(1e-5)
INFINITY_BITS = Constant(0x7F800000)
BROKEN_KEY, PICKED_KEY = Constant(0x7F800001), Constant(0x7F800002)

ALIGNMENT = Constant(128)
"""A problem's tokens are padded to a multiple of this, so tiles need no mask and load wide."""


class State(NamedTuple):
    """`[problems, stride]` each, and a queue of `_rounds` per problem. In a kernel, pointers."""

    diagonal: tl.tensor
    handicap: tl.tensor | None
    gains: tl.tensor
    keys: tl.tensor
    stride: tl.tensor
    queues: tl.tensor


def new_state(like: Tensor, problems: Problems, handicapped: bool) -> State:
    """Uninitialised: a launch must `start_tokens`, padding included, and reset the queues."""
    stride = cdiv(problems.longest, ALIGNMENT.value) * ALIGNMENT.value
    diagonal = like.new_empty((problems.total, stride), dtype=torch.float32)
    return State(
        diagonal,
        handicap=torch.empty_like(diagonal) if handicapped else None,
        gains=torch.empty_like(diagonal),
        keys=torch.empty_like(diagonal, dtype=torch.int32),
        stride=stride,
        queues=like.new_empty((problems.total, _rounds.SIZE.value), dtype=torch.int32),
    )


@triton.jit
def own(state: State, offset: tl.tensor) -> tl.tensor:
    """Where `state` holds a token of this program's problem, which the grid's first axis names."""
    return tl.program_id(0).to(tl.int64) * state.stride + offset


@triton.jit
def own_queue(state: State) -> tl.tensor:
    return state.queues + tl.program_id(0) * _rounds.SIZE


@triton.jit
def load_tokens(state: State, token: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The keys, gains and diagonal entries of this program's problem."""
    at = own(state, token)
    return tl.load(state.keys + at), tl.load(state.gains + at), tl.load(state.diagonal + at)


@triton.jit
def key_of(gain: tl.tensor, diagonal: tl.tensor, handicap: tl.tensor | None) -> tl.tensor:
    """A NaN gain is spent. With a handicap, K's diagonal is 1, so the cost is never negative."""
    live = gain > diagonal * SPENT
    size = tl.where(live, gain, diagonal)
    if handicap is None:
        cost = -size.to(tl.int32, bitcast=True) + INFINITY_BITS
    else:
        cost = tl.abs(handicap - tl.log2(size)).to(tl.int32, bitcast=True)
        cost = tl.minimum(cost, INFINITY_BITS)  # The bits of NaN would rank after a picked token.
    return tl.where(live, cost | -(2**31), cost)


@triton.jit
def gain_of(key: tl.tensor) -> tl.tensor:
    """The inverse of `key_of`, for a live token with no handicap."""
    return (-(key & (2**31 - 1)) + INFINITY_BITS).to(tl.float32, bitcast=True)


@triton.jit
def start_tokens(
    state: State, token: tl.tensor, n: tl.tensor, diagonal: tl.tensor, handicap: tl.tensor | None
) -> None:
    """Start a block of tokens. A negative or non-finite diagonal entry marks one as broken."""
    tl.static_assert(token.shape[0] % ALIGNMENT == 0, "the last block must reach over the padding")
    usable = is_finite(diagonal) & (diagonal >= 0)
    diagonal = tl.where(usable, tl.abs(diagonal), 0.0)  # The bits of −0.0 are no key.
    key = tl.where(usable, key_of(diagonal, diagonal, handicap), BROKEN_KEY)
    at, inside = own(state, token), token < state.stride
    tl.store(state.diagonal + at, diagonal, mask=inside)
    tl.store(state.gains + at, diagonal, mask=inside)
    tl.store(state.keys + at, tl.where(token < n, key, PICKED_KEY), mask=inside)
    if handicap is not None:
        tl.store(state.handicap + at, handicap, mask=inside)
