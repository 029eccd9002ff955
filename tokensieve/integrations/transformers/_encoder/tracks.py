"""Arrange the frames and tiles of a call into tracks, and compare the pixels along each of them.

A *track* is a sequence of views in which patches are reused: the frames of a video, or the same
tile of one image after another. With a `PatchCache`, it begins with an earlier call's memory.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from tokensieve import patch_reuse
from tokensieve._ops import Backend
from tokensieve.integrations.transformers._encoder.memory import TileMemory
from tokensieve.integrations.transformers._families.layout import MediaLayout
from tokensieve.integrations.transformers._transfers import to_device
from tokensieve.reference.patch_reuse import as_rows

_FAINT = 1 / 4  # Beside a changed patch, this share of the threshold counts as a change too.


class Medium(NamedTuple):
    """One image or video of a tower's call."""

    pixels: Tensor
    """Its T frames or tiles, as the tower takes them."""
    layout: MediaLayout
    prompt: int
    patches: Tensor
    """`[T, P]`: the number of each of its patches among the tower's, with any class tokens."""
    grid: Tensor
    """The place in a view of each patch that has pixels, arranged as they lie in the picture."""

    @property
    def tiles(self) -> int:
        """The number of tracks that it is part of."""
        return 1 if self.layout.is_video else len(self.pixels)

    @property
    def size(self) -> Hashable:
        """Media of one size can be compared, tile by tile."""
        tiling = (self.layout.grids, self.layout.tile_columns) if self.tiles > 1 else None
        return self.tiles, tiling, self.grid.shape, self.pixels.shape[1:]

    @property
    def series(self) -> Hashable:
        """What it is compared within: a video by itself, or a prompt's images of one size."""
        return int(self.patches[0, 0]) if self.layout.is_video else (self.prompt, self.size)


@dataclass
class Track:
    grid: Tensor
    memory: TileMemory | None
    parts: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """The pixels and the patches' numbers of its views, from each medium."""

    @property
    def patches(self) -> Tensor:
        return torch.cat([patches for _, patches in self.parts])

    def compare(self, threshold: float, patch_size: int | None, backend: Backend) -> Tensor:
        """Return `[2, T, patches]` masks of what changed, and of what changed at least faintly."""
        pixels = [pixels for pixels, _ in self.parts]
        views, memory, masks = torch.cat(pixels) if pixels[1:] else pixels[0], self.memory, []
        earlier = [] if memory is None else [x[None] for x in memory.pixels]
        if memory is not None:
            views, patch_size, memory.pixels = as_rows(views, patch_size), None, []
        for number, limit in enumerate((threshold, threshold * _FAINT)):
            video = torch.cat([earlier[number], views]) if earlier else views
            mask, source = patch_reuse.select(video, limit, patch_size=patch_size, backend=backend)
            masks.append(mask[-len(views) :])
            if memory is not None:
                places = to_device(torch.arange(video.shape[1]), video.device)
                memory.pixels.append(video[source[-1], places])
        return torch.stack(masks)

    def computed(self, compared: Tensor, is_visible: Tensor) -> Tensor:
        """Return the `[T, P]` patches that the first block computes, from masks on the host."""
        is_visible, has_pixels = is_visible[self.patches], self.grid.min()
        changed, faintly = compared[..., self.grid - has_pixels]
        # The edge of a letter can lie in a patch of its own, and stay below the threshold.
        is_near = max_pool2d(changed.float(), 3, stride=1, padding=1).bool()
        result = torch.zeros_like(is_visible)
        result[:, self.grid] = changed | (is_near & faintly)
        result[:, :has_pixels] = result.any(1, keepdim=True)  # A class token sees every change.
        # SmolVLM2's position embeddings depend on how much of a view is padding.
        first = None if self.memory is None else self.memory.is_visible
        before = torch.cat([is_visible[:1] if first is None else first[None], is_visible[:-1]])
        if self.memory is not None:
            self.memory.is_visible = is_visible[-1]
        return result | (is_visible != before).any(1, keepdim=True)


def arranged(
    media: Sequence[Medium], memories: dict[Hashable, list[TileMemory]] | None
) -> list[Track]:
    """Return the tracks that have something to compare or to remember.

    With `memories`, all the media are of one stream.
    """
    tracks: dict[Hashable, Track] = {}
    for medium in media:
        owner = medium.series if memories is None else medium.size
        remembered = (memories or {}).get(medium.size)
        parts = zip(*(x.chunk(medium.tiles) for x in (medium.pixels, medium.patches)), strict=True)
        for tile, part in enumerate(parts):
            track = Track(medium.grid, remembered[tile] if remembered else None)
            tracks.setdefault((owner, tile), track).parts.append(part)
    return [x for x in tracks.values() if x.memory is not None or len(x.patches) > 1]
