"""In SmolVLM2 and Idefics3, only the prompt tells which tiles or frames belong together.

Each *view* is a marker, a label and P placeholders. An image is its tiles, each with a label of its
own, then a global view and a closing marker. A frame is a caption, a global view and that marker.
So one marker lies between two views of an image, and two lie between any others. A label is one
token in some vocabularies, and several in others.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from tokensieve.integrations.transformers._encoder import tower_kinds
from tokensieve.integrations.transformers._encoder.tower import Tower
from tokensieve.integrations.transformers._families.base import (
    PromptFormat,
    last,
    last_match,
    square,
)
from tokensieve.integrations.transformers._families.layout import MediaLayout

# Every SmolVLM2 has the same vocabulary. In it, these are "\nFrame from ", and a video's
# introduction after its first word: " are provided the following series of".
_CAPTION, _INTRODUCTION = [198, 9967, 429, 216], [359, 2711, 260, 1695, 3086, 282]
_MOST_CAPTION_TOKENS = len(_CAPTION) + len("9999:59:")
_MOST_INTRODUCTION_TOKENS = 48  # It has 30 tokens, and more for a long number of frames.


class _Region(NamedTuple):
    """One image or frame, from its first marker to its last."""

    row: int
    start: int
    stop: int
    views: int
    is_later_frame: bool
    tile_columns: int | None = None


class SmolVLM(PromptFormat):
    encoders: ClassVar = {"image": ("pixel_values", "pixel_attention_mask")}
    tower_name = "vision_model"
    why_counts_differ = (
        "Was the prompt truncated? Given both images and videos, SmolVLM2's processor also returns "
        "only the videos' pixels: join them with the images', in the order of the prompts."
    )

    def pixel_layouts(self, modality: str) -> list[MediaLayout]:
        size, found = self.core.image_seq_len, list[MediaLayout]()
        for region in self._regions:
            views = region.views + (found.pop().frames if region.is_later_frame else 0)
            layout = MediaLayout(views * size, views, region.is_later_frame, square(size))
            found.append(layout._replace(tile_columns=region.tile_columns))
        return found

    def tower_kind(self) -> type[Tower]:
        return tower_kinds.Siglip

    def latest(self, modality: str) -> dict[str, Tensor]:
        views = int(self.is_any("image").sum()) // self.core.image_seq_len
        names = (x for x in self.encoders[modality] if self.inputs.get(x) is not None)
        return {name: last(self.inputs[name][0], views)[None] for name in names}

    def in_vision(self) -> Tensor:
        mask, tokens = torch.zeros_like(self.ids, dtype=torch.bool), self.ids.tolist()
        for row, start, stop, *_ in self._regions:
            mask[row, _start_of_captions(tokens[row], start) : stop] = True
        return mask

    @cached_property
    def _regions(self) -> list[_Region]:
        size, found = self.core.image_seq_len, list[_Region]()
        for row, mask in enumerate(self.is_any("image")):
            places = mask.nonzero()[:, 0].tolist()
            if len(places) % size:
                raise ValueError(
                    f"prompt {row} must have {size} image tokens for each tile or frame, "
                    f"got {len(places):,} in all. Was the prompt truncated?"
                )
            if places and mask[-1]:
                raise ValueError(f"prompt {row} ends inside an image. Was it truncated?")
            if places:
                found += _regions_of(row, self.ids[row].tolist(), places[::size], size)
        return found


def _regions_of(row: int, tokens: list[int], starts: list[int], size: int) -> Iterator[_Region]:
    marker, region, end = tokens[starts[-1] + size], None, 0
    for start in starts:
        markers = [at for at in range(end, start) if tokens[at] == marker]
        after_newline, end = markers != [end], start + size
        if region is not None and len(markers) == 1:
            columns = region.tile_columns or (region.views if after_newline else None)
            region = region._replace(stop=end + 1, views=region.views + 1, tile_columns=columns)
            continue
        opening, between = markers[-1] if markers else start, list[int]()
        if region is not None:
            yield region
            between = tokens[region.stop : opening] if region.views == 1 else []
        captioned = between[: len(_CAPTION)] == _CAPTION and len(between) <= _MOST_CAPTION_TOKENS
        region = _Region(row, opening, end + 1, 1, captioned)
    if region is not None:
        yield region


def _start_of_captions(tokens: list[int], marker: int) -> int:
    """Return where the processor's own words before a frame start. An image has none."""
    caption = last_match(tokens, _CAPTION, marker, _MOST_CAPTION_TOKENS)
    if caption is None:
        return marker
    introduction = last_match(tokens, _INTRODUCTION, caption, _MOST_INTRODUCTION_TOKENS)
    return caption if introduction is None else max(introduction - 1, 0)
