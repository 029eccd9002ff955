"""What a step cache must know of a transformer."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import diffusers
from torch import nn


@dataclass(frozen=True)
class Family:
    """Describes a transformer whose `forward` takes the latents first, and loops over its blocks.

    Each list of names may also be one name.

    Args:
        blocks: The model's `ModuleList`s, in the order in which they run.
        streams: A block's first parameters: the tensors that it changes and returns.
        returns: Their order in a block's result, if it is another.
        cached: Those that the model reads after its blocks. By default, all.
        attention: The first block's self-attention modules, whose inputs are TeaCache's signal.
        timestep: The model's parameter that falls from step to step.

    Example:
        >>> mochi = Family(
        ...     "transformer_blocks",
        ...     streams=["hidden_states", "encoder_hidden_states"],
        ...     cached="hidden_states",
        ...     attention="attn1",
        ... )
    """

    blocks: Sequence[str]
    _: KW_ONLY
    streams: Sequence[str] = ("hidden_states",)
    returns: Sequence[str] = ()
    cached: Sequence[str] = ()
    attention: Sequence[str] = ()
    timestep: str = "timestep"

    _embeddings: ClassVar[Mapping[str, tuple[str, int]]] = {}
    """Signals from ahead of the blocks, by name: a submodule and one of its outputs."""
    _takes_streams_alone: ClassVar[bool] = False
    """Whether a block also runs with all streams but one as None."""

    def __post_init__(self) -> None:
        for field in ("blocks", "streams", "returns", "cached", "attention"):
            value = getattr(self, field)
            names = [value] if isinstance(value, str) else value
            if not isinstance(names, list | tuple) or not all(isinstance(x, str) for x in names):
                raise TypeError(f"{field} must be a name or a list of names, got {value!r}")
            if not names and field in ("blocks", "streams"):
                raise ValueError(f"{field} must not be empty")
            default = self.streams if field in ("returns", "cached") else ()
            object.__setattr__(self, field, tuple(names) or default)
        if sorted(self.returns) != sorted(self.streams):
            raise ValueError(f"returns must be an order of {self.streams}, got {self.returns}")
        if not set(self.cached) <= set(self.streams):
            raise ValueError(f"cached must be among {self.streams}, got {self.cached}")


class _Wan(Family):
    _embeddings: ClassVar = {
        "timestep_embedding": ("condition_embedder", 0),
        "timestep_projection": ("condition_embedder", 1),
    }


class _Kandinsky6(Family):
    _takes_streams_alone = True


_IMAGE, _TEXT = "hidden_states", "encoder_hidden_states"
_DOUBLE_THEN_SINGLE = "transformer_blocks", "single_transformer_blocks"
_JOINT: dict[str, Any] = {"streams": (_IMAGE, _TEXT), "cached": _IMAGE, "attention": "attn"}

FAMILIES = {
    "WanTransformer3DModel": _Wan("blocks"),
    "FluxTransformer2DModel": Family(_DOUBLE_THEN_SINGLE, returns=(_TEXT, _IMAGE), **_JOINT),
    "HunyuanVideoTransformer3DModel": Family(_DOUBLE_THEN_SINGLE, **_JOINT),
    "QwenImageTransformer2DModel": Family("transformer_blocks", returns=(_TEXT, _IMAGE), **_JOINT),
    "LTXVideoTransformer3DModel": Family("transformer_blocks", attention="attn1"),
    "Kandinsky5Transformer3DModel": Family(
        "visual_transformer_blocks", streams="visual_embed", attention="self_attention"
    ),
    "Kandinsky6Transformer3DModel": _Kandinsky6(
        "visual_transformer_blocks",
        streams=("vis", "aud"),
        attention=("video_dec_block.self_attention", "audio_dec_block.self_attention"),
    ),
}


def family_of(model: nn.Module, given: Family | None) -> Family:
    """`given`, or else the built-in one. Either is checked against the model."""
    name = type(model).__name__
    if given is not None:
        if not isinstance(given, Family):
            raise TypeError(f"family must be a Family or None, got {type(given).__name__}")
        if fault := _mismatch(model, given):
            raise ValueError(f"family does not describe {name}: {fault}")
        return given
    if (known := built_in_class(model)) is None:
        *most, last = FAMILIES
        raise TypeError(
            f"transformer must be a {', '.join(most)} or a {last}, got {name}. "
            "Describe another model with family=Family(...)"
        )
    if fault := _mismatch(model, FAMILIES[known]):
        raise RuntimeError(
            f"the blocks of {name} in diffusers {diffusers.__version__} are not those of 0.43: "
            f"{fault}"
        )
    return FAMILIES[known]


def built_in_class(model: nn.Module) -> str | None:
    return next((x.__name__ for x in type(model).__mro__ if x.__name__ in FAMILIES), None)


def blocks_of(model: Any, family: Family) -> list[nn.Module]:
    return [block for name in family.blocks for block in model._modules[name]]


def parameters(module: nn.Module) -> list[str]:
    """Those of its `forward`."""
    return list(inspect.signature(type(module).forward).parameters)[1:]


def _mismatch(model: nn.Module, family: Family) -> str | None:
    for name in family.blocks:
        if not isinstance(model._modules.get(name), nn.ModuleList):
            return f"it has no ModuleList named {name!r}"
    if not (blocks := blocks_of(model, family)):
        return "it has no blocks"
    if family.timestep not in parameters(model):
        return f"its forward has no parameter {family.timestep!r}"
    for block in {type(block): block for block in blocks}.values():
        found = tuple(parameters(_innermost(block)))
        if found[: len(family.streams)] != family.streams:
            return f"expected blocks that take {family.streams} first, got {found}"
    for path in family.attention:
        try:
            blocks[0].get_submodule(path)
        except AttributeError:
            return f"its first block has no submodule {path!r}"
    return None


def _innermost(block: nn.Module) -> nn.Module:
    """The block within the wrappers of `torch.compile`, FSDP and activation checkpointing."""
    for name in ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"):
        if (inner := block._modules.get(name)) is not None:
            return _innermost(inner)
    return block
