"""Decide from the pixels which patches a vision tower computes, as the model calls that tower."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from tokensieve import patch_reuse, pixelprune
from tokensieve._ops import Backend
from tokensieve.integrations.transformers._encoder.blocks import Spreading, Subset, Video
from tokensieve.integrations.transformers._encoder.tower import Tower
from tokensieve.integrations.transformers._encoder.twins import twin, twin_inside
from tokensieve.integrations.transformers._families.layout import MediaLayout
from tokensieve.integrations.transformers._transfers import to_host

# Normalised pixel values span at most about this much, so a larger threshold skips everything.
_WIDEST_RANGE = 4
_FAINT = 1 / 4  # Beside a changed patch, this share of the threshold counts as a change too.


class Skipping(NamedTuple):
    """The work that the vision encoder may skip."""

    reuse: float | None = None
    """Patch reuse's threshold, which applies to videos."""
    pixelprune: float | None = None
    """PixelPrune's threshold, which applies to images."""
    keep_last: bool = False
    """Whether PixelPrune must keep the last token of each tile."""
    backend: Backend = "auto"
    reuse_tolerance: float = patch_reuse.TOLERANCE
    attention_backend: Backend | None = None
    """The backend of the attention alone, if it is not `backend`."""
    always_runs: bool = False
    """Whether the tower uses our attention even if it skips nothing, so that times compare."""

    @property
    def spreading(self) -> Spreading:
        return Spreading(self.reuse_tolerance, self.backend, self.attention_backend or self.backend)

    def require_normalised(self) -> None:
        """Refuse a threshold that was given in grey levels, for pixels that are floats."""
        for name, value in (("reuse", self.reuse), ("threshold", self.pixelprune)):
            if value is not None and value > _WIDEST_RANGE:
                raise ValueError(
                    f"{name} must be at most {_WIDEST_RANGE}, got {value:g}. It is in the units of "
                    f"the normalised pixel values, where {value:g} grey levels are about "
                    f"{value / 127.5:.2g}"
                )

    def threshold(self, layout: MediaLayout) -> float | None:
        return self.reuse if layout.is_video else self.pixelprune


@dataclass
class SkippingCall:
    """One call of a model's vision encoder that skips patches, and what it decided."""

    tower: Tower
    skipping: Skipping
    computed: Sequence[Tensor | None] = ()
    """After the call, the share of the blocks that computed each patch of each item.

    Each is `[T, rows, columns]`, or None for an item that no threshold applies to.
    """

    def core(self, core: Any, tower_name: str) -> Any:
        """Return a twin of the model's core, whose `get_..._features` make this call."""
        core = twin(core)
        twin_inside(core, tower_name).forward = self._forward
        return core

    def _forward(self, *arguments: Any, **named: Any) -> Any:
        tower = self.tower
        pixels = arguments[0] if arguments else named[tower.pixels_name]
        forward = methodcaller("forward", *arguments, **named)
        if (items := tower.split(pixels)) is None:  # The caller goes on to report the mismatch.
            return forward(tower.module)

        # SmolVLM2 hides the padding of a small picture from attention.
        unpadded = named.get("patch_attention_mask")
        pairs = list(zip(items, tower.layouts, strict=True))
        unpadded, *decisions = to_host([unpadded, *(self._decide(*pair) for pair in pairs)])
        plans = [
            _Plan.of(layout, tower.patch_grid(frames, layout), decision, tower.leading_tokens())
            for (frames, layout), decision in zip(pairs, decisions, strict=True)
        ]
        subset, frame_bounds = _subset(plans, unpadded)
        if subset.is_computed.all() and not self.skipping.always_runs:
            output, shares = forward(tower.module), subset.is_computed.double()
        else:
            spreading = self.skipping.spreading
            output, shares = tower.run(subset, spreading, frame_bounds, pixels.device, forward)
        parts = shares.split([plan.is_computed.numel() for plan in plans])
        self.computed = [
            None if decision is None else part.view_as(plan.is_computed)[:, plan.grid]
            for decision, plan, part in zip(decisions, plans, parts, strict=True)
        ]
        return output

    def _decide(self, frames: Tensor, layout: MediaLayout) -> Tensor | None:
        """Return the `[T, H, W]` mask of an image's tokens, or `[2, T, P]` masks for a video.

        Those have the patches that changed, and the patches that changed at least faintly.
        """
        threshold, backend = self.skipping.threshold(layout), self.skipping.backend
        if threshold is None:
            return None
        if layout.is_video:
            select = partial(patch_reuse.select, patch_size=self.tower.patch_size, backend=backend)
            return torch.stack([select(frames, x).mask for x in (threshold, threshold * _FAINT)])
        kept = pixelprune.select(
            self.tower.token_pixels(frames, layout), threshold, backend=backend
        )
        if self.skipping.keep_last:
            kept[:, -1, -1].fill_(True)
        return kept


class _Plan(NamedTuple):
    """The patches of one item that the tower starts with."""

    is_computed: Tensor
    """`[T, P]`, with any class tokens."""
    is_video: bool
    grid: Tensor
    """The number of each patch of a frame, arranged as they lie in the picture."""

    @classmethod
    def of(
        cls, layout: MediaLayout, grid: Tensor, decision: Tensor | None, leading: int
    ) -> "_Plan":
        is_computed = torch.ones((layout.frames, leading + grid.numel()), dtype=torch.bool)
        if decision is not None and layout.is_video:
            # The edge of a letter can lie in a patch of its own, and stay below the threshold.
            changed, faintly = decision[..., grid]
            is_near = max_pool2d(changed.float(), 3, stride=1, padding=1).bool()
            is_computed[:, leading + grid] = changed | (is_near & faintly)
        elif decision is not None:
            side = len(grid) // decision.shape[1]
            kept = decision.repeat_interleave(side, 1).repeat_interleave(side, 2)
            is_computed[:, leading + grid] = kept
        return cls(is_computed, layout.is_video, leading + grid)


def _subset(plans: Sequence[_Plan], unpadded: Tensor | None) -> tuple[Subset, Tensor]:
    """Join the patches of all the items. Also return the patch at which each frame starts."""
    videos, frame_sizes = [], list[int]()
    for plan in plans:
        frames, places = plan.is_computed.shape
        if plan.is_video:
            videos.append(Video(sum(frame_sizes), frames, places))
        frame_sizes += [places] * frames
    is_computed = torch.cat([plan.is_computed.flatten() for plan in plans])
    is_kept = torch.cat([plan.is_computed.flatten() | plan.is_video for plan in plans])
    is_visible = is_kept if unpadded is None else is_kept & unpadded.flatten()
    bounds = torch.tensor([0, *frame_sizes]).cumsum(0)
    return Subset(is_computed, is_kept, is_visible, videos), bounds
