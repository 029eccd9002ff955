"""The rival: patch reuse as one would write it in eager PyTorch, with a loop over the frames."""

import torch
from torch import Tensor

from tokensieve.reference.patch_reuse import as_rows


def eager_mask(patches: Tensor, threshold: float, patch_size: int | None) -> Tensor:
    """Return the `[T, P]` mask. It widens one frame at a time, and never syncs."""
    held = as_rows(patches[:1], patch_size)[0].float()
    masks = [torch.ones_like(held[:, 0], dtype=torch.bool)]
    for frame in patches[1:]:
        rows = as_rows(frame[None], patch_size)[0].float()
        masks.append(~((rows - held).square().mean(-1).sqrt() <= threshold))
        held = torch.where(masks[-1][:, None], rows, held)
    return torch.stack(masks)


def eager_spread(outputs: Tensor, mask: Tensor, tolerance: float) -> Tensor:
    """Return the grown `[T, P]` mask, in the same way."""
    held, masks = outputs[0].float(), [torch.ones_like(mask[0])]
    for output, anyway in zip(outputs[1:], mask[1:], strict=True):
        rows = output.float()
        masks.append(anyway | ~((rows - held).norm(dim=1) <= tolerance * held.norm(dim=1)))
        held = torch.where(masks[-1][:, None], rows, held)
    return torch.stack(masks)
