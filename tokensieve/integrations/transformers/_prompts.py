"""A batch of prompts whose media are encoded, and the model's inputs for a part of its tokens.

Shapes are B prompts of L tokens, and T frames or tiles of P tokens with D channels. Features and
embeddings are on the model's device, and all else is on the host.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokensieve.integrations.transformers import _checks
from tokensieve.integrations.transformers._features import Features
from tokensieve.integrations.transformers._inputs import FEATURES, PrunedInputs
from tokensieve.integrations.transformers._transfers import to_device, to_host


class Item(NamedTuple):
    """The patches of one image or video."""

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


Chooser = Callable[[Sequence[Item]], list[Tensor]]
"""For each item, it gives the `[T, P]` mask of the tokens to keep."""


class Encoded(NamedTuple):
    """What the vision encoder made of all the images, or of all the videos."""

    output: Any
    features: Features
    placeholders: Tensor
    """`[B, L]` bool: the tokens that its rows replace, in order."""

    def kept_rows(self, kept: Tensor) -> Tensor:
        return kept[self.placeholders].nonzero()[:, 0]

    def for_model(self, kept: Tensor) -> Any:
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        index = self.kept_rows(kept)
        counts = [count for count in (self.placeholders & kept).sum(1).tolist() if count]
        rows = self.features.for_model(index, counts)
        if (levels := getattr(self.output, "deepstack_features", None)) is None:
            return BaseModelOutputWithPooling(pooler_output=rows)
        levels = [Features(level).for_model(index, counts) for level in levels]
        return type(self.output)(pooler_output=rows, deepstack_features=levels)


@dataclass(frozen=True)
class Prompts:
    ids: Tensor
    attended: Tensor
    """`[B, L]` bool: false for padding."""
    positions: Tensor
    """`[B, L]`, or `[3, B, L]` for time, height and width."""
    per_token: dict[str, Tensor]
    """The family's other `[B, L]` inputs."""
    items: list[Item]
    """In the order of the prompts."""
    encoded: dict[str, Encoded]
    pad_id: int
    window: int | None
    device: torch.device
    embed: nn.Module | None
    """The input embeddings, if the model takes no encoder outputs and we must merge them in."""
    others: dict[str, Any]
    """Inputs that pruning does not concern."""

    def select(self, choose: Chooser) -> Tensor:
        """`[B, L]` bool: the text, the separators, and the chosen tokens of each item."""
        kept = self.attended.clone()
        for item, mask in zip(self.items, to_host(choose(self.items)), strict=True):
            kept[item.row, item.places] = mask
        # The answer is predicted from a prompt's last token, even if that is a patch.
        return kept | (self.attended & (self.attended.flip(1).cumsum(1).flip(1) == 1))

    def keep(self, kept: Tensor) -> PrunedInputs:
        stays = self._left_padded(kept)

        def moved(values: Tensor, padding: int = 0) -> Tensor:
            result = values.new_full((*values.shape[:-2], *stays.shape), padding)
            result[..., stays] = values[..., kept]
            return result

        ids, positions = moved(self.ids, self.pad_id), moved(self.positions)
        _checks.within_window(self.window, positions, stays)
        if positions.ndim == 3:  # Attention masks are built from a first row that has no gaps.
            positions = torch.cat([counted(stays)[None], positions])
        tokens = {"input_ids": ids, "attention_mask": stays.long(), "position_ids": positions}
        tokens |= {name: moved(values) for name, values in self.per_token.items()}
        inputs = PrunedInputs(
            self.others, **{name: to_device(x, self.device) for name, x in tokens.items()}
        )
        inputs.kept = to_device(kept, self.device)

        left = {name: x for name, x in self.encoded.items() if (x.placeholders & kept).any()}
        if self.embed is not None:
            inputs["inputs_embeds"] = embeds = self.embed(inputs["input_ids"])
            for part in left.values():
                places = to_device(moved(part.placeholders).nonzero(), embeds.device)
                embeds[places.unbind(1)] = part.features.gather(part.kept_rows(kept)).to(embeds)
        elif left:
            inputs[FEATURES] = {name: part.for_model(kept) for name, part in left.items()}
        return inputs

    def _left_padded(self, kept: Tensor) -> Tensor:
        """The new attention mask. The longest row has as much padding as it had."""
        counts = kept.sum(1, keepdim=True)
        width = self.ids.shape[1] - int(self.attended.sum(1).max() - counts.max())
        # `generate` discards a mask of all ones. With no cache either, a model then takes each gap
        # in plain positions for the start of another sequence. One token of padding prevents that.
        if self.positions.ndim == 2 and counts.min() == width and not kept.equal(self.attended):
            width += 1
        return torch.arange(width) >= width - counts


def counted(attended: Tensor) -> Tensor:
    """`[B, L]` positions as `generate` numbers text: 0, 1, 2, ..., and 0 for padding."""
    return (attended.cumsum(1) - 1).masked_fill(~attended, 0)
