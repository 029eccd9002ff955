"""A batch of prompts whose media are encoded, and the model's inputs for a part of its tokens.

Shapes are B prompts of L tokens, and T frames or tiles of P tokens with D channels.
"""

from collections import UserDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class PrunedInputs(UserDict[str, Any]):
    """Keyword arguments for `generate`."""

    kept: Tensor
    """`[B, L]` bool over the original `input_ids`: false for padding and for pruned tokens."""

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if name == "mm_encoder_outputs":  # For beams, `generate` repeats their rows in place.
            return {modality: type(output)(**output) for modality, output in value.items()}
        return value


class Layout(NamedTuple):
    """How the tokens of one image or video divide."""

    frames: int
    per_frame: int
    is_video: bool


class Item(NamedTuple):
    """One image or video."""

    row: int
    places: Tensor
    """`[T, P]`: where in its row each token stands."""
    tokens: Tensor
    """`[T, P, D]`."""
    text: Tensor
    """`[M, D]`: the embeddings of the row's tokens outside the vision regions."""
    is_video: bool

    @property
    def problems(self) -> Tensor:
        """`[problems, N, D]`: a video's frames, or a whole image."""
        return self.tokens if self.is_video else self.tokens.flatten(0, 1)[None]


Chooser = Callable[[Item], Tensor]
"""It gives the `[T, P]` mask of the tokens to keep."""


class Encoded(NamedTuple):
    """What the vision encoder made of all the images, or of all the videos."""

    output: Any
    placeholders: Tensor
    """`[B, L]` bool: the tokens that its rows replace, in order."""

    @property
    def rows(self) -> Tensor:
        features = self.output.pooler_output
        return features.flatten(0, -2) if isinstance(features, Tensor) else torch.cat(features)

    def keep(self, kept: Tensor) -> "Encoded":
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        mask, staying = kept[self.placeholders], self.placeholders & kept
        counts = [count for count in staying.sum(1).tolist() if count]
        rows = _rows_in(mask, self.output.pooler_output, counts)
        if (levels := getattr(self.output, "deepstack_features", None)) is None:
            return Encoded(BaseModelOutputWithPooling(pooler_output=rows), staying)
        levels = [_rows_in(mask, level, counts) for level in levels]
        return Encoded(type(self.output)(pooler_output=rows, deepstack_features=levels), staying)


@dataclass(frozen=True)
class Prompts:
    ids: Tensor
    attended: Tensor
    """`[B, L]` bool: false for padding."""
    positions: Tensor
    """`[B, L]`, or `[3, B, L]` for time, height and width."""
    items: list[Item]
    encoded: dict[str, Encoded]
    pad_id: int
    embed: nn.Module | None
    """The input embeddings, if the model takes no encoder outputs and we must merge them in."""
    others: dict[str, Any]
    """Inputs that pruning does not concern."""

    def select(self, choose: Chooser) -> Tensor:
        """`[B, L]` bool: the text, and the chosen tokens of each item."""
        kept = self.attended.clone()
        for item in self.items:
            kept[item.row, item.places] = choose(item).to(kept.device)
        return kept

    def keep(self, kept: Tensor) -> PrunedInputs:
        stays = self._left_padded(kept)

        def moved(values: Tensor, padding: int) -> Tensor:
            result = values.new_full((*values.shape[:-2], *stays.shape), padding)
            result[..., stays] = values[..., kept]
            return result

        ids, positions = moved(self.ids, self.pad_id), moved(self.positions, 0)
        if positions.ndim == 3:  # Attention masks are built from a first row that has no gaps.
            positions = torch.cat([counted(stays)[None], positions])
        inputs = PrunedInputs(
            self.others, input_ids=ids, attention_mask=stays.long(), position_ids=positions
        )
        inputs.kept = kept

        encoded = {name: whole.keep(kept) for name, whole in self.encoded.items()}
        if self.embed is not None:
            inputs["inputs_embeds"] = embeds = self.embed(ids)
            for part in encoded.values():
                embeds[moved(part.placeholders, False)] = part.rows.to(embeds)
        elif encoded:
            inputs["mm_encoder_outputs"] = {name: part.output for name, part in encoded.items()}
        return inputs

    def _left_padded(self, kept: Tensor) -> Tensor:
        """The new attention mask. The longest row has as much padding as it had."""
        counts = kept.sum(1, keepdim=True)
        width = self.ids.shape[1] - int(self.attended.sum(1).max() - counts.max())
        # `generate` discards a mask of all ones. With no cache either, a model then takes each gap
        # in plain positions for the start of another sequence. One token of padding prevents that.
        if self.positions.ndim == 2 and counts.min() == width and not kept.equal(self.attended):
            width += 1
        return torch.arange(width, device=kept.device) >= width - counts


def counted(attended: Tensor) -> Tensor:
    """`[B, L]` positions as `generate` numbers text: 0, 1, 2, ..., and 0 for padding."""
    return (attended.cumsum(1) - 1).masked_fill(~attended, 0)


def _rows_in(mask: Tensor, features: Tensor | Sequence[Tensor], counts: list[int]) -> Any:
    """Of the type that they came in. No part spans two prompts, which `generate` may repeat."""
    if isinstance(features, Tensor):  # [tiles, P, D]. Tiles are of one size, so each token is one.
        return features.flatten(0, -2)[mask.to(features.device), None]
    return list(torch.cat(list(features))[mask.to(features[0].device)].split(counts))
