"""The public functions: their results, their arguments, and their place in PyTorch."""

import math

import pytest
import torch

from tests.helpers import DTYPES, assert_same, bunny, randn
from tokensieve import evs, vidcom2
from tokensieve.reference import evs as reference

X = torch.zeros(2, 4, 8)


def order_kept(tokens, backend):
    """The positions after frame 0, in the order that a growing budget takes them."""
    frames, per_frame, _ = tokens.shape
    counts = range(per_frame, frames * per_frame + 1)
    times_kept = sum(evs.select(tokens, keep=k, backend=backend).mask.int() for k in counts)
    assert (times_kept[0] == len(counts)).all()
    return times_kept.flatten().argsort(descending=True)[per_frame:].tolist()


@pytest.mark.parametrize(
    ("per_frame", "frames", "q", "count"),
    [(50, 20, 0.9, 99), (64, 16, 0.75, 256), (64, 2, 0.75, 64), (7, 3, 0, 21), (0, 5, 0.5, 0)],
)
def test_count(per_frame, frames, q, count):
    assert evs.compute_retained_tokens_count(per_frame, frames, q) == count
    assert len(evs.select(torch.ones(frames, per_frame, 1), q).indices) == count


def test_a_change_is_one_minus_the_cosine():
    tokens = bunny(4).double()
    tokens[1, 5] = tokens[2, 5] = 0
    expected = 1 - torch.cosine_similarity(tokens[1:], tokens[:-1], dim=-1)
    torch.testing.assert_close(reference.changes(tokens)[1:], expected, rtol=0, atol=1e-14)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_kind_of_token_takes_its_rank(device, backend, dtype):
    nan, inf = math.nan, math.inf
    first = [[1, 0], [1, 0], [1, 0], [0, 0], [nan, 1], [1, 0], [1, 0], [1, 0], [1, 0]]
    later = [[1, inf], [5, 0], [1, 1], [0, 0], [1, 1], [0, 3], [-1, 0], [nan, 0], [1, 0]]
    order = order_kept(torch.tensor([first, later], dtype=dtype, device=device), backend)
    # Opposite; three with a cosine of 0; at 45°; two unchanged; two non-finite.
    assert [position - 9 for position in order] == [6, 3, 4, 5, 2, 1, 8, 0, 7]


def test_changes_too_small_for_a_cosine_keep_their_order(device, backend):
    still = bunny(1, 5, 333)[0]
    steps = torch.tensor([0, 1e-5, 4e-5, 0, 2e-5])[:, None] * still.norm(dim=1, keepdim=True)
    tokens = torch.stack([still, still + steps * randn(5, 333) / 333**0.5])
    assert (1 - torch.cosine_similarity(*tokens)).abs().max() < 3e-7  # All rounding error.
    assert order_kept(tokens.to(device), backend) == [7, 9, 6, 5, 8]


def test_a_still_video_keeps_its_first_tokens(device, backend):
    tokens = bunny(1, 5, 131).repeat(12, 1, 1).to(device)
    _, indices, frame_counts = evs.select(tokens, keep=33, backend=backend)
    assert indices.tolist() == list(range(33))
    assert frame_counts.tolist() == [5] * 6 + [3] + [0] * 5


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 300)])
def test_16_bit_picks_equal_float64(device, backend, dtype, scale):
    tokens = (bunny(4, 32) * scale).clamp(-60_000, 60_000).to(dtype)
    assert_same(
        evs.select(tokens.to(device), 0.5, backend=backend), evs.select(tokens.double(), 0.5)
    )


def test_a_token_whose_norm_overflows_is_kept_last(device, backend):
    tokens = bunny(2, 4, 16).to(device)
    tokens[1, 0] = 1e30
    assert evs.select(tokens, keep=7, backend=backend).indices.tolist() == [0, 1, 2, 3, 5, 6, 7]


def test_retention_mask_takes_a_view_as_vllm_passes_it(device, backend):
    embeds = bunny(5, 6, 64).flatten(0, 1).to(device)[6:, :40]
    mask = evs.compute_retention_mask(embeds, torch.tensor([4, 5, 6]), 2, 0.5, backend=backend)
    assert_same([mask], [evs.select(embeds.double().view(4, 6, 40).cpu(), 0.5).mask.flatten()])


@pytest.mark.parametrize("amount", [{"q": 0.5}, {"keep": 0}])
@pytest.mark.parametrize("shape", [(0, 4, 8), (3, 0, 8)])
def test_an_empty_video_gives_empty_results(device, backend, shape, amount):
    selection = evs.select(torch.zeros(shape, device=device), **amount, backend=backend)
    mask, indices, counts = selection
    assert (mask.shape, indices.tolist(), counts.tolist()) == (shape[:2], [], [0] * shape[0])
    assert type(selection) is evs.Selection is vidcom2.Selection


@pytest.mark.parametrize(
    ("tokens", "amount", "error", "message"),
    [
        (X, {}, TypeError, "either q.* or keep.* got neither"),
        (X, {"q": 0.5, "keep": 4}, TypeError, "either q.* or keep.* got both"),
        (X, {"keep": 3}, ValueError, "keep must be from 4 to 8, got 3"),
        (X, {"keep": 9}, ValueError, "keep must be from 4 to 8, got 9"),
        (X, {"keep": 0.5}, TypeError, "keep must be an integer, got 0.5"),
        (X[:0], {"keep": 4}, ValueError, "keep must be from 0 to 0, got 4"),
        (X, {"q": 75}, ValueError, r"q must be a fraction in \[0, 1\), got 75"),
        (X[0], {"q": 0.5}, ValueError, r"tokens must have shape \[T, P, D\], got \[4, 8\]"),
        (X.double(), {"q": 0.5}, TypeError, "float64 on the reference backend"),
        (X[:, :1, :1].expand(2, 2**29 + 1, 1), {"q": 0.5}, ValueError, "may hold 1,073,741,824"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(monkeypatch, tokens, amount, error, message):
    monkeypatch.delattr("tokensieve.kernels._device.enter")
    with pytest.raises(error, match=message):
        evs.select(tokens, **amount, backend="triton")
