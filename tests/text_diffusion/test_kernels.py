"""Text diffusion's kernels: loops that repeat, and the bytes that they move."""

import pytest
import torch

from tests.helpers import assert_same
from tests.text_diffusion.test_ops import run
from tokensieve.kernels.text_diffusion._cut import cut_config
from tokensieve.kernels.text_diffusion._reveal import reveal_config
from tokensieve.perf.suites.text_diffusion import logits
from tokensieve.testing.interpreter import checked

SHAPES = {
    "smooth": lambda x: x,
    "ties": lambda x: x.round(),
    "flat": lambda x: x * 0,
    "gaps": lambda x: x.where(x > 4, -1e30),
    "few left": lambda x: x.where(x > 6, torch.nan),
    "neighbours": lambda x: 1 + x.round() * 2**-23,
}


@pytest.mark.parametrize("cut", [{"top_k": 20}, {"top_p": 0.77}, {"top_k": 90, "top_p": 0.9}])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_cut_that_takes_rounds_over_the_row(device, shape, cut):
    x, options = SHAPES[shape](logits((1, 1, 130), device)), {"temperature": 3.0, **cut}
    with cut_config.override(BLOCK=32):
        _, small = run(x, "triton", score="entropy", **options)
    _, expected = run(x.double(), "reference", score="entropy", **options)
    assert_same([small.predicted], [expected.predicted])
    assert small.confidence.item() == pytest.approx(expected.confidence.item(), rel=1e-6)


def test_a_row_of_more_positions_than_a_block(device):
    x = logits((1, 11, 3), device).sign()
    options = {"reveal_counts": 5, "threshold": 0.8, "edit_threshold": 0.6}
    before = [[2, 2, 0, 2, 2, 2, 1, 2, 2, 0, 2]]
    with reveal_config.override(BLOCK=4):
        tokens, step = run(x, "triton", before, **options)
    expected, plain = run(x, "reference", before, **options)
    assert_same([tokens, step.changed, step.done], [expected, plain.changed, plain.done])


def test_the_order_within_a_chunk_changes_no_bit_of_the_confidence(device):
    """So neither does a layout that spreads the classes differently over the threads."""
    x = logits((1, 4, 65), device) / 3
    flipped = torch.cat([x[..., :64].flip(2), x[..., 64:]], 2)
    assert_same(*([run(y, "triton", score="entropy")[1].confidence] for y in (x, flipped)))


@pytest.mark.interpreter
@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "score": "margin"}])
def test_open_positions_are_read_once_in_three_launches(options):
    x = logits((1, 2, 32_000)).bfloat16()
    with checked() as traffic:
        run(x, "triton", [[31_999, 5]], **options)
    assert len(traffic) == 3
    assert 1 <= sum(sum(launch.read.values()) for launch in traffic) / x[0, 0].nbytes <= 1.1


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_two_billion(device, axis):
    strides = [9, 3, 1]
    strides[axis] = 2**30 + 16
    x = torch.empty_strided((3, 3, 3), strides, dtype=torch.float16, device=device)
    x.copy_(logits((3, 3, 3)))
    assert_same(run(x, "triton")[1], run(x.contiguous(), "triton")[1])
