"""Which models can be pruned, and on which versions of transformers."""

import inspect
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
from tokensieve.integrations.transformers._families.base import PromptFormat

_SUPPORTED = (
    "SmolVLM2, Idefics3, Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Qwen3.5, LLaVA-1.5, LLaVA-NeXT, "
    "LLaVA-NeXT-Video, LLaVA-OneVision, InternVL, Gemma 3 or GLM-4V"
)
# The keys are the configs' `model_type`.
_FAMILIES: dict[str, type[PromptFormat]] = {
    "smolvlm": smolvlm.SmolVLM,
    "idefics3": smolvlm.SmolVLM,
    "qwen2_vl": qwen.Qwen,
    "qwen2_5_vl": qwen.Windowed,
    "qwen3_vl": qwen.Deepstack,
    "qwen3_vl_moe": qwen.Deepstack,
    "qwen3_5": qwen.Timestamped,
    "qwen3_5_moe": qwen.Timestamped,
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


def family_of(model: Any) -> type[PromptFormat]:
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


def require_version(model_type: str) -> None:
    import transformers

    needed, found = _FAMILIES[model_type].oldest, transformers.__version__
    if _version() < needed:
        raise RuntimeError(
            f"pruning {model_type} needs transformers {needed[0]}.{needed[1]} or later, got {found}"
        )


def takes_features(core: Any, family: type[PromptFormat]) -> bool:
    parameters = inspect.signature(type(core).forward).parameters
    return _version() >= family.takes_features_from and "mm_encoder_outputs" in parameters


def takes_later_media(model: Any) -> bool:
    return _version() >= family_of(model).later_media_from


def _version() -> tuple[int, ...]:
    import transformers

    return tuple(map(int, transformers.__version__.split(".")[:2]))
