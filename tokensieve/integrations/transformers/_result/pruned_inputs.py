"""The result of `prune_inputs`."""

from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tokensieve.integrations.transformers._families.layout import MediaLayout
from tokensieve.integrations.transformers._generation.pruned_cache import (
    CACHES,
    Record,
    attach,
    length_of,
)
from tokensieve.integrations.transformers._result import next_turn

FEATURES = "mm_encoder_outputs"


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
    _media: Sequence[Medium] = ()
    # A turn that holds a cache remembers its length, to notice when it has been used. It also holds
    # on to the features, for a later turn that cannot use a cache.
    _cache_length: int | None = None
    _cached_features: Any = None

    @property
    def computed(self) -> float:
        """The share of the patches that the vision encoder computed, from 0 to 1.

        It is the mean over the encoder's blocks, since later blocks compute more under `reuse`.
        It counts the videos if `reuse` was given, and the images if the method was PixelPrune.
        With neither, it is 1.
        """
        shares = [x.computed.flatten() for x in self._media if x.computed is not None]
        return float(torch.cat(shares).mean()) if shares else 1.0

    @property
    def record(self) -> Record:
        """What the cache of these inputs must remember."""
        return Record.of(self._ids, self.kept, self.data)

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if name == "position_ids" and "_ids" in vars(self):
            attach(value := value[...], self.record)  # `**` passes on nothing but the entries.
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

    @torch.no_grad()
    def extend(self, model: Any, output: Any, new: Mapping[str, Any] | Tensor) -> "PrunedInputs":
        """Return the inputs for the next turn: these, then the model's answer, then `new`.

        Args:
            model: The model that answered.
            output: What `model.generate(**self)` returned. With `return_dict_in_generate=True` it
                holds the cache, and the next turn goes on from that cache wherever this is exact.
            new: The tokenizer's output for the text that follows the answer, or its `[B, n]` ids.
                It may be padded on either side, and must have no media.

        Example::

            first = model.generate(**pruned, return_dict_in_generate=True)
            second = model.generate(**pruned.extend(model, first, new))
        """
        turn = next_turn.after(model, self.record, self.data.get("inputs_embeds"), output, new)
        stale = [FEATURES, *CACHES]
        if self.data.get("cache_implementation") is None:
            stale.append("cache_implementation")
        others = {name: value for name, value in self.data.items() if name not in stale}
        result = PrunedInputs(others | turn.tokens | turn.cache)
        result.masks, result._media = self.masks, self._media
        result._ids, result.kept = turn.record.ids, turn.record.kept
        features = self.data.get(FEATURES, self._cached_features)
        if turn.cache:
            result._cache_length = length_of(*turn.cache.values())
            result._cached_features = features
            if model.generation_config.cache_implementation or "cache_implementation" in result:
                result["cache_implementation"] = None  # `generate` refuses one beside a cache.
        elif features is not None:
            result[FEATURES] = features
        return result
