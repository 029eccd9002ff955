"""Let a cache remember the pruned prompt that it holds, so that later calls go on from it rightly.

A model numbers a new token by the length of its cache, and `generate` takes that length for the
number of the caller's ids that it has read. Both are wrong once tokens are pruned.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tokensieve.integrations.transformers import _checks
from tokensieve.integrations.transformers._generation.record import Record

CACHES = ("cache", "past_key_values")  # The second is the older name.
FEATURES = "mm_encoder_outputs"
_RECORD, _TEXT = "_tokensieve_record", "_tokensieve_text"


def cache_in(named: Mapping[str, Any]) -> Any:
    """Return the cache among a call's arguments or in a model's output, or None."""
    return next((named[name] for name in CACHES if named.get(name) is not None), None)


def length_of(cache: Any) -> int:
    return 0 if cache is None else int(cache.get_seq_length())


def attach(owner: Any, record: Record | None) -> None:
    """Give a record to a cache, or to the `position_ids` with which a pruned prompt travels."""
    if owner is not None:
        setattr(owner, _RECORD, record)


def attached_to(owner: Any) -> Record | None:
    return getattr(owner, _RECORD, None)


def held_by(cache: Any) -> Record | None:
    """Return the record of a cache. One that was reset forgets it."""
    if attached_to(cache) is not None and not length_of(cache):
        attach(cache, None)
    return attached_to(cache)


def require_start(record: Record, cache: Any) -> None:
    """Refuse inputs from `prune_inputs` or `extend` beside a cache that they were not made for."""
    if length_of(cache) != record.cached:
        raise ValueError(
            f"these pruned inputs go on from {record.cached:,} cached tokens, and the cache has "
            f"{length_of(cache):,}. For a later turn, use extend, or the processor's own ids"
        )


def resume(
    model: Any, cache: Any, record: Record, ids: Tensor, attended: Tensor
) -> tuple[Record, int]:
    """Return the record of all that the cache holds of `ids`, and where the rest of them start.

    The ids must begin with the prompt, whole or pruned. If they then depart from the answer, as
    they do when a chat template has tidied it, this counts only as far as they agree.
    """
    answer, record = record.answer, record.for_rows(len(ids))
    prompts, read = (record.ids, record.tokens["input_ids"]), length_of(cache) - record.length
    start = next((x.shape[1] for x in prompts if ids[:, : x.shape[1]].equal(x.to(ids))), None)
    is_repeat = start == ids.shape[1]  # To answer again, the model rereads the prompt's last token.
    if start is None or read < -is_repeat or (is_repeat and _checks.media_in(model, ids[:, -1:])):
        raise ValueError(
            "generate cannot go on from a cache of a pruned prompt unless input_ids hold that "
            "prompt, and end in text. Give it those ids, or the whole conversation and no cache"
        )
    end = start + min(_agreed(ids[:, start:-1], answer), max(read, 0))
    return record.followed_by(ids[:, start:end], attended[:, start:end]), end


def note_text(cache: Any, sequences: Tensor) -> None:
    """Let a cache remember the ids of a turn with no media, in case a later turn has some."""
    if cache is not None:
        setattr(cache, _TEXT, sequences.clone())


def text_held(cache: Any, ids: Tensor) -> int:
    """Return how many of `ids` a cache with no record holds. An unknown one is trusted."""
    if (known := getattr(cache, _TEXT, None)) is not None and length_of(cache) <= known.shape[1]:
        return min(_agreed(ids[:, :-1], known), length_of(cache))
    return length_of(cache)


def _agreed(ids: Tensor, known: Tensor | None) -> int:
    """Count the leading ids that are the known ones, in every row."""
    if known is None or len(known) != len(ids):
        return 0
    width = min(ids.shape[1], known.shape[1])
    return int((ids[:, :width] == known[:, :width].to(ids)).all(0).cumprod(0).sum())


def cut(cache: Any, length: int) -> None:
    """Drop a cache's entries from `length` on, unless it has already overwritten earlier ones."""
    if not (extra := length_of(cache) - length):
        return
    windows = (getattr(layer, "sliding_window", None) for layer in cache.layers)
    has_slid = any(window and length_of(cache) >= window for window in windows)
    if has_slid or cache.is_compileable or any(getattr(cache, "is_linear", ())):
        raise ValueError(
            "generate cannot go on from a cache of this kind unless input_ids hold all that it has "
            "read, and something more. Give it the whole conversation and no cache"
        )
    cache.crop(-extra)


def watch(core: nn.Module) -> None:
    """Make direct calls of a model keep and use the records. Other calls pass through untouched."""
    if _before_forward not in core._forward_pre_hooks.values():
        core.register_forward_pre_hook(_before_forward, with_kwargs=True)
        core.register_forward_hook(_after_forward, with_kwargs=True)


def _before_forward(
    core: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    cache, positions = cache_in(named), named.get("position_ids")
    if (record := attached_to(positions)) is not None:
        require_start(record, cache)
    if attached_to(cache) is None:
        return None
    ids = arguments[0] if arguments else named.get("input_ids")
    rows, count = (named["inputs_embeds"] if ids is None else ids).shape[:2]
    # Reading the length of a static cache is a sync, which a step of `generate` must not make.
    if positions is not None and count == 1:
        return None
    if (record := held_by(cache)) is None or positions is not None:
        return None
    if any(x.startswith(("pixel_values", FEATURES)) and y is not None for x, y in named.items()):
        raise ValueError("only generate can add images or videos to the cache of a pruned prompt")
    step = _step(record.for_rows(rows), length_of(cache), count, ids, named.get("attention_mask"))
    return arguments, named | step


def _step(record: Record, cached: int, count: int, ids: Tensor | None, mask: Any) -> dict[str, Any]:
    """Return the positions and the mask of a forward pass over `count` new tokens."""
    if (read := cached - record.length) < 0:
        raise ValueError("the cache was cut within its pruned prompt, so pass position_ids")
    unread, removed = record.ids[:, cached:], record.ids.shape[1] - record.length
    if ids is not None and 0 < removed < count and 0 < unread.shape[1] == _agreed(ids, unread):
        raise ValueError(
            "input_ids must be only the new tokens, and these repeat a part of the pruned prompt. "
            "Its cache is shorter than the processor's ids, so do not cut by it"
        )
    own, is_plain = record.tokens["attention_mask"], _is_plain(mask)
    # The mask may cover the whole prompt or the pruned one.
    later = mask[:, -(read + count) :].to(own) if is_plain else own.new_ones(len(own), read + count)
    found = {"position_ids": record.tokens["position_ids"][..., -1:] + later.cumsum(1)[:, read:]}
    return found | (
        {"attention_mask": torch.cat([own, later], 1)} if is_plain or mask is None else {}
    )


def _after_forward(
    core: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any], output: Any
) -> None:
    cache = cache_in(output if isinstance(output, Mapping) else named)
    if (positions := named.get("position_ids")) is None or cache is None:
        return
    if (record := attached_to(positions)) is not None:
        attach(cache, record)
    elif is_encoded(named) and named.get("mm_token_type_ids") is None:
        # A copy of a pruned prompt's tensors has no record, but its positions give it away.
        mask, length = named.get("attention_mask"), positions.shape[-1]
        if (mask is None or _is_plain(mask)) and length_of(cache) == length:
            counts, last = length if mask is None else mask.sum(1), positions[..., -1]
            if (last + 1 != counts).any():
                attach(cache, Record.unlabelled(named))


def is_encoded(inputs: Mapping[str, Any]) -> bool:
    return bool(inputs.get(FEATURES)) or inputs.get("inputs_embeds") is not None


def _is_plain(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 2
