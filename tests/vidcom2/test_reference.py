"""The reference against the algorithm written out one token at a time."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import bunny
from tokensieve.perf import data
from tokensieve.reference import vidcom2
from tokensieve.reference.fast import vidcom2 as fast


def pick_one_by_one(similarity, budgets, keep):
    ranked = sorted((s, t, p) for t, row in enumerate(similarity) for p, s in enumerate(row))
    kept = []
    for frame, budget in enumerate(budgets):
        kept += [token for token in ranked if token[1] == frame][:budget]
    while len(kept) > keep:
        frames = [token[1] for token in kept]
        kept.remove(max(token for token in kept if frames.count(token[1]) > 1))
    while len(kept) < keep:
        kept.append(next(token for token in ranked if token not in kept))
    return sorted(t * len(similarity[0]) + p for _, t, p in kept)


@settings(max_examples=300)
@given(st.integers(1, 6), st.integers(1, 9), st.floats(0, 0.99), st.integers(0, 2**16))
def test_tiers_equal_moving_one_token_at_a_time(frames, per_frame, q, seed):
    generator = torch.Generator().manual_seed(seed)
    to_video, to_frame = 2 + torch.randint(4, (2, frames, per_frame), generator=generator) / 64
    finite = torch.rand(frames, per_frame, generator=generator) > 0.15

    means = [sum(row) / per_frame for row in to_video.tolist()]
    odds = [math.exp((min(means) - mean) / 0.01) for mean in means]
    shares = [min(1, (1 - q) * (1 + (odd / sum(odds) - 1 / frames))) for odd in odds]
    budgets = [
        max(1, min(round(share * per_frame), usable))
        for share, usable in zip(shares, finite.sum(1).tolist(), strict=True)
    ]
    similarity = (to_video + to_frame).masked_fill(~finite, math.inf).tolist()
    keep = max(frames, int(frames * per_frame * (1 - q)))

    picked = vidcom2.pick(to_video, to_frame, finite, q)
    assert picked.indices.tolist() == pick_one_by_one(similarity, budgets, keep)


@pytest.mark.parametrize("module", [vidcom2, fast])
def test_statistics_follow_the_equations(module):
    tokens = bunny(3, 10, 40).double()
    variance = tokens.var((0, 1), correction=0)
    torch.testing.assert_close(vidcom2.channel_variance(tokens), variance)
    torch.testing.assert_close(fast.channel_variance(tokens, torch.ones(3, 10) > 0), variance)

    channels = variance.argsort()[:20]
    unit = torch.nn.functional.normalize(tokens[..., channels], dim=-1)
    centres = unit.mean((0, 1)), unit.mean(1, keepdim=True)
    for actual, centre in zip(module.gaussian_similarity(tokens, channels), centres, strict=True):
        distance = ((unit - centre) ** 2).sum(-1)
        expected = sum(torch.exp(-distance / (2 * 2.0**power)) for power in range(-3, 2))
        torch.testing.assert_close(actual, expected, rtol=1e-13, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_golden_in_both_widths(dtype):
    for case in data.load("golden/vidcom2.pt"):
        tokens = bunny(case["frames"], case["tokens"], case["channels"]).to(dtype)
        for module in (vidcom2, fast):
            assert torch.equal(module.select(tokens, case["q"]).mask, case["mask"])


def test_it_never_syncs_and_traces_whole():
    assert vidcom2.select(torch.empty(4, 10, 8, device="meta"), 0.5).indices.shape == (20,)
    traced = torch.compile(vidcom2.select, fullgraph=True, backend="aot_eager")
    tokens = bunny(4, 10, 32)
    assert torch.equal(traced(tokens, 0.5).mask, vidcom2.select(tokens, 0.5).mask)


def test_a_long_video_is_measured_in_parts():
    tokens = torch.randn(2, 2**14, 130, generator=torch.Generator().manual_seed(0))
    tokens *= torch.arange(130)
    variance = fast.channel_variance(tokens, vidcom2.is_finite(tokens))
    torch.testing.assert_close(variance, tokens.double().var((0, 1), correction=0).float())
