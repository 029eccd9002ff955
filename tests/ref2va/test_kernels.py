"""Ref2VA's kernels: any layout, the bytes that they move, and real compiles."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import DTYPES, assert_same, randn, relaid
from tokensieve import ref2va
from tokensieve.kernels import ref2va as kernels
from tokensieve.kernels.ref2va._pixels import pixels_config
from tokensieve.kernels.ref2va._rows import rows_config
from tokensieve.perf.suites.ref2va import frames, moments, statistics
from tokensieve.perf.suites.ref2va.parity import verify_audio, verify_pixels, verify_visual
from tokensieve.testing.interpreter import checked
from tokensieve.testing.recorder import recording


def any_layout(data, tensor):
    return relaid(
        tensor, data.draw(st.permutations(range(tensor.ndim))), data.draw(st.integers(0, 1))
    )


@settings(max_examples=25)
@given(data=st.data())
def test_any_shape_patch_layout_and_dtype(device, data):
    triple = st.tuples(*[st.integers(1, 3)] * 3)
    channels, patch = data.draw(st.integers(1, 5)), data.draw(triple)
    mean, std = (x[:channels] for x in statistics("latents", device))

    def drawn(*shape):
        return any_layout(data, randn(*shape).to(device, data.draw(st.sampled_from(DTYPES))))

    sizes = data.draw(st.lists(triple, min_size=1, max_size=2))
    videos = [drawn(1, 2 * channels, *map(int.__mul__, size, patch)) for size in sizes]
    with rows_config.override(BLOCK_ROWS=8, BLOCK_STRIPS=8), pixels_config.override(BLOCK=4):
        verify_visual(videos, mean, std, patch_size=patch, backend="triton")
        verify_audio([drawn(2, channels, sum(size)) for size in sizes], mean, std, backend="triton")
        verify_pixels(any_layout(data, frames(sizes[0], device)), "triton")


@pytest.mark.parametrize("offset", [0, 1, 4])
def test_contiguous_pixels_at_any_alignment(device, offset):
    stored = frames((1, 1, 1102), device).flatten()
    verify_pixels(stored[offset : offset + 3300].view(5, 10, 22, 3), "triton")


def test_other_statistics_for_pixels(device):
    pixels, options = frames((2, 3, 200), device), {"mean": (0, 0.5, 1), "std": (1, 3, 0.007)}
    actual = ref2va.normalize_pixels(pixels, **options, backend="triton")
    assert_same([actual], [ref2va.normalize_pixels(pixels.cpu(), **options)])


@pytest.mark.interpreter
def test_each_reference_is_one_launch_that_reads_everything_once():
    inputs = moments((1, 8, 16), (2, 8, 16))
    with checked() as traffic:
        ref2va.visual_anchor(inputs, *statistics("latents"), backend="triton")
    reads = [{k: n for k, n in x.read.items() if k not in ("mean_ptr", "std_ptr")} for x in traffic]
    moved = [
        sum(read.values()) + sum(x.written.values()) for read, x in zip(reads, traffic, strict=True)
    ]
    assert moved == [2 * inputs[0].nbytes, 2.5 * inputs[1].nbytes]


def record(target, sizes, dtype=torch.float32, channels=24, patch=(1, 2, 2), stride=None):
    """Pixels, two visual references and a sound for each size, on meta tensors."""

    def meta(*shape, dtype=dtype):
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        return tensor if stride is None else tensor.new_empty_strided(shape, [stride] * len(shape))

    with recording(target) as result:
        for t, h, w in sizes:
            vector, noise = meta(channels), meta(1, channels, t, h, w, dtype=torch.float32)
            video, other = meta(1, 2 * channels, t, h, w), meta(*noise.shape)
            pixels = meta(t, h * patch[1] ** 4, w * patch[2] ** 4, 3, dtype=torch.uint8)
            kernels.normalize_pixels(pixels, [0.5] * 3, [1.0] * 3)
            kernels.visual_anchor(
                [video] * 2, vector, vector, patch, 1.0, [noise, other], [noise] * 2
            )
            kernels.audio_anchor([meta(2, channels, t)], vector, vector)
    return result


@pytest.mark.parametrize(("target", "dtype"), [("sm_80", torch.bfloat16), ("sm_90", torch.float32)])
def test_production_shapes(compiler, target, dtype):
    result = compiler(record, target, [(37, 48, 84)], dtype)
    assert (len(result.launches), result.torch_ops) == (4, [])
    assert not any(launch.spilled for launch in result.launches)
    for launch in result.launches[:3]:
        assert set(re.findall(r"st\.global\S*", launch.assembly)) == {"st.global.v4.b32"}
    assert result.launches[0].widest_load == 4


@pytest.mark.parametrize(
    "arguments",
    [
        ("sm_100", [(37, 48, 84)]),
        ("gfx942", [(37, 48, 84)]),
        ("sm_90", [(1, 1, 1)], torch.float16, 1, (1, 1, 1), 1),
        ("sm_90", [(2, 3, 3)], torch.float32, 5, (2, 3, 3), 2**31),
    ],
    ids=["sm_100", "gfx942", "all ones", "an odd patch and 64-bit strides"],
)
def test_other_targets_and_layouts_compile_with_no_copy(compiler, arguments):
    result = compiler(record, *arguments)
    assert (len(result.launches), result.torch_ops) == (4, [])


def test_a_sweep_of_sizes_compiles_each_variant_once(compiler):
    assert (
        compiler(record, "sm_90", [(n, 2 * n, 400 - 2 * n) for n in range(100, 200)]).compiles == 4
    )
