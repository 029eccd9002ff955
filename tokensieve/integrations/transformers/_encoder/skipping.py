"""Decide from the pixels which patches a vision tower computes, as the model calls that tower."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokensieve import patch_reuse, pixelprune
from tokensieve._ops import Backend
from tokensieve.integrations.transformers._encoder import dense_print, tracks
from tokensieve.integrations.transformers._encoder.blocks import Spreading
from tokensieve.integrations.transformers._encoder.patch_cache import PatchCache
from tokensieve.integrations.transformers._encoder.row_table import Subset
from tokensieve.integrations.transformers._encoder.tower import Pass, Tower
from tokensieve.integrations.transformers._encoder.tracks import Medium, Track
from tokensieve.integrations.transformers._encoder.twins import twin, twin_inside
from tokensieve.integrations.transformers._families.layout import MediaLayout
from tokensieve.integrations.transformers._transfers import to_host
from tokensieve.reference.patch_reuse import as_rows

# Normalised pixel values span at most about this much, so a larger threshold skips everything.
_WIDEST_RANGE = 4
# A change spreads, so that reuse computes about this many times the patches that it starts with.
_SPREAD = 1.4


class Skipping(NamedTuple):
    """The work that the vision encoder may skip."""

    reuse: float | None = None
    """Patch reuse's threshold. It applies to videos, and to images unless PixelPrune does."""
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
    patch_cache: PatchCache | None = None
    merge: float | None = None
    """The share of the patches that merge away. It applies where reuse does."""

    @property
    def option(self) -> str | None:
        """The name of an option that shortens the encoder, if any is set."""
        names = "reuse", "merge", "pixelprune"
        return next((name for name in names if getattr(self, name) is not None), None)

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

    def drops(self, layout: MediaLayout) -> bool:
        return self.pixelprune is not None and not layout.is_video

    def reuses(self, layout: MediaLayout) -> bool:
        return self.reuse is not None and not self.drops(layout)

    def merges(self, layout: MediaLayout) -> bool:
        return bool(self.merge) and self.patch_cache is None and not self.drops(layout)


@dataclass
class SkippingCall:
    """One call of a model's vision encoder that skips patches, and what it decided."""

    tower: Tower
    skipping: Skipping
    prompts: Sequence[int]
    """The prompt that each item is in."""
    computed: Sequence[Tensor | None] = ()
    """After the call, the share of the blocks that computed each patch of each item.

    Each is `[T, rows, columns]`, or None for an item of which nothing could be skipped.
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

        media, start = list[Medium](), 0
        for frames, layout, prompt in zip(items, tower.layouts, self.prompts, strict=True):
            grid = tower.patch_grid(frames, layout) + tower.leading_tokens()
            patches = start + torch.arange(len(frames) * (int(grid.max()) + 1))
            media.append(Medium(frames, layout, prompt, patches.view(len(frames), -1), grid))
            start += len(patches)
        # SmolVLM2 hides the padding of a small picture from attention.
        unpadded, skipping = named.get("patch_attention_mask"), self.skipping
        reused = [x for x in media if skipping.reuses(x.layout)]
        if (cache := skipping.patch_cache) is None or not reused:
            return self._run(media, tracks.arranged(reused, None), [], unpadded, forward).output
        options = skipping.reuse, skipping.reuse_tolerance, *tower.blocks_read()
        with cache._serving(tower.module, options):
            return self._run_from(cache, media, reused, unpadded, forward)

    def _run_from(
        self,
        cache: PatchCache,
        media: list[Medium],
        reused: list[Medium],
        unpadded: Tensor | None,
        forward: Callable[[Any], Any],
    ) -> Any:
        """Go on from what the cache holds, and leave it holding the last picture of each size."""
        fresh, known = list[Medium](), []
        for number, medium in enumerate(reused):
            # The last picture of a size must become the one that the next is compared with.
            is_last = all(x.size != medium.size for x in reused[number + 1 :])
            if not is_last and (picture := cache._recall(medium.size, medium.pixels)):
                known.append((medium.patches.view(1, -1), picture.memory))
            else:
                fresh.append(medium)
        in_order = {x.size: x.tiles for x in fresh[::-1]}
        memories = cache._take(dict(reversed(in_order.items())))
        listed = tracks.arranged(fresh, memories)
        output, _, outputs = self._run(media, listed, known, unpadded, forward)

        def part(patches: Tensor) -> dict[int, Tensor]:
            return {n: x[int(patches.min()) : int(patches.max()) + 1] for n, x in outputs.items()}

        for track in listed:
            if track.memory is not None:
                track.memory.outputs = {n: x.clone() for n, x in part(track.patches[-1]).items()}
        cache._give_back(memories)
        for medium in fresh:
            if not medium.layout.is_video:
                cache._remember(medium.size, medium.pixels, part(medium.patches))
        return output

    def _run(
        self,
        media: list[Medium],
        listed: list[Track],
        known: list[tuple[Tensor, Any]],
        unpadded: Tensor | None,
        forward: Callable[[Any], Any],
    ) -> Pass:
        """`known` has the patches of each image whose features are at hand, with their memory."""
        skipping, tower = self.skipping, self.tower
        dropping = [x for x in media if skipping.drops(x.layout)]
        options = skipping.reuse or 0, tower.patch_size, skipping.backend
        may_merge = [x for x in media if skipping.merges(x.layout)]
        decisions = [
            *(x.compare(*options) for x in listed),
            *map(self._kept_tokens, dropping),
            *(dense_print.printed(as_rows(x.pixels, tower.patch_size)) for x in may_merge),
        ]
        decisions = to_host(decisions if unpadded is None else [*decisions, unpadded])
        unpadded = None if unpadded is None else decisions.pop()
        printed = [decisions.pop() for _ in may_merge][::-1]

        sizes = torch.tensor([x.patches.shape[1] for x in media for _ in x.patches])
        bounds = pad(sizes.cumsum(0), (1, 0))
        is_kept = torch.ones(int(bounds[-1]), dtype=torch.bool)
        for medium, kept in zip(dropping, decisions[len(listed) :], strict=True):
            side = len(medium.grid) // kept.shape[1]
            kept = kept.repeat_interleave(side, 1).repeat_interleave(side, 2)
            is_kept[medium.patches[:, medium.grid]] = kept
        is_visible = is_kept if unpadded is None else is_kept & unpadded.flatten()
        is_computed, is_compared = is_kept.clone(), torch.zeros_like(is_kept)
        for track, compared in zip(listed, decisions, strict=False):
            is_computed[track.patches] = track.computed(compared, is_visible)
            is_compared[track.patches] = True
        for patches, _ in known:
            is_computed[patches], is_compared[patches] = False, True

        merged = self._merged(may_merge, printed, is_computed, bounds) * is_visible
        merges = ~merged.isnan()
        listed = [track for track in listed if not merges[track.patches[0, 0]]]
        is_computed, is_kept, is_compared = (
            is_computed & ~merges,
            is_kept & ~merges,
            is_compared | merges,
        )

        remembers = any(track.memory for track in listed)
        if is_computed.all() and not (remembers or skipping.always_runs):
            found = Pass(forward(tower.module), is_computed.double(), {})
        else:
            chains = [*((x.patches, x.memory) for x in listed), *known]
            subset = Subset(is_computed, is_kept, is_visible, chains, merged)
            found = tower.run(subset, skipping.spreading, bounds, forward)
        self.computed = [
            found.shares[x.patches[:, x.grid]]
            if skipping.drops(x.layout) or is_compared[x.patches[0, 0]]
            else None
            for x in media
        ]
        return found

    def _merged(
        self, media: list[Medium], printed: list[Tensor], is_computed: Tensor, bounds: Tensor
    ) -> Tensor:
        """Return the share that merges away of each patch's unit, or NaN if its medium stays out.

        A series merges if that should leave fewer rows than reuse, which starts with `is_computed`.
        """
        merged = torch.full_like(is_computed, torch.nan, dtype=torch.float64)
        if not media:
            return merged
        tower, is_printed = self.tower, torch.zeros_like(is_computed)
        leading, savings = tower.leading_tokens(), defaultdict[Hashable, float](float)
        for medium, found in zip(media, printed, strict=True):
            is_printed[medium.patches[:, leading:]] = found
        shares = dense_print.limited(self.skipping.merge or 0, is_printed, tower.units(bounds))
        for medium in media:
            shares[medium.patches[:, :leading]] = 0
            size, starts = medium.patches.shape[1], is_computed[medium.patches].sum(1)
            by_reuse = (size - _SPREAD * starts).clamp(min=0).sum()
            by_merging = shares[medium.patches].sum() * (tower.depth + 1) / (2 * tower.depth)
            savings[medium.series] += float(by_merging - by_reuse)
        for medium in media:
            if savings[medium.series] > 0:
                merged[medium.patches] = shares[medium.patches]
        return merged

    def _kept_tokens(self, medium: Medium) -> Tensor:
        """Return PixelPrune's `[T, H, W]` mask of an image's tokens."""
        pixels, skipping = self.tower.token_pixels(medium.pixels, medium.layout), self.skipping
        kept = pixelprune.select(pixels, skipping.pixelprune or 0, backend=skipping.backend)
        if skipping.keep_last:
            kept[:, -1, -1].fill_(True)
        return kept
