"""SmolVLM2 and Idefics3: only the prompt tells which tiles or frames belong together.

Each *view* is a marker, a label and P placeholders. An image is its tiles, each with a label of its
own, then a global view and a closing marker. A frame is a caption, a global view and that marker.
So one marker lies between two views of an image, and two lie between any others. A label is one
token in some vocabularies, and several in others.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tokensieve.integrations.transformers._families.base import Family, Layout

_CAPTION = [198, 9967, 429, 216]  # "\nFrame from " in the vocabulary of every SmolVLM2.
_MOST_CAPTION_TOKENS = len(_CAPTION) + len("9999:59:")  # A video's introduction is far longer.


class _Region(NamedTuple):
    """One image or frame, from its first marker to its last."""

    row: int
    start: int
    stop: int
    views: int
    is_later_frame: bool


class SmolVLM(Family):
    encoders: ClassVar = {"image": ("pixel_values", "pixel_attention_mask")}
    why_counts_differ = (
        "Was the prompt truncated? Given both images and videos, SmolVLM2's processor also returns "
        "only the videos' pixels: join them with the images', in the order of the prompts."
    )

    def layouts(self, modality: str, output: Any) -> list[Layout]:
        size, found = self.core.image_seq_len, list[Layout]()
        for region in self._regions:
            views = region.views + (found.pop().frames if region.is_later_frame else 0)
            found.append(Layout(views * size, views, region.is_later_frame))
        return found

    def in_vision(self) -> Tensor:
        mask = torch.zeros_like(self.ids, dtype=torch.bool)
        for region in self._regions:
            mask[region.row, region.start : region.stop] = True
        return mask

    @cached_property
    def _regions(self) -> list[_Region]:
        size, found = self.core.image_seq_len, list[_Region]()
        for row, mask in enumerate(self.is_any("image")):
            places = mask.nonzero()[:, 0].tolist()
            if len(places) % size:
                raise ValueError(
                    f"prompt {row} must have {size} image tokens for each tile or frame, "
                    f"got {len(places):,} in all"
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
        end = start + size
        if region is not None and len(markers) == 1:
            region = region._replace(stop=end + 1, views=region.views + 1)
            continue
        opening, between = markers[-1] if markers else start, list[int]()
        if region is not None:
            yield region
            between = tokens[region.stop : opening] if region.views == 1 else []
        captioned = between[: len(_CAPTION)] == _CAPTION and len(between) <= _MOST_CAPTION_TOKENS
        region = _Region(row, opening, end + 1, 1, captioned)
    if region is not None:
        yield region
