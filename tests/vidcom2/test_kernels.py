"""VidCom2's kernels against the oracle."""

import math
from contextlib import ExitStack

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import DTYPES, assert_same, bunny
from tokensieve import vidcom2
from tokensieve.kernels import _kept, _plans, _rows, _selection
from tokensieve.kernels.vidcom2 import _channels as channels
from tokensieve.kernels.vidcom2 import _picks as picks
from tokensieve.kernels.vidcom2 import _similarity as similarity
from tokensieve.perf.suites.vidcom2 import synthetic, verify
from tokensieve.reference import vidcom2 as reference
from tokensieve.testing.interpreter import checked
from tokensieve.testing.targets import TARGETS

H100 = TARGETS["sm_90"].gpu


@pytest.mark.long
@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 35), st.sampled_from([1, 2, 3, 31, 130])),
    q=st.sampled_from([0, 0.25, 0.5, 0.7, 0.9, 0.999]),
    dtype=st.sampled_from(DTYPES),
    order=st.permutations([0, 1, 2]),
    step=st.integers(1, 3),
    flavour=st.sampled_from(["plain", "ties", "still", "broken"]),
)
def test_shapes_strides_and_ties(device, shape, q, dtype, order, step, flavour):
    values = synthetic(shape)
    if flavour == "ties":
        values = values.sign()
    elif flavour == "broken":
        values[values.abs() > values.abs().quantile(1 - 0.3 / shape[2])] = math.nan

    storage = torch.full([shape[d] * step + 1 for d in order], math.nan, dtype=dtype, device=device)
    tokens = storage[1::step, 1::step, 1::step].permute([order.index(d) for d in range(3)])
    tokens.copy_(values)
    verify(tokens[:1].expand(shape) if flavour == "still" else tokens, q, backend="triton")


@pytest.mark.parametrize("flavour", ["plain", "still", "broken"])
def test_tiny_blocks_make_every_loop_repeat(device, flavour):
    tokens = bunny(5, 37, 24).to(device)
    if flavour == "still":
        tokens = tokens[:1, :4].repeat(5, 9, 1)
    elif flavour == "broken":
        tokens[0, 0, 23] = tokens[2, 17, 0] = tokens[4, 5:] = math.nan
    with ExitStack() as stack:
        for tunable, values in [
            (channels.moments_config, {"BLOCK_D": 8, "BLOCK_N": 16}),
            (channels.variance_config, {"BLOCK_N": 4, "BLOCK_D": 16, "BLOCK_KEYS": 16}),
            (channels.mark_config, {"BLOCK": 8}),
            (similarity.norms_config, {"BLOCK_P": 4, "programs": 100}),
            (similarity.centres_config, {"BLOCK_T": 2, "BLOCK_S": 2, "BLOCK_D": 16}),
            (similarity.scores_config, {"BLOCK_P": 8, "BLOCK_D": 16}),
            (picks.tiers_config, {"BLOCK_T": 2, "BLOCK_TILES": 2, "BLOCK_P": 16}),
            (picks.reconcile_config, {"programs": 2, "BLOCK": 64, "BLOCK_T": 2, "BLOCK_P": 16}),
        ]:
            stack.enter_context(tunable.override(**values))
        verify(tokens, 0.6, backend="triton")


@pytest.mark.parametrize("still", [False, True])
def test_a_long_video_shares_its_search(device, monkeypatch, still):
    tokens = bunny(5, 37, 24).to(device)
    tokens = tokens[:1, :4].repeat(5, 9, 1) if still else tokens
    tokens[2, 17, 0] = math.nan
    expected = vidcom2.select(tokens, 0.6, backend="triton")
    monkeypatch.delattr(_kept, "_kept_kernel")
    for name, value in {"MOST_FOR_ONE_SEARCH": 0, "MOST_PROGRAMS": 4, "BLOCK_KEYS": 32}.items():
        monkeypatch.setattr(_selection, name, value)
    with _plans.suspended():
        assert_same(vidcom2.select(tokens, 0.6, backend="triton"), expected)


@pytest.mark.parametrize("width", [64, 576, 896, 1152, 1792, 1856])
def test_narrow_tokens(device, width):
    verify(synthetic((2, 19, width)).to(device, torch.float16), 0.6, backend="triton")


def test_narrow_tiles_waste_few_lanes():
    for width in range(64, 1793, 64):
        config = similarity.scores_config(H100, torch.float16, 2**20, width)
        assert -width % similarity._narrowed(config, width)["BLOCK_D"] <= width / 16
        chunk = _rows.tile(H100, {"BLOCK_P": 8, "num_warps": 4}, width, 2)["CHUNK"]
        assert -width % chunk <= width / 7


def test_a_long_split_keeps_its_precision(device):
    noise = torch.randn(5000, 32, generator=torch.Generator().manual_seed(0)).double()
    noise[0] += 50  # The row that the sums are taken relative to.
    noise = (noise - noise.mean(0)) / noise.std(0)
    tokens = (noise * (1 - 1e-5 * torch.arange(32))).float().to(device)
    with channels.moments_config.override(programs=1):
        chosen = vidcom2.low_variance_channels(tokens, 16, backend="triton")
    assert chosen.tolist() == list(range(16, 32))


@pytest.mark.parametrize(("per_frame", "q"), [(15, 0.7), (10, 0.75), (14, 0.75), (5, 0.9)])
def test_budgets_on_a_half_round_as_float64_does(device, per_frame, q):
    """Two frames with one mean, so that each budget is (1 − q)·P, and one has the lower keys."""
    to_video = torch.full((2, per_frame), 2.0, device=device)
    to_frame = torch.linspace(1, 2, 2 * per_frame, device=device).view(2, -1)
    keys = (to_video + to_frame).view(torch.int32) - similarity.BITS_OF_ONE.value
    expected = reference.pick(to_video, to_frame, to_video > 0, q)
    assert_same(picks.pick_tokens(H100, keys, to_video.double(), q), expected)


def test_repeats_rehearse_the_check_of_a_huge_video(device):
    assert verify(bunny(2, 9, 32).to(device), 0.75, backend="triton", repeats=3).startswith("13 ")


@pytest.mark.parametrize("strides", [(2**30, 8, 1), (8, 2**30, 1), (3, 1, 2**30)])
def test_offsets_past_32_bits(device, strides):
    small = bunny(3, 3, 3).half().to(device)
    small[2, 2, 2] = math.nan
    storage = small.new_empty(2**31 + 32)  # On a CPU, only the pages that are touched are real.
    tokens = storage.as_strided(small.shape, strides).copy_(small)
    assert_same(
        vidcom2.select(tokens, 0.4, backend="triton"),
        vidcom2.select(small.double(), 0.4, backend="reference"),
    )


def test_the_same_input_gives_the_same_bits(device):
    tokens, chosen = bunny(3, 40, 200).to(device), torch.arange(0, 200, 2, device=device)

    def run():  # The interpreter shuffles the programs anew each time.
        scores = vidcom2.gaussian_similarity(tokens, chosen, backend="triton")
        return *scores, *vidcom2.select(tokens, 0.5, backend="triton")

    assert_same(run(), run())


@pytest.mark.interpreter
def test_the_h100s_configs_read_the_input_three_times():
    tokens = synthetic((2, 64, 3584)).bfloat16()
    with checked(H100) as traffic:
        selection = vidcom2.select(tokens, 0.75, backend="triton")
    assert_same(selection, vidcom2.select(tokens.double(), 0.75))

    first_rows = 128 // channels.MIN_SPLIT_ROWS * tokens[0, 0].nbytes  # Each split's origin.
    reads = [launch.read.get("tokens_ptr", 0) for launch in traffic]
    assert reads == [tokens.nbytes + first_rows, 0, tokens.nbytes, 0, tokens.nbytes, 0, 0]
