"""Keep track, on the host, of which row stands for each of a tower's patches.

Only a computed patch has a row in the tensors that pass between the blocks. Rows remembered from
an earlier call are numbered first: those of tiles that did not change, and then the others.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokensieve.integrations.transformers._encoder.memory import TileMemory
from tokensieve.reference.patch_reuse import with_sources


class Subset(NamedTuple):
    """The patches that a tower starts with. Each mask is on the host, and covers every patch."""

    is_computed: Tensor
    is_kept: Tensor
    """It is false for the patches that merge, and for those that PixelPrune dropped."""
    is_visible: Tensor
    """Whether the other patches of its group attend to it."""
    tracks: Sequence[tuple[Tensor, TileMemory | None]]
    """The `[T, P]` patches of each track, and the memory that it begins with or is to fill."""
    merged: Tensor
    """The share of each patch's unit that merges away, as `Merging` takes it."""


class Chain(NamedTuple):
    """A track, as the blocks see it."""

    patches: Tensor
    changing: Tensor
    """The patches of the views in which something changed. The other views cost nothing."""
    memory: TileMemory | None
    remembered: Tensor | None
    """The `[P]` rows that its memory holds, if that holds a picture."""


class RowTable:
    def __init__(self, subset: Subset, depth: int) -> None:
        self.chains, self.attends = list[Chain](), subset.is_kept.clone()
        self.dormant = self.first_new = 0
        """The numbers of the remembered rows that attention does not need, and of all of them."""
        changing = [x[subset.is_computed[x].any(1)] for x, _ in subset.tracks]
        for views, (patches, memory) in sorted(
            zip(changing, subset.tracks, strict=True), key=lambda pair: len(pair[0]) > 0
        ):
            rows = (
                self.first_new + torch.arange(patches.shape[1])
                if memory and memory.outputs
                else None
            )
            self.first_new += 0 if rows is None else len(rows)
            self.dormant = self.dormant if len(views) else self.first_new
            self.chains.append(Chain(patches, views, memory, rows))
            self.attends[patches], self.attends[views] = False, True
        self.is_key = self.attends & subset.is_visible
        self.entry = self.attends.cumsum(0) - 1
        """Each patch's place among those that attend."""
        self.row = torch.zeros_like(self.entry)  # Nothing reads what a dropped patch takes.
        self.patches = self.entry[:0]
        """The patch of each new row."""
        self.blocks_computing = torch.zeros_like(self.entry)
        self.add(subset.is_computed.nonzero()[:, 0], depth)

    @property
    def is_computed(self) -> Tensor:
        return self.blocks_computing > 0

    def add(self, patches: Tensor, blocks_left: int) -> None:
        """Give rows to more patches, and let later views stand on them."""
        self.row[patches] = self.first_new + len(self.patches) + torch.arange(len(patches))
        self.patches = torch.cat([self.patches, patches])
        self.blocks_computing[patches] = blocks_left
        is_computed = self.is_computed
        for chain in self.chains:
            source = with_sources(is_computed[chain.patches]).source
            rows = self.row[chain.patches].gather(0, source)
            if chain.remembered is not None:
                rows = rows.where(is_computed[chain.patches].cummax(0).values, chain.remembered)
            self.row[chain.patches] = rows
