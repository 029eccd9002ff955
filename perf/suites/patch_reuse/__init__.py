"""Patch reuse's parity checks and benchmark workloads."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tokensieve import _validate, patch_reuse
from tokensieve._ops import Backend
from tokensieve.perf import data
from tokensieve.perf.harness import streams
from tokensieve.perf.harness.suite import FLOOR, ORIGINAL, Case, Goal, Suite, Workload, dtype_name
from tokensieve.perf.suites.patch_reuse.original import eager_mask, eager_spread
from tokensieve.perf.suites.patch_reuse.parity import require_reuse, require_spread
from tokensieve.reference import patch_reuse as reference

THRESHOLD = 0.08


def select(
    patches: Tensor, threshold: float, patch_size: int | None, *, backend: Backend = "auto"
) -> patch_reuse.Reuse:
    """Call the op with a workload's arguments, which are all positional."""
    return patch_reuse.select(patches, threshold, patch_size=patch_size, backend=backend)


def verify(patches: Tensor, threshold: float, patch_size: int | None, *, backend: Backend) -> str:
    reuse = select(patches, threshold, patch_size, backend=backend)
    return _note(reuse, require_reuse(patches, threshold, patch_size, reuse))


def verify_spread(outputs: Tensor, mask: Tensor, tolerance: float, *, backend: Backend) -> str:
    reuse = patch_reuse.spread(outputs, mask, tolerance, backend=backend)
    return _note(reuse, require_spread(outputs, mask, tolerance, reuse))


def _either(for_select: Callable[..., Any], for_spread: Callable[..., Any]) -> Callable[..., Any]:
    """Serve the workloads of both ops. Only in those of `spread` is the second argument a mask."""
    return lambda x, second, third, **named: (
        for_spread if isinstance(second, Tensor) else for_select
    )(x, second, third, **named)


def _note(reuse: patch_reuse.Reuse, near_ties: int) -> str:
    later = reuse.mask[1:]
    note = f"{int(later.sum()):,} of {later.numel():,} patches after frame 0 computed"
    return note + (f", {near_ties:,} decided on a near-tie" if near_ties else "")


def synthetic(shape: tuple[int, ...], device: torch.device | str = "cpu") -> Tensor:
    """Return a seeded float32 video of one scene that drifts, at another rate in each part.

    A part is a patch of `[T, P, D]`, or a square of 8×8 pixels of `[T, C, H, W]`. At `THRESHOLD`,
    most patches are reused for a few frames.
    """
    normal = data.seeded_normal(device)
    rates = normal(shape[-2:]).sub_(4).exp_()
    rows, columns = (torch.arange(size, device=device) // 8 * 8 for size in shape[-2:])
    rates = rates[:, :1] if len(shape) == 3 else rates[rows[:, None], columns]
    return normal(shape).mul_(rates).cumsum_(0).add_(normal(shape[1:]), alpha=0.3)


def _case(
    name: str,
    shape: tuple[int, ...],
    change: Callable[[Tensor], Tensor],
    threshold: float = 0.03,
    patch_size: int | None = None,
) -> Case:
    """`change` derives the input from a synthetic video of that shape, which it may overwrite."""

    def run(device: torch.device, backend: Backend) -> str:
        return verify(change(synthetic(shape, device)), threshold, patch_size, backend=backend)

    return Case(name, run)


def with_a_mask(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Pair `[T, P, D]` outputs with a mask that has one patch in seven."""
    numbers = torch.arange(math.prod(outputs.shape[:2]), device=outputs.device)
    return outputs, numbers.view(outputs.shape[:2]) % 7 == 3


def _spread_case(
    name: str, shape: tuple[int, ...], change: Callable[[Tensor], Tensor], tolerance: float = 0.1
) -> Case:
    def run(device: torch.device, backend: Backend) -> str:
        outputs, mask = with_a_mask(change(synthetic(shape, device)))
        return verify_spread(outputs, mask, tolerance, backend=backend)

    return Case(f"spread: {name}", run)


def _decoded(video: Tensor) -> Tensor:
    """Return the frames as a decoder gives them: uint8, with the channels stored last."""
    levels = (video * 127.5 + 127.5).clamp(0, 255).to(torch.uint8)
    return levels.contiguous(memory_format=torch.channels_last)


def _with_broken_patches(video: Tensor) -> Tensor:
    video[0, 0, 5], video[2, 1, -1], video[3:5, 2], video[6] = (
        math.nan,
        math.inf,
        -math.inf,
        math.nan,
    )
    return video


def _with_one_moving_value(video: Tensor) -> Tensor:
    """Move one value of each patch to just within a threshold of 1, and then to just beyond it.

    It is another value at each place, so a sum that misses a value or counts it twice fails.
    """
    _, places, width = video.zero_().shape
    for place in range(places):
        value = place * (width - 1) // (places - 1)
        video[1:, place, value] = video.new_tensor([1 - 1e-4, 1 + 1e-4]) * math.sqrt(width)
    return video


def _over_two_billion_elements(device: torch.device, backend: Backend) -> str:
    clip = synthetic((7, 4096, 1536), device).bfloat16()
    video = clip.repeat(2**31 // clip.numel() + 2, 1, 1)
    verify_spread(*with_a_mask(video), 0.2, backend=backend)
    return verify(video, THRESHOLD, None, backend=backend)


def _scene(device: torch.device, backend: Backend) -> streams.Scene:
    def both(pixels: Tensor) -> tuple[Tensor, ...]:
        reuse = select(pixels, THRESHOLD, 14, backend=backend)
        return *reuse, *patch_reuse.spread(pixels.view(16, 256, -1), reuse.mask, backend=backend)

    video = synthetic((16, 3, 224, 224), device)
    return both, video, video.flip(0)


def _workload(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    *goals: Goal,
    patch_size: int | None = None,
    on_cpu: bool = False,
) -> Workload:
    size, squares = math.prod(shape) * dtype.itemsize, f", patch {patch_size}" if patch_size else ""
    return Workload(
        name=f"{'×'.join(map(str, shape))} {dtype_name(dtype)}{squares}",
        make=lambda device: (synthetic(shape, device).to(dtype), THRESHOLD, patch_size),
        input_bytes=size,
        floor_bytes=size,
        goals=(*goals, Goal("CPU", "eager", ORIGINAL, 1)) if on_cpu else goals,
        on_cpu=on_cpu,
        long_loop=shape[0] > 64,
    )


def _spread_workload(
    shape: tuple[int, ...], dtype: torch.dtype, *goals: Goal, on_cpu: bool = False
) -> Workload:
    like = _workload(shape, dtype, *goals, on_cpu=on_cpu)
    return replace(
        like,
        name=f"spread, {like.name}",
        make=lambda device: (*with_a_mask(like.make(device)[0]), patch_reuse.TOLERANCE),
    )


def _given(
    patches: Tensor, threshold: float = THRESHOLD, patch_size: int | None = None
) -> list[Workload]:
    _validate.tensor("patches", patches, "[T, P, D]" if patch_size is None else "[T, C, H, W]")
    workload = _workload(patches.shape, patches.dtype, patch_size=patch_size)
    return [workload.on(patches, threshold, patch_size)]


_NEAR_THE_FLOOR = Goal("Hopper", "graph", FLOOR, 1 / 1.3)

SUITE = Suite(
    cases=[
        _case("rows of 1,176, bfloat16", (7, 9, 1176), Tensor.bfloat16),
        _case("rows of 1,536, float16", (7, 6, 1536), Tensor.half),
        _case("patches of 16, float32", (7, 3, 32, 48), Tensor.float, patch_size=16),
        _case("patches of 14 with a margin", (7, 3, 48, 32), Tensor.bfloat16, patch_size=14),
        _case("uint8, channels last", (7, 3, 24, 17), _decoded, threshold=4, patch_size=8),
        _case("one patch of one value", (1, 1, 1), Tensor.float),
        _case("odd sizes, permuted strides", (9, 11, 75), lambda x: x.mT.contiguous().mT[:, 1::2]),
        _case("exact repeats of tiny values", (3, 5, 33), lambda x: x[[0, 0, 1, 1, 2]] * 1e-30, 0),
        _case("NaN and infinite patches", (9, 5, 70), _with_broken_patches),
        _case("float16 near 5,000", (7, 8, 48), lambda x: (x * 4000 + 5000).half(), threshold=320),
        _case("12,288 values", (5, 3, 12_288), Tensor.float, threshold=0.01),
        _case("one value of 1,176 moves", (3, 8, 1176), _with_one_moving_value, threshold=1),
        _case("one value of 12,288 moves", (3, 32, 12_288), _with_one_moving_value, threshold=1),
        _spread_case("outputs of 768, bfloat16", (7, 9, 768), Tensor.bfloat16),
        _spread_case("many places, odd strides", (5, 301, 9), lambda x: x.mT.contiguous().mT),
        _spread_case("exact repeats", (3, 5, 33), lambda x: x[[0, 0, 1, 1, 2]] * 1e-30, 0),
        _spread_case("NaN at an infinite tolerance", (9, 5, 70), _with_broken_patches, math.inf),
        _spread_case("float16 near 5,000", (7, 8, 48), lambda x: (x * 4000 + 5000).half(), 0.03),
        *streams.cases(_scene),
        Case("more than 2³¹ elements", _over_two_billion_elements, needs_gpu=True),
    ],
    workloads=[
        _workload((4, 256, 1176), torch.float32, on_cpu=True),
        _workload((16, 3, 384, 384), torch.bfloat16, patch_size=14, on_cpu=True),
        _workload((16, 3, 512, 512), torch.float32, patch_size=16, on_cpu=True),
        _workload((64, 1024, 768), torch.bfloat16, _NEAR_THE_FLOOR, on_cpu=True),
        _workload((128, 2304, 1536), torch.bfloat16),
        _spread_workload((16, 1024, 768), torch.float32, on_cpu=True),
        _spread_workload((64, 1024, 768), torch.bfloat16, _NEAR_THE_FLOOR),
    ],
    op=_either(select, patch_reuse.spread),
    verify=_either(verify, verify_spread),
    reference=_either(reference.select, reference.spread),
    original=lambda: ("a stand-in: a loop over the frames", _either(eager_mask, eager_spread)),
    original_syncs=False,
    scaled=lambda x: _workload((round(64 * x), 1024, 768), torch.bfloat16),
    shaped=lambda shape, dtype: [_workload(shape, dtype), _spread_workload(shape, dtype)],
    dimensions="FRAMESxPATCHESxVALUES",
    given=_given,
    small_shape=(6, 10, 96),
)
