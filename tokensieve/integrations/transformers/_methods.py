"""Which tokens of one image or video each method keeps."""

from decimal import Decimal
from typing import Any

import torch
from torch import Tensor

from tokensieve import _validate, cdpruner, vidcom2
from tokensieve._ops import Backend
from tokensieve.integrations.transformers._prompts import Chooser, Item

OPTIONS = {"vidcom2": (), "cdpruner": ("relevance_weight", "weighting", "negate", "split")}


def chooser(method: str, q: float, backend: Backend, options: dict[str, Any]) -> Chooser:
    """It refuses bad arguments now, before the vision encoder has run."""
    if not isinstance(method, str) or method not in OPTIONS:
        raise ValueError(f"method must be {' or '.join(map(repr, OPTIONS))}, got {method!r}")
    q = _validate.fraction("q", q)
    _validate.backend_name(backend)
    if unknown := [name for name in options if name not in OPTIONS[method]]:
        allowed = ", ".join(OPTIONS[method]) or "none"
        raise TypeError(f"{method} has no option {unknown[0]!r}. Its options: {allowed}")
    if method == "vidcom2":
        return lambda item: vidcom2.select(item.tokens, q, backend=backend).mask

    cdpruner.select([], None, 0, **options)  # With nothing to select, it only checks them.

    def choose(item: Item) -> Tensor:
        problems = item.problems
        keep = keep_count(problems.shape[1], q)
        return mask_of(item, cdpruner.select(problems, item.text, keep, backend=backend, **options))

    return choose


def keep_count(tokens: int, q: float) -> int:
    return cdpruner.keep_count(tokens, float(100 * Decimal(str(q))))  # 100 * 0.55 is over 55.


def mask_of(item: Item, indices: Tensor) -> Tensor:
    """`[T, P]` bool, from indices into each of `item.problems`."""
    mask = indices.new_zeros(item.problems.shape[:2], dtype=torch.bool)
    return mask.scatter(1, indices, True).view(item.places.shape)
