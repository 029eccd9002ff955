"""The code that is tuned for a CPU picks as the oracle does, however it divides a video."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import DTYPES, assert_same, randn, relaid
from tokensieve import evs
from tokensieve.perf.suites.evs.parity import require_selection
from tokensieve.reference.fast import evs as fast


@settings(max_examples=150)
@given(
    shape=st.tuples(st.integers(1, 6), st.integers(1, 9), st.integers(2, 70)),
    dtype=st.sampled_from([*DTYPES, torch.float64]),
    layout=st.tuples(st.permutations(range(3)), st.integers(0, 1)),
    odd_token=st.sampled_from([None, 0, torch.nan, torch.inf]),
    part=st.sampled_from([1, 200, 2**20]),
    large=st.sampled_from([1, 2**18]),
    short=st.sampled_from([0, 0, 2**17]),
    share=st.floats(0, 1),
)
def test_any_shape_strides_and_part_size(
    shape, dtype, layout, odd_token, part, large, short, share
):
    frames, per_frame, _ = shape
    tokens = randn(*shape).to(dtype)
    tokens[-1, ::2] = tokens[frames // 2, ::2].clone()
    if odd_token is not None:
        tokens[frames // 2, -1] = odd_token
    keep = per_frame + round(share * (frames - 1) * per_frame)
    with mock.patch.multiple(fast, PART_ELEMENTS=part, LARGE_FRAME=large, SHORT_CLIP=short):
        require_selection(tokens, evs.select(relaid(tokens, *layout), keep=keep), keep)


@pytest.mark.parametrize(("short", "large"), [(2**17, 1), (0, 1), (0, 2**18)])
def test_a_video_that_alternates_between_two_frames_ties_exactly(monkeypatch, short, large):
    monkeypatch.setattr(fast, "SHORT_CLIP", short)
    monkeypatch.setattr(fast, "LARGE_FRAME", large)
    tokens = randn(2, 5, 37).repeat(4, 1, 1)
    for keep in (6, 14, 23):
        expected = evs.select(tokens.double(), keep=keep, backend="reference")
        assert_same(evs.select(tokens, keep=keep), expected)


@pytest.mark.parametrize("width", [37, 576, 20_000])
@pytest.mark.parametrize("noise", [0, 1e-5, 1e-3, 1e-1])
def test_a_short_clip_orders_changes_that_a_cosine_rounds_away(width, noise):
    steps = randn(3, 9, width) * torch.linspace(0, noise, 9)[:, None]
    tokens = 3 + randn(1, 9, width) + steps
    for keep in range(9, 28):
        require_selection(tokens, evs.select(tokens, keep=keep), keep)
