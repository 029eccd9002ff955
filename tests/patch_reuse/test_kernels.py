"""Patch reuse's kernel and CPU path against the oracle."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import DTYPES, randn, relaid
from tokensieve.perf.suites.patch_reuse import synthetic, verify
from tokensieve.testing.interpreter import checked
from tokensieve.testing.targets import TARGETS


@st.composite
def layouts(draw):
    """A shape, its patch size, and an order in which to store its dimensions."""
    frames, patch_size = draw(st.integers(1, 8)), draw(st.sampled_from([None, None, 1, 3, 4, 14]))
    if patch_size is None:
        shape = frames, draw(st.integers(1, 7)), draw(st.sampled_from([1, 2, 24, 31, 130]))
    else:
        sides = st.integers(patch_size, 3 * patch_size)
        shape = frames, draw(st.integers(1, 3)), draw(sides), draw(sides)
    return shape, patch_size, draw(st.permutations(range(len(shape))))


@settings(max_examples=60)
@given(
    layout=layouts(),
    dtype=st.sampled_from([*DTYPES, torch.uint8]),
    gap=st.integers(0, 2),
    threshold=st.sampled_from([0, 0.5, 1, 2, 5]),
    flavour=st.sampled_from(["plain", "ties", "repeats", "broken"]),
)
def test_shapes_strides_and_ties(device, layout, dtype, gap, threshold, flavour):
    shape, patch_size, order = layout
    values = (synthetic(shape) * 30 + 100).clamp(0, 255)
    if flavour == "ties":
        values = values[0].round() + randn(shape[0]).round().view(-1, *[1] * (len(shape) - 1))
    elif flavour == "repeats":
        values = values[torch.arange(shape[0]) // 2]
    elif flavour == "broken" and dtype.is_floating_point:
        values[randn(*shape) > 2.3] = math.nan
    patches = relaid(values.to(device, dtype), order, gap)
    for backend in ("triton", "reference", "auto"):
        verify(patches, threshold, patch_size, backend=backend)


@pytest.mark.parametrize("far", range(4))
def test_offsets_past_32_bits(device, far):
    small = synthetic((3, 3, 3, 3), device).half()
    strides = [2**30 + 1 if axis == far else 3**axis for axis in range(4)]
    storage = small.new_empty(2**31 + 128)  # On a CPU, only the pages that are touched are real.
    pixels = storage.as_strided(small.shape, strides).copy_(small)
    for patches, patch_size in [(pixels, 1), (pixels, 3), (pixels[:, 0], None)]:
        verify(patches, 0.02, patch_size, backend="triton")


@pytest.mark.interpreter
def test_one_launch_reads_each_whole_patch_once():
    pixels = synthetic((5, 3, 30, 45)).bfloat16()
    with checked(TARGETS["sm_90"].gpu) as traffic:
        verify(pixels, 0.08, 14, backend="triton")
    assert [launch.read["pixels_ptr"] for launch in traffic] == [pixels[..., :28, :42].nbytes]
