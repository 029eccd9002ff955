"""Decide from one block's attention outputs which reused patches must be computed after all."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensieve.autotune import Config, Gpu, bucket, tunable
from tokensieve.kernels import _device
from tokensieve.kernels._primitives import INFINITY, cdiv, is_finite

VALUES_FOR_A_WARP = 1024


@tunable("patch_reuse.spread", "PLACES num_warps", "num_warps", "STAGES", PLACES=(1, 32))
def spread_config(gpu: Gpu, dtype: torch.dtype, width: int, places: int) -> Config:
    # A program takes several places only if there are still enough programs to fill the GPU.
    enough = bucket(places // (16 * gpu.multiprocessors))
    # A tile for more than four warps would leave little shared memory for the frames in flight.
    together = max(min(enough, 4 * VALUES_FOR_A_WARP // width), 1)
    warps = min(cdiv(together * width, VALUES_FOR_A_WARP), 16)
    frames_in_flight = min(gpu.shared_bytes // 8 // (together * width * dtype.itemsize), 4)
    return {"PLACES": together, "num_warps": warps, "STAGES": 1 + frames_in_flight}


def spread(outputs: Tensor, mask: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """Return the grown `[T, P]` mask, and the `[T, P]` source of each patch."""
    frames, places, width = outputs.shape
    stride_t, stride_p, stride_d = outputs.stride()
    unit = math.gcd(stride_t, stride_p, 16 // outputs.dtype.itemsize)  # As in `select`.
    with _device.enter(outputs.device) as gpu:
        grown = outputs.new_empty((frames, places), dtype=torch.bool)
        source = outputs.new_empty((frames, places), dtype=torch.int64)
        config = spread_config(gpu, outputs.dtype, width, places)
        _spread_kernel[(cdiv(places, config["PLACES"]),)](
            outputs, stride_t // unit, stride_p // unit, stride_d, mask, *mask.stride(),
            frames, places, tolerance**2, grown, source,
            D=width, UNIT=unit, EXACT=tolerance == 0, BLOCK=bucket(width),
            **config, enable_fp_fusion=False,
        )  # fmt: skip
        return grown, source


@triton.jit(
    do_not_specialize=["stride_t", "stride_p", "mask_stride_t", "frames", "places"],
    do_not_specialize_on_alignment=["mask_ptr"],
)
def _spread_kernel(
    outputs_ptr: tl.tensor,
    stride_t: tl.tensor,
    stride_p: tl.tensor,
    stride_d: tl.tensor,
    mask_ptr: tl.tensor,
    mask_stride_t: tl.tensor,
    mask_stride_p: tl.tensor,
    frames: tl.tensor,
    places: tl.tensor,
    squared_tolerance: tl.tensor,
    grown_ptr: tl.tensor,
    source_ptr: tl.tensor,
    D: tl.constexpr,
    UNIT: tl.constexpr,
    EXACT: tl.constexpr,
    BLOCK: tl.constexpr,
    PLACES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One program owns some places, walks through all the frames, and writes both results.

    For each place, it holds the last computed output and its squared norm in registers. No address
    depends on a decision, so the loads of later frames are already under way.
    """
    place = (tl.program_id(0) * PLACES + tl.arange(0, PLACES)).to(tl.int64)[:, None]
    value = tl.arange(0, BLOCK)[None, :]
    is_place = place < places
    inside = is_place & (value < D)
    outputs_ptr += place * stride_p * UNIT + value.to(tl.int64) * stride_d

    # The norm starts as infinite, so frame 0 is computed.
    held, size = tl.zeros((PLACES, BLOCK), tl.float32), tl.full((PLACES, 1), INFINITY, tl.float32)
    source = tl.zeros((PLACES, 1), tl.int32)
    for frame in tl.range(0, frames, num_stages=STAGES):
        t = tl.cast(frame, tl.int64)
        output = tl.load(outputs_ptr + t * stride_t * UNIT, inside, 0).to(tl.float32)
        computed = tl.load(mask_ptr + t * mask_stride_t + place * mask_stride_p, is_place, 0)
        difference = output - held
        # The square of a tiny difference would round to 0, and pass for an exact repeat.
        terms = tl.abs(difference) if EXACT else difference * difference
        distance = tl.sum(terms, 1, keep_dims=True)
        computed |= (distance > squared_tolerance * size) | ~is_finite(distance + size)
        size = tl.where(computed, tl.sum(output * output, 1, keep_dims=True), size)
        held, source = tl.where(computed, output, held), tl.where(computed, frame, source)
        tl.store(grown_ptr + t * places + place, computed, is_place)
        tl.store(source_ptr + t * places + place, source, is_place)
