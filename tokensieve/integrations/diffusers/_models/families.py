"""A family describes what a step cache must know of a transformer."""

import inspect
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import diffusers
import torch
from torch import Tensor, nn

from tokensieve import _validate
from tokensieve.integrations.diffusers._calls.pipelines import config_of
from tokensieve.step_cache._conditioning import Conditioning, leaves

_NAMES = "blocks", "streams", "returns", "cached", "attention", "varying", "joined", "rows"
_NOISY = re.compile("timestep|sigma|^audio_hidden_states$")
"""Such inputs move with the noise level, as the latents do."""
_ADAPTER_SETTINGS = "scaling", "_active_adapter", "_disable_adapters", "merged_adapters", "scale"
"""PEFT's layers hold the first four, and an IP-Adapter's attention processors hold the last."""


@dataclass(frozen=True)
class Family:
    """Describe a transformer whose `forward` takes the latents first and loops over its blocks.

    Wherever a list of names is expected, you may also give a single name.

    Args:
        blocks: The names of the model's `ModuleList`s of blocks, in the order in which they run.
        streams: The names of a block's first parameters. These are the tensors that it changes and
            returns.
        returns: The order of the streams in a block's result, if it differs from `streams`.
        cached: The streams that the model reads after its blocks. The default is all of them.
        attention: The first block's self-attention modules. Their inputs are TeaCache's signal.
        timestep: The name of the model's parameter that changes from step to step.
        varying: The model's other parameters that are new at every step. These count only when
            they start or stop, whereas a change in any other input makes the step be computed.
            Names that contain "timestep", "sigma" or "controlnet" need not be listed.
        separately: Whether a step is skipped only if each cached stream allows it by itself.
            Otherwise, their distances are pooled, and a small stream such as audio hardly counts.
            If this is set, no module in `attention` may depend on the result of another.
        rows: The names of the model's parameters that hold indices into dimension 1 of the one
            cached stream, if that is a packed sequence like MiniMax-H3's. Each group of rows is
            cached as a stream of its own. The model must not use any other rows after its blocks.
        joined: The order in which the model concatenates the streams along dimension 1 for its
            later blocks, as FLUX.2 does. Such a block takes the result as its first stream, takes
            None for the others, and returns one tensor.
        skip_layers: The name of the model's parameter that lists blocks to leave out, as in Stable
            Diffusion 3. A call that lists any is a guidance branch of its own.
        control_blocks: The names of `ModuleList`s that run before the blocks and make hints for
            them, as Wan VACE's do. Each such block takes the first block's arguments under the same
            names, and returns a hint and its own state. A skipped step skips these blocks too.
        control_layers: The name of the config entry that lists the blocks after which a hint is
            added. If it lists the last block, the control blocks are never skipped.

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
    varying: Sequence[str] = ()
    separately: bool = False
    rows: Sequence[str] = ()
    joined: Sequence[str] = ()
    skip_layers: str = ""
    control_blocks: Sequence[str] = ()
    control_layers: str = ""

    _embeddings: ClassVar[Mapping[str, tuple[str, int]]] = {}
    """The signals that come from before the blocks. Each is a submodule and one of its outputs."""
    _takes_streams_alone: ClassVar[bool] = False
    """Whether a block also runs with all streams but one as None."""

    def __post_init__(self) -> None:
        for field in (*_NAMES, "control_blocks"):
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
        if self.joined and sorted(self.joined) != sorted(self.streams):
            raise ValueError(f"joined must be an order of {self.streams}, got {self.joined}")
        if self.rows and len(self.cached) != 1:
            raise ValueError(f"rows is for one cached stream, got {self.cached}")
        _validate.flag("separately", self.separately)

    def _references(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        """Return a `[batch or 1, tokens]` mask of the first streams' given tokens, with no sync."""
        time = inputs.get(self.timestep)  # Where each token has a timestep, a given one has 0.
        return [time == 0] if isinstance(time, Tensor) and time.ndim == 2 else []


class _Flux(Family):
    def _references(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        return [torch.atleast_2d(inputs["img_ids"][..., 0] != 0)]


class _QwenImage(Family):
    def _references(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        """The first image is generated. The layered model generates all but the last."""
        shapes = inputs["img_shapes"][0]
        if not isinstance(shapes, list) or len(shapes) == 1:
            return []
        sizes = list(map(math.prod, shapes))
        own = sizes[0] if inputs.get("additional_t_cond") is None else sum(sizes[:-1])
        return [torch.arange(sum(sizes), device=inputs["timestep"].device)[None] >= own]


class _MiniMaxH3(Family):
    def _references(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        """The references come first in each group of rows, and have a time of their own."""
        levels = inputs["timestep_indices"]
        times = [levels[inputs[name].to(levels.device)] for name in self.rows]
        return [(x != x[-1:])[None] for x in times if len(x)]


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
_TEXT_FIRST: dict[str, Any] = {**_JOINT, "returns": (_TEXT, _IMAGE)}

FAMILIES = {
    "WanTransformer3DModel": _Wan("blocks"),
    "WanVACETransformer3DModel": _Wan(
        "blocks", control_blocks="vace_blocks", control_layers="vace_layers"
    ),
    "FluxTransformer2DModel": _Flux(_DOUBLE_THEN_SINGLE, **_TEXT_FIRST),
    "Flux2Transformer2DModel": _Flux(_DOUBLE_THEN_SINGLE, joined=(_TEXT, _IMAGE), **_TEXT_FIRST),
    "SD3Transformer2DModel": Family("transformer_blocks", skip_layers="skip_layers", **_TEXT_FIRST),
    "QwenImageTransformer2DModel": _QwenImage("transformer_blocks", **_TEXT_FIRST),
    "ZImageTransformer2DModel": Family("layers", streams="x", attention="attention", timestep="t"),
    "HunyuanVideoTransformer3DModel": Family(_DOUBLE_THEN_SINGLE, **_JOINT),
    "HunyuanVideo15Transformer3DModel": Family("transformer_blocks", **_JOINT),
    "LTXVideoTransformer3DModel": Family("transformer_blocks", attention="attn1"),
    "LTX2VideoTransformer3DModel": Family(
        "transformer_blocks",
        streams=("hidden_states", "audio_hidden_states"),
        attention=("attn1", "audio_attn1"),
        separately=True,
    ),
    "MiniMaxH3Transformer3DModel": _MiniMaxH3(
        "transformer_blocks",
        attention="attn",
        rows=("video_indices", "audio_indices"),
        separately=True,
    ),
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
    """Return `given`, or else the built-in family, after checking it against the model."""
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


def left_out(family: Family, inputs: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the indices of the blocks that a call of the model with these arguments leaves out."""
    layers = inputs.get(family.skip_layers)
    return () if layers is None else tuple(sorted(map(int, layers)))


def running_blocks(model: nn.Module, family: Family, inputs: Mapping[str, Any]) -> list[int]:
    return sorted(set(range(len(blocks_of(model, family)))) - set(left_out(family, inputs)))


def conditioning_of(
    model: nn.Module, family: Family, inputs: Mapping[str, Any], syncs: bool
) -> Conditioning:
    """Return what a residual depends on, given the inputs of a call other than its latents."""
    kept = {k: x for k, x in inputs.items() if k != family.timestep and not _NOISY.search(k)}
    has_ip_adapter = any("ip_adapter" in str(path) for path, _ in leaves(kept))
    if has_ip_adapter or getattr(model, "peft_config", None):  # The walk takes milliseconds.
        settings = [vars(x).get(name) for x in model.modules() for name in _ADAPTER_SETTINGS]
        # diffusers scales a LoRA before each call and unscales it after, which may round.
        values = (x for _, x in leaves([each for each in settings if each is not None]))
        kept["adapters"] = [f"{x:.9g}" if isinstance(x, float) else x for x in values]
    return Conditioning(kept, [k for k in kept if "controlnet" in k or k in family.varying], syncs)


def parameters(module: nn.Module) -> list[str]:
    """Return the names of the parameters of the module's `forward`."""
    return list(inspect.signature(type(_innermost(module)).forward).parameters)[1:]


def _mismatch(model: nn.Module, family: Family) -> str | None:
    for name in (*family.blocks, *family.control_blocks):
        if not isinstance(model._modules.get(name), nn.ModuleList):
            return f"it has no ModuleList named {name!r}"
    if not (blocks := blocks_of(model, family)):
        return "it has no blocks"
    for name in (
        family.timestep,
        *family.varying,
        *family.rows,
        *filter(None, [family.skip_layers]),
    ):
        if name not in parameters(model):
            return f"its forward has no parameter {name!r}"
    if family.control_blocks and config_of(model, family.control_layers) is None:
        return f"its config has no entry {family.control_layers!r} for control_layers"
    for block in {type(block): block for block in blocks}.values():
        found = tuple(parameters(block))
        if found[: len(family.streams)] != family.streams:
            return f"expected blocks that take {family.streams} first, got {found}"
    for path in family.attention:
        try:
            blocks[0].get_submodule(path)
        except AttributeError:
            return f"its first block has no submodule {path!r}"
    return None


def _innermost(block: nn.Module) -> nn.Module:
    """Return the block inside any wrapper of `torch.compile`, FSDP or checkpointing."""
    for name in ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"):
        if (inner := block._modules.get(name)) is not None:
            return _innermost(inner)
    return block
