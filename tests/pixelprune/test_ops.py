"""The public function: its results, its arguments, and its place in PyTorch."""

import math

import pytest
import torch

from tests.helpers import DTYPES, assert_same
from tokensieve import pixelprune
from tokensieve.perf.suites.pixelprune import THRESHOLD, pages

X = torch.zeros(2, 4, 8)

both_kernels = pytest.mark.parametrize("threshold", [0, THRESHOLD])


def kept(grid, threshold, device, backend, dtype=torch.float32):
    """The mask of an image whose tokens are zeros, but for one value that `grid` gives."""
    tokens = torch.zeros(len(grid), len(grid[0]), 40, dtype=dtype, device=device)
    tokens[..., -2] = torch.tensor(grid, dtype=dtype)  # The CPU path's first look misses it.
    return pixelprune.select(tokens, threshold, backend=backend).int().tolist()


@both_kernels
def test_a_flat_rectangle_keeps_only_corners(device, backend, threshold):
    grid = [[0, 0, 0, 0, 0], [0, 7, 7, 7, 0], [0, 7, 7, 7, 0], [0, 7, 7, 7, 0], [0, 0, 0, 0, 0]]
    mask = [[1, 0, 0, 0, 0], [0, 1, 0, 0, 1], [0, 0, 0, 0, 0], [0, 0, 0, 0, 0], [0, 1, 0, 0, 0]]
    assert kept(grid, threshold, device, backend) == mask


@pytest.mark.parametrize("dtype", [*DTYPES, torch.uint8])
def test_slow_drift_is_measured_from_the_reconstruction(device, backend, dtype):
    drift, mask = [9, 8, 7, 6, 5, 4, 3, 5, 6], [1, 0, 0, 1, 0, 0, 1, 0, 1]
    assert kept([drift], 2, device, backend, dtype) == [mask]
    assert kept([[x] for x in drift], 2, device, backend, dtype) == [[x] for x in mask]


def test_a_corner_like_both_neighbours_predicts_from_the_left(device, backend):
    """For the last token, the corner's 3 is like both the 2 to the left and the 5 above."""
    grid = [[9, 4, 9], [0, 3, 5], [8, 2, 1]]
    assert kept(grid, 2, device, backend) == [[1, 1, 1], [1, 1, 1], [1, 1, 0]]


def test_16_bit_differences_are_not_rounded(device, backend):
    grid = [[-1, 256]]  # In bfloat16, 257 would round to 256.
    assert kept(grid, 256.5, device, backend, torch.bfloat16) == [[1, 1]]


def test_a_threshold_of_zero_drops_only_exact_repeats(device, backend):
    row = [0.0, -0.0, 1e-30, 1e-30, 1, 1 + 2**-23]
    assert kept([row], 0, device, backend) == [[1, 0, 1, 0, 1, 1]]


@pytest.mark.parametrize("threshold", [0, 1e15])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_non_finite_token_is_like_none(device, backend, threshold, bad):
    grid = [[bad, 1, 1], [bad, 1, 1], [1, 1, 1]]
    assert kept(grid, threshold, device, backend) == [[1, 1, 0], [1, 1, 0], [1, 0, 0]]


@both_kernels
def test_the_images_of_a_batch_are_independent(device, backend, threshold):
    tokens = pages((2, 3, 4, 12), 0, device)[[0, 1, 1, 1]]
    tokens[2:] = 1
    each = [pixelprune.select(image, threshold, backend=backend) for image in tokens]
    assert_same(pixelprune.select(tokens, threshold, backend=backend), each)
    assert each[3].flatten().tolist() == [True] + [False] * 11


@pytest.mark.parametrize("shape", [(0, 4, 8), (3, 0, 8), (0, 3, 4, 8)])
def test_an_empty_image_gives_an_empty_mask(device, backend, shape):
    mask = pixelprune.select(torch.zeros(shape, device=device), backend=backend)
    assert (mask.shape, mask.dtype) == (shape[:-1], torch.bool)


@pytest.mark.parametrize(
    ("tokens", "threshold", "error", "message"),
    [
        (X, -1, ValueError, r"threshold must be from 0 to 1e\+15, got -1"),
        (X, math.nan, ValueError, "threshold must be from 0 .* got nan"),
        (X, None, TypeError, "threshold must be a number, got None"),
        (X[0], 0, ValueError, r"tokens must have shape \[H, W, D\] .*batch.*, got \[4, 8\]"),
        (X[None, None], 0, ValueError, r"tokens must have shape .* got \[1, 1, 2, 4, 8\]"),
        (X[..., :0], 0, ValueError, "1 to 65,536 values in each token, got 0"),
        (X.tolist(), 0, TypeError, "tokens must be a tensor"),
        (X.bool(), 0, TypeError, "must be uint8, float32, float16 or bfloat16, got torch.bool"),
        (X.double(), 0, TypeError, "float64 on the reference backend"),
        (X[:, :1].expand(2, 2**29 + 1, 8), 0, ValueError, "may hold 1,073,741,824 tokens"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(
    monkeypatch, tokens, threshold, error, message
):
    monkeypatch.delattr("tokensieve.kernels._device.enter")
    with pytest.raises(error, match=message):
        pixelprune.select(tokens, threshold, backend="triton")
