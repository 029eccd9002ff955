"""Visual token pruning for the vision-language models of transformers.

`enable_pruning` makes a model's `generate` prune by itself. `prune_inputs` does the same work for
one request, and `draw_mask` shows what it kept.

`_options` checks the keywords. A request then travels through `_families`, `_encoder`, `_methods`,
`_result` and `_generation`, in that order.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import nn

from tokensieve._ops import Backend
from tokensieve.integrations.transformers._encoder.patch_cache import PatchCache
from tokensieve.integrations.transformers._generation.switch import (
    disable_pruning,
    enable_pruning,
    serve,
)
from tokensieve.integrations.transformers._options import Settings
from tokensieve.integrations.transformers._result.drawing import draw_mask
from tokensieve.integrations.transformers._result.pruned_inputs import PrunedInputs

__all__ = [
    "PatchCache",
    "PrunedInputs",
    "disable_pruning",
    "draw_mask",
    "enable_pruning",
    "prune_inputs",
]

_Name = Literal["vidcom2", "cdpruner", "evs", "divprune", "pixelprune", "random", "uniform"]


@torch.no_grad()
def prune_inputs(
    model: nn.Module,
    inputs: Mapping[str, Any],
    *,
    method: _Name | Callable[..., Any] | None = None,
    q: float | None = None,
    keep: int | None = None,
    backend: Backend = "auto",
    **options: Any,
) -> PrunedInputs:
    """Run the vision encoder, drop a part of the visual tokens, and return inputs for `generate`.

    By default the kept tokens keep their positions, so the model answers as if the dropped ones
    were hidden by the attention mask. `inputs` is not changed, and the model's other calls work as
    before.

    Args:
        model: A model that can `generate`, as `AutoModelForImageTextToText` loads it.
        inputs: The processor's output, as tensors, with any padding. To prune the same media
            again, `mm_encoder_outputs` may stand in for the pixels.
        method: How the tokens are chosen. With None, all of them stay.
            `"vidcom2"` works on each video, and takes an image's tiles as frames.
            `"cdpruner"` and `"divprune"` work on each image or frame, and CDPruner also weighs the
            tokens against the question. `"evs"` works on each video, and leaves images whole.
            `"pixelprune"` drops the flat parts of each image before the vision encoder, and takes
            no `q` or `keep`. `"random"` and `"uniform"` are baselines.
            A callable takes the `[T, P, D]` tokens of one image or video. It returns a `[T, P]`
            bool mask or distinct indices, alone or in a pair with new features. It can also ask
            for `keep`, `text`, `is_video`, `grid`, `index` and `backend` by its parameters' names.
        q: The fraction of the tokens to prune, in [0, 1).
        keep: In place of `q`, the number of tokens to keep of each image or video. One that has
            fewer stays whole.
        backend: The implementation of the ops: `"auto"`, `"triton"` or `"reference"`.

    Keyword Args:
        reuse: A threshold, such as 0.08, that turns on patch reuse. The vision encoder then
            computes a patch if its pixel values changed by more than this since the frame before,
            or since the prompt's last image of that size, or once a change elsewhere has reached
            it through attention.
        reuse_tolerance: How far a reused patch's attention output may move, relative to its norm,
            before the patch is computed after all. The default is 0.4. Above that, the model may
            answer from an earlier frame.
        patch_cache: A `PatchCache`, with which reuse goes on from earlier calls. It turns on reuse.
        merge: A share in [0, 1), such as 0.875, that turns on patch merging. The vision encoder
            then joins a picture's most alike patches before each block, until that share is gone.
            It merges less of a frame or tile that has much print. With `reuse` too, each video,
            or series of images of one size, takes whichever should compute less. With a
            `patch_cache`, nothing merges.
        keep_last: Whether the last token of each frame or tile always stays. It counts towards the
            budget.
        positions: `"kept"` leaves each token its position, and `"compact"` numbers the kept tokens
            anew. The second is refused for models whose positions have three axes.
        question: The token ids that stand for the text, for CDPruner or a callable. Give one
            sequence for all the prompts, or one for each.
        use_cache: A setting that the result passes on to `generate`.
        seed: The seed of `"random"`. The default is 0.
        threshold: For `"pixelprune"`, the largest difference in pixel values that counts as none.
            The default is 0.
        relevance_weight, weighting, negate, split, relevance: CDPruner's options. `relevance` has
            one tensor for each image or video.

        A callable gets every keyword from `seed` on, and any that is not listed here.

    Returns:
        Keyword arguments for `model.generate`, padded on the left.

    Example::

        pruned = prune_inputs(model, inputs, method="vidcom2", q=0.75, reuse=0.08)
        answer = model.generate(**pruned)[:, pruned.input_ids.shape[1] :]
    """
    pruned = Settings.checked(method, q, keep, backend=backend, **options).run(model, inputs)
    serve(model)
    return pruned
