"""Find the parts of a vision-language model that we call, inside whatever wraps that model."""

from collections.abc import Iterator
from typing import Any

from torch import nn


def core_of(model: nn.Module) -> Any:
    """Return the part below the language head, wherever an adapter or a compiler has put it."""
    cores = [part for part in _outside_layers(model) if hasattr(type(part), "get_image_features")]
    if not cores:
        import transformers

        raise RuntimeError(
            f"{type(model).__name__} in transformers {transformers.__version__} has no "
            "get_image_features, as it has in 5.17 to 5.27"
        )
    return cores[-1]


def generator_of(model: nn.Module) -> Any:
    """Return the model whose `generate` does the work, inside any adapter or compiler's wrapper."""
    from transformers import GenerationMixin

    return next((x for x in _outside_layers(model) if isinstance(x, GenerationMixin)), model)


def _outside_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield what `modules()` does, less the thousand or so in a real model's lists of layers."""
    yield module
    if not isinstance(module, nn.ModuleList):
        for child in module.children():
            yield from _outside_layers(child)
