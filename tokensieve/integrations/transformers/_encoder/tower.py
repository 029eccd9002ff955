"""Run any vision tower's own blocks on a subset of its patches.

The tower's own forward pass runs, on twins of its modules. It embeds every patch, and merges them
at the end as usual. In between, the twins of its blocks pass on only the rows that are computed.
So adapters, quantised weights and offloading work as they always do, and the model is not changed.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tokensieve.integrations.transformers._encoder.blocks import Blocks, Spreading
from tokensieve.integrations.transformers._encoder.merging import Merging
from tokensieve.integrations.transformers._encoder.row_table import RowTable, Subset
from tokensieve.integrations.transformers._encoder.twins import twin, twin_inside
from tokensieve.integrations.transformers._families.layout import MediaLayout


class Pass(NamedTuple):
    """What one pass through a tower gave."""

    output: Any
    shares: Tensor
    """The share of the blocks that computed each patch."""
    block_outputs: dict[int, Tensor]
    """If anything is to be remembered, the rows of all the patches that the model read."""


@dataclass
class Tower:
    """One call of a vision tower. Each kind of tower is a subclass that states its own facts."""

    module: Any
    layouts: Sequence[MediaLayout]
    """The images or videos whose pixels the call takes, in order."""
    options: Mapping[str, Any]
    """The model's config, with any of its entries that the caller's inputs override."""

    pixels_name: ClassVar[str] = "pixel_values"
    blocks_path: ClassVar[str] = "encoder.layers"
    attention_name: ClassVar[str] = "self_attn"

    @property
    def patch_size(self) -> int | None:
        """The side of a patch, if the pixels are pictures that are not yet cut into patches."""
        raise NotImplementedError

    def split(self, pixels: Tensor) -> list[Tensor] | None:
        """Return a view of each item's frames, or None if the layouts do not fit the pixels."""
        raise NotImplementedError

    def token_pixels(self, frames: Tensor, layout: MediaLayout) -> Tensor:
        """Return `[T, H, W, D]`: the pixel values that become each token of the language model."""
        raise NotImplementedError

    def patch_grid(self, frames: Tensor, layout: MediaLayout) -> Tensor:
        """Return the number of each of a frame's patches, arranged as they lie in the picture."""
        raise NotImplementedError

    def leading_tokens(self) -> int:
        """Return the number of class tokens before each frame's patches."""
        return 0

    def order(self) -> Tensor | slice:
        """Return the patches in the order in which the blocks see them. Frames stay in place."""
        return slice(None)

    def groups(self, frame_bounds: Tensor) -> Sequence[Tensor]:
        """Return, for each block, the bounds of the groups of rows that attend to one another."""
        return [frame_bounds] * self.depth

    def blocks_read(self) -> Collection[int]:
        """Return the blocks, other than the last, whose output the model reads."""
        return ()

    def block_arguments(self, arguments: dict[str, Any], computed: Tensor) -> dict[str, Any]:
        """Rewrite a block's keyword arguments, so that they describe only the computed rows."""
        return arguments

    @property
    def depth(self) -> int:
        return len(self.module.get_submodule(self.blocks_path))

    def units(self, frame_bounds: Tensor) -> Tensor:
        """Return the number of each patch's smallest group, within which it may merge."""
        numbers = torch.repeat_interleave(max(self.groups(frame_bounds), key=len).diff())
        units = torch.empty_like(numbers)
        units[self.order()] = numbers
        return units

    def run(
        self, subset: Subset, spreading: Spreading, frame_bounds: Tensor, call: Callable[[Any], Any]
    ) -> Pass:
        """Make `call` on a twin of the tower that starts with only the subset.

        `frame_bounds` has the patch at which each frame starts, followed by the number of patches.
        """
        order, (is_computed, is_kept, is_visible, tracks, merged) = self.order(), subset
        subset = Subset(
            is_computed[order], is_kept[order], is_visible[order], tracks, merged[order]
        )
        groups, merging = self.groups(frame_bounds), None
        if not merged.isnan().all():
            units = self.units(frame_bounds)[order]
            merging = Merging(subset.merged, units, subset.is_visible, groups, spreading[1:])
        blocks = Blocks(
            RowTable(subset, self.depth),
            spreading,
            groups,
            any(x is not frame_bounds for x in groups),
            {*self.blocks_read(), self.depth - 1},
            self.block_arguments,
            merging,
        )
        tower = twin(self.module)
        layers = twin_inside(tower, self.blocks_path)
        for number in range(self.depth):
            block = twin_inside(layers, str(number))
            blocks.take_over(number, block, twin_inside(block, self.attention_name))
        output = call(tower)
        if len(blocks.finished) != self.depth:
            raise TypeError(
                "reuse, merge and pixelprune cannot run this vision encoder, because something "
                "wraps it, one of its blocks or an attention module, and calls the original. "
                "PEFT's modules_to_save does that, as does a new `forward`. Merge or remove the "
                "wrapper"
            )
        work = blocks.table.blocks_computing.double() / self.depth
        if merging:
            merging.note_work(work)
        shares = torch.empty_like(work)
        shares[order] = work
        return Pass(output, shares, blocks.outputs)
