"""Let a cache remember the pruned prompt that it holds, so that later calls go on from it rightly.

A model numbers a new token by the length of its cache, and `generate` takes that length for the
number of the caller's ids that it has read. Both are wrong once tokens are pruned.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

CACHES = ("cache", "past_key_values")  # The second is the older name.
PER_TOKEN = ("input_ids", "attention_mask", "position_ids", "token_type_ids")
_ATTRIBUTE = "_tokensieve_record"


class Record(NamedTuple):
    """A pruned prompt. Whatever a cache holds beyond it is text, of which nothing was pruned."""

    ids: Tensor
    """The caller's `[B, L]` ids."""
    kept: Tensor
    """A `[B, L]` mask of those that the model read."""
    tokens: Mapping[str, Tensor]
    """The model's inputs that have an entry for each token. The last position gives the next."""
    answer: Tensor | None = None
    """The ids that `generate` added, if they are known to be those in the cache."""

    @classmethod
    def of(cls, ids: Tensor, kept: Tensor, inputs: Mapping[str, Any]) -> "Record":
        """Take the tokens from a model's inputs, which may lack the mask, or the ids."""
        tokens = {name: inputs[name] for name in PER_TOKEN if inputs.get(name) is not None}
        shape = len(ids), (positions := tokens["position_ids"]).shape[-1]
        for name in {"input_ids", "attention_mask"} - tokens.keys():
            tokens[name] = positions.new_ones(shape)
        return cls(ids, kept, tokens)

    @property
    def length(self) -> int:
        """The number of the cache's entries that the prompt takes."""
        return self.tokens["input_ids"].shape[1]

    @classmethod
    def of_text(cls, ids: Tensor, attended: Tensor) -> "Record":
        """Describe `[B, n]` ids of text, whose mask is false for padding, for `joined`."""
        tokens = ids, attended, attended.cumsum(1) - 1, torch.zeros_like(ids)
        return cls(ids, attended, dict(zip(PER_TOKEN, tokens, strict=True)))

    def followed_by(self, ids: Tensor, attended: Tensor) -> "Record":
        return self.joined(Record.of_text(ids, attended))

    def joined(self, later: "Record") -> "Record":
        """Add a later part of the conversation, whose positions start at 0."""
        positions = self.tokens["position_ids"]
        more = {**later.tokens}
        more["position_ids"] = positions[..., -1:] + 1 + more["position_ids"].to(positions)
        tokens = {name: _joined(x, more[name]) for name, x in self.tokens.items()}
        return Record(_joined(self.ids, later.ids), _joined(self.kept, later.kept), tokens)

    def resumed(self, ids: Tensor, attended: Tensor, cache: Any) -> tuple["Record", int]:
        """Return the record of all that the cache holds of `ids`, and where the rest of them start.

        The ids must begin with the prompt, whole or pruned. If they then depart from the answer,
        as they do when a chat template has tidied it, the cache is cut back to where they agree.
        """
        record = self._for_rows(len(ids))
        prompts = record.ids, record.tokens["input_ids"]
        start = next((x.shape[1] for x in prompts if ids[:, : x.shape[1]].equal(x.to(ids))), None)
        if start is None or length_of(cache) < self.length:
            raise ValueError(
                "generate cannot go on from a cache of a pruned prompt unless input_ids hold that "
                "prompt. Give it those ids, or the whole conversation and no cache"
            )
        if start == ids.shape[1]:  # To answer the same prompt again, the model rereads its end.
            tokens = {name: x[..., :-1] for name, x in record.tokens.items()}
            record, start = Record(record.ids[:, :-1], record.kept[:, :-1], tokens), start - 1
        read, agreed = length_of(cache) - record.length, 0
        if self.answer is not None and len(self.answer) == len(ids):
            given = ids[:, start:-1][:, : min(read, self.answer.shape[1])]
            agreed = int(
                (given == self.answer[:, : given.shape[1]].to(ids)).all(0).cumprod(0).sum()
            )
        if agreed < read:
            _cut(cache, read - agreed)
        end = start + agreed
        return record.followed_by(ids[:, start:end], attended[:, start:end]), end

    def for_step(
        self, count: int, cache: Any, named: Mapping[str, Any], rows: int
    ) -> dict[str, Any]:
        """Return the positions and the mask of a forward pass over `count` new tokens."""
        record, read = self._for_rows(rows), length_of(cache) - self.length
        if read < 0:
            raise ValueError("the cache was cut within its pruned prompt, so pass position_ids")
        ids, unread = named.get("input_ids"), record.ids[:, length_of(cache) :]
        if ids is not None and 0 < record.ids.shape[1] - self.length < count:
            again = ids[:, : unread.shape[1]]
            if unread.numel() and again.equal(unread.to(ids)):
                raise ValueError(
                    "input_ids must be only the new tokens, and these repeat a part of the pruned "
                    "prompt. Its cache is shorter than the processor's ids, so do not cut by it"
                )
        own, mask = record.tokens["attention_mask"], named.get("attention_mask")
        later = own.new_ones(rows, read + count)
        if is_plain := isinstance(mask, Tensor) and mask.ndim == 2:
            # The mask may cover the whole prompt or the pruned one.
            later = mask[:, -(read + count) :].to(own)
        steps = later.cumsum(1)[:, read:]
        found = {"position_ids": record.tokens["position_ids"][..., -1:] + steps}
        return found | ({"attention_mask": _joined(own, later)} if is_plain or mask is None else {})

    def _for_rows(self, rows: int) -> "Record":
        """Repeat each prompt, as `generate` does for beams and for several samples."""
        times, rest = divmod(rows, len(self.ids))
        if rest:
            raise ValueError(
                f"the cache is of {len(self.ids)} pruned prompts, so it cannot serve {rows} rows"
            )
        ids, kept = (x.repeat_interleave(times, 0) for x in (self.ids, self.kept))
        return Record(
            ids, kept, {k: x.repeat_interleave(times, -2) for k, x in self.tokens.items()}
        )


def cache_in(named: Mapping[str, Any]) -> Any:
    """Return the cache among a call's arguments or in a model's output, or None."""
    return next((named[name] for name in CACHES if named.get(name) is not None), None)


def length_of(cache: Any) -> int:
    return 0 if cache is None else int(cache.get_seq_length())


def attach(owner: Any, record: Record | None) -> None:
    """Give a record to a cache, or to the `position_ids` with which a pruned prompt travels."""
    if owner is not None:
        setattr(owner, _ATTRIBUTE, record)


def attached_to(owner: Any) -> Record | None:
    return getattr(owner, _ATTRIBUTE, None)


def held_by(cache: Any) -> Record | None:
    """Return the record of a cache. One that was reset forgets it."""
    if attached_to(cache) is not None and not length_of(cache):
        attach(cache, None)
    return attached_to(cache)


def watch(core: nn.Module) -> None:
    """Make direct calls of a model keep and use the records. Other calls pass through untouched."""
    if _before_forward not in core._forward_pre_hooks.values():
        core.register_forward_pre_hook(_before_forward, with_kwargs=True)
        core.register_forward_hook(_after_forward, with_kwargs=True)


def _before_forward(
    core: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if attached_to(cache := cache_in(named)) is None:
        return None
    ids = arguments[0] if arguments else named.get("input_ids")
    rows, count = (named["inputs_embeds"] if ids is None else ids).shape[:2]
    has_positions = named.get("position_ids") is not None
    # Reading the length of a static cache is a sync, which a step of `generate` must not make.
    if (has_positions and count == 1) or (record := held_by(cache)) is None or has_positions:
        return None
    return arguments, named | record.for_step(count, cache, named | {"input_ids": ids}, rows)


def _after_forward(
    core: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any], output: Any
) -> None:
    if (record := attached_to(named.get("position_ids"))) is not None:
        attach(cache_in(output if isinstance(output, Mapping) else named), record)


def _cut(cache: Any, count: int) -> None:
    """Drop a cache's last entries. A recurrent state or a static cache cannot go back."""
    length = length_of(cache)
    if not (cache.is_compileable or any(getattr(cache, "is_linear", ()))):
        cache.crop(-count)
    if length_of(cache) != length - count:
        raise ValueError(
            "generate cannot go on from a cache of this kind unless input_ids hold all that it has "
            "read, and something more. Give it the whole conversation and no cache"
        )


def _joined(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first, second.to(first)], -1)
