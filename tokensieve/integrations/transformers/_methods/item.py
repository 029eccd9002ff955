"""What a pruning method is given for each image or video, and what it gives back.

Shapes are T frames or tiles of P tokens with D channels.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokensieve.integrations.transformers._families.layout import MediaLayout


class Item(NamedTuple):
    """The tokens of one image or video that may be pruned. Separators are not among them."""

    row: int
    """The prompt that it is in."""
    places: Tensor
    """The `[T, P]` places of its tokens in that prompt, on the host."""
    tokens: Tensor
    """The `[T, P, D]` output of the vision encoder."""
    text: Tensor
    """The `[M, D]` embeddings of the prompt's question."""
    layout: MediaLayout
    number: int = 0
    """Its number among all the images and videos of the batch, in the order of the prompts."""
    computed: Tensor | None = None
    """The `[T, rows, columns]` share of the blocks that computed each patch, if any could skip."""
    relevance: Tensor | None = None
    """The caller's own `[T, P]` relevance, for CDPruner."""

    @property
    def is_video(self) -> bool:
        return self.layout.is_video

    @property
    def has_later_frames(self) -> bool:
        return self.is_video and len(self.places) > 1

    @property
    def grid(self) -> tuple[int, int, int] | None:
        """The frames, rows and columns of its tokens, if they form one grid."""
        grids = self.layout.grids
        return (len(self.places), *grids[0]) if len(grids) == 1 else None

    @property
    def problems(self) -> Tensor:
        """The tokens as `[problems, N, D]`: each frame of a video by itself, or a whole image."""
        return self.tokens if self.is_video else self.tokens.flatten(0, 1)[None]

    def without_last(self) -> "Item":
        """Return the item without the last token of each frame or tile."""
        return self._replace(
            places=self.places[:, :-1],
            tokens=self.tokens[:, :-1],
            layout=self.layout._replace(grids=()),
            relevance=None if self.relevance is None else self.relevance[:, :-1],
        )

    def mask_of(self, indices: Tensor) -> Tensor:
        """Return the `[T, P]` mask of flat indices, or of a row of them for each equal part."""
        indices = torch.atleast_2d(indices)
        mask = indices.new_zeros(self.places.numel(), dtype=torch.bool).view(len(indices), -1)
        return mask.scatter_(1, indices, True).view(self.places.shape)

    def whole(self) -> "Choice":
        return Choice(torch.ones_like(self.places, dtype=torch.bool))


class Choice(NamedTuple):
    """What a method decided for one item."""

    mask: Tensor
    """A `[T, P]` mask of the tokens to keep, on any device."""
    features: Tensor | None = None
    """`[T, P, D]` values that replace the encoder's, if the method merged tokens."""


Chooser = Callable[[Sequence[Item]], list[Choice]]
