"""Both references against the specification's equations, written out with nothing shared."""

import functools
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import astronaut, randn
from tokensieve import cdpruner
from tokensieve.perf import data
from tokensieve.reference import cdpruner as reference
from tokensieve.reference.fast import _greedy
from tokensieve.reference.fast import cdpruner as fast


def dpp_kernel(tokens, text, w, weighting, negate):
    unit, words = (x / x.norm(dim=1, keepdim=True) for x in (tokens, text))
    r = (unit @ words.T).mean(1) * (-1 if negate else 1)
    r = (r - r.min()) / (r.max() - r.min() + 1e-6)
    if weighting == "blend" or w == 1:
        return unit @ unit.T * (1 - w + w * r[:, None] * r)
    return unit @ unit.T * torch.exp(w / (2 * (1 - w)) * (r[:, None] + r))


def by_schur_complements(kernel, keep):
    diagonal, picks = kernel.diagonal().tolist(), []
    while len(picks) < keep:
        left = [i for i in range(len(kernel)) if i not in picks]
        live = [i for i in left if kernel[i, i] > 1e-5 * diagonal[i]]
        j = max(live, key=lambda i: kernel[i, i]) if live else max(left, key=diagonal.__getitem__)
        picks.append(j)
        if live:
            kernel = kernel - kernel[:, j, None] * kernel[j] / kernel[j, j]
    return picks


def blocks_of(candidates):
    def loop(kernels, keep):
        return torch.stack([_greedy.blocked(k, keep, candidates) for k in kernels])

    return functools.partial(fast.select_with, loop)


@given(
    n=st.integers(2, 40),
    channels=st.integers(2, 24),
    share=st.floats(0.1, 1),
    w=st.sampled_from([0.25, 0.5, 0.9, 1]),
    weighting=st.sampled_from(["blend", "exp"]),
    negate=st.booleans(),
    candidates=st.sampled_from([1, 2, 7, 64]),
)
def test_all_loops_follow_the_equations(n, channels, share, w, weighting, negate, candidates):
    tokens, text = randn(n + 3, channels).double().split([n, 3])
    keep = math.ceil(n * share)
    expected = by_schur_complements(dpp_kernel(tokens, text, w, weighting, negate), keep)
    for select in (reference.select, fast.select, blocks_of(candidates)):
        picks = select(tokens[None], text, keep, None, w, weighting, negate, False)
        assert picks.order[0].tolist() == expected
        assert picks.indices[0].tolist() == sorted(expected)


def test_each_pick_raises_the_determinant_most():
    factor = randn(12, 20).double()
    kernel, picks = factor @ factor.T, []
    for _ in range(8):
        others = [i for i in range(12) if i not in picks]
        picks.append(max(others, key=lambda i: kernel[[*picks, i]][:, [*picks, i]].det()))
    for backend in ("auto", "reference"):
        assert cdpruner.greedy_map(kernel, 8, backend=backend).tolist() == picks


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 2)), min_size=1, max_size=30), st.data()
)
def test_blocks_settle_ties_as_the_plain_loop_does(tokens, data):
    """Scaled axes: all arithmetic is exact, and most gains tie."""
    factor = torch.stack([torch.eye(6)[axis] * length for axis, length in tokens])
    kernel, keep = factor @ factor.T, len(tokens)
    picks = _greedy.blocked(fast.matrix_kernel(kernel), keep, data.draw(st.integers(1, 8)))
    assert picks.tolist() == by_schur_complements(kernel, keep)
    assert reference.greedy_map(kernel[None], keep)[0].equal(picks)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
@pytest.mark.parametrize(
    "select", [reference.select, blocks_of(64), blocks_of(256)], ids=["plain", "64", "256"]
)
def test_all_loops_give_the_official_order(select, dtype):
    for case in data.load("golden/cdpruner.pt"):
        tokens, text = astronaut(case["tokens"])
        picks = select(tokens[None].to(dtype), text, case["keep"], None, 1, "blend", True, False)
        assert torch.equal(picks.order[0], case["picks"])


def test_blocks_take_few_rounds_and_only_the_picks_rows():
    tokens, text = astronaut()
    kernel = fast.token_kernel(tokens, cdpruner.relevance(tokens, text), 0.5, "blend")
    asked = []

    def entries(at, square):
        asked.append((len(at), square))
        return kernel.entries(at, square)

    _greedy.blocked(kernel._replace(entries=entries), 144, 128)
    assert sum(square for _, square in asked) <= 12
    assert sum(count for count, square in asked if not square) < 144


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("n", "channels", "copies"), [(35, 80, 2), (131, 80, 2), (196, 576, 4)])
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_the_first_copy_wins_wherever_it_stands(n, channels, copies, dtype, backend):
    for rows in randn(10, n + 3, channels).to(dtype):
        tokens = rows[:n].repeat(copies, 1)
        assert cdpruner.select(tokens, rows[n:], n // 2, backend=backend).max() < n
        kernel = (rows[:n] @ rows[:n].T).repeat(copies, copies)
        assert cdpruner.greedy_map(kernel, n // 3, backend=backend).max() < n


def test_the_plain_loop_has_no_sync_and_traces_into_one_graph():
    def pick(tokens, text):
        return reference.select(tokens, text, 3, None, 0.5, "blend", False, False).indices

    tokens, text = astronaut(20, 16)
    tokens = tokens.view(2, 10, 16)
    assert pick(tokens.to("meta"), text.to("meta")).shape == (2, 3)
    traced = torch.compile(pick, fullgraph=True, backend="aot_eager")
    assert torch.equal(traced(tokens, text), pick(tokens, text))


def test_coarse_matmuls_are_avoided():
    tokens, text = astronaut(300)
    expected = cdpruner.select(tokens, text, 100)
    matmul = torch.backends.mkldnn.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        assert fast.token_kernel(tokens, None, 0.5, "blend").diagonal.dtype == torch.float64
        assert torch.equal(cdpruner.select(tokens, text, 100), expected)
    finally:
        matmul.fp32_precision = previous


def test_a_large_batch_is_worked_through_in_little_memory():
    tokens = randn(48, 256, 32)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        cdpruner.select(tokens, None, 1)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    assert 0 < max(itertools.accumulate(event.nbytes() for event in events)) < tokens.nbytes
