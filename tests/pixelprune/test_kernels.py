"""PixelPrune's kernels and CPU path against the reference."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import DTYPES, randn, relaid
from tokensieve import pixelprune
from tokensieve.kernels.pixelprune._repeats import repeats_config
from tokensieve.kernels.pixelprune._wavefront import wavefront_config
from tokensieve.perf.suites.pixelprune import THRESHOLD, gradients, pages, verify
from tokensieve.reference import pixelprune as reference
from tokensieve.reference.fast import pixelprune as fast
from tokensieve.testing.interpreter import checked
from tokensieve.testing.targets import TARGETS

H100 = TARGETS["sm_90"].gpu

both_kernels = pytest.mark.parametrize("threshold", [0, THRESHOLD])


def few_levels(shape):
    """Tokens of a few grey levels, so that most differences are 0 or exactly a threshold."""
    return (randn(*shape[:3], 1) * 1.2).round().expand(shape) / 16


def broken(shape):
    return pages(shape, 0).masked_fill(randn(*shape[:3], 1) * randn(shape[3]) > 1.5, math.nan)


PICTURES = {
    "clean page": lambda shape: pages(shape, 0),
    "noisy page": lambda shape: pages(shape, 0.07),
    "gradient": gradients,
    "few levels": few_levels,
    "broken": broken,
}
SIDES = st.integers(2, 7)
GRIDS = {
    "rectangle": st.tuples(SIDES, SIDES),
    "one row": st.tuples(st.just(1), st.integers(1, 12)),
    "one column": st.tuples(st.integers(1, 12), st.just(1)),
}


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("picture", PICTURES)
@settings(max_examples=6)
@given(
    data=st.data(),
    images=st.integers(1, 2),
    width=st.sampled_from([3, 1, 33, 300]),
    dtype=st.sampled_from([*DTYPES, torch.uint8]),
    order=st.permutations(range(4)),
    gap=st.integers(0, 2),
    levels=st.sampled_from([4, 8]),
)
def test_every_backend_gives_the_references_mask_within_the_bound(
    device, picture, grid, data, images, width, dtype, order, gap, levels
):
    values = PICTURES[picture]((images, *data.draw(GRIDS[grid]), width)) * 64 + 128
    if dtype == torch.uint8:
        values = values.nan_to_num(0).clamp(0, 255)
    tokens = relaid(values.to(device, dtype), order, gap)
    for threshold in (0, levels):
        for backend in ("triton", "auto"):
            verify(tokens, threshold, backend=backend)


@pytest.mark.parametrize("picture", PICTURES)
def test_every_reconstruction_is_a_kept_token_within_the_threshold(picture):
    tokens = PICTURES[picture]((1, 16, 12, 33))
    mask, decoded = reference.encode(tokens, THRESHOLD)
    assert 0 < mask.sum() < mask.numel()
    assert (tokens - decoded)[~mask].abs().max() <= THRESHOLD
    assert (decoded[~mask][:, None] == tokens[mask]).all(-1).any(-1).all()


@both_kernels
@pytest.mark.parametrize("picture", PICTURES)
def test_the_cpu_path_in_many_parts(monkeypatch, picture, threshold):
    monkeypatch.setattr(fast, "PART_ELEMENTS", 500)
    verify(PICTURES[picture]((3, 20, 17, 96)).bfloat16(), threshold, backend="auto")


@both_kernels
def test_one_value_at_any_place_keeps_a_token(device, backend, threshold):
    """The blocks are tiny, so that every loop repeats."""
    tokens = torch.zeros(37, 1, 2, 37, device=device)
    tokens[:, 0, 1] = torch.eye(37)
    with repeats_config.override(BLOCK_D=16), wavefront_config.override(BLOCK=16):
        assert pixelprune.select(tokens, threshold, backend=backend).all()


@pytest.mark.interpreter
@pytest.mark.parametrize("resident", [1, 2, 10])
def test_the_wavefront_ends_however_few_programs_run_at_once(resident):
    with checked(H100, seed=resident, resident=resident):
        verify(gradients((2, 5, 6, 8)), THRESHOLD, backend="triton")


@pytest.mark.interpreter
def test_a_blank_area_costs_one_comparison_for_each_token():
    tokens = torch.ones(1, 4, 5, 64)
    with checked(H100) as traffic:
        verify(tokens, THRESHOLD, backend="triton")
    assert [launch.read.get("tokens_ptr") for launch in traffic] == [None, 2 * tokens.nbytes]


@both_kernels
@pytest.mark.parametrize("far", range(4))
def test_offsets_past_32_bits(device, far, threshold):
    small = few_levels((3, 3, 3, 3)).to(device, torch.float16)
    strides = [2**30 if axis == far else 3**axis for axis in range(4)]
    storage = small.new_empty(2**31 + 128)  # On a CPU, only the pages that are touched are real.
    verify(storage.as_strided(small.shape, strides).copy_(small), threshold, backend="triton")
