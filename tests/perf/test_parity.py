"""The checker can fail."""

import math

import pytest
import torch

from tests.helpers import bunny
from tokensieve import vidcom2
from tokensieve.perf.harness.parity import (
    ParityError,
    require_close,
    require_equal,
    require_smallest,
)
from tokensieve.perf.suites.vidcom2 import verify

ONES = torch.ones(4)


def test_values_may_be_three_times_as_wrong_as_the_reference():
    assert require_close("x", ONES + 2.9e-4, ONES + 1e-4, ONES.double()) == pytest.approx(
        2.9e-4, 1e-3
    )
    for wrong in (ONES + 3.1e-4, ONES * math.nan, ONES * math.inf, ONES[:1], ONES.half()):
        with pytest.raises(ParityError):
            require_close("x", wrong, ONES + 1e-4, ONES.double())


@pytest.mark.parametrize("value", [math.nan, math.inf, 2])
def test_a_broken_reference_excuses_nothing(value):
    with pytest.raises(ParityError, match="the reference itself"):
        require_close("x", ONES + 1, ONES * value, ONES.double())


def test_picks_may_differ_only_by_a_near_tie():
    scores = torch.tensor([3.0, 1.0, 2.0, 2.000001, 2.1])
    require_smallest("x", torch.tensor([1, 3]), scores, 2, 1e-5)
    for wrong in ([1, 4], [1, 1], [2, 1], [1], [1, 5], [-1, 1]):
        with pytest.raises(ParityError):
            require_smallest("x", torch.tensor(wrong), scores, 2, 1e-5)


def test_equality_is_strict():
    for wrong in (ONES.cumsum(0), ONES.double(), ONES[None]):
        with pytest.raises(ParityError):
            require_equal("x", wrong, ONES)


@pytest.mark.parametrize(
    ("function", "spoil", "stage"),
    [
        ("low_variance_channels", lambda c: torch.arange(len(c)), "channels"),
        ("gaussian_similarity", lambda s: (s[0], s[1] + 2e-5), "similarity"),
        ("gaussian_similarity", lambda s: s[::-1], "similarity"),
        ("select", lambda s: s._replace(mask=s.mask.roll(1, 1)), "mask"),
        ("select", lambda s: s._replace(indices=s.indices.flip(0)), "indices"),
        ("select", lambda s: s._replace(frame_counts=s.frame_counts + 1), "frame_counts"),
    ],
)
def test_verify_names_the_stage_that_is_wrong(monkeypatch, function, spoil, stage):
    right = getattr(vidcom2, function)
    monkeypatch.setattr(vidcom2, function, lambda *args, **kwargs: spoil(right(*args, **kwargs)))
    with pytest.raises(ParityError, match=f"^{stage}:"):
        verify(bunny(3, 16, 64), 0.5, backend="reference")
