"""What the encoder remembers of one tile's latest picture, so that the next can stand on it.

Every tensor has a row for each of the tile's P patches, in the order in which the blocks see them.
A row holds the values of the patch that stands for that place.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class Softmax:
    """Every patch's latest attention, from which `updates` estimates the next."""

    output: Tensor
    """`[P, H, D]`, in float32 or wider."""
    log_sum_exp: Tensor
    error: Tensor
    """`[P, H]`: about how much rounding the output has gathered, relative to the values."""

    @classmethod
    def exact(cls, output: Tensor, log_sum_exp: Tensor) -> "Softmax":
        error = torch.full_like(log_sum_exp, torch.finfo(output.dtype).eps)
        return cls(output.to(log_sum_exp.dtype, copy=True), log_sum_exp.clone(), error)


@dataclass
class BlockMemory:
    rows: dict[str, Tensor] = field(default_factory=dict)
    """The block's `input`, its `query`, `key` and `value`, and the attention output last `held`."""
    softmax: Softmax | None = None

    def write(self, name: str, places: Tensor, rows: Tensor) -> None:
        """Replace some rows. The first write has them all."""
        if name not in self.rows:
            self.rows[name] = rows
            return
        with torch.inference_mode():  # An earlier call may have made the rows in that mode.
            self.rows[name].index_copy_(0, places, rows)


@dataclass
class TileMemory:
    outputs: dict[int, Tensor] = field(default_factory=dict)
    """The outputs of the blocks that the model reads. It is empty until a picture is remembered."""
    blocks: dict[int, BlockMemory] = field(default_factory=dict)
    pixels: list[Tensor] = field(default_factory=list)
    """For each threshold on the pixels, the patches that later ones are compared with."""
    is_visible: Tensor | None = None
    """Which patches were not padding."""

    def tensors(self) -> list[Tensor]:
        found = [*self.outputs.values(), *self.pixels]
        for block in self.blocks.values():
            found += [
                *block.rows.values(),
                *(vars(block.softmax).values() if block.softmax else ()),
            ]
        return found
