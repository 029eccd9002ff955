"""Build a later turn of a chat from a pruned prompt, the model's answer, and more text."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokensieve.integrations.transformers import _checks
from tokensieve.integrations.transformers._encoder.feature_rows import Features
from tokensieve.integrations.transformers._families import registry
from tokensieve.integrations.transformers._generation.pruned_cache import CACHES, length_of
from tokensieve.integrations.transformers._generation.record import Record


class Turn(NamedTuple):
    record: Record
    """The whole conversation."""
    tokens: dict[str, Tensor]
    """The inputs that have an entry for each token."""
    cache: dict[str, Any]
    """The cache under its name. It is empty if the model must read the whole conversation."""


def after(model: Any, prompt: Record, output: Any, new: Record, embeds: Sequence[Tensor]) -> Turn:
    """`embeds` are the `inputs_embeds` of the prompt and of the new part, if they have any."""
    ids = prompt.tokens["input_ids"]
    answer = _answer(ids, output)
    record = prompt.followed_by(answer, _spoken(model, answer)).joined(new)

    seen = ids.shape[1] + answer.shape[1] - 1  # The model has not read its own last token.
    has_gaps = not record.tokens["attention_mask"][:, ids.shape[1] :].all()
    may_go_on = not new.pixels or registry.takes_later_media(model)
    cache = _usable_cache(model, output, seen, has_gaps) if may_go_on else {}
    # Padding moves as far left as the cache lets it, so that each row ends in a token.
    attended = record.tokens["attention_mask"].bool().clone()
    attended[:, : seen if cache else 0] = False
    rows = torch.arange(len(ids), device=ids.device)[:, None]
    order = attended.argsort(dim=1, stable=True)
    tokens = {name: x[..., rows, order] for name, x in record.tokens.items()}
    if embeds:
        first, last = embeds
        spoken = model.get_input_embeddings()(answer).to(first)
        tokens["inputs_embeds"] = torch.cat([first, spoken, last.to(first)], 1)[rows, order]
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


def joined_features(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Join the encoder outputs of two parts of one prompt."""

    def joined(*parts: Any) -> Any:
        both = [Features(x) for x in parts]
        rows = torch.cat([part for features in both for part in features.parts])
        return both[0].for_model(rows, [len(rows)])

    found = {**first, **second}
    for modality in first.keys() & second.keys():
        old, new = first[modality], second[modality]
        fields = {"pooler_output": joined(old.pooler_output, new.pooler_output)}
        if "deepstack_features" in old:
            fields["deepstack_features"] = [
                *map(joined, old.deepstack_features, new.deepstack_features)
            ]
        found[modality] = type(old)(**fields)
    return found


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
