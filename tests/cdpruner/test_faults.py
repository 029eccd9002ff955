"""Inputs on which the official loop returns duplicates, with the right answer to each."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import assert_same, astronaut, randn
from tokensieve import cdpruner
from tokensieve.perf.suites.cdpruner.parity import verify


@pytest.fixture
def select(backend):
    """The picks of `[N, D]` in their order."""

    def run(tokens, text, keep, w=1, weighting="blend", relevance=None):
        r = None if relevance is None else relevance[None]
        op = torch.ops.tokensieve.cdpruner_select
        return op(tokens[None], text, keep, r, w, weighting, False, False, backend)[1][0].tolist()

    return run


def test_no_prompt_and_constant_relevance_leave_diversity(device, backend, select):
    tokens, text = astronaut(64, 96, device)
    diverse = select(tokens, text, 32, w=0)
    assert len(set(diverse)) == 32
    for prompt in (None, text[:0], text * 0, text * math.nan):
        assert select(tokens, prompt, 32) == diverse
        assert (cdpruner.relevance(tokens, prompt, backend=backend) == 1).all()
    for constant in (0.0, 0.3):
        assert (
            select(tokens, None, 32, relevance=torch.full((64,), constant, device=device))
            == diverse
        )


def test_cosines_that_differ_only_by_rounding_are_constant(device, backend):
    tokens, text = astronaut(1, 576, device)
    scaled = tokens * torch.linspace(0.1, 7, 20, device=device)[:, None]
    assert (cdpruner.relevance(scaled, text, backend=backend) == 1).all()


def test_a_repeated_frame_is_kept_once_before_any_copy(device, select):
    frame, text = astronaut(64, 576, device)
    picks = select(frame.repeat(4, 1), text, 100, w=0.0)
    assert sorted(picks[:64]) == list(range(64))
    assert picks[64:] == list(range(64, 100))


@pytest.mark.parametrize(("w", "weighting"), [(1, "blend"), (0.8, "exp")])
def test_once_all_are_spent_the_most_relevant_fill(device, select, w, weighting):
    tokens = torch.eye(2, device=device)[[0, 0, 1, 0, 1, 0]]
    r = torch.tensor([0.5, 0.9, 0.1, 0.0, 0.2, 0.5], device=device)
    assert select(tokens, None, 6, w, weighting, r) == [1, 4, 0, 5, 2, 3]


def test_a_token_is_spent_by_its_own_diagonal(device, backend):
    """Token 1 is left with a gain of 2⁻¹⁸ of its own, which is still far above token 2's."""
    kernel = torch.tensor([[4, 2, 0], [2, 1 + 2**-18, 0], [0, 0, 1e-12]], device=device)
    assert cdpruner.greedy_map(kernel, 3, backend=backend).tolist() == [0, 2, 1]


def test_zero_and_non_finite_tokens_come_last_and_change_nothing(device, backend, select):
    tokens, text = astronaut(30, 8, device)  # Of low rank, so spent tokens must come first too.
    broken = [0, 7, 8, 29]
    clean = [i for i in range(30) if i not in broken]
    tokens[0, 3], tokens[7], tokens[8, 7], tokens[29] = math.nan, 0, -math.inf, 1e30
    for w, weighting in [(1, "blend"), (0.5, "exp")]:
        expected = [clean[i] for i in select(tokens[clean], text, 26, w, weighting)]
        assert select(tokens, text, 30, w, weighting) == expected + broken

    r = cdpruner.relevance(tokens, text, backend=backend)
    torch.testing.assert_close(r[clean], cdpruner.relevance(tokens[clean], text, backend=backend))
    assert r[broken].tolist() == [0] * 4


@pytest.mark.parametrize("weighting", ["blend", "exp"])
def test_a_non_finite_relevance_comes_last(device, select, weighting):
    r = torch.tensor([math.nan, 0.2, math.inf, 0.7, 0], device=device)
    assert select(torch.eye(5, device=device), None, 5, 0.5, weighting, r) == [3, 1, 4, 0, 2]


def test_a_handicap_of_zero_times_infinity_still_gives_distinct_picks(device, select):
    r = torch.tensor([3e38] + [-3e38] * 69, device=device)
    assert select(torch.eye(70, device=device), None, 10, 1e-46, "exp", r) == list(range(10))


def test_a_broken_row_of_text_counts_as_zeros(device, backend):
    tokens, text = astronaut(20, 64, device)
    zeroed = text.index_fill(0, torch.tensor([2, 5], device=device), 0)
    text[2, 9], text[5] = math.nan, math.inf
    assert_same(*([cdpruner.relevance(tokens, x, backend=backend)] for x in (text, zeroed)))


@pytest.mark.parametrize("n", [40, 260])
def test_one_item_never_changes_another(device, backend, n):
    tokens, text = astronaut(4 * n, 64, device)
    batch = tokens.view(4, n, 64)
    batch[1, 5], batch[2] = 0, math.nan
    batch[3] = batch[3, :10].repeat(n // 10, 1) * 1e6
    picks = cdpruner.select(batch, text, 25, backend=backend)
    assert_same(picks, [cdpruner.select(item, text, 25, backend=backend) for item in batch])
    assert picks[2].tolist() == list(range(25))


@pytest.mark.parametrize("spread", [20, 200])
def test_float16_near_13000(device, backend, spread):
    tokens, text = astronaut(80, 576, device)
    tokens = (tokens * spread + 13_000).half()
    assert tokens.isfinite().all()
    verify(tokens[None], text.half(), 40, backend=backend)


@pytest.mark.parametrize("w", [0.999, 1 - 1e-9, 1 - 2**-53])
def test_exp_near_one_ranks_by_relevance_and_skips_what_is_spent(device, select, w):
    tokens = randn(40, 64).to(device)
    tokens[30] = tokens[39]
    r = torch.linspace(0, 1, 40, device=device)
    assert select(tokens, None, 40, w, "exp", r) == [*range(39, 30, -1), *range(29, -1, -1), 30]


@pytest.mark.parametrize("n", [1, 2, 64, 65, 129])
def test_keeping_none_and_keeping_all(device, backend, n):
    tokens, text = astronaut(n, 16, device)
    assert cdpruner.select(tokens, text, 0, backend=backend).tolist() == []
    assert cdpruner.select(tokens, text, n, backend=backend).tolist() == list(range(n))


def test_greedy_map_orders_a_diagonal_to_the_last_bit(device, backend):
    diagonal = torch.tensor([math.nan, 1, -2, 0, 1 + 2**-23, -0.0, math.inf, 1e-30, 3e38])
    picks = cdpruner.greedy_map(diagonal.diag().to(device), 9, backend=backend)
    assert picks.tolist() == [8, 4, 1, 7, 3, 5, 0, 2, 6]


@settings(max_examples=15)
@given(st.integers(1, 300), st.lists(st.floats(width=32), min_size=1, max_size=6))
def test_any_matrix_gives_distinct_picks(device, backend, n, values):
    choices = torch.randint(len(values) + 1, (n, n), generator=torch.Generator().manual_seed(n))
    kernel, keep = torch.tensor([*values, 1.0])[choices].to(device), min(n, 12)
    picks = cdpruner.greedy_map(kernel, keep, backend=backend).tolist()
    assert len(set(picks) & set(range(n))) == keep
