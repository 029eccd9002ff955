"""A batch of prompts whose media are encoded, and the model's inputs for a part of its tokens.

Shapes are B prompts of L tokens, with D channels. Features and embeddings are on the model's
device, and everything else is on the host.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokensieve.integrations.transformers import _checks
from tokensieve.integrations.transformers._encoder.feature_rows import Features
from tokensieve.integrations.transformers._generation.pruned_cache import FEATURES
from tokensieve.integrations.transformers._methods.item import Choice, Item
from tokensieve.integrations.transformers._result.pruned_inputs import (
    Medium,
    PrunedInputs,
)
from tokensieve.integrations.transformers._transfers import on_host, to_device, to_host

_Replaced = Sequence[tuple[Item, Tensor]]


class EncoderRun(NamedTuple):
    """All that the vision encoder gave, by modality. It does not depend on the prompts' text."""

    outputs: dict[str, Any]
    computed: dict[str, Sequence[Tensor | None]]
    """The share of the blocks that computed each patch of each item, where any could skip."""


class Encoded(NamedTuple):
    """What the vision encoder made of all the images, or of all the videos."""

    output: Any
    features: Features
    placeholders: Tensor
    """A `[B, L]` mask of the tokens that the features replace, in order."""

    def kept_features(self, kept: Tensor, replaced: _Replaced) -> Tensor:
        """Return the `[N, D]` features of the kept placeholders, or a method's new ones."""
        rows, stays = self.features.gather(self._kept_rows(kept)), self.placeholders & kept
        for item, features in replaced:
            tokens = stays[item.row, item.places].flatten().nonzero()[:, 0]
            places = item.places.flatten()[tokens]
            at = stays[: item.row].sum() + stays[item.row].cumsum(0)[places] - 1
            new = features.flatten(0, 1).index_select(0, to_device(tokens, features.device))
            rows.index_copy_(0, to_device(at, rows.device), new.to(rows))
        return rows

    def for_model(self, kept: Tensor, replaced: _Replaced) -> Any:
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        counts = [count for count in (self.placeholders & kept).sum(1).tolist() if count]
        rows = self.features.for_model(self.kept_features(kept, replaced), counts)
        if (levels := getattr(self.output, "deepstack_features", None)) is None:
            return BaseModelOutputWithPooling(pooler_output=rows)
        index = self._kept_rows(kept)
        levels = [x.for_model(x.gather(index), counts) for x in map(Features, levels)]
        return type(self.output)(pooler_output=rows, deepstack_features=levels)

    def _kept_rows(self, kept: Tensor) -> Tensor:
        return kept[self.placeholders].nonzero()[:, 0]


@dataclass(frozen=True)
class Prompts:
    ids: Tensor
    attended: Tensor
    """A `[B, L]` mask that is false for padding."""
    positions: Tensor
    """`[B, L]`, or `[3, B, L]` for time, height and width."""
    per_token: dict[str, Tensor]
    """The family's other `[B, L]` inputs."""
    items: list[Item]
    """The images and videos, in the order of the prompts."""
    encoded: dict[str, Encoded]
    run: EncoderRun
    pad_id: int
    window: int | None
    """The length of the language model's sliding window, if it has one."""
    device: torch.device
    embed: nn.Module | None
    """The input embeddings, if the model takes no encoder outputs and we must merge them in."""
    others: dict[str, Any]
    """The inputs that pruning does not concern."""

    def kept_by(self, choices: Sequence[Choice]) -> Tensor:
        """Return a `[B, L]` mask of the text, the separators, and each item's chosen tokens."""
        kept = self.attended.clone()
        for item, mask in zip(self.items, to_host([x.mask for x in choices]), strict=True):
            kept[item.row, item.places] = mask
        # The answer is predicted from a prompt's last token, even if that is a patch.
        return kept | (self.attended & (self.attended.flip(1).cumsum(1).flip(1) == 1))

    @on_host()
    def keep(
        self,
        kept: Tensor,
        *,
        features: Sequence[Tensor | None] = (),
        compact: bool = False,
    ) -> PrunedInputs:
        """Return the model's inputs for the tokens that are true in the `[B, L]` mask `kept`.

        Args:
            features: For each item, the `[T, P, D]` values that replace the encoder's, or None.
            compact: Whether the kept tokens are numbered anew, with no gaps.
        """
        stays = self._left_padded(kept)

        def moved(values: Tensor, padding: int = 0) -> Tensor:
            result = values.new_full((*values.shape[:-2], *stays.shape), padding)
            result[..., stays] = values[..., kept]
            return result

        ids = moved(self.ids, self.pad_id)
        positions = counted(stays) if compact else moved(self.positions)
        _checks.within_window(self.window, positions, stays)
        if positions.ndim == 3:  # Attention masks are built from a first row that has no gaps.
            positions = torch.cat([counted(stays)[None], positions])
        tokens = {"input_ids": ids, "attention_mask": stays.long(), "position_ids": positions}
        tokens |= {name: moved(values) for name, values in self.per_token.items()}
        inputs = PrunedInputs(
            self.others, **{name: to_device(x, self.device) for name, x in tokens.items()}
        )
        inputs._ids = self.ids
        inputs.kept = to_device(kept, self.device)
        inputs.masks = [to_device(kept[x.row, x.places], self.device) for x in self.items]
        inputs._media = [Medium(item.layout, item.computed) for item in self.items]

        replaced = [
            (x, new) for x, new in zip(self.items, features, strict=False) if new is not None
        ]
        left = {name: x for name, x in self.encoded.items() if (x.placeholders & kept).any()}
        if self.embed is not None:
            inputs["inputs_embeds"] = embeds = self.embed(inputs["input_ids"])
            for part in left.values():
                places = to_device(moved(part.placeholders).nonzero(), embeds.device)
                embeds[places.unbind(1)] = part.kept_features(kept, replaced).to(embeds)
        elif left:
            inputs[FEATURES] = {name: part.for_model(kept, replaced) for name, part in left.items()}
        return inputs

    def _left_padded(self, kept: Tensor) -> Tensor:
        """Return the new attention mask, in which the longest row has the padding that it had."""
        counts = kept.sum(1, keepdim=True)
        width = self.ids.shape[1] - int(self.attended.sum(1).max() - counts.max())
        return torch.arange(width) >= width - counts


def counted(attended: Tensor) -> Tensor:
    """Return `[B, L]` positions as `generate` numbers text: 0, 1, 2, ..., and 0 for padding."""
    return (attended.cumsum(1) - 1).masked_fill(~attended, 0)
