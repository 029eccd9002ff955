"""What `divprune.select` promises, on every backend."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import DTYPES, astronaut, randn, relaid
from tokensieve import divprune
from tokensieve.perf.suites.divprune.parity import order_of, verify
from tokensieve.reference.fast import divprune as fast


def order(tokens, device, backend, keep=None):
    return order_of(tokens[None].to(device), keep or len(tokens), backend)[0].tolist()


def at_angles(*degrees):
    radians = torch.tensor(degrees).float().deg2rad()
    return torch.stack([radians.cos(), radians.sin()], 1)


def test_the_rule_worked_by_hand(device, backend):
    """100° is the most isolated. 230° is farthest from it, and 0° is farthest from both."""
    assert order(at_angles(0, 10, 100, 200, 230), device, backend) == [2, 4, 0, 3, 1]


def test_the_first_pick_goes_by_the_nearest_token_and_not_by_the_mean(device, backend):
    assert order(at_angles(0, 1, 2, 3, 40, 180, 181), device, backend, keep=1) == [4]


@pytest.mark.parametrize("seed", range(4))
def test_two_tokens_that_are_each_others_nearest_tie(device, backend, seed):
    tokens = torch.randn(2, 300, generator=torch.Generator().manual_seed(seed))
    assert order(tokens, device, backend) == [0, 1]


def test_copies_come_after_all_the_originals_and_by_index(device, backend):
    picks = order(astronaut(23)[0].repeat(3, 1), device, backend)
    assert (picks[0], sorted(picks[:23]), picks[23:]) == (0, [*range(23)], [*range(23, 69)])


def test_a_zero_token_is_at_distance_one_even_from_another(device, backend):
    tokens = torch.cat([at_angles(0, 10, 180), torch.zeros(2, 2)])
    assert order(tokens, device, backend) == [2, 0, 3, 4, 1]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e30])
def test_non_finite_tokens_come_last_and_change_nothing_else(device, backend, value):
    tokens, finite = astronaut(12, 40)[0], [1, 2, 3, 4, 6, 7, 8, 9, 10, 11]
    expected = [finite[i] for i in order(tokens[finite], device, backend)]
    tokens[0, 3] = tokens[5, 39] = value
    assert order(tokens, device, backend) == [*expected, 0, 5]


@settings(max_examples=20)
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 140), st.integers(1, 80)),
    axes=st.permutations([0, 1, 2]),
    gap=st.integers(0, 1),
    dtype=st.sampled_from(DTYPES),
    keep=st.integers(1, 30),
)
def test_any_shape_and_strides(device, backend, shape, axes, gap, dtype, keep):
    tokens = relaid(randn(*shape).to(device, dtype), axes, gap)
    before = tokens.clone()
    verify(tokens, min(keep, shape[1]), backend=backend)
    assert torch.equal(tokens, before)


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from([-2, -1, 0, 1, 4])), min_size=1))
def test_ties_go_to_the_lowest_index(device, backend, pairs):
    """The tokens lie on the axes, so every distance is exactly 0, 1 or 2."""
    tokens = torch.stack([torch.eye(6)[axis] * length for axis, length in pairs])
    distances = (1 - tokens.sign() @ tokens.sign().T).tolist()
    left, expected = list(range(len(pairs))), []
    while left:
        expected.append(
            max(
                left, key=lambda i: min([3] + [distances[i][j] for j in expected or left if j != i])
            )
        )
        left.remove(expected[-1])
    assert order(tokens, device, backend) == expected


def test_the_cpu_path_in_strips_of_uneven_width(monkeypatch):
    monkeypatch.setattr(fast, "STRIP", 7)
    tokens = astronaut(45)[0]
    assert order(tokens, "cpu", "auto") == order(tokens, "cpu", "reference")


@pytest.mark.parametrize(
    ("shape", "keep"), [((5, 3), 2), ((2, 3, 5, 4), 5), ((2, 5, 3), 0), ((0, 5, 3), 2), ((0, 3), 0)]
)
def test_the_result_has_the_leading_dimensions(device, backend, shape, keep):
    picks = divprune.select(randn(*shape).to(device).requires_grad_(), keep, backend=backend)
    assert (picks.shape, picks.dtype) == ((*shape[:-2], keep), torch.int64)


@pytest.mark.parametrize(
    ("tokens", "keep", "backend", "error", "message"),
    [
        (torch.ones(4), 1, "auto", ValueError, r"tokens must have shape \[..., N, D\]"),
        ([torch.ones(4, 2)], 1, "auto", TypeError, "tokens must be a tensor"),
        (torch.ones(4, 2).long(), 1, "auto", TypeError, "tokens must be float32"),
        (torch.ones(4, 2).double(), 1, "triton", TypeError, "tokens must be float32"),
        (torch.ones(4, 0), 1, "auto", ValueError, "1 to 65,536 channels"),
        (
            torch.ones(16_385, 1),
            1,
            "auto",
            ValueError,
            "tokens in an item must be from 0 to 16,384",
        ),
        (torch.ones(4, 2), 5, "auto", ValueError, "keep must be from 0 to 4, got 5"),
        (torch.ones(4, 2), 0.5, "auto", TypeError, "keep must be an integer"),
        (torch.ones(4, 2), 1, "cuda", ValueError, "backend must be"),
    ],
)
def test_bad_arguments(tokens, keep, backend, error, message):
    with pytest.raises(error, match=message):
        divprune.select(tokens, keep, backend=backend)
