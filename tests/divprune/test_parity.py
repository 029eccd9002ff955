"""DivPrune's checker must refuse wrong picks, and its rival must be the official loop."""

import math

import pytest
import torch

from tests.divprune.test_ops import at_angles
from tests.helpers import astronaut, bunny
from tokensieve.perf import data
from tokensieve.perf.harness.goals import judge
from tokensieve.perf.harness.parity import ParityError
from tokensieve.perf.harness.suite import OURS
from tokensieve.perf.suites.divprune import SUITE
from tokensieve.perf.suites.divprune.original import eager_picks
from tokensieve.perf.suites.divprune.parity import replay, verify
from tokensieve.reference.fast import divprune as fast


def test_the_rival_is_the_official_loop():
    golden = data.load("golden/divprune.pt")
    assert torch.equal(eager_picks(astronaut()[0][None].double(), 128)[0], golden["astronaut"])
    assert torch.equal(eager_picks(bunny().double(), 16), golden["bunny"])
    assert eager_picks(bunny().to("meta"), 3).shape == (16, 3)  # It never syncs.


@pytest.mark.parametrize(
    ("picks", "message"),
    [
        ([2, 2], "not distinct"),
        ([2, 7], "in range"),
        ([4], "pick 0, token 4, is"),
        ([2, 3], "pick 1, token 3, is"),
        ([2, 4, 3], "pick 2, token 3, is"),
        ([2, 4, 5], "must come last"),
        ([2, 4, 0, 3, 1, 6], "lowest index first"),
    ],
)
def test_the_replay_refuses_wrong_picks(picks, message):
    tokens = at_angles(0, 10, 100, 200, 230, math.nan, math.nan)
    assert replay(tokens, torch.tensor([2, 4, 0, 3, 1, 5, 6])) == 0
    with pytest.raises(ParityError, match=message):
        replay(tokens, torch.tensor(picks))


def test_the_replay_allows_a_near_tie_and_no_more():
    def tokens(gap):
        return torch.tensor([[1, 0], [0, 1], [gap, 1]], dtype=torch.float64)

    assert replay(tokens(5e-6), torch.tensor([0, 2])) == pytest.approx(5e-6)
    with pytest.raises(ParityError, match=r"2\.0e-05 nearer"):
        replay(tokens(2e-5), torch.tensor([0, 2]))


def test_verify_refuses_distances_rounded_to_bfloat16(monkeypatch):
    tokens, exact = astronaut(300)[0][None], fast._distances
    verify(tokens, 100, backend="auto")
    monkeypatch.setattr(
        fast, "_distances", lambda *a: torch.tensor(exact(*a)).bfloat16().float().numpy()
    )
    with pytest.raises(ParityError, match="nearer than the farthest"):
        verify(tokens, 100, backend="auto")


def test_verify_refuses_indices_that_are_not_the_picks(monkeypatch):
    monkeypatch.setattr("tokensieve.divprune.select", lambda x, keep, **_: torch.arange(keep)[None])
    with pytest.raises(ParityError, match="indices"):
        verify(astronaut(30)[0][None], 5, backend="auto")


@pytest.mark.parametrize(
    ("gpu", "us", "verdict"),
    [("NVIDIA H100", 80, "met"), ("NVIDIA H200", 81, "missed"), ("Tesla T4", 9, "not measured")],
)
def test_a_fixed_time_is_judged_as_a_target(gpu, us, verdict):
    (goal,) = SUITE.named("576→64, D=4096 bfloat16").goals
    assert judge(vars(goal), {OURS: {"graph": {"median_us": us}}}, gpu)["verdict"] == verdict
