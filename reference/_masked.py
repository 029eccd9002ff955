"""Helpers that the masked-diffusion steps for speech and for text have in common."""

import torch
from torch import Tensor

LAST_STEP = 2**31 - 1
RULED_OUT = torch.finfo(torch.float16).min


def is_allowed(logits: Tensor) -> Tensor:
    """Return False where a logit is NaN, or is at most float16's minimum.

    Models rule a class out with −inf or a dtype's minimum, and may convert the logits afterwards.
    """
    return logits > RULED_OUT


def steps_of(seeds: Tensor, step_index: int, row_steps: Tensor | None) -> Tensor:
    """Return each row's step, `[B]`, which is `step_index` plus its entry of `row_steps`.

    The result is clamped so that it fits in 32 bits.
    """
    own = (torch.zeros_like(seeds) if row_steps is None else row_steps).long()
    return (own.clamp(max=LAST_STEP) + step_index).clamp(0, LAST_STEP)


def best_masked(rank: Tensor, masked: Tensor, counts: Tensor | int) -> Tensor:
    """Mark the `counts` masked entries with the highest rank in each row, as `[B, N]` bool.

    Ties go to the lowest index.
    """
    order = rank.argsort(descending=True, stable=True)
    in_order = masked.gather(1, order)
    wanted = counts[:, None] if isinstance(counts, Tensor) else counts
    return torch.zeros_like(in_order).scatter(1, order, in_order & (in_order.cumsum(1) <= wanted))
