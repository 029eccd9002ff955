"""Shallow copies of modules, which one call can alter without touching the user's model."""

import copy
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from tokensieve.integrations._modules import unwrapped


def twin(module: nn.Module) -> Any:
    """Return a copy that shares the module's weights and submodules, but not its attributes."""
    module = unwrapped("module", module)
    result = copy.copy(module)
    for name, value in vars(result).items():
        if isinstance(value, dict | set):  # These hold the submodules and the hooks.
            vars(result)[name] = copy.copy(value)
        # To offload or dispatch a module, accelerate gives it methods that are bound to it.
        elif isinstance(value, MethodType) and value.__self__ is module:
            vars(result)[name] = MethodType(value.__func__, result)
        elif isinstance(value, partial) and value.args and value.args[0] is module:
            vars(result)[name] = partial(value.func, result, *value.args[1:], **value.keywords)
    return result


def twin_inside(parent: nn.Module, path: str) -> Any:
    """Replace each module along a dotted path by its twin, and return the last of them.

    The parent is changed, so it must be a twin itself.
    """
    for name in path.split("."):
        child = twin(getattr(parent, name))
        setattr(parent, name, child)
        parent = child
    return parent
