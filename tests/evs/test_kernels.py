"""EVS's kernels against the oracle."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import DTYPES, assert_same, bunny, randn, relaid
from tokensieve import evs
from tokensieve.kernels import _selection
from tokensieve.kernels import evs as kernels
from tokensieve.kernels.evs import _changes as changes
from tokensieve.perf.suites.evs.parity import require_selection
from tokensieve.reference import evs as reference
from tokensieve.testing.interpreter import checked
from tokensieve.testing.targets import TARGETS

H100 = TARGETS["sm_90"].gpu


def verify(tokens, keep, backend="triton"):
    require_selection(tokens, evs.select(tokens, keep=keep, backend=backend), keep)


@settings(max_examples=30)
@given(
    shape=st.tuples(st.integers(1, 13), st.integers(1, 19), st.sampled_from([1, 2, 3, 31, 130])),
    share=st.floats(0, 1),
    dtype=st.sampled_from(DTYPES),
    order=st.permutations([0, 1, 2]),
    gap=st.integers(0, 2),
    flavour=st.sampled_from(["plain", "ties", "still", "zeros", "broken"]),
)
def test_shapes_strides_and_ties(device, shape, share, dtype, order, gap, flavour):
    frames, per_frame, _ = shape
    values = randn(*shape)
    some = values[..., 0] > 0.3
    if flavour == "ties":
        values = values.sign()
    elif flavour == "still":
        values = values[:1].where(~some[..., None], values)
    elif flavour == "zeros":
        values[some] = 0
    elif flavour == "broken":
        values[some, -1] = math.nan
    tokens = relaid(values.to(device, dtype), order, gap)
    for backend in ("triton", "reference", "auto"):
        verify(tokens, per_frame + int(share * (frames - 1) * per_frame), backend)


@pytest.mark.parametrize("channels", [576, 2100])
@pytest.mark.parametrize("noise", [1, 1e-2, 1e-5])
def test_keys_hold_the_distance_to_float32s_accuracy(device, channels, noise):
    still = bunny(4, 4).transpose(0, 1).flatten(1)[:3, :channels]
    tokens = (still + noise * still.std() * randn(7, 3, channels)).to(device)
    keys = changes.change_keys(H100, tokens, None)[1:].double()
    distance = (changes.REPEATED_KEY.value - keys) / changes.STEPS_PER_UNIT.value
    expected = (2 * reference.changes(tokens.double())[1:]).sqrt()
    torch.testing.assert_close(distance, expected, rtol=2e-7, atol=6e-8)


def test_tiny_blocks_make_every_loop_repeat(device):
    with kernels.kept_config.override(programs=2, BLOCK=64, BLOCK_T=2, BLOCK_P=16):
        verify(bunny(7, 37, 24).to(device), 100)


@pytest.mark.parametrize("keep", [9, 200, 400, 630])
def test_the_search_of_a_long_video(device, monkeypatch, keep):
    """Runs of the longest length, and cuts among changed, repeated and broken tokens."""
    monkeypatch.setattr(_selection, "MOST_FOR_ONE_SEARCH", 0)
    monkeypatch.setattr(_selection, "BLOCK_KEYS", 256)
    tokens = randn(35, 9, 8).repeat_interleave(2, 0).to(device)
    tokens[3::7, 4] = math.inf
    with changes.changes_config.override(programs=1):
        verify(tokens, keep)


@pytest.mark.parametrize("strides", [(2**30, 8, 1), (8, 2**30, 1), (3, 1, 2**30)])
def test_offsets_past_32_bits(device, strides):
    small = bunny(3, 3, 3).half().to(device)
    storage = small.new_empty(2**31 + 32)  # On a CPU, only the pages that are touched are real.
    tokens = storage.as_strided(small.shape, strides).copy_(small)
    assert_same(evs.select(tokens, keep=6, backend="triton"), reference.select(small.double(), 6))


@pytest.mark.interpreter
@pytest.mark.parametrize("frames", [1, 2, 7, 12, 32])
def test_the_h100s_configs_read_the_input_little_more_than_once(frames):
    tokens = randn(frames, 2, 3584).bfloat16()  # So few places give the shortest runs.
    with checked(H100) as traffic:
        verify(tokens, frames + 1)
    first, second = (launch.read.get("tokens_ptr", 0) for launch in traffic)
    assert tokens.nbytes <= first <= 1.2 * tokens.nbytes
    assert second == 0
