"""The decoding step of text diffusion models, such as LLaDA, LLaDA 2, Dream and SDAR.

A block of L positions starts masked. Each step predicts a token from V classes for every masked
position, and *reveals* the confident predictions by writing them into the block. `step` does both,
for a batch of B rows.
"""

from typing import TYPE_CHECKING, Literal, get_args

import torch
from torch import Tensor

from tokensieve import _ops, _validate
from tokensieve import _unmask_arguments as check
from tokensieve._ops import Backend
from tokensieve.reference import text_diffusion as reference
from tokensieve.reference._settings import is_used
from tokensieve.reference.fast import text_diffusion as fast
from tokensieve.reference.text_diffusion import Step

if TYPE_CHECKING:
    import tokensieve.kernels.text_diffusion as kernels
else:
    kernels = _ops.LazyModule("tokensieve.kernels.text_diffusion")

__all__ = ["Step", "step"]

Score = Literal["probability", "untempered", "margin", "entropy"]
_SCORES = get_args(Score)


@_ops.public(varying="step_index")
def step(
    tokens: Tensor,
    logits: Tensor,
    *,
    mask_id: int,
    seeds: Tensor,
    step_index: int | Tensor,
    reveal_counts: int | Tensor = 1,
    threshold: float | Tensor | None = None,
    temperature: float | Tensor = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    always_cut: bool = False,
    score: Score = "probability",
    u_logits: Tensor | None = None,
    guidance_scale: float | Tensor = 0.0,
    edit_threshold: float | Tensor | None = None,
    editable: Tensor | None = None,
    backend: Backend = "auto",
) -> Step:
    """Predict each masked position, and write the confident predictions into `tokens`.

    The noise depends only on the seed, the step and the position, so a request gives the same
    tokens alone and in any batch. A class whose logit is NaN or at most −65,504 has
    probability 0. A position that has no class left, or has a logit of +inf, predicts the lowest
    class that is not the mask, with a confidence of −inf.

    The temperature, the guidance scale and the two thresholds are each a number, or a `[B]` tensor
    on the tokens' device with an entry for each row. Entries that are out of range are clamped. A
    temperature or a scale of NaN counts as 0, and a threshold of +inf or NaN counts as None.

    Args:
        tokens: The `[B, L]` int64 or int32 block, which is updated in place. Every mask in it can
            be filled, so leave out a prompt that might quote the mask token.
        logits: The `[B, L, V]` logits in float32, float16 or bfloat16, with any strides. Those at
            position i must predict token i, so Dream's have to be shifted by one position first.
        mask_id: The token that marks a masked position. It is never predicted.
        seeds: A seed for each row, as `[B]` int64 or int32 on the tokens' device.
        step_index: The number of this step, as an int or as a `[B]` or 0-d tensor. With a tensor,
            one CUDA graph serves every step.
        reveal_counts: How many of its most confident positions each row reveals at least, or all
            that are masked if there are fewer. It takes the same forms as `step_index`.
        threshold: Every masked position whose confidence is above this is also revealed.
        temperature: At 0 the likeliest class is taken, and above 0 the token is sampled.
        top_k: Only the k likeliest classes are kept, with any that tie with the last of them.
        top_p: Of those, only the fewest whose total probability exceeds p are kept. It is from 0
            to 1.
        always_cut: Whether `top_k` and `top_p` also apply at temperature 0, as they do in Dream.
            They then change the confidence, but not the token.
        score: The measure of confidence. `"probability"` is the token's probability after the
            temperature, top-k and top-p, and `"untempered"` is its probability before them.
            `"margin"` is the largest probability minus the second, and `"entropy"` is Σ p·log p.
        u_logits: The unconditional logits, with the shape and dtype of `logits`. They are needed
            only with guidance. Those of a row whose own scale is 0 may hold anything.
        guidance_scale: The scale g of classifier-free guidance, which uses c + g·(c − u).
        edit_threshold: A position that is already revealed is rewritten if another token is
            predicted there with a confidence above this.
        editable: A `[B, L]` bool tensor that is false where a token must stay as it is, even if
            it is the mask token. By default, every position may change.
        backend: `"auto"` runs the Triton kernels for GPU tensors, and tuned PyTorch elsewhere.

    Returns:
        A `Step` with the predictions, their confidence, the positions that changed, and the rows
        that are done.

    Example:
        >>> tokens = torch.tensor([[1, 3, 3]])  # 3 is the mask
        >>> logits = torch.tensor([[[0.0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 5, 0]]])
        >>> result = step(tokens, logits, mask_id=3, seeds=torch.tensor([7]), step_index=0)
        >>> tokens, result.predicted, result.done
        (tensor([[1, 3, 2]]), tensor([[1, 0, 2]]), tensor([False]))
    """
    _check_tokens(tokens)
    guidance_scale = check.setting("guidance_scale", guidance_scale, check.factor, tokens)
    _check_logits("logits", logits, tokens, backend)
    if is_used(guidance_scale):
        u_logits = check.required(u_logits, guidance_scale)
        _check_logits("u_logits", u_logits, tokens, backend)
        check.alike(u_logits, "logits", logits)
    else:
        u_logits = None
    vocabulary = logits.shape[-1]
    mask_id = _validate.integer("mask_id", mask_id, 0, vocabulary - 1)
    check.per_row(tokens, seeds=seeds)
    steps = check.number_or_rows("step_index", step_index, 0, tokens)
    counts = check.number_or_rows("reveal_counts", reveal_counts, -_validate.MAX_INT32, tokens)

    temperature = check.setting("temperature", temperature, check.temperature, tokens)
    top_k = vocabulary if top_k is None else _validate.integer("top_k", top_k, 1)
    top_p = 1.0 if top_p is None else _validate.fraction("top_p", top_p, closed=True)
    always_cut = _validate.flag("always_cut", always_cut)
    if not isinstance(score, str) or score not in _SCORES:
        raise ValueError(f"score must be one of {', '.join(map(repr, _SCORES))}, got {score!r}")
    if threshold is not None:
        threshold = check.setting("threshold", threshold, check.factor, tokens)
    if edit_threshold is not None:
        edit_threshold = check.setting("edit_threshold", edit_threshold, check.factor, tokens)
    if editable is not None:
        _check_editable(editable, tokens)

    if not tokens.numel():
        predicted, confidence, changed, done = _empty_step(tokens, logits)
        return Step(predicted, confidence, changed, done.fill_(True))
    return Step(
        *_step(
            tokens, _ops.detached(logits), None if u_logits is None else _ops.detached(u_logits),
            mask_id, seeds, *steps, *counts, threshold, temperature,
            top_k if top_k < vocabulary else None, top_p if top_p < 1 else None, score,
            guidance_scale, edit_threshold, editable, always_cut, backend,
        )
    )  # fmt: skip


def _check_tokens(tokens: Tensor) -> None:
    _validate.indices("tokens", tokens, "[B, L]")
    if tokens.shape[0] > check.MAX_ROWS or tokens.shape[1] > check.MAX_CELLS:
        raise ValueError(
            f"tokens may have {check.MAX_ROWS:,} rows of {check.MAX_CELLS:,} positions, "
            f"got shape {list(tokens.shape)}"
        )
    _validate.writable("tokens", tokens)


def _check_logits(name: str, logits: Tensor, tokens: Tensor, backend: str) -> None:
    _validate.floats(name, logits, "[B, L, V]", backend)
    _validate.on_device(name, logits, tokens.device)
    check.classes(name, logits)
    if logits.shape[:2] != tokens.shape:
        raise ValueError(
            f"{name} must have shape [{tokens.shape[0]}, {tokens.shape[1]}, V] to match tokens, "
            f"got {list(logits.shape)}"
        )


def _check_editable(editable: Tensor, tokens: Tensor) -> None:
    if _validate.tensor("editable", editable, "[B, L]").dtype != torch.bool:
        raise TypeError(f"editable must be bool, got {editable.dtype}")
    _validate.on_device("editable", editable, tokens.device)
    check.like_tokens("editable", editable, tokens)


def _empty_step(
    tokens: Tensor, logits: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    changed = tokens.new_empty(tokens.shape, dtype=torch.bool)
    predicted = tokens.new_empty(tokens.shape, dtype=torch.int64)
    return predicted, _ops.empty_scores(logits), changed, changed.new_empty(tokens.shape[0])


_step = _ops.define(
    "text_diffusion_step(Tensor(a!) tokens, Tensor logits, Tensor? u_logits, SymInt mask_id, "
    "Tensor seeds, SymInt step_index, Tensor? row_steps, SymInt reveal_count, Tensor? row_counts, "
    "float?|Tensor threshold, float|Tensor temperature, SymInt? top_k, float? top_p, str score, "
    "float|Tensor guidance_scale, float?|Tensor edit_threshold, Tensor? editable, "
    "bool always_cut, str backend) -> (Tensor, Tensor, Tensor, Tensor)",
    fake=_empty_step,
    reference=reference.step,
    triton=kernels.step,
    fast=fast.step,
    varying="step_index",
)
