"""Ref2VA's parity checks and benchmark workloads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from tokensieve import _validate, ref2va
from tokensieve._ops import Backend
from tokensieve.perf import data
from tokensieve.perf.harness import streams
from tokensieve.perf.harness.parity import require_equal
from tokensieve.perf.harness.suite import FLOOR, Case, Goal, Suite, Workload, dtype_name
from tokensieve.perf.suites.ref2va import original
from tokensieve.perf.suites.ref2va.parity import (
    require_anchor,
    verify_audio,
    verify_pixels,
    verify_visual,
)
from tokensieve.ref2va import IMAGENET_MEAN, IMAGENET_STD
from tokensieve.reference import ref2va as reference

GOLDEN = data.load("golden/ref2va.pt")

Kind = Literal["pixels", "visual", "cold visual", "audio"]


def frames(shape: Sequence[int], device: torch.device | str = "cpu") -> Tensor:
    """Seeded bytes `[T, H, W, 3]`."""
    return data.seeded_normal(device)(*shape, 3).mul_(1000).int().to(torch.uint8)


def moments(*sizes: Sequence[int], device: torch.device | str = "cpu") -> list[Tensor]:
    """Seeded `[1, 48, T, H, W]`, with log-variances around −3."""
    normal = data.seeded_normal(device)
    return [torch.cat([normal(1, 24, *size), normal(1, 24, *size) * 2 - 3], 1) for size in sizes]


def statistics(kind: str, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    return GOLDEN[f"{kind}_mean"].to(device), GOLDEN[f"{kind}_std"].to(device)


def empty_noise_cache() -> None:
    ref2va.set_noise_cache_limit(0)
    ref2va.set_noise_cache_limit()


def _golden(device: torch.device, backend: Backend) -> str:
    inputs, (mean, std) = [x.to(device) for x in GOLDEN["moments"]], statistics("latents", device)
    empty_noise_cache()
    cold, warm = (ref2va.visual_anchor(inputs, mean, std, backend=backend) for _ in range(2))
    require_equal("warm against cold", warm, cold)
    tipped = require_anchor(cold, GOLDEN["visual_anchor"].to(device), mean, std)
    sounds = [x.to(device) for x in GOLDEN["audio_latents"]]
    audio = ref2va.audio_anchor(sounds, *statistics("audio", device), backend=backend)
    require_equal("audio anchor", audio, GOLDEN["audio_anchor"])
    return f"equals FastVideo's, cold and warm, with {tipped} roundings tipped"


def _visual(name: str, change: Callable[[Tensor], Tensor], **options: Any) -> Case:
    def run(device: torch.device, backend: Backend) -> str:
        inputs = [change(x) for x in moments((2, 6, 6), (4, 12, 6), device=device)]
        return verify_visual(inputs, *statistics("latents", device), backend=backend, **options)

    return Case(name, run)


def _pixels(name: str, make: Callable[[torch.device], Tensor], needs_gpu: bool = False) -> Case:
    return Case(name, lambda device, backend: verify_pixels(make(device), backend), needs_gpu)


def _every_byte(device: torch.device) -> Tensor:
    return torch.arange(768, device=device).to(torch.uint8).view(1, 16, 16, 3)


def _extreme(x: Tensor) -> Tensor:
    x[:, 24:30], x[:, 30:32], x[:, 0, 0, 0], x[:, 40, 0, 1] = -1000, 1000, 1e5, math.nan
    return x


def _audio(device: torch.device, backend: Backend) -> str:
    normal = data.seeded_normal(device)
    sounds = [normal(2, 32, 45), normal(2, 1, 32).mT.bfloat16(), normal(2, 32, 9).half()[..., ::2]]
    return verify_audio(sounds, *statistics("audio", device), backend=backend)


def _all_three(x: Tensor, backend: Backend) -> list[Tensor]:
    """With the statistics as numbers, which must come from the cache too."""
    pixels, sound = (x[0, :3] * 99).to(torch.uint8).movedim(0, -1), x[0, :32, :2, 0].transpose(0, 1)
    visual, audio = ([v.tolist() for v in statistics(kind)] for kind in ("latents", "audio"))
    return [
        ref2va.normalize_pixels(pixels, backend=backend),
        ref2va.visual_anchor([x, x[:, :, :1]], *visual, backend=backend),
        ref2va.audio_anchor([sound], *audio, backend=backend),
    ]


def _scene(device: torch.device, backend: Backend) -> streams.Scene:
    """Emptying the cache after the capture must not take the graph's noise away."""

    def op(x: Tensor) -> list[Tensor]:
        results = _all_three(x, backend)
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            empty_noise_cache()
        return results

    first, second = moments((2, 16, 24), (2, 16, 24), device=device)
    return op, first, second


def _over_two_billion_elements(device: torch.device, backend: Backend) -> str:
    clip = frames((1, 768, 1344), device).repeat(2**31 // (768 * 1344 * 3) + 2, 1, 1, 1)
    clip[-1] = 255 - clip[-1]
    planes = ref2va.normalize_pixels(clip, backend=backend)
    require_equal("last frames", planes[:, :, -2:], ref2va.normalize_pixels(clip[-2:].cpu()))
    return "the last frames are exact"


def _op(kind: Kind, x: Tensor, *rest: Any, backend: Backend = "auto") -> Tensor:
    """`rest` is the statistics, and for a visual anchor its noise and its options."""
    if kind == "pixels":
        return ref2va.normalize_pixels(x, backend=backend)
    if kind == "audio":
        return ref2va.audio_anchor([x], rest[0], rest[1], backend=backend)
    return ref2va.visual_anchor([x], rest[0], rest[1], backend=backend, **rest[3])


def _verify(kind: Kind, x: Tensor, *rest: Any, backend: Backend) -> str:
    if kind == "pixels":
        return verify_pixels(x, backend)
    if kind == "audio":
        return verify_audio([x], rest[0], rest[1], backend=backend)
    return verify_visual([x], rest[0], rest[1], backend=backend, **rest[3])


def _reference(kind: Kind, x: Tensor, *rest: Any) -> Tensor:
    if kind == "pixels":
        return reference.normalize_pixels(x, IMAGENET_MEAN, IMAGENET_STD)
    if kind == "audio":
        return reference.audio_anchor([x], *rest)
    mean, std, noise, options = rest
    patch, time = options.get("patch_size", original.PATCH), options.get("clean_time", 0.999)
    return reference.visual_anchor([x], mean, std, patch, time, [noise], [noise])


def _original(kind: Kind, x: Tensor, *rest: Any) -> Tensor:
    if kind == "pixels":
        return original.pixels(x)
    return original.audio(x, *rest) if kind == "audio" else original.visual([x], *rest[:2])


def _workload(
    kind: Kind,
    size: tuple[int, ...],
    share: float = 0,
    on_cpu: bool = True,
    dtype: torch.dtype = torch.float32,
) -> Workload:
    """`share` is the goal's share of copy bandwidth."""

    def make(device: torch.device) -> tuple[Any, ...]:
        if kind == "pixels":
            return kind, frames(size, device)
        if kind == "audio":
            return kind, data.seeded_normal(device)(size).to(dtype), *statistics("audio", device)
        noise = data.seeded_normal(device)(1, 24, *size)  # For the rivals that take it as given.
        return (
            kind,
            moments(size, device=device)[0].to(dtype),
            *statistics("latents", device),
            noise,
            {} if kind == "visual" else {"seed": 0},  # A graph has pinned the usual seed's noise.
        )

    # Bytes of input, and bytes that must move, for each position. ε is also the blend's noise.
    n, stored = dtype.itemsize, "uint8" if kind == "pixels" else dtype_name(dtype)
    read, moved = {"pixels": (3, 15), "audio": (n, n + 4)}.get(kind, (48 * n, 72 * n + 96))
    return Workload(
        name=f"{kind} {'×'.join(map(str, size))} {stored}",
        make=make,
        input_bytes=read * math.prod(size),
        floor_bytes=moved * math.prod(size),
        goals=[Goal("Hopper", "graph", FLOOR, share)] if share else [],
        on_cpu=on_cpu,
        captures=kind != "cold visual",
        reset=(lambda *_: empty_noise_cache()) if kind == "cold visual" else None,
    )


def _of_latent(size: tuple[int, ...], dtype: torch.dtype) -> list[Workload]:
    """With the clip that gives such a latent, and its sound."""
    count = 1 if size[0] == 1 else 17 * size[0] // 5 - 1
    return [
        _workload("visual", size, dtype=dtype),
        _workload("pixels", (count, 16 * size[1], 16 * size[2])),
        _workload("audio", (2, 32, 5 * count // 3), dtype=dtype),
    ]


def _given(
    input: Tensor, latents_mean: Any = None, latents_std: Any = None, **options: Any
) -> list[Workload]:
    """uint8 is pixels, three dimensions are audio latents, and anything else is visual moments.

    The statistics default to 0 and 1. `options` are those of `visual_anchor`.
    """
    x = _validate.tensor("input", input, "[..., C, L]")
    if options and (x.dtype == torch.uint8 or x.ndim == 3):
        raise TypeError(f"only visual moments take options, got {', '.join(options)}")
    if x.dtype == torch.uint8:
        return [_workload("pixels", x.shape[:3]).on("pixels", x)]
    channels = x.shape[1] if x.ndim == 3 else x.shape[1] // 2
    mean, std = (
        torch.tensor(_validate.statistics(name, [unit] * channels if given is None else given))
        for name, given, unit in (
            ("latents_mean", latents_mean, 0),
            ("latents_std", latents_std, 1),
        )
    )
    rest = mean.to(x.device), std.to(x.device)
    if x.ndim == 3:
        return [_workload("audio", x.shape, dtype=x.dtype).on("audio", x, *rest)]
    noise = data.seeded_normal(x.device)(1, channels, *x.shape[2:])
    usual = _workload("visual", x.shape[2:], dtype=x.dtype)
    sized = replace(usual, input_bytes=x.nbytes, floor_bytes=usual.floor_bytes * channels // 24)
    return [sized.on("visual", x, *rest, noise, options)]


SUITE = Suite(
    cases=[
        Case("golden anchors", _golden),
        _pixels("pixels, every byte", _every_byte),
        _pixels("pixels, cropped", lambda device: frames((3, 9, 40), device)[::2, 1:, 3:]),
        _pixels("pixels, from planes", lambda device: frames((3, 2, 5), device).transpose(0, 3)),
        _visual("visual, float32", lambda x: x),
        _visual("visual, bfloat16", Tensor.bfloat16),
        _visual("visual, float16, strided", lambda x: x.half().mT, seed=7, clean_time=0.5),
        _visual("visual, patch (2, 3, 3)", lambda x: x, patch_size=(2, 3, 3)),
        _visual("visual, clamped, overflowing and NaN", _extreme),
        Case("audio, three dtypes", _audio),
        *streams.cases(_scene),
        Case("more than 2³¹ elements", _over_two_billion_elements, needs_gpu=True),
    ],
    workloads=[
        _workload("visual", (1, 48, 84)),
        _workload("visual", (37, 48, 84), share=0.7),
        _workload("cold visual", (37, 48, 84)),
        _workload("pixels", (1, 768, 1344)),
        _workload("pixels", (124, 768, 1344), share=0.8, on_cpu=False),
        _workload("audio", (2, 32, 6000), on_cpu=False),
    ],
    op=_op,
    verify=_verify,
    reference=_reference,
    original=lambda: ("a stand-in with the steps of FastVideo's preprocessing", _original),
    scaled=lambda x: _workload("visual", (round(37 * x), 48, 84)),
    shaped=_of_latent,
    dimensions="FRAMESxHEIGHTxWIDTH of a latent",
    given=_given,
    small_shape=(1, 4, 6),
)
