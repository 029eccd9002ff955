"""Find the model that an integration is to change, watch it, and stand in for its methods."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

_HOOKS_FLAG = "_output_capturing_hooks_installed"  # transformers sets it, and it changes no result.


def unwrapped(name: str, model: object) -> Any:
    """Return the module itself, or the one inside it if it is a wrapper from `torch.compile`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name} must be a torch module, got {type(model).__name__}")
    return getattr(model, "_orig_mod", model)


def plain_values(model: nn.Module) -> Hashable:
    """Return the numbers, flags and names in a model's modules, such as an adapter's scale."""

    def plain(value: object) -> Hashable:
        if isinstance(value, dict):
            return tuple((name, found) for name, x in value.items() if (found := plain(x)))
        if isinstance(value, list):
            return tuple(map(plain, value))
        return repr(value) if isinstance(value, int | float | str) else None

    return tuple(plain(vars(module) | {_HOOKS_FLAG: None}) for module in model.modules())


class StandIn:
    """An attribute of one model that takes the place of a method, and calls `function(model, ...)`.

    It refers to the model weakly, so `del model` frees the weights at once. A copy of the model
    gets a stand-in that refers to that copy.
    """

    def __init__(self, model: nn.Module, function: Callable[..., Any], replaced: Any) -> None:
        self._model, self.function = weakref.ref(model), function
        self.replaced = replaced
        """The model's own attribute of that name, if it had one besides its class's method."""

    @property
    def model(self) -> Any:
        if (model := self._model()) is None:
            raise ReferenceError("the model was freed: keep it in a variable while you call it")
        return model

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.function(self.model, *arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return StandIn, (self.model, self.function, self.replaced)
