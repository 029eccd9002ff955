"""The inputs on which the original goes wrong, on both backends."""

import math

import pytest
import torch

from tests.helpers import DTYPES, assert_same, bunny
from tokensieve import vidcom2
from tokensieve.perf.suites.vidcom2.original import eager_mask


def test_high_q_never_empties_a_flat_frame(device, backend):
    tokens = bunny(8, 16, 96)
    tokens[2] = tokens.mean((0, 1))
    assert eager_mask(tokens, 0.93).view(8, 16)[2].sum() == 0

    selection = vidcom2.select(tokens.to(device), 0.93, backend=backend)
    assert selection.frame_counts.tolist() == [1] * 8


def test_bfloat16_picks_equal_float64(device, backend):
    tokens = bunny(6).bfloat16()
    exact = vidcom2.select(tokens.double(), 0.5)
    assert not torch.equal(eager_mask(tokens, 0.5), exact.mask.flatten())
    assert_same(vidcom2.select(tokens.to(device), 0.5, backend=backend), exact)


def test_float16_near_5000_does_not_overflow(device, backend):
    tokens = (bunny(3, 32, 64) * 300).clamp(-5000, 5000).half()
    assert tokens.flatten(0, 1).var(0).isinf().sum() > 32
    selection = vidcom2.select(tokens.to(device), 0.5, backend=backend)
    assert_same(selection, vidcom2.select(tokens.double(), 0.5))


def test_variance_survives_a_mean_of_1000_with_a_spread_of_a_tenth(device, backend):
    noise = torch.randn(3, 100, 64, generator=torch.Generator().manual_seed(0))
    noise = (noise - noise.mean((0, 1))) / noise.std((0, 1))
    tokens = 1000 + noise * torch.linspace(0.11, 0.1, 64)
    channels = vidcom2.low_variance_channels(tokens.to(device), 32, backend=backend)
    assert channels.tolist() == list(range(32, 64))


def test_a_zero_token_in_float16_is_ordinary(device, backend):
    tokens = bunny(3, 16, 64).half()
    tokens[1, 4] = 0
    selection = vidcom2.select(tokens.to(device), 0.5, backend=backend)
    assert_same(selection, vidcom2.select(tokens.double(), 0.5))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_non_finite_token_counts_as_zeros(device, backend, dtype, value):
    zeroed = bunny(2, 40, 300).to(device, dtype)
    broken = zeroed.clone()
    for frame, token, channel in [(0, 0, 299), (1, 39, 0)]:
        zeroed[frame, token] = 0
        broken[frame, token] = 60_000  # Its finite channels must not count either.
        broken[frame, token, channel] = value

    channels = vidcom2.low_variance_channels(zeroed, 150, backend=backend)
    assert torch.equal(vidcom2.low_variance_channels(broken, 150, backend=backend), channels)
    inner = channels[1:-1]  # Leaves the broken channels out.
    assert_same(
        vidcom2.gaussian_similarity(broken, inner, backend=backend),
        vidcom2.gaussian_similarity(zeroed, inner, backend=backend),
    )


@pytest.mark.parametrize("value", [math.nan, 1e30])
def test_a_non_finite_or_overflowing_token_is_kept_last(device, backend, value):
    tokens = bunny(3, 10, 32).to(device)
    tokens[0, 3] = tokens[1, 0] = tokens[2, 9] = value
    mask = vidcom2.select(tokens, 0.09, backend=backend).mask
    assert (~mask).nonzero().tolist() == [[0, 3], [1, 0], [2, 9]]


def test_a_frame_of_nan_keeps_one_token(device, backend):
    tokens = bunny(3, 10, 32).to(device)
    tokens[1] = math.nan
    selection = vidcom2.select(tokens, 0.5, backend=backend)
    assert selection.mask[1].tolist() == [True] + [False] * 9
    assert len(selection.indices) == 15


@pytest.mark.parametrize("q", [1.5, 75, -0.5, 1, math.nan])
def test_q_outside_its_range_is_refused(q, backend):
    tokens = torch.zeros(2, 4, 8)
    for call in (
        lambda: vidcom2.select(tokens, q, backend=backend),
        lambda: vidcom2.compute_retention_mask(tokens[0], (1, 2, 2), 1, q, backend=backend),
        lambda: vidcom2.compute_retained_tokens_count(4, 2, q),
    ):
        with pytest.raises(ValueError, match=rf"q must be a fraction in \[0, 1\), got {q}"):
            call()
