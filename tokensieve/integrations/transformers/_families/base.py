"""What a family of models must tell about a batch of prompts, and the usual answers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from tokensieve import _validate
from tokensieve.integrations.transformers._encoder.tower import Tower
from tokensieve.integrations.transformers._families.layout import MediaLayout
from tokensieve.integrations.transformers._result.assembly import counted


@dataclass
class PromptFormat:
    """One batch of prompts on the host, read in the format of one family of models."""

    core: Any
    ids: Tensor
    attended: Tensor
    inputs: Mapping[str, Any]

    encoders: ClassVar[dict[str, tuple[str, ...]]] = {"image": ("pixel_values",)}
    """For each modality, the inputs of its `get_..._features`, with the pixels first."""
    sizes: ClassVar[tuple[str, ...]] = ()
    """The inputs that the methods below read. They are copied to the host with the ids."""
    per_token: ClassVar[tuple[str, ...]] = ()
    """The `[B, L]` inputs that are pruned together with the ids."""
    oldest: ClassVar[tuple[int, int]] = (5, 17)
    """The oldest version of transformers on which this family can be pruned."""
    takes_features_from: ClassVar[tuple[int, int]] = (5, 19)
    """The first version in which beam search keeps the order of `mm_encoder_outputs`."""
    later_media_from: ClassVar[tuple[int, int]] = (5, 17)
    """The first version that we know to read new media rightly after a cache."""
    position_axes: ClassVar[int] = 1
    tower_name: ClassVar[str] = "vision_tower"
    has_windows: ClassVar[bool] = False
    """Whether the vision tower attends within windows."""
    why_counts_differ: ClassVar[str] = "Was the prompt truncated?"
    why_no_pixelprune: ClassVar[str | None] = None

    @classmethod
    def inputs_read(cls) -> list[str]:
        """Return the names of the inputs that describe the prompt and its media."""
        media = [name for names in cls.encoders.values() for name in names]
        prompt = "input_ids", "attention_mask", "mm_token_type_ids", "second_per_grid_ts"
        return [*prompt, "mm_encoder_outputs", *media, *cls.per_token]

    def arranged(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """Give the encoders' outputs one row for each placeholder of their modality, in order."""
        return outputs

    def arranged_items(self, values: Mapping[str, Sequence[Any]]) -> Mapping[str, Sequence[Any]]:
        """Rearrange a value for each encoded item as `arranged` does that item's features."""
        return values

    def layouts(self, modality: str, output: Any) -> list[MediaLayout]:
        """Return the layout of each of a modality's items, given its arranged encoder output."""
        return self.pixel_layouts(modality)

    def pixel_layouts(self, modality: str) -> list[MediaLayout]:
        """Return the layout of each item in a modality's pixels, before the encoder has run.

        Its `frames` counts the views that the vision tower gets.
        """
        raise NotImplementedError

    def tower_kind(self) -> type[Tower]:
        raise NotImplementedError

    def placeholders(self, modality: str) -> Tensor:
        """Return a `[B, L]` mask of the tokens that a modality's pixels stand behind."""
        return self.is_any(modality)

    def prompts_of(self, modality: str, layouts: Sequence[MediaLayout]) -> list[int]:
        """Return the prompt that each of a modality's items is in."""
        starts = torch.tensor([0, *(x.size for x in layouts[:-1])]).cumsum(0)
        ends = self.placeholders(modality).sum(1).cumsum(0)
        return torch.searchsorted(ends, starts, right=True).tolist()

    def latest(self, modality: str) -> dict[str, Tensor]:
        """Cut a modality's inputs down to the last items, which the ids have placeholders for."""
        names = [
            x for x in self.encoders[modality] if x.startswith(("pixel_values", "image_sizes"))
        ]
        count = len(self.latest_layouts(modality))
        return {x: last(self.inputs[x], count) for x in names if self.inputs.get(x) is not None}

    def latest_layouts(self, modality: str) -> list[MediaLayout]:
        layouts = self.pixel_layouts(modality)
        sizes = torch.tensor([x.size for x in layouts[::-1]], dtype=torch.int64).cumsum(0)
        return layouts[len(layouts) - int((sizes <= self.placeholders(modality).sum()).sum()) :]

    def in_vision(self) -> Tensor:
        """Return a `[B, L]` mask of the placeholders, and of the markers and captions by them."""
        return self.is_any(*self.encoders)

    def positions(self) -> Tensor:
        """Return the `[B, L]` positions, or `[3, B, L]` for time, height and width."""
        return counted(self.attended)

    def is_any(self, *roles: str) -> Tensor:
        """Return a `[B, L]` mask of the tokens that the config names, as `{role}_token_id`."""
        wanted = [getattr(self.core.config, f"{role}_token_id") for role in roles]
        return torch.isin(self.ids, self.ids.new_tensor(wanted))

    def listed(self, name: str, layout: str) -> list[list[int]]:
        return _validate.tensor(name, self.inputs.get(name), layout).tolist()


def last(values: Tensor, count: int) -> Tensor:
    return values[max(len(values) - count, 0) :]


def square(tokens: int) -> tuple[tuple[int, int], ...]:
    """Return the `grids` of a frame or tile whose tokens form a square."""
    side = math.isqrt(tokens)
    return ((side, side),) if side * side == tokens else ()


def runs(mask: Tensor) -> list[tuple[int, int]]:
    """Return where each run of true values in an `[L]` mask starts and stops."""
    edges = torch.nn.functional.pad(mask, (1, 1)).diff().nonzero()[:, 0].tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def widened(mask: Tensor) -> Tensor:
    """Extend each run in a `[B, L]` mask by one token on either side."""
    padded = torch.nn.functional.pad(mask, (1, 1))
    return padded[:, :-2] | mask | padded[:, 2:]


def last_match(tokens: list[int], wanted: list[int], stop: int, reach: int) -> int | None:
    """Return where `wanted` last starts among the `reach` tokens before `stop`, if it does."""
    starts = range(stop - len(wanted), max(stop - reach, 0) - 1, -1)
    return next((at for at in starts if tokens[at : at + len(wanted)] == wanted), None)
