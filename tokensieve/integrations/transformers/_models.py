"""Which models can be pruned, and on which transformers."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from tokensieve.integrations.transformers._families import (
    gemma,
    glm,
    internvl,
    llava,
    qwen,
    smolvlm,
)
from tokensieve.integrations.transformers._families.base import Family

_SUPPORTED = (
    "SmolVLM2, Idefics3, Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Qwen3.5, LLaVA-1.5, LLaVA-NeXT, "
    "LLaVA-NeXT-Video, LLaVA-OneVision, InternVL, Gemma 3 or GLM-4V"
)
# By `model_type`.
_FAMILIES: dict[str, type[Family]] = {
    "smolvlm": smolvlm.SmolVLM,
    "idefics3": smolvlm.SmolVLM,
    "qwen2_vl": qwen.Qwen,
    "qwen2_5_vl": qwen.Qwen,
    "qwen3_vl": qwen.Deepstack,
    "qwen3_vl_moe": qwen.Deepstack,
    "qwen3_5": qwen.Qwen,
    "qwen3_5_moe": qwen.Qwen,
    "llava": llava.Llava,
    "llava_next": llava.Next,
    "llava_next_video": llava.NextVideo,
    "llava_onevision": llava.OneVision,
    "internvl": internvl.InternVL,
    "gemma3": gemma.Gemma,
    "glm4v": glm.Glm,
    "glm4v_moe": glm.Glm,
}
_CROSS_ATTENDING = ("idefics", "mllama")


def family_of(model: Any) -> type[Family]:
    kind = getattr(getattr(model, "config", None), "model_type", None)
    if kind in _CROSS_ATTENDING:
        raise TypeError(
            f"{kind} cannot be pruned: it reads images through cross-attention, so its prompt has "
            "no patches to drop"
        )
    if not isinstance(model, nn.Module) or kind not in _FAMILIES or not hasattr(model, "generate"):
        raise TypeError(
            f"model must be a {_SUPPORTED} model, as AutoModelForImageTextToText loads it, "
            f"got {type(model).__name__}"
        )
    require_version(kind)
    return _FAMILIES[kind]


def core_of(model: nn.Module) -> Any:
    """The part below the language head, wherever an adapter or `torch.compile` has put it."""
    cores = [part for part in _outside_layers(model) if hasattr(type(part), "get_image_features")]
    if not cores:
        import transformers

        raise RuntimeError(
            f"{type(model).__name__} in transformers {transformers.__version__} has no "
            "get_image_features, as it has in 5.17 to 5.27"
        )
    return cores[-1]


def require_version(model_type: str) -> None:
    import transformers

    needed, found = _FAMILIES[model_type].oldest, transformers.__version__
    if _version() < needed:
        raise RuntimeError(
            f"pruning {model_type} needs transformers {needed[0]}.{needed[1]} or later, got {found}"
        )


def takes_features(core: Any, family: type[Family]) -> bool:
    parameters = inspect.signature(type(core).forward).parameters
    return _version() >= family.takes_features_from and "mm_encoder_outputs" in parameters


def _outside_layers(module: nn.Module) -> Iterator[nn.Module]:
    """`modules()`, less the thousand or so in a real model's lists of layers."""
    yield module
    if not isinstance(module, nn.ModuleList):
        for child in module.children():
            yield from _outside_layers(child)


def _version() -> tuple[int, ...]:
    import transformers

    return tuple(map(int, transformers.__version__.split(".")[:2]))
