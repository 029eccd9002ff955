"""Each class here describes how one kind of vision tower differs from the others."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tokensieve.integrations.transformers._encoder.tower import Tower
from tokensieve.integrations.transformers._families.layout import MediaLayout


class Siglip(Tower):
    """A plain vision transformer, which takes frames or tiles of one size as `[T, C, H, W]`."""

    @property
    def patch_size(self) -> int:
        return int(self.module.config.patch_size)

    def split(self, pixels: Tensor) -> list[Tensor] | None:
        counts = [layout.frames for layout in self.layouts]
        return list(pixels.split(counts)) if sum(counts) == len(pixels) else None

    def token_pixels(self, frames: Tensor, layout: MediaLayout) -> Tensor:
        side = frames.shape[2] // self.patch_size // layout.grids[0][0] * self.patch_size
        return frames.unfold(2, side, side).unfold(3, side, side).movedim(1, 3).flatten(3)

    def patch_grid(self, frames: Tensor, layout: MediaLayout) -> Tensor:
        rows, columns = (side // self.patch_size for side in frames.shape[2:])
        return torch.arange(rows * columns).view(rows, columns)

    def blocks_read(self) -> Collection[int]:
        # The model counts hidden states from the embeddings, which are state 0.
        layers = self.options.get("vision_feature_layer", [])
        layers = [layers] if isinstance(layers, int) else layers
        return [layer % (self.depth + 1) - 1 for layer in layers]


class Clip(Siglip):
    def leading_tokens(self) -> int:
        return 1


class InternViT(Clip):
    blocks_path, attention_name = "encoder.layer", "attention"

    @property
    def patch_size(self) -> int:
        return int(self.module.config.patch_size[0])


class QwenViT(Tower):
    """The tower of the Qwens and of GLM-4V, which takes one row of pixel values for each patch.

    The patches that merge into one token are consecutive, and the tokens go row by row.
    """

    pixels_name, blocks_path, attention_name = "hidden_states", "blocks", "attn"

    @property
    def patch_size(self) -> None:
        return None

    @property
    def merge(self) -> int:
        """The side of a token, in patches."""
        return int(self.module.spatial_merge_size)

    def split(self, pixels: Tensor) -> list[Tensor] | None:
        counts = [layout.size * self.merge**2 for layout in self.layouts]
        if sum(counts) != len(pixels):
            return None
        parts = zip(pixels.split(counts), self.layouts, strict=True)
        return [part.unflatten(0, (layout.frames, -1)) for part, layout in parts]

    def token_pixels(self, frames: Tensor, layout: MediaLayout) -> Tensor:
        return frames.reshape(len(frames), *layout.grids[0], -1)

    def patch_grid(self, frames: Tensor, layout: MediaLayout) -> Tensor:
        numbers = torch.arange(frames.shape[1]).view(*layout.grids[0], self.merge, self.merge)
        return numbers.transpose(1, 2).flatten(2).flatten(0, 1)

    def blocks_read(self) -> Collection[int]:
        return getattr(self.module, "deepstack_visual_indexes", ())

    def block_arguments(self, arguments: dict[str, Any], computed: Tensor) -> dict[str, Any]:
        # Given one sequence, the attention module passes all the rows on in one call.
        return arguments | {
            "cu_seqlens": torch.tensor([0, len(computed)]),
            "position_embeddings": tuple(
                x.index_select(0, computed.to(x.device)) for x in arguments["position_embeddings"]
            ),
        }


class WindowedQwenViT(QwenViT):
    """Qwen2.5-VL's tower sorts its rows by window, and most of its blocks attend within one."""

    def order(self) -> Tensor:
        area = self.merge**2
        return (self._windows[0][:, None] * area + torch.arange(area)).flatten()

    def groups(self, frame_bounds: Tensor) -> Sequence[Tensor]:
        whole = self.module.fullatt_block_indexes
        return [frame_bounds if x in whole else self._windows[1] for x in range(self.depth)]

    @cached_property
    def _windows(self) -> tuple[Tensor, Tensor]:
        """The order of the tokens, and the row at which each window starts."""
        from transformers.vision_utils import get_vision_window_index

        grids = [[x.frames, *(side * self.merge for side in x.grids[0])] for x in self.layouts]
        sizes = self.merge, self.module.window_size, self.module.patch_size
        order, bounds = get_vision_window_index(torch.tensor(grids), *sizes)
        return order, bounds
