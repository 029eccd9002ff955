"""Decode speech in OmniVoice with one fused unmask step for the whole batch.

OmniVoice's own loop scores and reveals tokens for one request at a time, in many small PyTorch ops.
`enable_fused_step` replaces that loop in one model with a loop around `tokensieve.unmask.step`.
It is in `_loop`, and `_graphs` captures it. The parity checks run both without OmniVoice.
"""

import dataclasses
import importlib.metadata
import inspect
import weakref
from functools import partial
from typing import Any

from torch import Tensor, nn

from tokensieve import _validate, unmask
from tokensieve._ops import Backend
from tokensieve.integrations._modules import StandIn, unwrapped
from tokensieve.integrations.omnivoice import _loop
from tokensieve.integrations.omnivoice._graphs import Graphs, require_capturable

__all__ = ["disable_fused_step", "enable_fused_step"]

_LOOP, _PREDICT = "_generate_iterative", "_predict_tokens_with_scoring"
_PARAMETERS = {
    _LOOP: "self task gen_config",
    _PREDICT: "self c_logits u_logits gen_config",
    "_prepare_inference_inputs": (
        "self text num_target_tokens ref_text ref_audio_tokens lang instruct denoise"
    ),
}
_SETTINGS = {
    "class_temperature", "denoise", "guidance_scale", "layer_penalty_factor", "num_step",
    "position_temperature", "t_shift",
}  # fmt: skip


def enable_fused_step(
    model: nn.Module, *, backend: Backend = "auto", cuda_graph: bool = False
) -> None:
    """Make this model decode through `unmask.step`. Other instances are left alone.

    With both temperatures at 0, the model gives OmniVoice's own tokens, except where two scores tie
    or nearly tie. Above 0, it samples from the same distribution but draws different noise, which
    `torch.manual_seed` makes repeatable.

    Args:
        model: An `OmniVoice` model.
        backend: The backend of `unmask.step`.
        cuda_graph: Whether to capture the forward pass and the step in a CUDA graph, and replay it
            at every step. Each batch size and length, rounded up, has a graph of its own. The whole
            model must be on one GPU, and use `sdpa` attention.

    Example:
        >>> enable_fused_step(model)  # doctest: +SKIP
        >>> audio = model.generate(text=["Hello.", "How are you?"])  # doctest: +SKIP
    """
    from omnivoice import OmniVoice

    model = unwrapped("model", model)
    if not isinstance(model, OmniVoice):
        raise TypeError(f"model must be an OmniVoice, got {type(model).__name__}")
    _validate.backend_name(backend)
    _require_known_loop(type(model))
    _require_no_override(model, OmniVoice.__module__)
    graphs = Graphs() if _validate.flag("cuda_graph", cuda_graph) else None
    if graphs is not None:
        _require_padding_is_hidden(model)
        require_capturable(model)
    disable_fused_step(model)
    vars(model)[_LOOP] = StandIn(model, partial(_decode, backend, graphs), vars(model).get(_LOOP))


def disable_fused_step(model: nn.Module) -> None:
    """Undo `enable_fused_step`. This does nothing to a model that does not have the fused step."""
    attributes = vars(unwrapped("model", model))
    if isinstance(attributes.get(_LOOP), StandIn):
        replaced = attributes.pop(_LOOP).replaced
        if replaced is not None:
            attributes[_LOOP] = replaced


def _require_known_loop(kind: Any) -> None:
    """Our loop stands in for two methods, so whatever else they do would be lost in silence."""
    from omnivoice import OmniVoiceGenerationConfig

    unknown = f"the decoding loop of OmniVoice {importlib.metadata.version('omnivoice')}"
    for name, expected in _PARAMETERS.items():
        method = getattr(kind, name, None)
        if method is None or list(inspect.signature(method).parameters) != expected.split():
            raise RuntimeError(f"{unknown} is not that of 0.2.1: {name} differs")
    for name in (_LOOP, _PREDICT):
        used = inspect.unwrap(getattr(kind, name)).__code__.co_names
        for setting in dataclasses.fields(OmniVoiceGenerationConfig):
            if setting.name in used and setting.name not in _SETTINGS:
                raise RuntimeError(f"{unknown} is not that of 0.2.1: it reads {setting.name}")


def _require_no_override(model: nn.Module, home: str) -> None:
    """Refuse a subclass or a patch that we would bypass. An instance's own loop is set aside."""
    kind = type(model)
    for name, method in ((_LOOP, getattr(kind, _LOOP)), (_PREDICT, getattr(model, _PREDICT))):
        if getattr(method, "__globals__", {}).get("__name__") != home:
            raise TypeError(
                f"this {kind.__name__} overrides {name}, which the fused step would bypass"
            )


def _require_padding_is_hidden(model: Any) -> None:
    """Other attention functions add OmniVoice's boolean mask to the scores, or sync to read it."""
    attention = model.llm.config._attn_implementation
    if attention != "sdpa":
        raise ValueError(f"cuda_graph=True needs attn_implementation='sdpa', got {attention!r}")


def _decode(
    backend: Backend, graphs: Graphs | None, model: Any, task: Any, gen_config: Any
) -> list[Tensor]:
    config, lengths = gen_config, task.target_lens
    codebooks, mask_id = model.config.num_audio_codebook, model.config.audio_mask_id
    schedules = [
        unmask.build_reveal_schedule(length, codebooks, config.num_step, config.t_shift)
        for length in lengths
    ]
    requests = task.texts, lengths, task.ref_texts, task.ref_audio_tokens, task.langs
    prompts = [
        model._prepare_inference_inputs(*request, config.denoise)
        for request in zip(*requests, task.instructs, strict=True)
    ]
    settings = _loop.Settings(
        mask_id=mask_id,
        guidance_scale=config.guidance_scale,
        class_temperature=max(config.class_temperature, 0),
        layer_penalty_factor=config.layer_penalty_factor,
        position_temperature=max(config.position_temperature, 0),
        backend=backend,
    )
    if graphs is not None:
        _require_padding_is_hidden(model)
    # A graph keeps its work, which must not keep the model alive.
    return _loop.decode(weakref.proxy(model), prompts, lengths, schedules, settings, graphs)
