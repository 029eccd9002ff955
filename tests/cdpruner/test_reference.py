"""Both references against the specification's equations, written out with nothing shared."""

import math
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import astronaut, randn
from tokensieve import cdpruner
from tokensieve.perf import data
from tokensieve.reference import cdpruner as reference
from tokensieve.reference.fast import _cosines, _greedy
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


def in_batches(batch, function=fast.select):
    """The CPU path with this many rows at a time, and with its guesses for a large problem."""

    def loop(kernel, keep):
        return _greedy.greedy(kernel._replace(batch=batch), keep)

    def call(*arguments):
        with mock.patch.object(fast, "greedy", loop), mock.patch.object(_greedy, "LARGE", 0):
            return function(*arguments)

    return call


@given(
    n=st.integers(2, 40),
    channels=st.integers(2, 24),
    share=st.floats(0.1, 1),
    w=st.sampled_from([0.25, 0.5, 0.9, 1]),
    weighting=st.sampled_from(["blend", "exp"]),
    negate=st.booleans(),
    batch=st.sampled_from([1, 2, 7, 64]),
)
def test_all_loops_follow_the_equations(n, channels, share, w, weighting, negate, batch):
    tokens, text = randn(n + 3, channels).double().split([n, 3])
    keep = math.ceil(n * share)
    expected = by_schur_complements(dpp_kernel(tokens, text, w, weighting, negate), keep)
    for select in (reference.select, fast.select, in_batches(batch)):
        picks = select(tokens[None], text, keep, None, w, weighting, negate, False)
        assert picks.order[0].tolist() == expected
        assert picks.indices[0].tolist() == sorted(expected)


@given(
    rank=st.sampled_from([3, 40]),
    keep=st.integers(1, 40),
    w=st.sampled_from([0, 0.5, 1]),
    weighting=st.sampled_from(["blend", "exp"]),
    batch=st.sampled_from([1, 2, 9]),
    faults=st.dictionaries(st.integers(1, 39), st.sampled_from([0, 1, 1, math.nan, math.inf])),
)
def test_the_guesses_keep_the_special_cases(rank, keep, w, weighting, batch, faults):
    """A fault of 1 makes a token a copy of the one before it."""
    tokens, text = randn(43, rank).double().split([40, 3])
    for index, fault in sorted(faults.items()):
        tokens[index] = tokens[index - 1] * fault
    arguments = tokens[None], text, keep, None, w, weighting, False, False
    assert torch.equal(in_batches(batch)(*arguments).order, reference.select(*arguments).order)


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
def test_batches_settle_ties_as_the_plain_loop_does(tokens, data):
    """Scaled axes: all arithmetic is exact, and most gains tie."""
    factor = torch.stack([torch.eye(6)[axis] * length for axis, length in tokens])
    kernel, keep = factor @ factor.T, len(tokens)
    picks = in_batches(data.draw(st.integers(1, 8)), fast.greedy_map)(kernel[None], keep)[0]
    assert picks.tolist() == by_schur_complements(kernel, keep)
    assert reference.greedy_map(kernel[None], keep)[0].equal(picks)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
@pytest.mark.parametrize(
    "select", [reference.select, fast.select, in_batches(7)], ids=["plain", "tuned", "7"]
)
def test_all_loops_give_the_official_order(select, dtype):
    for case in data.load("golden/cdpruner.pt"):
        tokens, text = astronaut(case["tokens"])
        picks = select(tokens[None].to(dtype), text, case["keep"], None, 1, "blend", True, False)
        assert torch.equal(picks.order[0], case["picks"])


def products_of(tokens, text, keep):
    """The shape of each block of L that the CPU path computes."""
    shapes = []

    def loop(kernel, keep):
        def entries(*at):
            shapes.append((block := kernel.entries(*at)).shape)
            return block

        return _greedy.greedy(kernel._replace(entries=entries), keep)

    with mock.patch.object(fast, "greedy", loop):
        cdpruner.select(tokens, text, keep)
    return shapes


def test_a_photo_takes_few_products_and_under_half_of_the_matrix():
    shapes = products_of(*astronaut(), 272)
    assert len(shapes) <= 20
    assert sum(map(math.prod, shapes)) < 0.4 * 1088**2


def test_near_copies_do_not_fill_the_batches():
    tokens, text = astronaut(128)
    still = tokens.repeat(8, 1) + 0.02 * tokens.std() * randn(1024, 576)
    rows = [rows for rows, columns in products_of(still, text, 100) if columns == 1024]
    assert len(rows) <= 20
    assert sum(rows) < 400


@pytest.mark.parametrize(("outsider", "last"), [(0.001, 11), (0.5, 12)])
def test_a_token_that_was_given_no_chance_still_wins(outsider, last):
    """Eleven picks have a gain of 1, and the eleventh leaves token 11 with a gain of 0.1."""
    kernel = torch.tensor([1.0] * 12 + [outsider] * 8).diag()
    kernel[10, 11] = kernel[11, 10] = 0.9**0.5
    assert in_batches(4, fast.greedy_map)(kernel[None], 12).tolist() == [[*range(11), last]]


def test_a_very_large_product_is_the_matrix_product_under_autocast_too():
    many = randn(1024, 2048)
    with torch.autocast("cpu"):
        products = _cosines.token_products(many[:256].numpy(), many.numpy())
    expected = many[:256:50].double() @ many.double().T
    np.testing.assert_allclose(products[::50], expected, rtol=1e-5, atol=1e-3)


def test_only_whole_rows_count_as_copies():
    rows = np.zeros((6, 20), np.float32)
    rows[1, 19], rows[2, 19], rows[3, 0], rows[4, 19] = 1, 1, -0.0, 1
    assert _cosines.later_copies(rows, np.array([0, 0, 0, 0, 7, np.nan])) == [2, 3]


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
        with mock.patch.object(torch, "mm", None):
            assert torch.equal(cdpruner.select(tokens, text, 100), expected)
    finally:
        matmul.fp32_precision = previous


def test_a_large_batch_is_worked_through_in_little_memory():
    tokens = randn(48, 256, 32)
    tracemalloc.start()
    try:
        cdpruner.select(tokens, None, 2)
        assert 0 < tracemalloc.get_traced_memory()[1] < tokens.nbytes / 4
    finally:
        tracemalloc.stop()
