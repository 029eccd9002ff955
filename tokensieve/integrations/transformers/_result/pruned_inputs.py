"""The result of `prune_inputs`."""

from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokensieve.integrations.transformers import _checks
from tokensieve.integrations.transformers._encoder.patch_cache import PatchCache
from tokensieve.integrations.transformers._families.layout import MediaLayout
from tokensieve.integrations.transformers._generation.pruned_cache import (
    CACHES,
    FEATURES,
    attach,
    length_of,
)
from tokensieve.integrations.transformers._generation.record import Record
from tokensieve.integrations.transformers._result import next_turn


class Medium(NamedTuple):
    """What the result remembers of an image or video, besides its mask."""

    layout: MediaLayout
    computed: Tensor | None
    """The `[T, rows, columns]` share of the blocks that computed each patch, if any could skip."""


class PrunedInputs(UserDict[str, Any]):
    """Keyword arguments for `generate`. Each is also an attribute, as in a processor's output."""

    kept: Tensor
    """A `[B, L]` mask over the original `input_ids`. It is false for padding and pruned tokens."""
    masks: Sequence[Tensor] = ()
    """The `[T, P]` mask of the kept tokens of each image and video, in the order of the prompts."""

    _ids: Tensor
    """The caller's own `input_ids`."""
    _pixels: tuple[Mapping[str, Tensor], ...] = ()
    _media: Sequence[Medium] = ()
    # A turn that holds a cache remembers its length, to notice when it has been used. It also holds
    # on to the features, for a later turn that cannot use a cache.
    _cache_length: int | None = None
    _all_features: Any = None
    _settings: Any = None

    @property
    def computed(self) -> float:
        """The share of the patches that the vision encoder computed, from 0 to 1.

        It is the mean over the encoder's blocks, since later blocks compute more under `reuse` and
        less under `merge`. It counts what merged, what `reuse` had something to compare with, and
        the images if the method was PixelPrune. With none of those, it is 1.
        """
        shares = [x.computed.flatten() for x in self._media if x.computed is not None]
        return float(torch.cat(shares).mean()) if shares else 1.0

    @property
    def _record(self) -> Record:
        """What the cache of these inputs must remember."""
        tokens, cached = Record.tokens_of(self.data), self._cache_length or 0
        return Record(self._ids, self.kept, tokens, self._pixels, cached)

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if name == "position_ids" and "_ids" in vars(self):
            attach(value := value[...], self._record)  # `**` passes on nothing but the entries.
        if name == FEATURES:  # For beams, `generate` repeats their rows in place.
            return {modality: type(output)(**output) for modality, output in value.items()}
        if name in CACHES and self._cache_length not in (None, length_of(value)):
            raise ValueError(
                "these inputs hold a cache that generate has since added to: call extend again"
            )
        return value

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("data", ()):  # A copy has no data while it is being made.
            raise AttributeError(f"{type(self).__name__} has no attribute or input {name!r}")
        return self[name]

    def to(self, *arguments: Any, **options: Any) -> Self:
        """Apply `Tensor.to` in place to every tensor but a cache's. Only floats are cast."""

        def moved(value: Any) -> Any:
            if isinstance(value, Tensor):
                if value.is_floating_point():
                    return value.to(*arguments, **options)
                return value.to(value.new_empty(0).to(*arguments, **options).device)
            if isinstance(value, dict):
                return type(value)(**{name: moved(part) for name, part in value.items()})
            return type(value)(map(moved, value)) if type(value) in (list, tuple) else value

        vars(self).update(moved(vars(self)))
        return self

    def _features_after(self, read: int) -> dict[str, Any]:
        """Return the inputs that carry its media, when a cache holds `read` tokens before it."""
        if "inputs_embeds" in self:
            return {"inputs_embeds": pad(self["inputs_embeds"], (0, 0, read, 0))}
        return {FEATURES: self[FEATURES]} if FEATURES in self else {}

    @torch.no_grad()
    def extend(
        self,
        model: Any,
        output: Any,
        new: Mapping[str, Any] | Tensor,
        *,
        patch_cache: PatchCache | None = None,
    ) -> "PrunedInputs":
        """Return the inputs for the next turn: these, then the model's answer, then `new`.

        Args:
            model: The model that answered.
            output: What `model.generate(**self)` returned. With `return_dict_in_generate=True` it
                holds the cache, and the next turn goes on from that cache wherever this is exact.
            new: The processor's output for what follows the answer, or its `[B, n]` ids. Text may
                be padded on either side. In a single conversation it may have images and videos,
                which are pruned with the first turn's options.
            patch_cache: The stream's `PatchCache`, for those images and videos.

        Example::

            first = model.generate(**pruned, return_dict_in_generate=True)
            second = model.generate(**pruned.extend(model, first, new))
        """
        new = {"input_ids": new} if isinstance(new, Tensor) else new
        later = self._later(model, new, patch_cache)
        embeds = [x["inputs_embeds"] for x in (self, later) if "inputs_embeds" in self]
        turn = next_turn.after(model, self._record, output, later._record, embeds)
        stale = [FEATURES, *CACHES]
        if self.data.get("cache_implementation") is None:
            stale.append("cache_implementation")
        others = {name: value for name, value in self.data.items() if name not in stale}
        result = PrunedInputs(others | turn.tokens | turn.cache)
        result.masks, result._media = [*self.masks, *later.masks], [*self._media, *later._media]
        result._ids, result.kept, result._settings = (
            turn.record.ids,
            turn.record.kept,
            self._settings,
        )
        result._pixels = turn.record.pixels
        earlier = self._all_features or self.data.get(FEATURES, {})
        unread = later.data.get(FEATURES, {})
        result._all_features = next_turn.joined_features(earlier, unread)
        if features := unread if turn.cache else result._all_features:
            result[FEATURES] = features
        if turn.cache:
            result._cache_length = length_of(*turn.cache.values())
            if model.generation_config.cache_implementation or "cache_implementation" in result:
                result["cache_implementation"] = None  # `generate` refuses one beside a cache.
        return result

    def _later(self, model: Any, new: Mapping[str, Any], patch_cache: object) -> "PrunedInputs":
        """Prune what follows the answer, as a prompt of its own."""
        ids, attended = (x.to(self.kept.device) for x in _checks.ids_and_mask("new", new))
        if len(ids) != len(self.kept):
            raise ValueError(
                f"new must have a row for each of the {len(self.kept)} prompts, got {len(ids)}"
            )
        if _checks.media_in(model, ids):
            _checks.one_conversation(len(ids))
            later: PrunedInputs = (
                self._settings.for_a_later_turn().with_cache(patch_cache).run(model, new)
            )
            return later
        later = PrunedInputs(Record.of_text(ids, attended).tokens)
        later._ids, later.kept = ids, attended
        if "inputs_embeds" in self:
            later["inputs_embeds"] = model.get_input_embeddings()(ids)
        return later
