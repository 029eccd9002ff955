"""CDPruner's checker must refuse wrong picks, and its rival must be the official loop."""

import pytest
import torch

from tests.helpers import astronaut
from tokensieve.perf import data
from tokensieve.perf.harness.parity import ParityError
from tokensieve.perf.suites.cdpruner.original import eager_picks
from tokensieve.perf.suites.cdpruner.parity import replay, verify
from tokensieve.reference import cdpruner as reference
from tokensieve.reference.fast import _greedy


def test_the_rival_is_the_official_loop():
    for case in data.load("golden/cdpruner.pt"):
        tokens, text = astronaut(case["tokens"])
        picks = eager_picks(tokens[None], text, case["keep"], weight=1, negate=True)
        assert torch.equal(picks[0], case["picks"])
    assert eager_picks(tokens[None].to("meta"), None, 3).shape == (1, 3)  # It never syncs.


@pytest.mark.parametrize(
    ("picks", "message"),
    [
        ([0, 0], "not distinct"),
        ([0, 6], "in range"),
        ([1, 0], "pick 0, token 1, is 1.0e-01 below"),
        ([0, 1], "pick 1, token 1, is"),  # The top of the diagonal, but token 0 explains it.
        ([0, 3], "pick 1, token 3, is 2.0e-05 below"),
        ([0, 2, 3, 4], "must come last"),
        ([0, 2, 3, 1, 5], "lowest index first"),
    ],
)
def test_the_replay_refuses_wrong_picks(picks, message):
    matrix = torch.tensor(
        [1, 0.9, 0.5, 0.5 - 2e-5, torch.nan, torch.nan], dtype=torch.float64
    ).diag()
    matrix[0, 1] = matrix[1, 0] = 0.9
    kernel = reference.Kernel(matrix, torch.zeros(6))
    assert replay(kernel, torch.tensor([0, 2, 3, 1, 4])) == 0
    with pytest.raises(ParityError, match=message):
        replay(kernel, torch.tensor(picks))


def test_the_replay_allows_a_near_tie():
    kernel = reference.Kernel(
        torch.tensor([1, 1 - 5e-6], dtype=torch.float64).diag(), torch.zeros(2)
    )
    assert replay(kernel, torch.tensor([1, 0])) == pytest.approx(5e-6)


@pytest.mark.parametrize("weighting", ["blend", "exp"])
def test_verify_refuses_rows_that_are_updated_wrongly(monkeypatch, weighting):
    tokens, text = astronaut(300)
    verify(tokens[None], text, 100, weighting=weighting, backend="auto")
    shares = _greedy._shares
    monkeypatch.setattr(_greedy, "_shares", lambda *a: 0.9 * shares(*a))
    with pytest.raises(ParityError, match="below the best gain"):
        verify(tokens[None], text, 100, weighting=weighting, backend="auto")


def test_verify_refuses_a_wrong_relevance(monkeypatch):
    tokens, text = astronaut(20)
    right = reference.relevance
    monkeypatch.setattr(
        "tokensieve.cdpruner.relevance", lambda x, t, **_: right(x, t, False) + 1e-4
    )
    with pytest.raises(ParityError, match="relevance"):
        verify(tokens[None], text, 5, backend="reference")
