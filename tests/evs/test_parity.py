"""The parity rule can fail, and the suite's other parts agree with the op."""

import math

import pytest
import torch

from tests.helpers import bunny
from tokensieve import evs
from tokensieve.perf.harness.parity import ParityError
from tokensieve.perf.suites.evs import SUITE
from tokensieve.perf.suites.evs.original import eager_mask
from tokensieve.perf.suites.evs.parity import require_selection
from tokensieve.reference._video import selection_of


@pytest.fixture
def tokens():
    """Positions 4 and 5 change, 6 and 7 are zeros, 8 and 9 repeat, and 10 and 11 are broken."""
    tokens = bunny(2, 4, 16)[[0, 1, 1]]
    tokens[1, 2:], tokens[2, 2:] = 0, math.nan
    return tokens


@pytest.mark.parametrize(
    ("picks", "message"),
    [
        ([0, 1, 2, 6], "took a score"),
        ([0, 1, 2, 3, 4], "took a score"),
        ([*range(9), 10], "took a score"),
        ([0, 1, 2, 3, 7], "a tie of zero tokens"),
        ([*range(8), 9], "a tie of repeated tokens"),
        ([*range(10), 11], "a tie of non-finite tokens"),
    ],
)
def test_wrong_picks_fail(tokens, picks, message):
    assert require_selection(tokens, evs.select(tokens, keep=len(picks)), len(picks)) == 0
    with pytest.raises(ParityError, match=message):
        require_selection(tokens, selection_of(torch.tensor(picks), 3, 4), len(picks))


@pytest.mark.parametrize("field", evs.Selection._fields)
def test_outputs_that_disagree_fail(tokens, field):
    right = evs.select(tokens, keep=6)
    with pytest.raises(ParityError, match=field):
        require_selection(tokens, right._replace(**{field: getattr(right, field).flip(0)}), 6)


def test_a_cosine_in_float32_fails_on_still_video():
    frames = bunny(6, 16)
    for tokens, is_right in [(frames, True), (frames[0].lerp(frames, 3e-4), False)]:
        mask = eager_mask(tokens, 0.5)
        assert torch.equal(mask, evs.select(tokens, 0.5).mask.flatten()) == is_right
    with pytest.raises(ParityError, match="took a score"):
        require_selection(tokens, selection_of(mask.nonzero()[:, 0], 6, 16), 48)


def test_all_contenders_take_what_a_user_gives():
    (workload,) = SUITE.given(bunny(4, 5, 8), q=0.5)
    arguments = workload.make(torch.device("cpu"))
    assert SUITE.verify(*arguments, backend="auto") == "10 picks exact"
    mask = SUITE.op(*arguments).mask
    assert torch.equal(SUITE.reference(*arguments).mask, mask)
    assert torch.equal(SUITE.original()[1](*arguments), mask.flatten())
