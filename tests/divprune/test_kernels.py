"""DivPrune's kernels, run: no config, schedule or grouping changes the picks."""

import pytest
import torch

from tests.helpers import assert_same, astronaut, bunny, randn
from tokensieve import divprune
from tokensieve.kernels.divprune import _distances
from tokensieve.kernels.divprune._picks import picks_config
from tokensieve.perf.suites.divprune.parity import order_of
from tokensieve.testing.interpreter import checked


@pytest.mark.parametrize("candidates", [1, 2, 4, 8])
@pytest.mark.parametrize("flavour", ["real", "ties", "fewer tokens than candidates"])
def test_any_number_of_candidates_gives_the_greedy_picks(device, candidates, flavour):
    tokens = {
        "real": astronaut(50, 64)[0],
        "ties": torch.cat([torch.eye(4), -torch.eye(4), torch.zeros(1, 4)]).repeat_interleave(2, 0),
        "fewer tokens than candidates": randn(3, 5),
    }[flavour][None].to(device)
    keep = min(tokens.shape[1], 40)
    with picks_config.override(CANDIDATES=candidates):
        assert_same(order_of(tokens, keep, "triton"), order_of(tokens, keep, "reference"))


@pytest.mark.interpreter
def test_most_candidates_are_accepted():
    """Each candidate costs the read of one row of the matrix."""
    with checked() as traffic, picks_config.override(CANDIDATES=4):
        divprune.select(astronaut(256, 64)[0], 64, backend="triton")
    assert 64 < traffic[-1].read["matrix_ptr"] / (4 * 256) < 2 * 64


def test_a_batch_in_groups(device, monkeypatch):
    tokens = bunny(5, 20, 32).to(device)
    monkeypatch.setattr(_distances, "SCRATCH_BYTES", 2 * 4 * 20 * 32)
    assert len(_distances.new_distances(tokens).matrix) == 2
    assert_same(order_of(tokens, 7, "triton"), order_of(tokens, 7, "reference"))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_two_billion(device, axis):
    """The storage is 4 GB, and a CPU only ever touches a few pages of it."""
    strides = [9, 3, 1]
    strides[axis] = 2**30 + 16
    tokens = torch.empty_strided((3, 3, 3), strides, dtype=torch.float16, device=device)
    tokens.copy_(randn(3, 3, 3))
    assert_same(order_of(tokens, 3, "triton"), order_of(tokens.contiguous(), 3, "reference"))
