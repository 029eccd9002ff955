"""Patch reuse for a CPU, where a fresh temporary costs more than the arithmetic.

It works in place on two or three buffers of one frame each, and keeps the pixels' own layout.
"""

import torch
from torch import Tensor

from tokensieve.reference._dtypes import wide
from tokensieve.reference.patch_reuse import Reuse, with_sources


def select(patches: Tensor, threshold: float, patch_size: int | None = None) -> Reuse:
    video, patch_width = _as_bands(patches, patch_size)
    frames, channels, bands, patch_height, width = video.shape
    limit = channels * patch_height * patch_width * threshold**2
    held = video[0].to(wide(video), copy=True, memory_format=torch.contiguous_format)
    error = torch.empty_like(held)
    widened = None if video.dtype == held.dtype else torch.empty_like(held)
    mask = video.new_ones((frames, bands, width // patch_width), dtype=torch.bool)

    for frame, changed in zip(video[1:], mask[1:], strict=True):
        frame = frame if widened is None else widened.copy_(frame)
        torch.sub(frame, held, out=error)
        # The square of a tiny difference would round to 0, and pass for an exact repeat.
        columns = error.square_() if threshold else error.abs_()
        if patch_size is not None:  # Adding whole lines first keeps the vector units full.
            columns = columns.sum(2).sum(0)
        sums = columns.view(bands, -1, patch_width).sum(-1)
        torch.logical_not(sums <= limit, out=changed)
        _take_changes(held, frame, changed, finite=bool(sums.isfinite().all()))
    return with_sources(mask.flatten(1))


def spread(outputs: Tensor, mask: Tensor, tolerance: float) -> Reuse:
    held = outputs[0].to(wide(outputs), copy=True, memory_format=torch.contiguous_format)
    size, error = held.norm(dim=1), torch.empty_like(held)
    grown = mask.clone(memory_format=torch.contiguous_format)
    grown[0] = True

    for output, computed in zip(outputs[1:], grown[1:], strict=True):
        torch.sub(output if output.dtype == held.dtype else error.copy_(output), held, out=error)
        # The square of a tiny difference would round to 0, and pass for an exact repeat.
        distance = error.norm(dim=1) if tolerance else error.abs_().sum(1)
        computed |= (distance > tolerance * size) | ~(distance + size).isfinite()
        places = computed.nonzero()[:, 0]
        new = output.index_select(0, places).to(held.dtype)
        held.index_copy_(0, places, new)
        size.index_copy_(0, places, new.norm(dim=1))
    return with_sources(grown)


def _as_bands(patches: Tensor, patch_size: int | None) -> tuple[Tensor, int]:
    """Return a view `[T, C, bands of patches, lines of a band, W]`, and the width of a patch."""
    if patch_size is None:
        return patches[:, None, :, None], patches.shape[2]
    height, width = (size - size % patch_size for size in patches.shape[2:])
    return patches[..., :height, :width].unflatten(2, (-1, patch_size)), patch_size


def _take_changes(held: Tensor, frame: Tensor, changed: Tensor, finite: bool) -> None:
    """Copy the changed patches of `frame` into `held`.

    Between finite values, `lerp` with weights of 0 and 1 is an exact copy, and it is several times
    as fast as `where`.
    """
    weights = changed.to(held.dtype) if finite else changed
    if changed.shape[1] > 1:
        weights = weights.repeat_interleave(held.shape[-1] // changed.shape[1], dim=1)
    if finite:
        held.lerp_(frame, weights[:, None])
    else:
        torch.where(weights[:, None], frame, held, out=held)
