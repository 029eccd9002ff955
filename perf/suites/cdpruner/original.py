"""The rival: CDPruner as its authors run it, in eager PyTorch, one pick at a time."""

from collections.abc import Callable

import torch
from torch import Tensor


def find_original() -> tuple[str, Callable[[Tensor, Tensor | None, int], Tensor]]:
    """The authors' code is part of a model's forward pass, so there is no package to call."""
    return "a stand-in with the tensor ops of the official loop", eager_picks


def eager_picks(
    tokens: Tensor, text: Tensor | None, keep: int, weight: float = 0.5, negate: bool = False
) -> Tensor:
    """`[B, keep]` picks of `[B, N, D]`, in order, by incremental Cholesky on the whole kernel.

    The official loop copies its batch index from the host at every use. This one keeps it on the
    device, which only makes it faster, and lets a CUDA graph capture it.
    """
    unit = (tokens / tokens.norm(dim=-1, keepdim=True)).float()
    kernel = unit @ unit.mT
    if text is not None:
        cosines = (unit @ (text / text.norm(dim=-1, keepdim=True)).float().T).mean(-1)
        r = -cosines if negate else cosines
        low, high = r.aminmax(dim=1, keepdim=True)
        r = (r - low) / (high - low + 1e-6)
        kernel *= torch.baddbmm(
            r.new_ones(()), r[..., None], r[:, None], beta=1 - weight, alpha=weight
        )

    batch, n, _ = kernel.shape
    items = torch.arange(batch, device=kernel.device)
    factor, gains = kernel.new_zeros(keep, batch, n), kernel.diagonal(dim1=1, dim2=2).clone()
    picks, taken = items.new_empty(keep, batch), gains.new_full((), -torch.inf)
    for step in range(keep):
        picks[step] = j = gains.argmax(1)
        explained = torch.einsum("sb,sbn->bn", factor[:step, items, j], factor[:step])
        factor[step] = row = (kernel[items, j] - explained) / gains[items, j].sqrt()[:, None]
        gains -= row.square()
        gains[items, j] = taken
    return picks.T
