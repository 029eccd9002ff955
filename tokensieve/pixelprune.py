"""PixelPrune (arXiv 2604.00886): drop the blank parts of pages and forms.

`select` drops each token whose pixels can be predicted from a neighbour's. It decides before the
vision encoder runs, so both the encoder and the language model have less to do.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tokensieve import _ops, _pixels
from tokensieve._ops import Backend
from tokensieve.reference import pixelprune as reference
from tokensieve.reference.fast import pixelprune as fast

if TYPE_CHECKING:
    import tokensieve.kernels.pixelprune as kernels
else:
    kernels = _ops.LazyModule("tokensieve.kernels.pixelprune")

__all__ = ["select"]


@_ops.public()
def select(tokens: Tensor, threshold: float = 0, *, backend: Backend = "auto") -> Tensor:
    """Decide which tokens of an image to keep, by dropping those that a neighbour predicts.

    Two tokens are alike if none of their values differs by more than `threshold`. Each token is
    predicted from the tokens to its left and above it, and is dropped if it is like that
    prediction. So every dropped token is within `threshold` of a kept one. The first token is
    always kept, and so is any token with a NaN or an infinity.

    Args:
        tokens: `[H, W, D]` for an image of H×W tokens with D pixel values each, or `[B, H, W, D]`
            for B independent images. It is uint8, float32, float16 or bfloat16, with any strides.
        threshold: The largest difference between alike tokens, in the input's units. At 0, only
            exact repeats are dropped. The authors' threshold is for pixels in [0, 1], so double
            theirs for pixels scaled to [−1, 1].
        backend: `"auto"` runs Triton on GPU tensors and tuned PyTorch on others. `"triton"` and
            `"reference"` force one implementation. All give the same mask.

    Returns:
        A bool mask of shape `[H, W]` or `[B, H, W]` that is true where a token is kept.

    Example:
        >>> page = torch.ones(2, 4, 48)
        >>> page[1, 2, 0] = 0  # One token has ink on it.
        >>> select(page).int()
        tensor([[1, 0, 0, 0],
                [0, 0, 1, 1]], dtype=torch.int32)
    """
    batched = isinstance(tokens, Tensor) and tokens.ndim == 4
    layout = "[B, H, W, D]" if batched else "[H, W, D] (or with a batch dimension first)"
    _pixels.check_tensor("tokens", tokens, layout, backend)
    threshold = _pixels.checked_threshold(threshold)
    width = tokens.shape[-1]
    _pixels.check_sizes("tokens", "token", tokens.numel() // max(width, 1), width)
    if tokens.numel() == 0:
        return _empty_mask(tokens)
    tokens = _ops.detached(tokens)
    mask: Tensor = _select(tokens if batched else tokens[None], threshold, backend)
    return mask if batched else mask[0]


def _empty_mask(tokens: Tensor) -> Tensor:
    return tokens.new_empty(tokens.shape[:-1], dtype=torch.bool)


_select = _ops.define(
    "pixelprune_select(Tensor tokens, float threshold, str backend) -> Tensor",
    fake=lambda tokens, threshold, _: _empty_mask(tokens),
    reference=reference.select,
    triton=kernels.select,
    fast=fast.select,
)
