"""Call a pruning method that the user wrote, and check what it returns."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokensieve.integrations.transformers._methods.base import Method, Task
from tokensieve.integrations.transformers._methods.item import Choice, Item
from tokensieve.integrations.transformers._transfers import to_device, to_host

_FACTS = ("text", "is_video", "grid", "index", "backend")
_INDEX_DTYPES = (torch.int64, torch.int32)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    is_module = isinstance(function, torch.nn.Module)
    return inspect.signature(function.forward if is_module else function)  # type: ignore[attr-defined]


@dataclass
class Own(Method):
    function: Callable[..., Any]
    options: Mapping[str, Any]
    has_budget: bool

    def __post_init__(self) -> None:
        signature = _signature(self.function)
        named = list(signature.parameters)[1:]  # The first takes the tokens.
        self.wanted = [name for name in _FACTS if name in named and name not in self.options]
        try:
            keywords = [*self.wanted, *self.options, *(["keep"] if self.has_budget else [])]
            signature.bind(None, **dict.fromkeys(keywords))
        except TypeError as error:
            raise TypeError(
                "method must take the tokens and any options, and `keep` exactly when q or keep is "
                f"given: {error}"
            ) from None

    def reads_text(self) -> bool:
        return "text" in self.wanted

    def choose(self, tasks: Sequence[Task]) -> list[Choice]:
        counts = [budget.count(item.places.numel()) for item, budget in tasks]
        return self.run([item for item, _ in tasks], counts)

    def run(self, items: Sequence[Item], counts: Sequence[int | None]) -> list[Choice]:
        """Call the method for each item, and then wait for the device once to check them all."""
        results = list(map(self._call, items, counts))
        picks = to_host([picked for picked, _ in results])
        return list(map(_choice, items, counts, picks, (features for _, features in results)))

    def _call(self, item: Item, count: int | None) -> tuple[Tensor, Any]:
        # A copy keeps the encoder's output safe. Outside inference mode, it also counts writes.
        with torch.inference_mode(False):
            tokens, text = item.tokens.detach().clone(), item.text.detach().clone()
        values = text, item.is_video, item.grid, item.number, self.backend
        facts = dict(zip(_FACTS, values, strict=True))
        given = {name: facts[name] for name in self.wanted}
        given |= {} if count is None else {"keep": count}
        writes = tokens._version, text._version
        result = self.function(tokens, **given, **self.options)
        if (tokens._version, text._version) != writes:
            raise ValueError(
                "method must not write to its tokens or its text. To change the features, return "
                "them in a pair with the mask or the indices"
            )
        picked, features = (
            result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        )
        if not isinstance(picked, Tensor) or picked.dtype not in (torch.bool, *_INDEX_DTYPES):
            found = picked.dtype if isinstance(picked, Tensor) else type(picked).__name__
            raise TypeError(
                "method must return a bool tensor that is true where a token is kept, or a tensor "
                f"of indices, alone or in a pair with new features, got {found}"
            )
        return picked, features


def _choice(item: Item, count: int | None, picked: Tensor, features: Any) -> Choice:
    indices = (
        _from_mask(item, picked) if picked.dtype == torch.bool else _from_indices(item, picked)
    )
    if count is not None and len(indices) > count:
        warnings.warn(
            f"method kept {len(indices):,} tokens of an image or video of prompt {item.row}, which "
            f"is over its budget of {count:,}",
            stacklevel=2,
        )
    return Choice(item.mask_of(indices), _all_features(item, indices, features))


def _from_mask(item: Item, mask: Tensor) -> Tensor:
    if mask.shape not in (item.places.shape, (item.places.numel(),)):
        raise ValueError(
            f"method must return a mask of shape {list(item.places.shape)} or its flat form, "
            f"got {list(mask.shape)}"
        )
    return mask.flatten().nonzero()[:, 0]


def _from_indices(item: Item, indices: Tensor) -> Tensor:
    """Return flat indices, from flat ones or from a row of them for each frame."""
    frames, size = item.places.shape
    if indices.ndim != 1 and indices.shape[:-1] != (frames,):
        raise ValueError(
            f"method must return flat indices, or a row of them for each of the {frames} frames or "
            f"tiles, got shape {list(indices.shape)}"
        )
    limit = size if indices.ndim == 2 else frames * size
    if len(outside := indices[(indices < 0) | (indices >= limit)]):
        raise ValueError(
            f"method must return indices from 0 to {limit - 1:,}, got {int(outside[0]):,}"
        )
    if indices.ndim == 2:
        indices = indices + size * torch.arange(frames, device="cpu")[:, None]
    if len(indices.unique()) != indices.numel():
        raise ValueError("method must return distinct indices or a bool mask, got an index twice")
    return indices.flatten().long()


def _all_features(item: Item, indices: Tensor, features: Any) -> Tensor | None:
    """Return `[T, P, D]` features, from those of all the tokens or of only the kept ones."""
    if features is None:
        return None
    tokens = item.tokens
    kept_shape = (len(indices), tokens.shape[2])
    if not isinstance(features, Tensor) or features.shape not in (tokens.shape, kept_shape):
        found = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise ValueError(
            f"method must return features of shape {list(tokens.shape)} for all the tokens, or "
            f"{list(kept_shape)} for the kept ones, got {found}"
        )
    if features.shape == tokens.shape:
        return features.to(tokens)
    rows = tokens.flatten(0, 1).index_copy(
        0, to_device(indices, tokens.device), features.to(tokens)
    )
    return rows.view(tokens.shape)
