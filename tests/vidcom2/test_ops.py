"""The public functions: their results, their arguments, and their place in PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.helpers import assert_same, bunny
from tokensieve import vidcom2
from tokensieve.reference import vidcom2 as reference

X = torch.zeros(2, 4, 8)


@pytest.mark.parametrize(
    ("per_frame", "frames", "q", "count"),
    [(100, 10, 0.9, 99), (64, 16, 0.75, 256), (4, 10, 0.99, 10), (7, 3, 0, 21), (5, 0, 0.5, 0)],
)
def test_count(per_frame, frames, q, count):
    assert vidcom2.compute_retained_tokens_count(per_frame, frames, q) == count


def test_keep_gives_a_count_that_its_fraction_misses(device, backend):
    tokens = bunny(3, 10, 16).to(device)
    assert len(vidcom2.select(tokens, 1 - 6 / 30).indices) == 5
    for keep in (3, 6, 30):
        mask, indices, counts = vidcom2.select(tokens, keep=keep, backend=backend)
        assert (int(mask.sum()), len(indices), int(counts.sum())) == (keep, keep, keep)
        assert counts.min() >= 1


def test_keep_picks_as_its_fraction_does(device, backend):
    tokens = bunny(4, 16, 32).to(device)
    assert_same(vidcom2.select(tokens, keep=16, backend=backend), vidcom2.select(tokens, 0.75))


@given(st.integers(1, 65_536), st.integers(1, 16_384), st.floats(0, 1))
@example(65_536, 16_384, 1 - 2**-30)
def test_every_count_has_a_fraction(frames, per_frame, share):
    keep = frames + int(share * frames * (per_frame - 1))
    q = reference.fraction_for(frames, per_frame, keep)
    assert vidcom2.compute_retained_tokens_count(per_frame, frames, q) == keep


@pytest.mark.parametrize(
    ("amount", "error", "message"),
    [
        ({}, TypeError, "either q.* or keep.* got neither"),
        ({"q": 0.5, "keep": 4}, TypeError, "either q.* or keep.* got both"),
        ({"keep": 1}, ValueError, "keep must be from 2 to 8, got 1"),
        ({"keep": 9}, ValueError, "keep must be from 2 to 8, got 9"),
    ],
)
def test_a_bad_amount_is_refused(amount, error, message):
    with pytest.raises(error, match=message):
        vidcom2.select(X, **amount)


@pytest.mark.parametrize(
    "kind", [list, tuple, torch.tensor, np.array, lambda s: [*torch.tensor(s)]]
)
def test_retention_mask_takes_a_view_as_vllm_passes_it(device, backend, kind):
    embeds = bunny(3, 6, 64).flatten(0, 1).to(device)[6:, :40]
    mask = vidcom2.compute_retention_mask(
        embeds, kind((2, 5, 6)), spatial_merge_size=2, q=0.5, backend=backend
    )
    assert_same([mask], [vidcom2.select(embeds.double().view(2, 6, 40).cpu(), 0.5).mask.flatten()])


@pytest.mark.parametrize("shape", [(0, 4, 8), (3, 0, 8)])
def test_an_empty_video_gives_empty_results(device, backend, shape):
    tokens = torch.zeros(shape, device=device)
    mask, indices, counts = vidcom2.select(tokens, 0.5, backend=backend)
    assert (mask.shape, indices.tolist(), counts.tolist()) == (shape[:2], [], [0] * shape[0])
    assert vidcom2.select(tokens, keep=0, backend=backend).indices.tolist() == []
    flat = vidcom2.compute_retention_mask(tokens.flatten(0, 1), (*shape[:2], 1), 1, 0.5)
    assert (flat.shape, flat.dtype) == ((0,), torch.bool)
    channels = vidcom2.low_variance_channels(tokens, 2, backend=backend)
    assert channels.tolist() == [0, 1]
    assert vidcom2.gaussian_similarity(tokens, channels, backend=backend)[1].shape == shape[:2]


def test_ties_go_to_the_lowest_index(device, backend):
    tokens = torch.full((3, 5, 7), 0.1, device=device)
    assert vidcom2.low_variance_channels(tokens, 3, backend=backend).tolist() == [0, 1, 2]
    # Budgets of 2.5 round to 2, and one token is added. Those of 3.5 round to 4, and two go.
    assert vidcom2.select(tokens, 0.5, backend=backend).indices.tolist() == [0, 1, 2, 5, 6, 10, 11]
    kept = vidcom2.select(tokens[:, :1].expand(3, 7, 7), 0.5, backend=backend)
    assert kept.indices.tolist() == [0, 1, 2, 3, 7, 8, 9, 10, 14, 15]


def test_constant_channels_tie_whatever_their_values(device, backend):
    tokens = (bunny(1, 1, 40) * 1234.567).expand(3, 33, 40).to(device)
    assert vidcom2.low_variance_channels(tokens, 5, backend=backend).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("shape", [(24,), (5, 24), (2, 3, 4, 24), (2, 1, 3, 2, 24)])
@pytest.mark.parametrize("count", [0, 1, 24])
def test_channels_of_any_leading_shape(device, backend, shape, count):
    tokens = torch.randn(shape[::-1], generator=torch.Generator().manual_seed(0))
    tokens = tokens.permute(*reversed(range(len(shape))))
    expected = (
        tokens.reshape(-1, 24).var(0, correction=0).argsort(stable=True)[:count].sort().values
    )
    assert_same(
        [vidcom2.low_variance_channels(tokens.to(device), count, backend=backend)], [expected]
    )


def test_channels_are_a_set_clamped_into_range(device, backend):
    tokens = bunny(2, 5, 16).to(device)

    def similarity(channels):
        return vidcom2.gaussian_similarity(tokens, channels, backend=backend)

    tidy = similarity(torch.tensor([0, 3, 15], device=device))
    torch.testing.assert_close(similarity(torch.tensor([2**40, 3, -7, 3], device=device)), tidy)
    strided = torch.tensor([15, 9, 0, 9, 3], device=device, dtype=torch.int32)[::2]
    assert_same(similarity(strided), tidy)
    assert (torch.stack(similarity(strided[:0])) == 5).all()


def test_the_default_dtype_and_inference_mode_change_nothing(device, backend):
    tokens = bunny(2, 9, 32).to(device)
    expected = vidcom2.select(tokens, 0.5, backend=backend)
    torch.set_default_dtype(torch.bfloat16)  # As engines do while they build a model.
    try:
        with torch.inference_mode(), torch.autocast(device.type):
            assert_same(vidcom2.select(tokens, 0.5, backend=backend), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def huge(*shape):
    return torch.zeros(()).expand(shape)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        ("select", ([1.0], 0.5), TypeError, r"tokens must be a tensor \[T, P, D\], got list"),
        ("select", (X[0], 0.5), ValueError, r"tokens must have shape \[T, P, D\], got \[4, 8\]"),
        ("select", (X.long(), 0.5), TypeError, "tokens must be float32.* got torch.int64"),
        ("select", (X.double(), 0.5), TypeError, "float64 on the reference backend"),
        ("select", (X.to_sparse(), 0.5), TypeError, "tokens must be a dense tensor"),
        ("select", (X, "0.5"), TypeError, "q must be a number.* got '0.5'"),
        ("select", (X, False), TypeError, "q must be a number"),
        ("select", (X[..., :0], 0.5), ValueError, "1 to 65,536 channels, got 0"),
        ("select", (huge(1, 1, 65_537), 0.5), ValueError, "1 to 65,536 channels, got 65,537"),
        ("select", (huge(65_537, 1, 1), 0.5), ValueError, "frames must be from 0 to 65,536"),
        ("select", (huge(2, 2**29 + 1, 1), 0.5), ValueError, "may hold 1,073,741,824 tokens"),
        ("low_variance_channels", (X, 9), ValueError, "count must be from 0 to 8, got 9"),
        ("low_variance_channels", (X, -1), ValueError, "count must be from 0 to 8, got -1"),
        ("low_variance_channels", (X, 2.0), TypeError, "count must be an integer, got 2.0"),
        ("low_variance_channels", (X[0, 0, 0], 1), ValueError, r"shape \[..., D\], got \[\]"),
        ("gaussian_similarity", (X, [0]), TypeError, "channels must be a tensor"),
        ("gaussian_similarity", (X, X[0, 0] > 0), TypeError, "channels must be int64 or int32"),
        ("gaussian_similarity", (X, X[0].long()), ValueError, r"channels must have shape \[C\]"),
        ("gaussian_similarity", (X, X[0, 0].long().to("meta")), ValueError, "cpu, got meta"),
        ("compute_retention_mask", (X, (2, 2, 2), 1, 0.5), ValueError, "video_embeds must have"),
        ("compute_retention_mask", (X[0], (2, 2, 2), 1, 0.5), ValueError, "8 rows.* got 4"),
        ("compute_retention_mask", (X[0], (2, 2), 1, 0.5), ValueError, "three integers"),
        ("compute_retention_mask", (X[0], 4, 1, 0.5), TypeError, "list, tuple or tensor"),
        ("compute_retention_mask", (X[0], (1, -2, -2), 1, 0.5), ValueError, "at least 0, got -2"),
        ("compute_retention_mask", (X[0], (1, 2, 2), 0, 0.5), ValueError, "spatial_merge_size"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(
    monkeypatch, function, arguments, error, message
):
    monkeypatch.delattr("tokensieve.kernels._device.enter")
    with pytest.raises(error, match=message):
        getattr(vidcom2, function)(*arguments, backend="triton")


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="'auto', 'triton' or 'reference', got 'cuda'"):
        vidcom2.select(X, 0.5, backend="cuda")
