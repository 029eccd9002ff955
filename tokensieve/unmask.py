"""One decoding step of a masked-diffusion speech model, as OmniVoice does it.

The model's output is a grid of audio tokens, the *canvas*, with C codebooks and T frames. Every
cell starts as the mask token. Each step predicts one of V classes for every masked cell, and
*reveals* the most confident cells by writing their predictions into the canvas. `step` does both
for a batch of B requests, which may differ in length and in their settings. The other four
functions can replace those of the same names in the M* engine's first port of OmniVoice.

Every function that takes tensors also takes `backend`. The default, `"auto"`, runs the Triton
kernels on GPU tensors and PyTorch code on any others. Logits may be float32, float16 or bfloat16,
with any strides. Every backend but Triton also accepts float64.
"""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tokensieve import _ops, _unmask_arguments, _validate
from tokensieve._ops import Backend
from tokensieve._validate import MAX_INT32
from tokensieve.reference import unmask as reference
from tokensieve.reference.fast import unmask as fast

if TYPE_CHECKING:
    import tokensieve.kernels.unmask as kernels
else:
    kernels = _ops.LazyModule("tokensieve.kernels.unmask")

__all__ = [
    "apply_reveal",
    "build_reveal_schedule",
    "get_time_steps",
    "predict_tokens_with_scoring",
    "step",
]

_TOP_K_RATIO = 0.1


@_ops.public(varying="step_index")
def step(
    tokens: Tensor,
    c_logits: Tensor,
    u_logits: Tensor | None,
    *,
    mask_id: int,
    reveal_counts: Tensor,
    seeds: Tensor,
    step_index: int | Tensor,
    lengths: Tensor | None = None,
    c_offsets: Tensor | None = None,
    u_offsets: Tensor | None = None,
    guidance_scale: float | Tensor = 2.0,
    class_temperature: float | Tensor = 0.0,
    top_k_ratio: float = _TOP_K_RATIO,
    layer_penalty_factor: float | Tensor = 5.0,
    position_temperature: float | Tensor = 5.0,
    backend: Backend = "auto",
) -> Tensor:
    """Predict a token for each masked cell, and reveal each request's best cells in place.

    The random noise depends only on the seed, the step, the codebook, the frame and the class.
    Given the same logits, a request therefore gets the same canvas whether it runs alone, in a
    batch or with padding.

    Every `[B]` argument is a tensor on the canvas's device, with one entry for each request, and
    entries that are out of range are clamped. Counts, seeds, steps, lengths and offsets are int64
    or int32. The guidance scale, the two temperatures and the layer penalty are each a number, or
    a `[B]` tensor in which NaN counts as 0.

    Args:
        tokens: The canvas, `[B, C, T]` int64 or int32.
        c_logits: The model's logits with the prompt (conditional), `[B, C, T or more, V]`.
        u_logits: Its logits without the prompt (unconditional), `[B, C, T or more, V]`. If
            `guidance_scale` is the number 0, they may be None. Those of a request whose own scale
            is 0 are not used, and may hold anything.
        mask_id: The class that marks a masked cell. It is never predicted.
        reveal_counts: How many cells each request reveals, `[B]`. A request with fewer masked
            cells reveals all of them.
        seeds: Each request's random seed, `[B]`.
        step_index: The number of this decoding step, which gives each step different noise. It is
            an int, or a 0-d or `[B]` tensor. With a tensor, one CUDA graph can serve all steps.
        lengths: How many frames each request has, `[B]`. Cells beyond that are left unchanged. The
            default is T.
        c_offsets: The frame of `c_logits` that belongs to each request's first frame, `[B]`. Use it
            to skip the prompt's positions. The default is 0.
        u_offsets: The same offsets for `u_logits`.
        guidance_scale: The weight g of classifier-free guidance, which combines the two sets of
            logits as (1 + g)·c − g·u.
        class_temperature: The temperature at which tokens are sampled. At 0, each cell takes its
            most likely class.
        top_k_ratio: A token is sampled from the ⌈ratio·V⌉ most likely classes. It is in (0, 1].
        layer_penalty_factor: A cell's confidence is lowered by this times the index of its
            codebook, so that the first codebooks are revealed first.
        position_temperature: The temperature at which the cells to reveal are sampled. At 0, the
            most confident cells are revealed.

    Returns:
        The same tensor `tokens`, updated.

    Example:
        >>> canvas = torch.full((2, 8, 10), 1024)
        >>> c, u = torch.randn(2, 2, 8, 10, 1025)
        >>> counts, seeds = torch.tensor([3, 5]), torch.tensor([7, 8])
        >>> _ = step(canvas, c, u, mask_id=1024, reveal_counts=counts, seeds=seeds, step_index=0)
        >>> (canvas != 1024).sum((1, 2))
        tensor([3, 5])
    """
    check = _unmask_arguments
    check.canvas(tokens)
    guidance_scale = check.setting("guidance_scale", guidance_scale, check.factor, tokens)
    u_logits = check.branches(c_logits, u_logits, guidance_scale, backend, tokens)
    vocabulary = c_logits.shape[-1]
    mask_id = _validate.integer("mask_id", mask_id, 0, vocabulary - 1)

    step_index, row_steps = check.number_or_rows("step_index", step_index, 0, tokens)
    check.per_row(tokens, reveal_counts=reveal_counts, seeds=seeds)
    optional = {"lengths": lengths, "c_offsets": c_offsets, "u_offsets": u_offsets}
    check.per_row(tokens, **{name: value for name, value in optional.items() if value is not None})

    top_k = check.top_k(top_k_ratio, vocabulary)
    class_temperature = check.setting(
        "class_temperature", class_temperature, check.temperature, tokens
    )
    penalty = check.setting("layer_penalty_factor", layer_penalty_factor, check.factor, tokens)
    position_temperature = check.setting(
        "position_temperature", position_temperature, check.temperature, tokens
    )
    if tokens.numel():
        _step(
            tokens, _ops.detached(c_logits), u_logits, mask_id, reveal_counts, seeds,
            step_index, row_steps, lengths, c_offsets, u_offsets, guidance_scale,
            class_temperature, top_k, penalty, position_temperature, backend,
        )  # fmt: skip
    return tokens


def get_time_steps(
    num_step: int,
    t_shift: float,
    t_start: float = 0.0,
    t_end: float = 1.0,
    device: torch.device | str | None = None,
) -> Tensor:
    """Return the diffusion times at which `num_step` decoding steps begin and end.

    The times t are evenly spaced from `t_start` to `t_end`, and then each becomes
    s·t / (1 + (s − 1)·t), where s is `t_shift`. A shift below 1 makes the first steps shorter.

    Returns:
        A `[num_step + 1]` float32 tensor, which is on the CPU unless `device` is given.

    Example:
        >>> get_time_steps(2, 3.0)
        tensor([0.0000, 0.7500, 1.0000])
    """
    return reference.get_time_steps(
        *_unmask_arguments.ramp(num_step, t_shift),
        _validate.fraction("t_start", t_start, closed=True),
        _validate.fraction("t_end", t_end, closed=True),
        device,
    )


def build_reveal_schedule(
    target_len: int, num_codebook: int, num_step: int, t_shift: float
) -> tuple[int, ...]:
    """Return how many cells each of `num_step` steps should reveal.

    Each step's count is in proportion to its length in `get_time_steps(num_step, t_shift)`. The
    counts add up to the size of a canvas with `target_len` frames and `num_codebook` codebooks.

    Example:
        >>> build_reveal_schedule(5, 8, 4, 0.5)
        (6, 8, 11, 15)
    """
    return reference.build_reveal_schedule(
        _validate.integer("target_len", target_len, 0),
        _validate.integer("num_codebook", num_codebook, 1),
        *_unmask_arguments.ramp(num_step, t_shift),
    )


@_ops.public()
def predict_tokens_with_scoring(
    c_logits: Tensor,
    u_logits: Tensor | None,
    audio_mask_id: int,
    guidance_scale: float,
    class_temperature: float,
    generator: torch.Generator | None = None,
    *,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Predict a token for every cell, and say how confident each prediction is.

    A cell's confidence is the log-probability of its most likely class other than the mask, even if
    another class is sampled. A class whose logit is NaN or at most −65,504, in either set
    of logits, has probability 0. A cell that has no class left, or a logit of +inf, gets a
    confidence of −inf and the lowest class that is not the mask.

    Logits that were computed in 16 bits often tie exactly. The kernel gives such a tie to the
    lowest class, whereas OmniVoice's rounding errors decide it. Only `backend="reference"` rounds
    as OmniVoice does, so use that to reproduce OmniVoice's output for such logits.

    Args:
        c_logits: The model's logits with the prompt (conditional), `[B, C, T, V]`.
        u_logits: Its logits without the prompt (unconditional), of the same shape. If
            `guidance_scale` is 0, they are not used and may be None.
        audio_mask_id: The class that marks a masked cell. It is never predicted.
        guidance_scale: The weight g of classifier-free guidance, which combines the two sets of
            logits as (1 + g)·c − g·u.
        class_temperature: At 0, each cell takes its most likely class. Above 0, the token is
            sampled from the most likely tenth of the classes, using one `torch.rand` of the
            logits' shape.
        generator: The source of that noise, on any device. The default is the global generator of
            the logits' device.

    Returns:
        The tokens in int64, and the confidence in float32 (or float64 for float64 logits). Both
        are `[B, C, T]`.

    Example:
        >>> logits = torch.tensor([0.1, 0.3, 0.6]).log().view(1, 1, 1, 3)
        >>> token, confidence = predict_tokens_with_scoring(logits, None, 2, 0.0, 0.0)
        >>> token, confidence.exp()
        (tensor([[[1]]]), tensor([[[0.3000]]]))
    """
    check = _unmask_arguments
    guidance_scale = check.factor("guidance_scale", guidance_scale)
    u_logits = check.branches(c_logits, u_logits, guidance_scale, backend)
    vocabulary = c_logits.shape[-1]
    mask_id = _validate.integer("audio_mask_id", audio_mask_id, 0, vocabulary - 1)
    temperature = check.temperature("class_temperature", class_temperature)
    check.generator(generator)
    if c_logits.numel() == 0:
        confidence = _ops.empty_scores(c_logits)
        return confidence.long(), confidence
    tokens, confidence = _predict(
        _ops.detached(c_logits), u_logits, mask_id, guidance_scale, temperature,
        math.ceil(_TOP_K_RATIO * vocabulary),
        _uniforms(c_logits, generator) if temperature else None, backend,
    )  # fmt: skip
    return tokens, confidence


@_ops.public(varying="reveal_count")
def apply_reveal(
    tokens: Tensor,
    pred_tokens: Tensor,
    scores: Tensor,
    reveal_count: int,
    audio_mask_id: int,
    layer_penalty_factor: float,
    position_temperature: float,
    generator: torch.Generator | None = None,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """Write the predictions for each canvas's most confident masked cells into it, in place.

    A tie goes to the cell that comes first in the flattened `[C, T]` canvas. A cell whose score is
    NaN or −inf is revealed last.

    Args:
        tokens: The canvas, `[B, C, T]` int64 or int32.
        pred_tokens: The tokens from `predict_tokens_with_scoring`, `[B, C, T]`.
        scores: The confidence from the same call, `[B, C, T]`.
        reveal_count: How many cells to reveal in each canvas. A canvas with fewer masked cells
            reveals all of them, and a count of 0 or less does nothing.
        audio_mask_id: The class that marks a masked cell.
        layer_penalty_factor: A cell's score is lowered by this times the index of its codebook, so
            that the first codebooks are revealed first.
        position_temperature: At 0, the cells with the best scores are revealed. Above 0, the cells
            are sampled, using one `torch.rand` of the scores' shape.
        generator: The source of that noise, on any device. The default is the global generator of
            the canvas's device.

    Returns:
        The same tensor `tokens`, updated.

    Example:
        >>> canvas, scores = torch.tensor([[[9, 4, 9, 9]]]), torch.tensor([[[-3.0, 0, -1, -2]]])
        >>> apply_reveal(canvas, torch.tensor([[[0, 1, 2, 3]]]), scores, 2, 9, 5.0, 0.0)
        tensor([[[9, 4, 2, 3]]])
    """
    check = _unmask_arguments
    check.canvas(tokens)
    check.predictions(tokens, pred_tokens, scores, backend)
    count = _validate.integer("reveal_count", reveal_count, -MAX_INT32, MAX_INT32)
    mask_id = _validate.integer("audio_mask_id", audio_mask_id, 0, MAX_INT32)
    penalty = check.factor("layer_penalty_factor", layer_penalty_factor)
    temperature = check.temperature("position_temperature", position_temperature)
    check.generator(generator)
    if count > 0 and tokens.numel():
        _reveal(
            tokens, pred_tokens, _ops.detached(scores), count, mask_id, penalty, temperature,
            _uniforms(scores, generator) if temperature else None, backend,
        )  # fmt: skip
    return tokens


def _uniforms(like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Draw uniform noise, always in float32.

    In 16 bits so many draws would tie that the first classes would win far too often.
    """
    if generator is None:
        return torch.rand(like.shape, dtype=torch.float32, device=like.device)
    drawn = torch.rand(
        like.shape, generator=generator, dtype=torch.float32, device=generator.device
    )
    return drawn.to(like.device)


def _empty_predictions(c_logits: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return c_logits.new_empty(c_logits.shape[:-1], dtype=torch.int64), _ops.empty_scores(c_logits)


_step = _ops.define(
    "unmask_step(Tensor(a!) tokens, Tensor c_logits, Tensor? u_logits, SymInt mask_id, "
    "Tensor reveal_counts, Tensor seeds, SymInt step_index, Tensor? row_steps, Tensor? lengths, "
    "Tensor? c_offsets, Tensor? u_offsets, float|Tensor guidance_scale, "
    "float|Tensor class_temperature, SymInt top_k, float|Tensor layer_penalty_factor, "
    "float|Tensor position_temperature, str backend) -> ()",
    fake=lambda *_: None,
    reference=reference.step,
    triton=kernels.step,
    fast=fast.step,
    varying="step_index",
)
_predict = _ops.define(
    "unmask_predict_tokens_with_scoring(Tensor c_logits, Tensor? u_logits, SymInt mask_id, "
    "float guidance_scale, float class_temperature, SymInt top_k, Tensor? uniforms, str backend) "
    "-> (Tensor, Tensor)",
    fake=_empty_predictions,
    reference=reference.predict_tokens_with_scoring,
    triton=kernels.predict_tokens_with_scoring,
)
_reveal = _ops.define(
    "unmask_apply_reveal(Tensor(a!) tokens, Tensor predicted, Tensor confidence, "
    "SymInt reveal_count, SymInt mask_id, float layer_penalty_factor, float position_temperature, "
    "Tensor? uniforms, str backend) -> ()",
    fake=lambda *_: None,
    reference=reference.apply_reveal,
    triton=kernels.apply_reveal,
    varying="reveal_count",
)
