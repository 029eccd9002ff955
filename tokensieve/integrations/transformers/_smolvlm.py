"""SmolVLM2: tiles and frames are all images to it, so only the prompt tells what belongs together.

Each *view* is a marker, a label and P placeholders. An image is its tiles, each with a label of its
own, then a global view and a closing marker. A frame is a caption, a global view and that marker.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tokensieve.integrations.transformers._prompts import Layout, counted

ENCODERS = {"image": ("pixel_values", "pixel_attention_mask")}
WHY_COUNTS_DIFFER = (
    "Was the prompt truncated? Given both images and videos, SmolVLM2's processor also returns "
    "only the videos' pixels: join them with the images', in the order of the prompts."
)

_CAPTION = [198, 9967, 429, 216]  # "\nFrame from " in the vocabulary of every SmolVLM2.
_MOST_CAPTION_TOKENS = len(_CAPTION) + len("9999:59:")  # A video's introduction is far longer.


def layouts(
    core: Any, ids: Tensor, inputs: Mapping[str, Any]
) -> tuple[dict[str, list[Layout]], Tensor]:
    """The items in order, and `[B, L]` bool: the vision regions with their markers."""
    size, found = core.image_seq_len, []
    in_vision = torch.zeros_like(ids, dtype=torch.bool)
    for row, tokens in enumerate(ids.tolist()):
        places = [at for at, token in enumerate(tokens) if token == core.config.image_token_id]
        if len(places) % size:
            raise ValueError(
                f"prompt {row} must have {size} image tokens for each tile or frame, "
                f"got {len(places):,} in all"
            )
        for starts, is_video in _items(tokens, places[::size], size):
            found.append(Layout(len(starts), size, is_video))
            regions = [(at, at) for at in starts] if is_video else [(starts[0], starts[-1])]
            for first, last in regions:
                in_vision[row, max(first - 2, 0) : last + size + 1] = True
    return {"image": found}, in_vision


def positions(core: Any, ids: Tensor, attended: Tensor, inputs: Mapping[str, Any]) -> Tensor:
    """`[B, L]`."""
    return counted(attended)


def _items(tokens: list[int], starts: list[int], size: int) -> Iterator[tuple[list[int], bool]]:
    """Where the views of each item start, and whether they are frames."""
    views: list[int] = []
    for start, following in zip(starts, [*starts[1:], 0], strict=False):
        views.append(start)
        is_tile = tokens[start - 1] != tokens[starts[-1] - 1]  # The last view is a global one.
        between = tokens[start + size + 1 : max(following - 2, 0)]
        has_next_frame = (
            between[: len(_CAPTION)] == _CAPTION and len(between) <= _MOST_CAPTION_TOKENS
        )
        if not is_tile and not has_next_frame:
            yield views, tokens[views[0] - 1] == tokens[start - 1]
            views = []
