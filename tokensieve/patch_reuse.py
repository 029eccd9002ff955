"""Patch reuse: find the patches of a video that the vision encoder need not compute again.

In much video, most patches are nearly the same as a frame earlier. `select` decides from the
pixels which patches changed, and names an earlier patch to stand for each of the others. That is
not enough, because attention carries a change into patches whose own pixels stay the same. So in
each block of the encoder, `spread` adds the patches that the change has reached.

The idea is that of Eventful Transformers (Dutson et al., ICCV 2023), run-length tokenisation
(Choudhury et al., NeurIPS 2024) and STC-Cacher (Wang et al., arXiv 2512.00891).
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tokensieve import _ops, _pixels, _validate
from tokensieve._ops import Backend
from tokensieve.reference import patch_reuse as reference
from tokensieve.reference.fast import patch_reuse as fast
from tokensieve.reference.patch_reuse import Reuse

if TYPE_CHECKING:
    import tokensieve.kernels.patch_reuse as kernels
else:
    kernels = _ops.LazyModule("tokensieve.kernels.patch_reuse")

__all__ = ["Reuse", "select", "spread"]

THRESHOLD = 0.08
TOLERANCE = 0.4  # At 0.5, SmolVLM2 now and then still names a word that has vanished.


@_ops.public()
def select(
    patches: Tensor,
    threshold: float = THRESHOLD,
    *,
    patch_size: int | None = None,
    backend: Backend = "auto",
) -> Reuse:
    """Decide which patches of a video must be computed, and which can reuse an earlier result.

    Every patch of frame 0 is computed. A later patch is compared with the last patch that was
    computed at the same place, so slow drift cannot build up unseen. It is reused if the root mean
    square of their difference is at most `threshold`. If the difference has a NaN or an infinity,
    the patch is computed.

    Args:
        patches: `[T, P, D]` for T frames of P patches with D values each, or `[T, C, H, W]` pixels
            if `patch_size` is given. It is uint8, float32, float16 or bfloat16, with any strides.
        threshold: The largest root mean square difference that is reused, in the input's units.
            The default is 10 grey levels of pixels scaled to [−1, 1], so pass 10 for the same
            effect on uint8. At 0, only exact repeats are reused.
        patch_size: The side of a square patch, in pixels. The patches are numbered row by row, and
            pixels beyond the last whole patch are ignored, as a patch embedding ignores them.
        backend: `"auto"` runs Triton on GPU tensors and tuned PyTorch on others. `"triton"` and
            `"reference"` force one implementation.

    Returns:
        `mask`, a `[T, P]` bool tensor that is true where a patch is computed, and `source`, a
        `[T, P]` int64 tensor with the frame whose patch at the same place stands for it.

    Example:
        >>> video = torch.zeros(3, 3, 16, 32)  # Three frames of two patches.
        >>> video[1:, :, :, 16:] = 1  # The right-hand patch changes once.
        >>> select(video, patch_size=16).source
        tensor([[0, 0],
                [0, 1],
                [0, 1]])
    """
    if patch_size is None:
        _pixels.check_tensor("patches", patches, "[T, P, D] without a patch_size", backend)
        width = patches.shape[2]
    else:
        _pixels.check_tensor("patches", patches, "[T, C, H, W] with a patch_size", backend)
        patch_size = _validate.integer("patch_size", patch_size, 1)
        width = patches.shape[1] * patch_size**2
    threshold = _pixels.checked_threshold(threshold)
    frames, places = _grid(patches, patch_size)
    _pixels.check_sizes("patches", "patch", frames * places, width)
    if frames * places == 0:
        return Reuse(*_empty_reuse(patches, patch_size))
    return Reuse(*_select(_ops.detached(patches), threshold, patch_size, backend))


@_ops.public()
def spread(
    outputs: Tensor, mask: Tensor, tolerance: float = TOLERANCE, *, backend: Backend = "auto"
) -> Reuse:
    """Add to the computed patches those whose attention output has moved too far to be reused.

    Let o be a patch's output, and h that of the last patch that was computed at the same place. The
    patch is computed if ‖o − h‖ > `tolerance` · ‖h‖, or if either norm is not finite. All of frame
    0 is computed, and so is every patch in `mask`.

    Args:
        outputs: `[T, P, D]`, one block's attention output for every patch of T frames, over all
            heads and before the output projection. It may have any strides.
        mask: `[T, P]` bool, the patches that the block before computed, or that `select` chose.
        tolerance: The largest relative change that is reused. At 0, only exact repeats are reused,
            and at infinity, no finite patch is added.
        backend: The implementation to run, as for `select`.

    Returns:
        The grown `mask` and each patch's `source`, as `select` returns them.

    Example:
        >>> outputs = torch.tensor([10.0, 13.0, 16.0, 17.0]).view(4, 1, 1)  # One place drifts.
        >>> spread(outputs, torch.zeros(4, 1, dtype=torch.bool)).source.flatten()
        tensor([0, 0, 2, 2])
    """
    _validate.floats("outputs", outputs, "[T, P, D]", backend)
    _validate.on_device("mask", _validate.tensor("mask", mask, "[T, P]"), outputs.device)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be bool, got {mask.dtype}")
    frames, places, width = outputs.shape
    if mask.shape != (frames, places):
        raise ValueError(f"mask must have shape {[frames, places]}, got {list(mask.shape)}")
    tolerance = _pixels.checked_tolerance(tolerance)
    _pixels.check_sizes("outputs", "patch", frames * places, width)
    if frames * places == 0:
        return Reuse(*_empty_reuse(outputs, None))
    return Reuse(*_spread(_ops.detached(outputs), mask, tolerance, backend))


def _grid(patches: Tensor, patch_size: int | None) -> tuple[int, int]:
    """Return T and P."""
    if patch_size is None:
        return patches.shape[0], patches.shape[1]
    return patches.shape[0], (patches.shape[2] // patch_size) * (patches.shape[3] // patch_size)


def _empty_reuse(patches: Tensor, patch_size: int | None) -> tuple[Tensor, Tensor]:
    grid = _grid(patches, patch_size)
    return patches.new_empty(grid, dtype=torch.bool), patches.new_empty(grid, dtype=torch.int64)


_select = _ops.define(
    "patch_reuse_select(Tensor patches, float threshold, int? patch_size, str backend)"
    " -> (Tensor, Tensor)",
    fake=lambda patches, threshold, patch_size, _: _empty_reuse(patches, patch_size),
    reference=reference.select,
    triton=kernels.select,
    fast=fast.select,
)
_spread = _ops.define(
    "patch_reuse_spread(Tensor outputs, Tensor mask, float tolerance, str backend)"
    " -> (Tensor, Tensor)",
    fake=lambda outputs, *_: _empty_reuse(outputs, None),
    reference=reference.spread,
    triton=kernels.spread,
    fast=fast.spread,
)
