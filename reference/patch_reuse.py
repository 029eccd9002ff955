"""Patch reuse in plain PyTorch: decide which patches of a video the vision encoder must compute.

This module is the definition of the algorithm and, in float64, the oracle that judges the other
backends. A video is T frames of P patches, and a patch has D pixel values. A *place* is one of
the P positions in a frame.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tokensieve.reference._dtypes import wide


class Reuse(NamedTuple):
    """Which patches of a video are computed, and which computed patch stands for each other one."""

    mask: Tensor
    """`[T, P]` bool, true where the patch is computed."""
    source: Tensor
    """`[T, P]` int64, the frame whose patch at the same place stands for this one. It is the
    patch's own frame where `mask` is true."""


def select(patches: Tensor, threshold: float, patch_size: int | None = None) -> Reuse:
    """Compute all of frame 0, and each later patch that is unlike the last one computed there.

    `patches` is `[T, P, D]`, or `[T, C, H, W]` if `patch_size` is given.
    """
    video = as_rows(patches, patch_size).to(wide(patches))
    held = video[0]
    computed = [torch.ones_like(held[:, 0], dtype=torch.bool)]
    for frame in video[1:]:
        changed = ~is_small(frame - held, threshold)
        held = frame.where(changed[:, None], held)
        computed.append(changed)
    return with_sources(torch.stack(computed))


def spread(outputs: Tensor, mask: Tensor, tolerance: float) -> Reuse:
    """Also compute each patch whose attention output is unlike the last one computed at its place.

    `outputs` is `[T, P, D]`, and the `[T, P]` mask has the patches that are computed in any case.
    """
    outputs = outputs.to(wide(outputs))
    held = outputs[0]
    computed = [torch.ones_like(mask[0])]
    for output, anyway in zip(outputs[1:], mask[1:], strict=True):
        computed.append(anyway | has_moved(output, held, tolerance))
        held = output.where(computed[-1][:, None], held)
    return with_sources(torch.stack(computed))


def has_moved(output: Tensor, held: Tensor, tolerance: float) -> Tensor:
    """Return whether ‖output − held‖ > tolerance · ‖held‖ for each row, or either is not finite."""
    distance, size = (output - held).norm(dim=-1), held.norm(dim=-1)
    # The square of a tiny difference would round to 0.
    moved = distance > tolerance * size if tolerance else (output != held).any(-1)
    return torch.logical_or(moved, ~(distance + size).isfinite())


def is_small(difference: Tensor, threshold: float) -> Tensor:
    """Return whether each row's root mean square is at most `threshold`, and False for NaN."""
    if threshold == 0:  # The square of a tiny difference would round to 0.
        return (difference == 0).all(-1)
    return difference.square().mean(-1).sqrt() <= threshold


def with_sources(mask: Tensor) -> Reuse:
    """Give each patch the latest frame, up to its own, in which its place was computed."""
    frames = torch.arange(len(mask), device=mask.device)
    return Reuse(mask, (frames[:, None] * mask).cummax(0).values)


def as_rows(patches: Tensor, patch_size: int | None) -> Tensor:
    """Return the video as `[T, P, D]`. The places of `[T, C, H, W]` pixels go row by row."""
    if patch_size is None:
        return patches
    squares = patches.unfold(2, patch_size, patch_size).unfold(3, patch_size, patch_size)
    return squares.movedim(1, 3).flatten(3).flatten(1, 2)
