"""What a first turn and a later one both refuse."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tokensieve import _validate


def ids_and_mask(name: str, inputs: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """The ids, and which of them are not padding."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"{name} must be the processor's output, got {type(inputs).__name__}")
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if not isinstance(ids, Tensor):
        raise TypeError(
            f'{name} must hold input_ids as a tensor, from return_tensors="pt", '
            f"got {type(ids).__name__}"
        )
    _validate.indices("input_ids", ids, "[B, L]")
    if not ids.numel():
        raise ValueError(f"input_ids must not be empty, got shape {list(ids.shape)}")
    if mask is None:
        return ids, torch.ones_like(ids, dtype=torch.bool)
    if _validate.tensor("attention_mask", mask, "[B, L]").shape != ids.shape:
        raise ValueError(
            f"attention_mask must have the shape of input_ids, {list(ids.shape)}, "
            f"got {list(mask.shape)}"
        )
    return ids, mask.bool()


def sliding_window(model: Any) -> int | None:
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None)
    slides = kinds is None or "sliding_attention" in kinds
    return getattr(config, "sliding_window", None) if slides else None


def within_window(window: int | None, positions: Tensor, attended: Tensor) -> None:
    """For pruned prompts that are padded on the left."""
    if window is None or positions.ndim != 2:
        return
    spans = positions[:, -1] + 1
    too_long = spans[(spans > window) & (spans > attended.sum(1))]
    if len(too_long):
        raise ValueError(
            f"a prompt must fit this model's sliding window of {window:,} tokens before it is "
            f"pruned, got {int(too_long[0]):,}. The window counts tokens and not positions, so "
            "pruning would show its layers distances that they were not trained on"
        )
