"""CDPruner's kernels, run: under every schedule, config and layout they give the greedy picks."""

from contextlib import ExitStack

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import DTYPES, assert_same, astronaut, randn
from tokensieve import cdpruner
from tokensieve.kernels.cdpruner._greedy import greedy_config
from tokensieve.kernels.cdpruner._matrix import matrix_config
from tokensieve.kernels.cdpruner._relevance import (
    cosines_config,
    direction_config,
    relevance_config,
)
from tokensieve.perf.suites.cdpruner.parity import verify
from tokensieve.testing.interpreter import checked
from tokensieve.testing.targets import TARGETS


def tiny_blocks(stored=True, **greedy):
    """Makes every loop repeat on a small input."""
    stack = ExitStack()
    small = {"CANDIDATES": 16, "PICKS": 16, "BLOCK_N": 16, "BLOCK_T": 16, "BLOCK_KEYS": 64}
    stack.enter_context(greedy_config.override(**small | greedy))
    stack.enter_context(matrix_config.override(stored=stored, BLOCK_N=32))
    stack.enter_context(direction_config.override(SLABS=2, BLOCK_M=2, BLOCK_D=16))
    stack.enter_context(cosines_config.override(BLOCK_N=16, BLOCK_D=32))
    stack.enter_context(relevance_config.override(BLOCK_N=128))
    return stack


@pytest.mark.long
@settings(max_examples=20)
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 140), st.integers(1, 80)),
    order=st.permutations([0, 1, 2]),
    step=st.integers(1, 2),
    dtype=st.sampled_from(DTYPES),
    keep=st.integers(1, 40),
    w=st.sampled_from([0, 0.5, 0.95, 1]),
    weighting=st.sampled_from(["blend", "exp"]),
    split=st.booleans(),
    stored=st.booleans(),
)
def test_any_shape_and_strides(
    device, shape, order, step, dtype, keep, w, weighting, split, stored
):
    base = randn(*(shape[axis] * step + 1 for axis in order)).to(device, dtype)
    tokens = base.permute(*map(order.index, range(3)))[1::step, 1::step, 1::step]
    options = {"relevance_weight": w, "weighting": weighting, "split": split}
    with tiny_blocks(stored):
        r = tokens[..., 0].float().sigmoid()
        verify(tokens, None, min(keep, shape[1]), relevance=r, backend="triton", **options)


@pytest.mark.long
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("stored", [False, True])
def test_real_tokens_in_tiny_blocks(device, dtype, stored):
    tokens, text = (x.to(dtype) for x in astronaut(135, 100, device))
    with tiny_blocks(stored):
        verify(tokens[None], text, 35, backend="triton")


@pytest.mark.parametrize("flavour", ["duplicates", "low rank", "six orders"])
def test_the_float16_history_is_as_precise_as_float32(device, flavour):
    """Each gain is judged on its own scale, so that small entries cannot hide behind large ones."""
    rows = randn(60, 24 if flavour == "low rank" else 64).double()
    rows = rows[:30].repeat(2, 1) if flavour == "duplicates" else rows
    rows = rows / rows.norm(dim=1, keepdim=True)
    rows *= torch.logspace(0, -6 if flavour == "six orders" else -0.3, 30).repeat(2)[:, None]
    if flavour != "duplicates":
        rows[30:] *= 0.99
    kernel = (rows @ rows.T).float()
    with tiny_blocks():
        picks = cdpruner.greedy_map(kernel.to(device), 56, backend="triton")
    assert_same([picks], [cdpruner.greedy_map(kernel.double(), 56, backend="reference")])


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**-15, 2.0**17, 2.0**100])
def test_the_history_holds_a_kernel_of_any_scale(device, scale):
    rows = randn(40, 40).to(device)
    with tiny_blocks():
        plain, scaled = (
            cdpruner.greedy_map(rows @ rows.T * x, 36, backend="triton") for x in (1, scale)
        )
    assert_same([scaled], [plain])


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 23), st.integers(0, 2)), min_size=1, max_size=60))
def test_ties_across_the_bound_go_to_the_lowest_index(device, tokens):
    """Scaled axes: all arithmetic is exact, and most gains tie."""
    factor = torch.stack([torch.eye(24)[axis] * length for axis, length in tokens])
    kernel, keep = factor @ factor.T, len(tokens)
    with tiny_blocks():
        picks = cdpruner.greedy_map(kernel.to(device), keep, backend="triton")
    assert_same([picks], [cdpruner.greedy_map(kernel, keep)])


def test_a_candidate_that_falls_to_a_tie_yields_to_an_earlier_outsider(device):
    kernel = torch.diag(torch.tensor([1.0] * 20 + [2.0, 4.0]))
    kernel[20, 21] = kernel[21, 20] = 2  # Picking 21 leaves 20 with a gain of 1.
    with tiny_blocks():
        picks = cdpruner.greedy_map(kernel.to(device), 22, backend="triton")
    assert picks.tolist() == [21, *range(21)]


def test_rounds_of_a_single_pick(device):
    """Each token has more copies than there are candidates."""
    tokens, text = astronaut(6, 32, device)
    with tiny_blocks():
        picks = cdpruner.select(tokens.repeat_interleave(17, 0), text, 6, backend="triton")
    assert picks.tolist() == list(range(0, 102, 17))


@pytest.mark.long
@pytest.mark.interpreter
@pytest.mark.parametrize(("programs", "resident"), [(1, 2), (8, 1), (8, 2), (3, 6), (8, 16)])
def test_any_schedule_gives_the_same_picks(programs, resident):
    tokens, text = astronaut(140, 32)
    items = tokens.split([100, 40])
    expected = cdpruner.select([x.double() for x in items], text, [24, 9])
    with checked(seed=resident, resident=resident), tiny_blocks(programs=programs):
        assert_same(cdpruner.select(items, text, [24, 9], backend="triton"), expected)


@pytest.mark.interpreter
@pytest.mark.parametrize("stored", [False, True])
def test_the_configs_of_a_gpu_without_tensor_cores(stored):
    tokens, text = (x.half() for x in astronaut(100, 40))
    with checked(TARGETS["sm_75"].gpu), matrix_config.override(stored=stored):
        verify(tokens[None], text, 40, backend="triton")


@pytest.mark.interpreter
def test_picks_come_in_blocks():
    tokens, text = astronaut(256)
    with checked() as traffic:
        cdpruner.select(tokens, text, 64, backend="triton")
    rounds = traffic[-1].written["history.spans"] // 8
    assert 2 <= rounds <= 8


@pytest.mark.long
def test_16384_tokens(device):
    """With the real configs. The last tokens are the most relevant, so they must be reached."""
    tokens = randn(1, 16_384, 16).to(device, torch.float16)
    r = torch.linspace(0, 1, 16_384, device=device)[None]
    verify(tokens, None, 6, relevance=r, relevance_weight=0.99, weighting="exp", backend="triton")


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("stored", [False, True])
def test_offsets_past_two_billion(device, axis, stored):
    """The storage is 4 GB, and a CPU only ever touches a few pages of it."""
    strides = [9, 3, 1]
    strides[axis] = 2**30 + 16
    tokens = torch.empty_strided((3, 3, 3), strides, dtype=torch.float16, device=device)
    factor = randn(3, 3, 3)
    tokens.copy_(factor @ factor.mT)
    dense = tokens.contiguous()

    def run(x):
        return (
            cdpruner.select(x, x[0], 2, backend="triton"),
            cdpruner.select(x, None, 2, relevance=x[..., 0], backend="triton"),
            cdpruner.greedy_map(x, 3, backend="triton"),
        )

    with matrix_config.override(stored=stored):
        assert_same(run(tokens), run(dense))
