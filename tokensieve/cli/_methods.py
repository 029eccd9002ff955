"""Which visual tokens each `--method` keeps, as a mask over `[T, P]`."""

from decimal import Decimal

import torch
from torch import Tensor

from tokensieve import cdpruner, vidcom2
from tokensieve._ops import Backend

NAMES = ("vidcom2", "cdpruner")


def keep_mask(
    method: str, tokens: Tensor, text: Tensor, q: float, *, photo: bool, backend: Backend
) -> Tensor:
    """`tokens` is `[T, P, D]`: a video's frames, or a photo's tiles. `text` is `[M, D]`."""
    if method == "vidcom2":
        return vidcom2.select(tokens, q, backend=backend).mask
    problems = tokens.flatten(0, 1) if photo else tokens
    percent = float(100 * Decimal(str(q)))  # In floats, 100 * 0.55 is just over 55.
    keep = cdpruner.keep_count(problems.shape[-2], percent)
    indices = cdpruner.select(problems, text, keep, backend=backend)
    mask = tokens.new_zeros(problems.shape[:-1], dtype=torch.bool)
    return mask.scatter(-1, indices, True).view(tokens.shape[:2])
