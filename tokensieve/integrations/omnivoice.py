"""Decoding for OmniVoice with one fused unmask step for the whole batch."""

import dataclasses
import importlib.metadata
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from tokensieve import _validate, unmask
from tokensieve._ops import Backend
from tokensieve.integrations._modules import unwrapped

try:
    from omnivoice import OmniVoice, OmniVoiceGenerationConfig
except ImportError as error:
    raise ImportError(
        f'the fused step needs OmniVoice: pip install ".[omnivoice]" ({error})'
    ) from error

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


def enable_fused_step(model: nn.Module, *, backend: Backend = "auto") -> None:
    """Make this model decode through `unmask.step`. Other instances are left alone.

    With both temperatures at 0 it gives OmniVoice's own tokens, but for exact and near ties. Above
    0 it samples from the same distribution with noise of its own, which `torch.manual_seed` fixes.

    Example:
        >>> enable_fused_step(model)  # doctest: +SKIP
        >>> audio = model.generate(text=["Hello.", "How are you?"])  # doctest: +SKIP
    """
    model = unwrapped("model", model)
    if not isinstance(model, OmniVoice):
        raise TypeError(f"model must be an OmniVoice, got {type(model).__name__}")
    _validate.backend_name(backend)
    _require_known_loop(type(model))
    _require_no_override(model)
    disable_fused_step(model)
    vars(model)[_LOOP] = _Loop(model, backend, vars(model).get(_LOOP))


def disable_fused_step(model: nn.Module) -> None:
    """Undo `enable_fused_step`. Without it, this does nothing."""
    attributes = vars(unwrapped("model", model))
    if isinstance(attributes.get(_LOOP), _Loop):
        replaced = attributes.pop(_LOOP).replaced
        if replaced is not None:
            attributes[_LOOP] = replaced


def _require_known_loop(kind: Any) -> None:
    """Our loop stands in for two methods, so whatever else they do would be lost in silence."""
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


def _require_no_override(model: nn.Module) -> None:
    """By a subclass or a patch. A loop patched into the instance is set aside instead."""
    kind = type(model)
    for name, method in ((_LOOP, getattr(kind, _LOOP)), (_PREDICT, getattr(model, _PREDICT))):
        if getattr(method, "__globals__", {}).get("__name__") != OmniVoice.__module__:
            raise TypeError(
                f"this {kind.__name__} overrides {name}, which the fused step would bypass"
            )


@dataclasses.dataclass(eq=False, repr=False)
class _Loop:
    """An object and not a closure, so that a copy of the model decodes with its own weights."""

    model: Any
    backend: Backend
    replaced: Any

    def __call__(self, task: Any, gen_config: Any) -> list[Tensor]:
        model, config, lengths = self.model, gen_config, task.target_lens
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
        batch = _Batch(prompts, lengths, mask_id)
        seeds = torch.randint(2**62, (len(lengths),), device=model.device)

        for step, counts in enumerate(torch.tensor(schedules, device=model.device).T):
            logits = model(**batch.inputs).logits.to(model.device)
            unmask.step(
                batch.canvas,
                *logits.chunk(2),
                mask_id=mask_id,
                reveal_counts=counts,
                seeds=seeds,
                step_index=step,
                lengths=batch.lengths,
                c_offsets=batch.offsets,
                guidance_scale=config.guidance_scale,
                class_temperature=max(config.class_temperature, 0),
                layer_penalty_factor=config.layer_penalty_factor,
                position_temperature=max(config.position_temperature, 0),
                backend=self.backend,
            )
            batch.copy_canvas_into_prompts()
        return [row[:, :n].clone() for row, n in zip(batch.canvas, lengths, strict=True)]


class _Batch:
    """The model's 2·B rows: each prompt, which ends with its target, and then each target alone.

    The targets alone are the canvas, so a step has only to copy them to the prompts' ends.
    """

    def __init__(self, prompts: list[dict[str, Tensor]], lengths: list[int], mask_id: int) -> None:
        count, first = len(prompts), prompts[0]["input_ids"]
        sizes = [prompt["input_ids"].shape[-1] for prompt in prompts]
        ids = first.new_full((2 * count, first.shape[1], max(sizes)), mask_id)
        ends = first.new_tensor([*sizes, *lengths])
        place = torch.arange(max(sizes), device=ids.device)
        used = place < ends[:, None]

        is_audio = used.clone()
        for row, (prompt, size) in enumerate(zip(prompts, sizes, strict=True)):
            ids[row, :, :size], is_audio[row, :size] = prompt["input_ids"], prompt["audio_mask"]
        sees = used[:, None, :, None] & used[:, None, None, :]
        sees[count:].diagonal(dim1=2, dim2=3).fill_(True)  # As in OmniVoice's own batch.

        self.inputs = {"input_ids": ids, "audio_mask": is_audio, "attention_mask": sees}
        self.canvas = ids[count:, :, : max(lengths)]
        self.lengths, self.offsets = ends[count:], ends[:count] - ends[count:]
        frame = place - self.offsets[:, None]
        self._prompts, self._is_target = ids[:count], ((frame >= 0) & used[:count])[:, None]
        self._frames = frame.clamp(0, max(lengths) - 1)[:, None].expand_as(self._prompts)

    def copy_canvas_into_prompts(self) -> None:
        targets = self.canvas.gather(2, self._frames)
        torch.where(self._is_target, targets, self._prompts, out=self._prompts)
