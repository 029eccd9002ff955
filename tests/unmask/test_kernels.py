"""The unmask kernels: any shape and layout, blocks that repeat, and the bytes that they move."""

import math
from contextlib import ExitStack, contextmanager

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import DTYPES, assert_same, relaid, unmask_options
from tokensieve import unmask
from tokensieve.kernels.unmask._noise import quick_exponential
from tokensieve.kernels.unmask._predict import greedy_config, sampled_config
from tokensieve.kernels.unmask._reveal import reveal_config
from tokensieve.perf.suites.unmask import logits
from tokensieve.perf.suites.unmask.parity import verify_step
from tokensieve.testing.interpreter import checked


@contextmanager
def tiny_blocks():
    with ExitStack() as stack:
        for config in (greedy_config, sampled_config):
            stack.enter_context(config.override(BLOCK=16))
        stack.enter_context(reveal_config.override(BLOCK=4, BLOCK_CELLS=2))
        yield


@pytest.mark.long
@settings(max_examples=30)
@given(data=st.data())
def test_any_shape_layout_and_option(device, data):
    rows, codebooks, frames = (data.draw(st.integers(1, most)) for most in (2, 2, 3))
    vocabulary = data.draw(st.sampled_from([2, 3, 16, 17, 18, 33, 50]))
    mask_id = data.draw(st.sampled_from([0, vocabulary // 2, vocabulary - 1]))
    dtype, grain = data.draw(st.sampled_from(DTYPES)), data.draw(st.sampled_from([1e-3, 2]))
    c, u = (
        relaid(
            ((x / grain).round() * grain / 4).to(dtype),
            data.draw(st.permutations(range(4))),
            data.draw(st.integers(0, 1)),
        )
        for x in logits((rows, codebooks, frames + 2, vocabulary), device)
    )
    u[..., : data.draw(st.sampled_from([0, 1, 20]))] = -math.inf
    per_row = st.lists(st.integers(-1, 5), min_size=rows, max_size=rows)
    options = {
        **{name: st.none() | per_row for name in ("lengths", "c_offsets", "u_offsets")},
        "reveal_counts": per_row,
        "step_index": st.integers(0, 2) | per_row,
        "guidance_scale": st.sampled_from([2, 0, 0.3, -1.5]),
        "class_temperature": st.sampled_from([1, 0, 0.1, 30]),
        "top_k_ratio": st.sampled_from([0.1, 0.01, 0.5, 1]),
        "layer_penalty_factor": st.sampled_from([5, 0, -0.1]),
        "position_temperature": st.sampled_from([5, 0]),
    }
    options = unmask_options(device, rows, **data.draw(st.fixed_dictionaries(options)))
    canvas = torch.full((rows, codebooks, frames), mask_id, device=device)
    canvas.view(-1)[1 :: data.draw(st.integers(2, 9))] = vocabulary
    with tiny_blocks():
        verify_step(canvas, c, u, backend="triton", mask_id=mask_id, **options)


@pytest.mark.parametrize("temperature", [0, 1])
def test_ties_and_draws_across_blocks_are_the_references(device, temperature):
    c, u = ((x / 3).round() / 8 for x in logits((1, 3, 6, 70), device))
    options = unmask_options(device, mask_id=5, class_temperature=temperature)
    with tiny_blocks():
        canvases = [
            unmask.step(torch.full((1, 3, 6), 5, device=device), c, u, backend=name, **options)
            for name in ("triton", "reference")
        ]
    assert_same(canvases[:1], canvases[1:])


def test_equal_classes_tie_though_the_maxima_move_between_their_blocks(device):
    c, u = (x.clamp(-3, 3) for x in logits((1, 1, 12, 50), device))
    c[..., 2], u[..., 2] = c[..., 0] + 30, u[..., 1]
    c[..., 40], u[..., 40] = c[..., 2], u[..., 2]
    u[..., 20] += 70
    with tiny_blocks():
        tokens, _ = unmask.predict_tokens_with_scoring(c, u, 49, 0.3, 0, backend="triton")
    assert (tokens == 2).all()


def test_a_first_block_of_very_low_logits_costs_no_digits(device):
    c, u = logits((1, 1, 4, 50), device)
    c[..., :20] = u[..., :20] = -1e9
    canvas = torch.full((1, 1, 4), 49, device=device)
    with tiny_blocks():
        verify_step(canvas, c, u, backend="triton", mask_id=49, **unmask_options(device))


def test_the_order_of_the_classes_changes_no_bit_of_the_confidence(device):
    """So neither does a layout that spreads them differently over the threads."""
    c, u = logits((1, 1, 10, 1025), device)
    order = torch.tensor([*range(1023, -1, -1), 1024], device=device)
    plain, reversed_ = (
        unmask.predict_tokens_with_scoring(x / 5, y / 5, 1024, 2, 0, backend="triton")[1]
        for x, y in [(c, u), (c[..., order], u[..., order])]
    )
    assert_same([reversed_], [plain])


@triton.jit
def exponentials(values_ptr, N: tl.constexpr):
    at = values_ptr + tl.arange(0, N)
    tl.store(at, quick_exponential(tl.load(at)))


def test_the_quick_logarithm_is_as_documented(device):
    edges = torch.arange(1024) * 2.0**-24
    uniforms = torch.cat([edges, 1 - 2**-24 - edges, torch.arange(2048) / 2048]).to(device)
    expected = -(uniforms + 1e-10).double().log() + 1e-10
    exponentials[(1,)](uniforms, len(uniforms))
    torch.testing.assert_close(uniforms.double(), expected, rtol=4e-7, atol=0)


def test_a_canvas_of_more_cells_than_a_block(device):
    scores = (logits((2, 8, 1100, 1), device)[0][..., 0] * 4).round()
    canvas = (torch.arange(scores.numel(), device=device) % 3).view(scores.shape)
    results = [
        unmask.apply_reveal(canvas.clone(), canvas + 7, scores, 1500, 0, 0.5, 0, backend=name)
        for name in ("triton", "reference")
    ]
    assert_same(results[:1], results[1:])


def bytes_moved(canvas, c, u, **options):
    """Over both launches: of the logits, and in all."""
    with checked() as traffic:
        options = unmask_options("cpu", mask_id=c.shape[-1] - 1, **options)
        unmask.step(canvas, c, u, backend="triton", **options)
    assert [launch.kernel for launch in traffic] == ["_predict_kernel", "_reveal_kernel"]
    moved = sum(sum(launch.read.values()) + sum(launch.written.values()) for launch in traffic)
    return traffic[0].read["c.logits"], moved


@pytest.mark.interpreter
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_masked_cells_are_read_once_even_when_draws_are_repeated(dtype, temperature):
    c, u = (x.to(dtype) / 100 for x in logits((1, 4, 4, 1025)))
    _, moved = bytes_moved(torch.full((1, 4, 4), 1024), c, u, class_temperature=temperature)
    assert 1 <= moved / (c.nbytes + u.nbytes) <= 1.05


@pytest.mark.interpreter
def test_finished_cells_and_padding_are_not_read():
    c, u = (x.clone() for x in logits((1, 2, 4, 1025)))
    canvas = torch.tensor([[[1024, 5, 1024, 1024], [5, 5, 5, 1024]]])
    assert bytes_moved(canvas, c, u, lengths=[3])[0] // (1025 * 4) == 2


@pytest.mark.interpreter
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_wide_vocabulary_is_read_once_when_its_token_is_likely(temperature):
    c, u = (x.clone() for x in logits((1, 1, 3, 20_001)))
    read, _ = bytes_moved(torch.full((1, 1, 3), 20_000), c, u, class_temperature=temperature)
    assert 1 <= read / c.nbytes <= 1.01
