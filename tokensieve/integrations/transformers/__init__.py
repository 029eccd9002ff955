"""Visual token pruning for transformers' vision-language models.

Nothing is patched: the prompt is shortened before the model sees it.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tokensieve._ops import Backend
from tokensieve.integrations.transformers import _encoding, _methods
from tokensieve.integrations.transformers._inputs import PrunedInputs

__all__ = ["PrunedInputs", "prune_inputs"]


@torch.no_grad()
def prune_inputs(
    model: nn.Module,
    inputs: Mapping[str, Any],
    *,
    method: Literal["vidcom2", "cdpruner", "evs"] | Callable[..., Tensor],
    q: float | None = None,
    keep: int | None = None,
    backend: Backend = "auto",
    **options: Any,
) -> PrunedInputs:
    """Run the vision encoder, and drop a part of each image's and video's tokens.

    The rest keep their positions, so the model answers as if the dropped ones were hidden by the
    attention mask. Neither `model` nor `inputs` is changed.

    Args:
        model: One that can `generate`, as `AutoModelForImageTextToText` loads it.
        inputs: The processor's output, as tensors, with any padding. To prune the same media
            again, `mm_encoder_outputs` may stand in for the pixels.
        method: VidCom2 works on each video, and takes an image's tiles as frames. CDPruner works
            on each image or frame, and weighs it against the text of its own prompt. EVS works on
            each video, and leaves images whole. A callable takes the `[T, P, D]` tokens of one
            image or video, and returns the `[T, P]` bool mask of those to keep. It also gets
            `keep`, `text` and `is_video`, if it has parameters of those names.
        q: The fraction to prune, in [0, 1).
        keep: In place of `q`, the tokens to keep of each image or video. A smaller one stays whole.
        options: For CDPruner: `relevance_weight`, `weighting`, `negate`, `split`, and `relevance`,
            with one tensor for each image or video. A callable gets them as they are.

    Returns:
        Keyword arguments for `model.generate`, padded on the left.

    Example:
        >>> pruned = prune_inputs(model, inputs, method="vidcom2", q=0.75)  # doctest: +SKIP
        >>> answer = model.generate(**pruned)[:, pruned.input_ids.shape[1] :]  # doctest: +SKIP
    """
    choose = _methods.chooser(method, q, keep, backend, options)
    prompts = _encoding.encode(model, inputs)
    return prompts.keep(prompts.select(choose))
