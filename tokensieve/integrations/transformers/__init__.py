"""Visual token pruning for transformers' SmolVLM2, Qwen2-VL, Qwen2.5-VL and Qwen3-VL.

Nothing is patched: the prompt is shortened before the model sees it.
"""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import nn

from tokensieve._ops import Backend
from tokensieve.integrations.transformers import _families, _methods
from tokensieve.integrations.transformers._prompts import PrunedInputs

__all__ = ["PrunedInputs", "prune_inputs"]


@torch.no_grad()
def prune_inputs(
    model: nn.Module,
    inputs: Mapping[str, Any],
    *,
    method: Literal["vidcom2", "cdpruner"],
    q: float,
    backend: Backend = "auto",
    **options: Any,
) -> PrunedInputs:
    """Run the vision encoder, and drop the fraction `q` of each image's and video's tokens.

    The rest keep their positions, so the model answers as if the dropped ones were hidden by the
    attention mask. Neither `model` nor `inputs` is changed.

    Args:
        model: One that can `generate`, as `AutoModelForImageTextToText` loads it.
        inputs: The processor's output, as tensors, with any padding. To prune the same media
            again, `mm_encoder_outputs` may stand in for the pixels.
        method: VidCom2 works on each video, and takes an image's tiles as frames. CDPruner works
            on each image or frame, and weighs it against the text of its own prompt.
        q: The fraction to prune, in [0, 1).
        options: For CDPruner: `relevance_weight`, `weighting`, `negate` and `split`.

    Returns:
        Keyword arguments for `model.generate`, padded on the left.

    Example:
        >>> pruned = prune_inputs(model, inputs, method="vidcom2", q=0.75)  # doctest: +SKIP
        >>> answer = model.generate(**pruned)[:, pruned["input_ids"].shape[1] :]  # doctest: +SKIP
    """
    choose = _methods.chooser(method, q, backend, options)
    prompts = _families.encode(model, inputs)
    return prompts.keep(prompts.select(choose))
