"""What the steps of masked diffusion share, for speech and for text."""

import torch
from torch import Tensor

LAST_STEP = 2**31 - 1


def is_allowed(logits: Tensor) -> Tensor:
    """False for NaN, −inf and the dtype's minimum, with which models rule a class out."""
    return logits > torch.finfo(logits.dtype).min


def steps_of(seeds: Tensor, step_index: int, row_steps: Tensor | None) -> Tensor:
    """`[B]`, `step_index` plus each row's own, clamped so that it cannot wrap in 32 bits."""
    own = (torch.zeros_like(seeds) if row_steps is None else row_steps).long()
    return (own.clamp(max=LAST_STEP) + step_index).clamp(0, LAST_STEP)


def best_masked(rank: Tensor, masked: Tensor, counts: Tensor | int) -> Tensor:
    """`[B, N]` bool. Go through each row by falling rank, and take its first masked entries."""
    order = rank.argsort(descending=True, stable=True)
    in_order = masked.gather(1, order)
    wanted = counts[:, None] if isinstance(counts, Tensor) else counts
    return torch.zeros_like(in_order).scatter(1, order, in_order & (in_order.cumsum(1) <= wanted))
