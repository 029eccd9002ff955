"""CDPruner's last stage: certified blocks of greedy picks, with every round in one launch.

A round has two halves. One program *plans* a block of picks from the best few tokens alone. Then
all programs *update* the gains of all tokens, a tile each, on tensor cores. `docs/cdpruner.md`
proves that the blocks are the greedy picks.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensieve.autotune import Config, Gpu, tunable
from tokensieve.kernels import _rounds
from tokensieve.kernels._primitives import cdiv, compact, load_keys, select_smallest
from tokensieve.kernels.cdpruner._matrix import Source, entries
from tokensieve.kernels.cdpruner._problems import WIDTH_STEP, Problem, Problems, locate
from tokensieve.kernels.cdpruner._state import (
    ALIGNMENT,
    PICKED_KEY,
    State,
    gain_of,
    key_of,
    load_tokens,
    own,
    own_queue,
)


class History(NamedTuple):
    """What the picks so far leave for later rounds. In a kernel these are pointers."""

    order: tl.tensor
    """Per pick, its token."""
    inverse_pivots: tl.tensor
    """Per pick, 1 / its gain, or 0 if it was spent."""
    rows: tl.tensor
    """Per token, its entry in each pick's row of the Schur complement: `[n, width]` a problem."""
    spans: tl.tensor
    """Per problem, the first pick of the latest block and the end of that block."""
    transforms: tl.tensor
    """Per problem, that block's W: `[PICKS, PICKS]`, of which the lower triangle is written."""
    candidates: tl.tensor
    """Per problem, room for `CANDIDATES` tokens."""


@tunable("cdpruner.greedy", "programs", "num_stages", "BLOCK_KEYS")
def greedy_config(gpu: Gpu, dtype: torch.dtype, longest: int) -> Config:
    """No choice that affects rounding depends on the length, which other items of a list change."""
    return {
        "programs": gpu.multiprocessors * 2,
        "CANDIDATES": 64,
        "PICKS": 32,
        "BLOCK_N": 64,
        "BLOCK_T": 32 if gpu.shared_bytes >= 200 * 1024 else 16,  # Older dots take more registers.
        "BLOCK_KEYS": 1024 if longest <= 1024 else 4096,
        "num_warps": 4,
        "num_stages": 3 if gpu.shared_bytes >= 96 * 1024 else 2,
    }


def pick_greedily(
    gpu: Gpu,
    source: Source,
    state: State,
    problems: Problems,
    order: Tensor,
    indices: Tensor | None,
) -> None:
    """Write each problem's picks to `order`, and to `indices` ascending."""
    config = dict(greedy_config(gpu, source.data.dtype, problems.longest))
    programs = min(config.pop("programs"), cdiv(problems.longest, config["BLOCK_N"]))
    picks = config["PICKS"]
    history = History(
        order,
        inverse_pivots=torch.empty_like(order, dtype=torch.float32),
        rows=state.gains.new_empty(problems.entries),
        spans=state.keys.new_empty((problems.total, 2)),
        transforms=state.gains.new_empty((problems.total, picks, picks)),
        candidates=state.keys.new_empty((problems.total, config["CANDIDATES"])),
    )
    # Programs start in the order of the first axis, so every problem gets one before any gets two.
    _greedy_kernel[(problems.total, programs)](
        *problems.layout, source, state, history, indices,
        D=0 if source.scales is None else source.data.shape[-1], PRECISION=gpu.float32_dot,
        **config,
    )  # fmt: skip


@triton.jit(do_not_specialize=["n", "keep", "parts"])
def _greedy_kernel(
    table_ptr: tl.tensor | None,
    n: tl.tensor,
    keep: tl.tensor,
    parts: tl.tensor,
    source: Source,
    state: State,
    history: History,
    indices_ptr: tl.tensor | None,
    D: tl.constexpr,
    PRECISION: tl.constexpr,
    CANDIDATES: tl.constexpr,
    PICKS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """The programs of a problem draw tiles from its queue, and the last to finish one plans.

    A tile's arithmetic does not depend on who draws it, so neither does the result. Every plan
    has a pick, so there are at most `keep` rounds.
    """
    tl.static_assert(ALIGNMENT % BLOCK_N == 0 and ALIGNMENT % CANDIDATES == 0)
    tl.static_assert(WIDTH_STEP % BLOCK_T == 0)
    index = tl.program_id(0).to(tl.int64)
    problem = locate(tl.program_id(0), table_ptr, n, keep, parts)
    queue_ptr = own_queue(state)
    history = History(
        history.order + problem.out,
        history.inverse_pivots + problem.out,
        history.rows + problem.entry,
        history.spans + index * 2,
        history.transforms + index * (PICKS * PICKS),
        history.candidates + index * CANDIDATES,
    )
    tiles = tl.cdiv(problem.n, BLOCK_N)

    task = tl.full((), -1, tl.int32)
    if (problem.keep > 0) & (tl.program_id(1) < tiles):
        task = _rounds.next_task(queue_ptr, tiles)
    while task >= 0:
        done = tl.full((), 0, tl.int32)
        if task < tiles:  # Round 0 has nothing to update.
            token = task * BLOCK_N + tl.arange(0, BLOCK_N)
            done = _update(source, state, history, problem, token, D, PRECISION, PICKS, BLOCK_T)
        if _rounds.finish_task(queue_ptr, tiles):
            done = _plan(
                source, state, history, problem, done,
                D, PRECISION, CANDIDATES, PICKS, BLOCK_T, BLOCK_KEYS,
            )  # fmt: skip
            _rounds.advance(queue_ptr, done == problem.keep)
            if indices_ptr is not None:  # noqa: SIM102 (a compile-time test, then a run-time one)
                if done == problem.keep:
                    _write_ascending(indices_ptr + problem.out, state, problem, BLOCK_KEYS // 4)
        task = _rounds.next_task(queue_ptr, tiles)


@triton.jit
def _plan(
    source: Source,
    state: State,
    history: History,
    problem: Problem,
    done: tl.tensor,
    D: tl.constexpr,
    PRECISION: tl.constexpr,
    CANDIDATES: tl.constexpr,
    PICKS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tensor:
    """Run greedy steps among the best tokens while they are certified. Returns the new `done`.

    No token outside ranks before the worst candidate, and ranks only worsen. So a candidate that
    still ranks that well is the best of all. The first step always is.

    Column j of `schur` is candidate j's row of the Schur complement. A picked candidate's entries
    are of no more use there, so W takes their place, as in Gauss-Jordan inversion.
    """
    keys_ptr, padded = state.keys + own(state, 0), tl.cdiv(problem.n, ALIGNMENT) * ALIGNMENT
    select_smallest(
        keys_ptr, None, history.candidates, padded, CANDIDATES, 0, padded, 32, BLOCK_KEYS
    )
    tl.debug_barrier()
    lane = tl.arange(0, CANDIDATES)
    token = tl.load(history.candidates + lane)
    keys, gains, diagonal = load_tokens(state, token)
    handicap = None if state.handicap is None else tl.load(state.handicap + own(state, token))
    schur = _schur(source, history, problem, token, token, done, D, PRECISION, BLOCK_T)

    # Candidates are in the order of their indices, so a lane number settles a tie.
    ranks = (keys.to(tl.int64) << 32) + lane
    bound = tl.where(problem.n - done > CANDIDATES, tl.max(ranks, 0), 2**63 - 1)
    best, most = tl.min(ranks, 0), tl.minimum(problem.keep - done, PICKS)
    slot = tl.full((CANDIDATES,), -1, tl.int32)
    step = tl.full((), 0, tl.int32)
    while (step < most) & (best <= bound):
        picked = lane == best.to(tl.int32)
        if handicap is None:  # The key holds the gain, which spares a reduction.
            pivot = gain_of((best >> 32).to(tl.int32))
        else:
            pivot = tl.sum(tl.where(picked, gains, 0.0), 0)
        inverse = tl.where(best < 0, 1.0 / pivot, 0.0)
        row = tl.where(picked, 1.0, tl.sum(tl.where(picked[None, :], schur, 0.0), 1))
        slot = tl.where(picked, step, slot)
        tl.store(history.inverse_pivots + done + step, inverse)
        tl.store(history.transforms + step * PICKS + slot, row, mask=slot >= 0)

        shares = row * inverse
        schur = tl.where(picked[:, None], 0.0, schur) - row[:, None] * shares[None, :]
        gains -= row * shares
        keys = tl.where(picked, PICKED_KEY, tl.maximum(keys, key_of(gains, diagonal, handicap)))
        best = tl.min((keys.to(tl.int64) << 32) + lane, 0)
        step += 1

    tl.store(history.order + done + slot, problem.shift + token, mask=slot >= 0)
    tl.store(keys_ptr + token, PICKED_KEY, mask=slot >= 0)
    tl.store(history.spans + tl.arange(0, 2), done + step * tl.arange(0, 2))
    return done + step


@triton.jit
def _update(
    source: Source,
    state: State,
    history: History,
    problem: Problem,
    token: tl.tensor,
    D: tl.constexpr,
    PRECISION: tl.constexpr,
    PICKS: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> tl.tensor:
    """Apply the latest block to a tile of tokens. Returns the number of picks so far."""
    first, done = tl.load(history.spans), tl.load(history.spans + 1)
    slot = tl.arange(0, PICKS)
    used = first + slot < done
    picks = tl.load(history.order + first + slot, used, problem.shift + problem.n) - problem.shift
    inverse = tl.load(history.inverse_pivots + first + slot, mask=used, other=0.0)
    transform = tl.load(history.transforms + slot[None, :] * PICKS + slot[:, None])
    transform = tl.where(used[None, :] & (slot[:, None] <= slot[None, :]), transform, 0.0)
    keys, gains, diagonal = load_tokens(state, token)
    handicap = None if state.handicap is None else tl.load(state.handicap + own(state, token))

    rows = _schur(source, history, problem, token, picks, first, D, PRECISION, BLOCK_T)
    rows = tl.dot(rows, transform, input_precision=PRECISION)
    gains -= tl.sum(rows * (rows * inverse[None, :]), 1)
    keys = tl.maximum(keys, key_of(gains, diagonal, handicap))

    rows_ptr = history.rows + token.to(tl.int64)[:, None] * problem.width + first + slot[None, :]
    # Other tiles are reading the picks' own entries, and no later round needs more of them.
    tl.store(rows_ptr, rows, mask=(keys != PICKED_KEY)[:, None] & used[None, :])
    tl.store(state.gains + own(state, token), gains)
    tl.store(state.keys + own(state, token), keys)
    return done


@triton.jit
def _schur(
    source: Source,
    history: History,
    problem: Problem,
    i: tl.tensor,
    j: tl.tensor,
    done: tl.tensor,
    D: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> tl.tensor:
    """The tile [i, j] of the Schur complement after `done` picks: K − Σ rowᵢ·rowⱼ / pivot.

    A mask that ends within a row would make the loads narrow. So the last block is read whole,
    and what lies past `done` is discarded. Each dot starts from zero, as in `entries`.
    """
    tile = entries(source, problem, i, j, D, PRECISION)
    left_ptr = history.rows + i.to(tl.int64)[:, None] * problem.width
    right_ptr = history.rows + j.to(tl.int64)[:, None] * problem.width
    for start in range(0, done, BLOCK_T):
        pick = start + tl.arange(0, BLOCK_T)[None, :]
        left = tl.load(left_ptr + pick, mask=(i < problem.n)[:, None], other=0.0)
        right = tl.load(right_ptr + pick, mask=(j < problem.n)[:, None], other=0.0)
        right *= tl.load(history.inverse_pivots + pick, mask=pick < done, other=0.0)
        left, right = tl.where(pick < done, left, 0.0), tl.where(pick < done, right, 0.0)
        tile -= tl.dot(left, tl.trans(right), input_precision=PRECISION)
    return tile


@triton.jit
def _write_ascending(
    indices_ptr: tl.tensor, state: State, problem: Problem, BLOCK: tl.constexpr
) -> None:
    for start in range(0, problem.n, BLOCK):
        token = start + tl.arange(0, BLOCK)
        picked = load_keys(state.keys + own(state, 0), token, problem.n) == PICKED_KEY
        indices_ptr += compact(indices_ptr, problem.shift + token, picked)
