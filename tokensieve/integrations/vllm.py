"""A vLLM plugin that computes the masks of video pruning, EVS's and VidCom2's, with our kernels.

vLLM loads it in each of its processes. It does nothing unless `TOKENSIEVE_VLLM` is 1, or is unset
and `VLLM_PLUGINS` names it.

It imports none of vLLM's modules. Some of them read settings as they load, which vLLM makes only
after it has loaded its plugins.
"""

import functools
import inspect
import itertools
import logging
import os
import sys
from types import ModuleType
from typing import Any, NamedTuple

import torch

from tokensieve import _ops, evs, vidcom2
from tokensieve.integrations._imports import when_imported

__all__ = ["disable_evs", "disable_vidcom2", "enable_evs", "enable_vidcom2"]


class _Method(NamedTuple):
    title: str
    ours: ModuleType
    prefix: str
    """vLLM's models import the method's two functions under names with this prefix."""
    models: tuple[str, ...]
    """The modules that call its mask function. An older vLLM may lack some."""

    def name(self, function: str) -> str:
        return f"{self.prefix}{function}"


_QWEN3 = "vllm.model_executor.models.qwen3_vl"
_EVS_MODELS = (
    _QWEN3,
    "vllm.model_executor.models.qwen2_5_vl",
    "vllm.model_executor.models.nano_nemotron_vl",
    "vllm.models.nemotron_shortcut.nvidia.vision",
)
_METHODS = {
    "evs": _Method("EVS", evs, "", _EVS_MODELS),
    "vidcom2": _Method("VidCom2", vidcom2, "vidcom2_", (_QWEN3,)),
}
_WORKER = "vllm.v1.worker.gpu_worker"
_MASK, _COUNT = "compute_retention_mask", "compute_retained_tokens_count"
_ORIGINAL = "_tokensieve_original"
_PARAMETERS = ["video_embeds", "video_size_thw", "spatial_merge_size", "q"]
# Tokens per frame, frames and q: a plain case, two roundings, and each method's least count.
_PROBES = ((196, 32, 0.75), (50, 20, 0.9), (7, 5, 0.5), (4, 16, 0.99))
_MOST_WARM_TOKENS = 2**17

_enabled: set[str] = set()
# Warnings: vLLM may load plugins before it sets up its log, and then drops anything less.
_log = logging.getLogger("vllm.plugins").warning


def enable_evs() -> None:
    """Make vLLM compute EVS's mask with our kernels, in this process alone.

    vLLM's workers are usually other processes. Set `TOKENSIEVE_VLLM=1` to reach them all.
    """
    _enable("evs")


def enable_vidcom2() -> None:
    """Make vLLM compute VidCom2's mask with our kernels, in this process alone.

    vLLM's workers are usually other processes. Set `TOKENSIEVE_VLLM=1` to reach them all.
    """
    _enable("vidcom2")


def disable_evs() -> None:
    """Give vLLM its own EVS mask function back in this process, if it was replaced."""
    _disable("evs")


def disable_vidcom2() -> None:
    """Give vLLM its own VidCom2 mask function back in this process, if it was replaced."""
    _disable("vidcom2")


def _load() -> None:
    """Enable both methods if the environment asks for it. vLLM calls this entry point."""
    switch = os.environ.get("TOKENSIEVE_VLLM", "")
    if switch not in ("", "0", "1"):
        raise ValueError(f"TOKENSIEVE_VLLM must be 0 or 1, got {switch!r}")
    named = "tokensieve" in os.environ.get("VLLM_PLUGINS", "").split(",")
    if switch == "1" or (named and not switch):
        for method in _METHODS:
            _enable(method)


def _enable(key: str) -> None:
    try:
        import vllm  # noqa: F401
    except ImportError as error:
        raise ImportError(f"the plugin needs vLLM: pip install vllm ({error})") from error
    _enabled.add(key)
    try:
        for model in _METHODS[key].models:
            when_imported(model, _patch_model)
    except RuntimeError:
        _disable(key)
        raise
    when_imported(_WORKER, _patch_worker)


def _disable(key: str) -> None:
    _enabled.discard(key)
    method = _METHODS[key]
    for model in method.models:
        host = sys.modules.get(model)
        if hasattr(host, method.name(_ORIGINAL)):
            setattr(host, method.name(_MASK), vars(host).pop(method.name(_ORIGINAL)))


def _patch_model(host: ModuleType) -> None:
    model = host.__name__
    for method in (_METHODS[key] for key in sorted(_enabled)):
        if model not in method.models or hasattr(host, method.name(_ORIGINAL)):
            continue
        if problem := _mismatch(host, method):
            raise RuntimeError(
                f"tokensieve knows the {method.title} of vLLM 0.32 to 0.36, and that of "
                f"{sys.modules['vllm'].__version__} {problem}. "
                "Set TOKENSIEVE_VLLM=0 to run without the plugin"
            )
        setattr(host, method.name(_ORIGINAL), getattr(host, method.name(_MASK)))
        setattr(host, method.name(_MASK), getattr(method.ours, _MASK))
        _log("tokensieve computes the %s masks of %s", method.title, model)


def _mismatch(host: ModuleType, method: _Method) -> str | None:
    """vLLM sizes a prompt by its own count before the mask exists, so the two must agree."""
    mask, count = (getattr(host, method.name(function), None) for function in (_MASK, _COUNT))
    if mask is None or count is None:
        return f"is not in {host.__name__}"
    if (found := list(inspect.signature(mask).parameters)) != _PARAMETERS:
        return f"takes {found}, not {_PARAMETERS}"
    if any(count(*probe) != getattr(method.ours, _COUNT)(*probe) for probe in _PROBES):
        return "keeps another number of tokens"
    return None


def _patch_worker(host: Any) -> None:
    """A worker compiles vLLM's own kernels before it serves, and ours follow them."""
    theirs = getattr(host, "kernel_warmup", None)
    if theirs is None:
        _log("tokensieve finds no warm-up in this vLLM, so a request will wait for a compile")
    elif not hasattr(theirs, _ORIGINAL):

        @functools.wraps(theirs)
        def kernel_warmup(worker: Any, *args: Any, **kwargs: Any) -> None:
            theirs(worker, *args, **kwargs)
            _warm_up(worker.model_config, worker.device)

        setattr(kernel_warmup, _ORIGINAL, theirs)
        host.kernel_warmup = kernel_warmup


def _warm_up(model: Any, device: torch.device) -> None:
    """Launch the method that `model`, a vLLM `ModelConfig`, prunes with, in each of its configs."""
    spec = model.multimodal_config and model.multimodal_config.get_video_pruning_spec()
    if not spec or spec[0] not in _enabled or not _ops.uses_triton(device, "auto"):
        return
    # Qwen3-VL's video tokens also carry the features of some inner layers of the encoder.
    layers = getattr(
        getattr(model.hf_config, "vision_config", None), "deepstack_visual_indexes", ()
    )
    width = model.get_hidden_size() * (1 + len(layers))
    # One row stands for the video: Triton compiles a stride of 0 as any other multiple of 16.
    row = torch.ones(width, dtype=model.dtype, device=device)
    # A config changes only at powers of two.
    for frames, per_frame in itertools.product(_powers(1, 512), _powers(16, 4096)):
        if frames * per_frame <= _MOST_WARM_TOKENS:
            _METHODS[spec[0]].ours.select(row.expand(frames, per_frame, width), spec[1])


def _powers(first: int, last: int) -> list[int]:
    return [first << i for i in range((last // first).bit_length())]
