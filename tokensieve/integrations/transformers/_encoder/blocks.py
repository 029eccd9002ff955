"""Run one block after another on the computed patches, which a change may spread to.

Only a computed patch has a row in the tensors that pass between the blocks. Attention still gives
every patch an output, from the row that stands for it. A reused patch whose output has moved too
far *joins* the computed ones: it gets a new row at the end, and keeps it in all later blocks.
"""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tokensieve import patch_attention, patch_reuse
from tokensieve._ops import Backend
from tokensieve.integrations.transformers._transfers import to_device, to_host
from tokensieve.reference.patch_reuse import with_sources

_IMPLEMENTATION, _HANDLER = "tokensieve", "_tokensieve_attend"


class Video(NamedTuple):
    """Where the patches of a video lie among all those of a tower."""

    start: int
    frames: int
    places: int

    def of(self, values: Tensor) -> Tensor:
        """Return its `[T, P, ...]` view of `values`, which has an entry for each patch."""
        part = values[self.start : self.start + self.frames * self.places]
        return part.view(self.frames, self.places, *part.shape[1:])


class Subset(NamedTuple):
    """The patches that a tower starts with. Each mask is on the host, and covers every patch."""

    is_computed: Tensor
    is_kept: Tensor
    """It is false for the patches that PixelPrune dropped, which have no result at all."""
    is_visible: Tensor
    """Whether the other patches of its group attend to it."""
    videos: Sequence[Video]
    """The videos in which patches are reused."""


class Spreading(NamedTuple):
    """The tolerance of `patch_reuse.spread`, and the backends of the two ops that a block calls."""

    tolerance: float
    backend: Backend
    attention_backend: Backend


class _Tables(NamedTuple):
    """Indices on the device, which hold until a patch joins."""

    patches: Tensor
    """The patch of each row."""
    entries: Tensor
    """The entry of each row's own patch in `query_rows`."""
    query_rows: Tensor
    key_rows: Tensor
    is_computed: Tensor


@dataclass
class Blocks:
    """The state of one pass through a tower's blocks."""

    subset: Subset
    spreading: Spreading
    groups: Sequence[Tensor]
    """For each block, the patch at which each of its groups starts, and then the patches' count."""
    unpacked_after: Collection[int]
    """The blocks whose output the model reads, which must then have a row for every patch."""
    block_arguments: Callable[[dict[str, Any], Tensor], dict[str, Any]]
    device: torch.device
    attended: int = field(default=0, init=False)
    """The number of blocks whose attention has run here."""

    def __post_init__(self) -> None:
        subset, self._shape = self.subset, torch.Size()
        self._entry = subset.is_kept.cumsum(0) - 1
        self._bounds = {
            starts: [self._counted(x, starts) for x in (subset.is_kept, subset.is_visible)]
            for starts in set(self.groups)
        }
        self._joined: tuple[Tensor, Tensor] | None = None
        self._patches = self._entry[:0]
        self._row = torch.zeros_like(self._entry)  # Nothing reads what a dropped patch takes.
        self.blocks_computing = torch.zeros_like(self._entry)
        self._add(subset.is_computed.nonzero()[:, 0], 0)

    def take_over(self, number: int, block: Any, attention: Any) -> None:
        """Make the twins of a block and of its attention module run through this."""
        from transformers import AttentionInterface

        AttentionInterface.register(_IMPLEMENTATION, _call_handler)
        attention.config = copy.copy(attention.config)
        attention.config._attn_implementation = _IMPLEMENTATION
        vars(attention)[_HANDLER] = partial(self._attend, number)
        block.forward = partial(self._run, number, block.forward)

    def _run(
        self, number: int, forward: Callable[..., Tensor], rows: Tensor, *others: Any, **named: Any
    ) -> Tensor:
        def block(inputs: Tensor, patches: Tensor) -> Tensor:
            return forward(inputs, *others, **self.block_arguments(named, patches))

        if number == 0 or number - 1 in self.unpacked_after:
            self._shape = rows.shape
            rows = _take(rows.flatten(0, -2), self._tables.patches)
            rows = rows[None] if len(self._shape) == 3 else rows
        result = block(rows, self._tables.patches)
        if self._joined is not None:
            # A patch that joins starts from its source's input, and its attention is known.
            patches = self._joined[0]
            joined = block(_take(rows, self._row[patches], -2), to_device(patches, self.device))
            result, self._joined = torch.cat([result, joined], -2), None
            self._add(patches, number)
        if number in self.unpacked_after:
            result = _take(result.flatten(0, -2), self._row).view(self._shape)
        return result

    def _attend(
        self, number: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        """Take and return `[rows, heads, D]` tensors."""
        if self._joined is not None:
            return self._joined[1]
        self.attended += 1
        # A tower that is spread over several GPUs has its blocks on different devices.
        tables = self._tables.query_rows, self._tables.key_rows, *self._bounds[self.groups[number]]
        # Under autocast, rotary positions can leave the queries and keys wider than the values.
        outputs = patch_attention.attend(
            *(x.to(value.dtype) for x in (query, key, value)),
            *(to_device(x, value.device) for x in tables),
            scale=scale,
            backend=self.spreading.attention_backend,
        ).output
        if len(joined := self._joining(outputs.flatten(1))):
            self._joined = joined, _take(outputs, self._entry[joined])
        return _take(outputs, self._tables.entries)

    def _joining(self, outputs: Tensor) -> Tensor:
        """Return the reused patches that must be computed from this block on. It syncs once."""
        is_computed = to_device(self._tables.is_computed, outputs.device)
        is_reused, joins = self.blocks_computing == 0, torch.zeros_like(self.subset.is_kept)
        videos = [video for video in self.subset.videos if video.of(is_reused).any()]
        grown = [
            patch_reuse.spread(
                video._replace(start=int(self._entry[video.start])).of(outputs),
                video.of(is_computed),
                self.spreading.tolerance,
                backend=self.spreading.backend,
            ).mask
            for video in videos
        ]
        for video, mask in zip(videos, to_host(grown), strict=True):
            video.of(joins).copy_(mask)
        return (joins & is_reused).nonzero()[:, 0]

    def _add(self, patches: Tensor, number: int) -> None:
        """Give rows to more patches from block `number` on, and let later frames stand on them."""
        self._row[patches] = len(self._patches) + torch.arange(len(patches))
        self._patches = torch.cat([self._patches, patches])
        self.blocks_computing[patches] = len(self.groups) - number
        is_computed, subset = self.blocks_computing > 0, self.subset
        for video in subset.videos:
            rows = video.of(self._row)
            rows.copy_(rows.gather(0, with_sources(video.of(is_computed)).source))
        rows_of = self._row[subset.is_kept], self._row[subset.is_visible]
        tables = self._patches, self._entry[self._patches], *rows_of, is_computed
        self._tables = _Tables(*(to_device(x, self.device) for x in tables))

    def _counted(self, flags: Tensor, starts: Tensor) -> Tensor:
        """Count the true flags that lie before each start."""
        return to_device(pad(flags.cumsum(0), (1, 0))[starts], self.device)


def _take(rows: Tensor, index: Tensor, dimension: int = 0) -> Tensor:
    return rows.index_select(dimension, to_device(index, rows.device))


def _call_handler(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, scaling: float, **__: Any
) -> tuple[Tensor, None]:
    """Take `[1, heads, N, D]` tensors and return `[1, N, heads, D]`, as transformers expects."""
    rows = (x[0].transpose(0, 1) for x in (query, key, value))
    return vars(module)[_HANDLER](*rows, scaling)[None], None
