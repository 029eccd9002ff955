"""Build a later turn of a chat from a pruned prompt, the model's answer, and more text."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokensieve.integrations.transformers import _checks
from tokensieve.integrations.transformers._generation.pruned_cache import CACHES, Record, length_of


class Turn(NamedTuple):
    record: Record
    """The whole conversation."""
    tokens: dict[str, Tensor]
    """The inputs that have an entry for each token."""
    cache: dict[str, Any]
    """The cache under its name. It is empty if the model must read the whole conversation."""


def after(
    model: Any,
    prompt: Record,
    embeds: Tensor | None,
    output: Any,
    new: Mapping[str, Any] | Tensor,
) -> Turn:
    """`embeds` are the prompt's `inputs_embeds`, if it has any."""
    ids = prompt.tokens["input_ids"]
    answer = _answer(ids, output)
    new_ids, new_mask = (x.to(ids.device) for x in _new_text(model, new, len(ids)))
    more_ids = torch.cat([answer, new_ids], 1)
    added = torch.cat([_spoken(model, answer), new_mask], 1)
    record = prompt.followed_by(more_ids, added)

    seen = ids.shape[1] + answer.shape[1] - 1  # The model has not read its own last token.
    cache = _usable_cache(model, output, seen, has_gaps=not added.all())
    # Padding moves as far left as the cache lets it, so that each row ends in a token.
    attended = record.tokens["attention_mask"].bool().clone()
    attended[:, : seen if cache else 0] = False
    rows = torch.arange(len(ids), device=ids.device)[:, None]
    order = attended.argsort(dim=1, stable=True)
    tokens = {name: x[..., rows, order] for name, x in record.tokens.items()}
    if embeds is not None:
        more = model.get_input_embeddings()(more_ids).to(embeds)
        tokens["inputs_embeds"] = torch.cat([embeds, more], 1)[rows, order]
    window = _checks.sliding_window(model)
    _checks.within_window(window, tokens["position_ids"], tokens["attention_mask"])
    return Turn(record, tokens, cache)


def _answer(ids: Tensor, output: Any) -> Tensor:
    sequences = getattr(output, "sequences", output)
    if not isinstance(sequences, Tensor):
        raise TypeError(f"output must be what generate returned, got {type(output).__name__}")
    sequences = sequences.to(ids.device)
    if sequences.ndim != 2 or not sequences[:, : ids.shape[1]].equal(ids):
        raise ValueError(
            "output must be what generate returned for these inputs: one sequence for each "
            f"prompt, which starts with its {ids.shape[1]:,} ids"
        )
    return sequences[:, ids.shape[1] :]


def _new_text(model: Any, new: Mapping[str, Any] | Tensor, prompts: int) -> tuple[Tensor, Tensor]:
    ids, mask = _checks.ids_and_mask("new", {"input_ids": new} if isinstance(new, Tensor) else new)
    if len(ids) != prompts:
        raise ValueError(f"new must have a row for each of the {prompts} prompts, got {len(ids)}")
    if _checks.media_in(model, ids):
        raise ValueError(
            "new must be only the text that follows the answer, got image or video tokens. "
            "To add media, give the whole conversation to prune_inputs"
        )
    return ids, mask


def _spoken(model: Any, answer: Tensor) -> Tensor:
    """Return a `[B, n]` mask that is false where `generate` filled a row that had ended.

    It fills with the padding token or, as callers often ask, with an end token.
    """
    config = model.generation_config

    def is_in(ids: int | list[int] | None) -> Tensor:
        return torch.isin(answer, answer.new_tensor([] if ids is None else ids))

    is_end = is_in(config.eos_token_id)
    is_filler = (is_end | is_in(config.pad_token_id)) & (len(answer) > 1)
    trailing = is_filler.flip(1).cumprod(1).flip(1).bool()
    return ~trailing | (is_end & (trailing.cumsum(1) == 1))


def _usable_cache(model: Any, output: Any, seen: int, has_gaps: bool) -> dict[str, Any]:
    if isinstance(output, Tensor) or hasattr(output, "beam_indices"):  # Its rows are the beams'.
        return {}
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if has_gaps and ("linear_attention" in kinds or _checks.sliding_window(model)):
        return {}  # Masked tokens still age a recurrent state, and fill a window.
    return {
        name: cache
        for name, cache in output.items()
        # A static cache has no room, and one of another length has been used since.
        if name in CACHES and not cache.is_compileable and length_of(cache) == seen
    }
