"""Which tokens of each image or video a method keeps."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokensieve import _validate, evs, vidcom2
from tokensieve._ops import Backend
from tokensieve.integrations.transformers import _cdpruner
from tokensieve.integrations.transformers._budget import Budget
from tokensieve.integrations.transformers._prompts import Chooser, Item

OPTIONS = {
    "vidcom2": (),
    "cdpruner": ("relevance_weight", "weighting", "negate", "split", "relevance"),
    "evs": (),
}


def chooser(
    method: str | Callable[..., Tensor],
    q: float | None,
    keep: int | None,
    backend: Backend,
    options: dict[str, Any],
) -> Chooser:
    """It refuses bad arguments now, before the vision encoder has run."""
    _validate.backend_name(backend)
    if callable(method):
        return each(_own(method, q, keep, options))
    if not isinstance(method, str) or method not in OPTIONS:
        names = ", ".join(map(repr, OPTIONS))
        raise ValueError(f"method must be {names} or a callable, got {method!r}")
    budget = Budget.checked(q, keep)
    if unknown := [name for name in options if name not in OPTIONS[method]]:
        allowed = ", ".join(OPTIONS[method]) or "none"
        raise TypeError(f"{method} has no option {unknown[0]!r}. Its options: {allowed}")
    if method == "cdpruner":
        return _cdpruner.chooser(budget, backend, **options)

    def by_vidcom2(item: Item) -> Tensor:
        count = budget.exact(item, len(item.places), "VidCom2 keeps a token of each frame or tile")
        return vidcom2.select(item.tokens, budget.q, keep=count, backend=backend).mask

    def by_evs(item: Item) -> Tensor:
        if not item.is_video or len(item.places) == 1:
            return torch.ones_like(item.places, dtype=torch.bool)
        count = budget.exact(item, item.places.shape[1], "EVS keeps all of the first frame")
        return evs.select(item.tokens, budget.q, keep=count, backend=backend).mask

    return each(by_vidcom2 if method == "vidcom2" else by_evs)


def each(choose: Callable[[Item], Tensor]) -> Chooser:
    return lambda items: list(map(choose, items))


def _own(
    method: Callable[..., Tensor], q: float | None, keep: int | None, options: dict[str, Any]
) -> Callable[[Item], Tensor]:
    signature = inspect.signature(method.forward if isinstance(method, torch.nn.Module) else method)
    budget = None if q is None and keep is None else Budget.checked(q, keep)
    wanted = [x for x in ("text", "is_video") if x in signature.parameters and x not in options]
    try:
        signature.bind(None, **dict.fromkeys([*wanted, *options, *(["keep"] if budget else [])]))
    except TypeError as error:
        raise TypeError(
            f"method must take the tokens and any options, and `keep` exactly when q or keep is "
            f"given: {error}"
        ) from None

    def choose(item: Item) -> Tensor:
        facts = {name: getattr(item, name) for name in wanted}
        if budget:
            facts["keep"] = budget.count(item.places.numel())
        mask = method(item.tokens, **facts, **options)
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
            raise TypeError(f"method must return a bool tensor, true where kept, got {found}")
        if mask.shape not in (item.places.shape, (item.places.numel(),)):
            raise ValueError(
                f"method must return a mask of shape {list(item.places.shape)} or its flat form, "
                f"got {list(mask.shape)}"
            )
        return mask.reshape(item.places.shape)

    return choose
