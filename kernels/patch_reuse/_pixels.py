"""Decide from the pixels which patches of a video have changed."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensieve.autotune import Config, Gpu, bucket, tunable
from tokensieve.kernels import _device
from tokensieve.kernels._primitives import INFINITY

WIDEST_FOR_ONE_WARP = 2048  # A warp's registers cannot hold two float32 copies of a wider patch.


@tunable("patch_reuse.walk", "num_warps", "STAGES")
def walk_config(gpu: Gpu, dtype: torch.dtype, width: int) -> Config:
    # One warp sums a patch without waiting for another. A video has only about eight places for
    # each multiprocessor, so it takes several frames in flight to keep the memory busy.
    warps = 1 if width <= WIDEST_FOR_ONE_WARP else min(width // 1024, 16)
    frames_in_flight = min(gpu.shared_bytes // 8 // (width * dtype.itemsize), 4)
    return {"num_warps": warps, "STAGES": 1 + frames_in_flight}


def select(
    patches: Tensor, threshold: float, patch_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the `[T, P]` mask of the computed patches, and the `[T, P]` source of each patch."""
    # Rows are read as a picture of one channel, which is one patch wide and P patches high.
    pixels = patches[:, None] if patch_size is None else patches
    frames, channels, height, width = pixels.shape
    patch_h, patch_w = (1, width) if patch_size is None else (patch_size, patch_size)
    across, values = width // patch_w, channels * patch_h * patch_w
    places = height // patch_h * across
    # Triton sees only whether a stride divides by 16, and Qwen2-VL's rows of 1,176 do not. So the
    # kernel gets the strides in units that it knows at compile time, and can still load vectors.
    *outer, stride_x = pixels.stride()
    unit = math.gcd(*outer, patch_w, 16 // pixels.dtype.itemsize)
    with _device.enter(pixels.device) as gpu:
        mask = pixels.new_empty((frames, places), dtype=torch.bool)
        source = pixels.new_empty((frames, places), dtype=torch.int64)
        _walk_kernel[(places,)](
            pixels, *(stride // unit for stride in outer), stride_x,
            frames, across, values * threshold**2, mask, source,
            D=values, PATCH_H=patch_h, PATCH_W=patch_w, UNIT=unit, EXACT=threshold == 0,
            BLOCK=bucket(values), **walk_config(gpu, pixels.dtype, values), enable_fp_fusion=False,
        )  # fmt: skip
        return mask, source


@triton.jit(do_not_specialize=["stride_t", "stride_c", "stride_y", "frames", "across"])
def _walk_kernel(
    pixels_ptr: tl.tensor,
    stride_t: tl.tensor,
    stride_c: tl.tensor,
    stride_y: tl.tensor,
    stride_x: tl.tensor,
    frames: tl.tensor,
    across: tl.tensor,
    limit: tl.tensor,
    mask_ptr: tl.tensor,
    source_ptr: tl.tensor,
    D: tl.constexpr,
    PATCH_H: tl.constexpr,
    PATCH_W: tl.constexpr,
    UNIT: tl.constexpr,
    EXACT: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One program owns a place, walks through all the frames, and writes both results.

    It holds the last computed patch in registers, and reuses a patch whose squared differences
    from it add up to at most `limit`. No address depends on a decision, so the loads of later
    frames are already under way.
    """
    place, places, value = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    y, x = (place // across).to(tl.int64) * PATCH_H, (place % across).to(tl.int64) * PATCH_W
    corner_ptr = pixels_ptr + y * stride_y * UNIT + x * stride_x
    if D == PATCH_W:
        at = value.to(tl.int64) * stride_x
    else:
        channel = (value // (PATCH_H * PATCH_W)).to(tl.int64)
        line, column = (value // PATCH_W % PATCH_H).to(tl.int64), (value % PATCH_W).to(tl.int64)
        at = (channel * stride_c + line * stride_y) * UNIT + column * stride_x

    # Nothing is within the limit of infinity, so frame 0 is computed.
    held, source = tl.where(value < D, INFINITY, 0.0), tl.full((), 0, tl.int32)
    for frame in tl.range(0, frames, num_stages=STAGES):
        patch_ptr = corner_ptr + tl.cast(frame, tl.int64) * stride_t * UNIT
        patch = tl.load(patch_ptr + at, value < D, 0).to(tl.float32)
        patch = tl.where(value < D, patch, 0.0)  # This lets the compiler drop the padding.
        difference = patch - held
        # The square of a tiny difference would round to 0, and pass for an exact repeat.
        reused = tl.sum(tl.abs(difference) if EXACT else difference * difference, 0) <= limit
        held, source = tl.where(reused, held, patch), tl.where(reused, source, frame)
        tl.store(mask_ptr + frame * places + place, ~reused)
        tl.store(source_ptr + frame * places + place, source)
