"""The record of a pruned prompt, which travels with its inputs and then stays with its cache."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

PER_TOKEN = ("input_ids", "attention_mask", "position_ids", "token_type_ids")
_ROWS_AT_ONCE = 2**14


class Record(NamedTuple):
    """A pruned prompt. Whatever a cache holds beyond it is text, of which nothing was pruned."""

    ids: Tensor
    """The caller's `[B, L]` ids."""
    kept: Tensor
    """A `[B, L]` mask of those that the model read."""
    tokens: Mapping[str, Tensor]
    """The model's inputs that have an entry for each token. The last position gives the next."""
    pixels: tuple[Mapping[str, Tensor], ...] = ()
    """The `checksums` of each turn's pixels."""
    cached: int = 0
    """With inputs, the number of its tokens that their cache must already hold."""
    answer: Tensor | None = None
    """With a cache, the ids that `generate` added, if they are known to be those in the cache."""
    rows: int | None = None
    """With a cache, its number of rows, if beams or samples may have multiplied it."""

    @staticmethod
    def tokens_of(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Take the tokens from a model's inputs, which may lack the mask, or the ids."""
        tokens = {name: inputs[name] for name in PER_TOKEN if inputs.get(name) is not None}
        for name in {"input_ids", "attention_mask"} - tokens.keys():
            tokens[name] = tokens["position_ids"].new_ones(tokens["position_ids"].shape[-2:])
        return tokens

    @classmethod
    def unlabelled(cls, inputs: Mapping[str, Any]) -> "Record":
        """Describe copies of a pruned prompt's tensors, which do not tell the caller's own ids."""
        tokens = cls.tokens_of(inputs)
        return cls(tokens["input_ids"], tokens["attention_mask"].bool(), tokens)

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
        ids, kept = _joined(self.ids, later.ids), _joined(self.kept, later.kept)
        return Record(ids, kept, tokens, self.pixels + later.pixels)

    def for_rows(self, rows: int) -> "Record":
        """Repeat each prompt, as `generate` does for beams and for several samples."""
        times, rest = divmod(rows, len(self.ids))
        if rest:
            raise ValueError(
                f"the cache is of {len(self.ids)} pruned prompts, so it cannot serve {rows} rows"
            )
        ids, kept = (x.repeat_interleave(times, 0) for x in (self.ids, self.kept))
        tokens = {name: x.repeat_interleave(times, -2) for name, x in self.tokens.items()}
        return Record(ids, kept, tokens, self.pixels)

    def require_pixels(self, given: Mapping[str, Any]) -> None:
        """Refuse pixels that are not this conversation's latest. Ids cannot tell pictures apart."""
        for name, found in checksums(given).items():
            parts = [turn[name].to(found.device) for turn in self.pixels if name in turn]
            # A processor pads with rows of zeros.
            found, held = (x[x != 0] for x in (found, torch.cat([found[:0], *parts])))
            if self.pixels and not held[max(len(held) - len(found), 0) :].equal(found):
                raise ValueError(
                    f"{name} has other pictures than the cache holds for these ids. Put a new "
                    "picture in a new turn, or give generate no cache"
                )


def checksums(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return an integer for each row of pixel values, which depends on their bits and order."""

    def of(pixels: Tensor) -> Tensor:
        rows = pixels.detach().flatten(0, -2).contiguous()
        bits = rows.view(torch.int16) if rows.is_floating_point() else rows
        return torch.cat([x.cumsum(1, dtype=torch.int32).sum(1) for x in bits.split(_ROWS_AT_ONCE)])

    pixels = {name: x for name, x in inputs.items() if name.startswith("pixel_values")}
    return {name: of(x) for name, x in pixels.items() if x is not None}


def _joined(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first, second.to(first)], -1)
