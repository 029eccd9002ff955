"""A vLLM plugin that computes Qwen3-VL's VidCom2 mask with our kernels.

vLLM loads it in each of its processes. It does nothing unless `TOKENSIEVE_VLLM` is 1, or is unset
and `VLLM_PLUGINS` names it.
"""

import importlib
import inspect
import logging
import os
import sys
from typing import Any

from tokensieve import vidcom2

__all__ = ["disable_vidcom2", "enable_vidcom2"]

_HOST = "vllm.model_executor.models.qwen3_vl"
_MASK, _COUNT = "vidcom2_compute_retention_mask", "vidcom2_compute_retained_tokens_count"
_ORIGINAL = "_tokensieve_original_mask"
_PARAMETERS = ["video_embeds", "video_size_thw", "spatial_merge_size", "q"]
# Tokens per frame, frames and q: a plain case, two roundings, and the floor of one token a frame.
_PROBES = ((196, 32, 0.75), (100, 10, 0.9), (7, 5, 0.5), (4, 16, 0.99))


def enable_vidcom2() -> None:
    """Replace the mask function in this process alone. `TOKENSIEVE_VLLM=1` does so in them all."""
    try:
        import vllm
    except ImportError as error:
        raise ImportError(f'the plugin needs vLLM: pip install ".[vllm]" ({error})') from error
    host = importlib.import_module(_HOST)
    if hasattr(host, _ORIGINAL):
        return
    if problem := _mismatch(host):
        raise RuntimeError(
            f"tokensieve knows the VidCom2 of vLLM 0.32 to 0.35, and that of {vllm.__version__} "
            f"{problem}. Set TOKENSIEVE_VLLM=0 to run without the plugin"
        )
    setattr(host, _ORIGINAL, getattr(host, _MASK))
    setattr(host, _MASK, vidcom2.compute_retention_mask)
    # A warning: vLLM may load plugins before it sets up its log, and then drops anything less.
    logging.getLogger("vllm.plugins").warning("tokensieve computes Qwen3-VL's VidCom2 masks")


def disable_vidcom2() -> None:
    """Undo `enable_vidcom2` in this process. Without it, this does nothing."""
    host = sys.modules.get(_HOST)
    if hasattr(host, _ORIGINAL):
        setattr(host, _MASK, vars(host).pop(_ORIGINAL))


def _load() -> None:
    """The entry point."""
    switch = os.environ.get("TOKENSIEVE_VLLM", "")
    if switch not in ("", "0", "1"):
        raise ValueError(f"TOKENSIEVE_VLLM must be 0 or 1, got {switch!r}")
    named = "tokensieve" in os.environ.get("VLLM_PLUGINS", "").split(",")
    if switch == "1" or (named and not switch):
        enable_vidcom2()


def _mismatch(host: Any) -> str | None:
    """vLLM sizes a prompt by its own count before the mask exists, so the two must agree."""
    if not hasattr(host, _MASK) or not hasattr(host, _COUNT):
        return f"is not in {_HOST}"
    if (found := list(inspect.signature(getattr(host, _MASK)).parameters)) != _PARAMETERS:
        return f"takes {found}, not {_PARAMETERS}"
    for probe in _PROBES:
        if getattr(host, _COUNT)(*probe) != vidcom2.compute_retained_tokens_count(*probe):
            return "keeps another number of tokens"
    return None
