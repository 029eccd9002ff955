"""What `prune_inputs` returns."""

from collections import UserDict
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from tokensieve.integrations.transformers import _chat

FEATURES = "mm_encoder_outputs"


class PrunedInputs(UserDict[str, Any]):
    """Keyword arguments for `generate`. Each is also an attribute, as in a processor's output."""

    kept: Tensor
    """`[B, L]` bool over the original `input_ids`: false for padding and for pruned tokens."""

    # With a cache: its length, and the features in it, for a later turn that cannot use it.
    _cache_length: int | None = None
    _cached_features: Any = None

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if name == FEATURES:  # For beams, `generate` repeats their rows in place.
            return {modality: type(output)(**output) for modality, output in value.items()}
        if name in _chat.CACHES and self._cache_length not in (None, _chat.length_of(value)):
            raise ValueError(
                "these inputs hold a cache that generate has since added to: call extend again"
            )
        return value

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("data", ()):  # A copy has no data while it is being made.
            raise AttributeError(f"{type(self).__name__} has no attribute or input {name!r}")
        return self[name]

    def to(self, *arguments: Any, **options: Any) -> Self:
        """`Tensor.to` on every tensor but a cache's, in place. Only floats are cast."""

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
    def extend(
        self, model: nn.Module, output: Any, new: Mapping[str, Any] | Tensor
    ) -> "PrunedInputs":
        """The inputs for the next turn: these, then the model's answer, then `new`.

        Args:
            model: The one that answered.
            output: What `model.generate(**self)` returned. With `return_dict_in_generate=True` it
                holds the cache, which the next turn goes on from wherever that is exact.
            new: The tokenizer's output for the text that follows the answer, or its `[B, n]` ids.
                It may be padded on either side, and must have no media.

        Example:
            >>> first = model.generate(**pruned, return_dict_in_generate=True)  # doctest: +SKIP
            >>> second = model.generate(**pruned.extend(model, first, new))  # doctest: +SKIP
        """
        turn = _chat.next_turn(model, self.data, output, new)
        stale = (FEATURES, *_chat.CACHES)
        others = {name: value for name, value in self.data.items() if name not in stale}
        result = PrunedInputs(others | turn.tokens | turn.cache)
        if hasattr(self, "kept"):
            result.kept = torch.cat([self.kept, turn.added.to(self.kept.device)], 1)
        features = self.data.get(FEATURES, self._cached_features)
        if turn.cache:
            result._cache_length = _chat.length_of(*turn.cache.values())
            result._cached_features = features
        elif features is not None:
            result[FEATURES] = features
        return result
