"""The public function: its results, its arguments, and its place in PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import DTYPES, assert_same
from tokensieve import patch_reuse
from tokensieve.perf.suites.patch_reuse import synthetic

X = torch.zeros(2, 4, 8)


def sources(frames, threshold, device, backend, dtype=torch.float32):
    """The sources of a video of one place, given as a list of its patches."""
    patches = torch.tensor(frames, dtype=dtype, device=device).view(len(frames), 1, -1)
    mask, source = patch_reuse.select(patches, threshold, backend=backend)
    assert mask[:, 0].tolist() == [x == t for t, x in enumerate(source[:, 0].tolist())]
    return source[:, 0].tolist()


@pytest.mark.parametrize("dtype", [*DTYPES, torch.uint8])
def test_slow_drift_is_measured_from_the_last_computed_patch(device, backend, dtype):
    drift = [9, 8, 7, 6, 5, 4, 3, 4, 5, 6]  # It falls first, where uint8 would wrap.
    assert sources(drift, 2, device, backend, dtype) == [0, 0, 0, 3, 3, 3, 6, 6, 6, 9]


def test_the_threshold_bounds_the_root_mean_square(device, backend):
    video = [[0, 0, 0, 0], [4, 0, 0, 0], [2, -2, 2, -2], [4, 1, 0, 0]]
    assert sources(video, 2, device, backend) == [0, 0, 0, 3]


def test_a_threshold_of_zero_reuses_only_exact_repeats(device, backend):
    video = [0.0, -0.0, 1e-30, 1e-30, 1, 1 + 2**-23]
    assert sources(video, 0, device, backend) == [0, 0, 2, 2, 4, 5]


@pytest.mark.parametrize("threshold", [0, 1e15])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_non_finite_patch_is_computed_and_never_reused(device, backend, threshold, bad):
    video = [[bad, 1], [1, 1], [1, 1], [1, bad], [1, bad], [1, 1], [1, 1]]
    assert sources(video, threshold, device, backend) == [0, 1, 1, 3, 4, 5, 5]


def test_a_huge_patch_leaves_no_rounding_in_the_next(device, backend):
    assert sources([1e18, 0.3, 0.3], 0, device, backend) == [0, 1, 1]


@pytest.mark.parametrize("patch_size", [1, 5, 14, 16])
def test_pixels_are_cut_as_a_patch_embedding_cuts_them(device, backend, patch_size):
    """Single pixels change, in about half of the patches of each frame."""
    changes = torch.rand(9, 3, 2 * patch_size + 1, 3 * patch_size + 2) < 0.2 / patch_size**2
    pixels = changes.cumsum(0).float().to(device)
    expected = patch_reuse.select(F.unfold(pixels, patch_size, stride=patch_size).mT, 0)
    assert 0.2 < expected.mask[1:].float().mean() < 0.8
    assert_same(patch_reuse.select(pixels, 0, patch_size=patch_size, backend=backend), expected)


@pytest.mark.parametrize(
    ("shape", "patch_size", "grid"),
    [((0, 4, 8), None, (0, 4)), ((3, 0, 8), None, (3, 0)), ((3, 3, 15, 40), 16, (3, 0))],
)
def test_an_empty_video_gives_empty_results(device, backend, shape, patch_size, grid):
    patches = torch.zeros(shape, device=device)
    mask, source = patch_reuse.select(patches, patch_size=patch_size, backend=backend)
    assert (mask.shape, mask.dtype) == (grid, torch.bool)
    assert (source.shape, source.dtype) == (grid, torch.int64)


@pytest.mark.parametrize(("shape", "patch_size"), [((64, 16, 96), None), ((64, 3, 30, 30), 14)])
def test_the_cpu_path_allocates_nothing_larger_than_a_frame(shape, patch_size):
    patches = synthetic(shape).bfloat16()
    with torch.profiler.profile(profile_memory=True) as profile:
        reuse = patch_reuse.select(patches, patch_size=patch_size)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= max(patches[0].float().nbytes, 2 * reuse.source.nbytes)


@pytest.mark.parametrize(
    ("patches", "options", "error", "message"),
    [
        (X, {"threshold": -0.1}, ValueError, r"threshold must be from 0 to 1e\+15, got -0.1"),
        (X, {"threshold": math.nan}, ValueError, "threshold must be from 0 .* got nan"),
        (X, {"threshold": math.inf}, ValueError, "threshold must be from 0 .* got inf"),
        (X, {"threshold": True}, TypeError, "threshold must be a number, got True"),
        (X[None], {}, ValueError, r"shape \[T, P, D\] without a patch_size, got \[1, 2, 4, 8\]"),
        (X, {"patch_size": 2}, ValueError, r"shape \[T, C, H, W\] with a patch_size"),
        (X[None], {"patch_size": 0}, ValueError, "patch_size must be at least 1, got 0"),
        (X[None], {"patch_size": 2.0}, TypeError, "patch_size must be an integer, got 2.0"),
        (X[None], {"patch_size": 200}, ValueError, "65,536 values in each patch, got 80,000"),
        (X[..., :0], {}, ValueError, "1 to 65,536 values in each patch, got 0"),
        (X.numpy(), {}, TypeError, "patches must be a tensor"),
        (X.long(), {}, TypeError, "must be uint8, float32, float16 or bfloat16, got torch.int64"),
        (X.double(), {}, TypeError, "float64 on the reference backend"),
        (X[:, :1].expand(2, 2**29 + 1, 8), {}, ValueError, "may hold 1,073,741,824 patches"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(monkeypatch, patches, options, error, message):
    monkeypatch.delattr("tokensieve.kernels._device.enter")
    with pytest.raises(error, match=message):
        patch_reuse.select(patches, **options, backend="triton")
