"""Checks on the token ids that users pass, for a first turn and for later ones."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tokensieve import _validate


def ids_and_mask(
    name: str, inputs: Mapping[str, Any], pad_id: Any = None, end_ids: Any = None
) -> tuple[Tensor, Tensor]:
    """Return the ids, and a mask of those that are not padding.

    Given no mask, it infers one as `generate` does: from `pad_id`, unless that also ends a text.
    """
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
        ends = [] if end_ids is None else torch.as_tensor(end_ids).flatten().tolist()
        return ids, ids != (-1 if pad_id is None or int(pad_id) in ends else int(pad_id))
    if _validate.tensor("attention_mask", mask, "[B, L]").shape != ids.shape:
        raise ValueError(
            f"attention_mask must have the shape of input_ids, {list(ids.shape)}, "
            f"got {list(mask.shape)}"
        )
    return ids, mask.bool()


def media_in(model: Any, ids: Tensor) -> bool:
    """Return whether the ids hold a placeholder of an image or a video."""
    return any((ids == x).any() for x in _placeholders(model))


def one_conversation(prompts: int) -> None:
    if prompts > 1:
        raise ValueError(
            f"a later turn with images or videos must be of one conversation, got {prompts}. "
            "For a batch, give the whole conversations and no cache"
        )


def padding_id(model: Any) -> int:
    """Return a token for padding that is neither a placeholder nor a word.

    The model never sees it, but it would show when the user decodes the output.
    """
    text = model.config.get_text_config()
    named = [
        getattr(config, name, None)
        for name in ("pad_token_id", "eos_token_id")
        for config in (model.generation_config, model.config, text)
    ]
    # Failing those, a vocabulary ends in special tokens or in ids that no token has.
    last = range(text.vocab_size - 1, text.vocab_size - 4, -1)
    candidates = [*(x[0] if isinstance(x, list) and x else x for x in named), *last]
    usable = (x for x in candidates if isinstance(x, int) and x not in _placeholders(model))
    return next(x for x in usable if 0 <= x < text.vocab_size)


def _placeholders(model: Any) -> list[int]:
    found = (getattr(model.config, f"{x}_token_id", None) for x in ("image", "video"))
    return [x for x in found if x is not None]


def questions(value: Any) -> list[list[int]]:
    """Return the `question` option as lists of ids: one for all the prompts, or one for each."""
    if isinstance(value, Mapping):
        ids, mask = ids_and_mask("question", value)
        value = [row[attended] for row, attended in zip(ids, mask, strict=True)]
    kind = "token ids, or a sequence of them for each prompt"
    rows = _validate.sequence("question", value, kind)
    if not rows or not hasattr(_validate.scalar(rows[0]), "__len__"):
        rows = [rows]
    return [
        [
            _validate.integer("each id of question", x, 0)
            for x in _validate.sequence("question", row, kind)
        ]
        for row in rows
    ]


def for_each_prompt(questions: list[list[int]], prompts: int, model: Any) -> list[list[int]]:
    if len(questions) not in (1, prompts):
        raise ValueError(
            f"question must have one sequence of ids, or one for each of the {prompts} prompts, "
            f"got {len(questions)}"
        )
    largest = max((word for question in questions for word in question), default=0)
    _validate.integer(
        "each id of question", largest, 0, model.config.get_text_config().vocab_size - 1
    )
    return questions * (prompts // len(questions))


def sliding_window(model: Any) -> int | None:
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None)
    slides = kinds is None or "sliding_attention" in kinds
    return getattr(config, "sliding_window", None) if slides else None


def within_window(window: int | None, positions: Tensor, attended: Tensor) -> None:
    """Refuse pruned prompts, padded on the left, whose positions span more than the window."""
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
