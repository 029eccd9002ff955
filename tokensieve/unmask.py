"""The unmask step of masked diffusion, as OmniVoice decodes.

A canvas of C codebooks × T frames starts fully masked. Each step predicts a token from V classes
for every cell, and reveals the most confident cells. `step` does both for a ragged batch of B
requests. The other four functions are drop-ins for those of the M* engine's OmniVoice port.

Ops on tensors take `backend`: `"auto"` is Triton for GPU tensors and PyTorch elsewhere.
Logits are float32, float16 or bfloat16 with any strides, and the reference also takes float64.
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
    guidance_scale: float = 2.0,
    class_temperature: float = 0.0,
    top_k_ratio: float = _TOP_K_RATIO,
    layer_penalty_factor: float = 5.0,
    position_temperature: float = 5.0,
    backend: Backend = "auto",
) -> Tensor:
    """Predict each masked cell, and reveal the best-ranked ones of each request, in place.

    Noise depends only on the seed, step, codebook, frame and class. So a request gives the same
    canvas alone, in any batch and with any padding. Every `[B]` argument is an int64 or int32
    tensor on the canvas's device, and is clamped into range there.

    Args:
        tokens: The canvas, `[B, C, T]` int64 or int32.
        c_logits: Conditional logits, `[B, C, T or more, V]`.
        u_logits: Unconditional logits, likewise. With no guidance they are unused, and may be None.
        mask_id: The class that marks a masked cell. It is never predicted.
        reveal_counts: `[B]`, the cells to reveal. A row with fewer masked cells reveals them all.
        seeds: `[B]`.
        step_index: An int, or a `[B]` or 0-d tensor, with which one CUDA graph serves all steps.
        lengths: `[B]`, the frames of each row. Later cells are left alone.
        c_offsets: `[B]`, the frame of `c_logits` at which each row starts. The default is 0.
        u_offsets: The same for `u_logits`.
        guidance_scale: g in (1 + g)·c − g·u.
        class_temperature: 0 takes the likeliest class. Above 0, the token is sampled.
        top_k_ratio: Sampling is from the ⌈ratio·V⌉ likeliest classes. In (0, 1].
        layer_penalty_factor: What each later codebook loses in rank.
        position_temperature: Above 0, the order of the reveals is sampled.

    Returns:
        `tokens`.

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
    guidance_scale = check.factor("guidance_scale", guidance_scale)
    u_logits = check.branches(c_logits, u_logits, guidance_scale, backend, tokens)
    vocabulary = c_logits.shape[-1]
    mask_id = _validate.integer("mask_id", mask_id, 0, vocabulary - 1)

    step_index, row_steps = check.number_or_rows("step_index", step_index, 0, tokens)
    check.per_row(tokens, reveal_counts=reveal_counts, seeds=seeds)
    optional = {"lengths": lengths, "c_offsets": c_offsets, "u_offsets": u_offsets}
    check.per_row(tokens, **{name: value for name, value in optional.items() if value is not None})

    class_temperature = check.temperature("class_temperature", class_temperature)
    top_k = check.top_k(top_k_ratio, vocabulary)
    layer_penalty_factor = check.factor("layer_penalty_factor", layer_penalty_factor)
    position_temperature = check.temperature("position_temperature", position_temperature)
    if tokens.numel():
        _step(
            tokens, _ops.detached(c_logits), u_logits, mask_id, reveal_counts, seeds,
            step_index, row_steps, lengths, c_offsets, u_offsets, guidance_scale,
            class_temperature, top_k, layer_penalty_factor, position_temperature, backend,
        )  # fmt: skip
    return tokens


def get_time_steps(
    num_step: int,
    t_shift: float,
    t_start: float = 0.0,
    t_end: float = 1.0,
    device: torch.device | str | None = None,
) -> Tensor:
    """Evenly spaced times t from `t_start` to `t_end`, shifted to s·t / (1 + (s − 1)·t).

    Returns:
        `[num_step + 1]` float32, on the CPU unless `device` is given.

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
    """How many cells each step reveals. They add up to `target_len * num_codebook`.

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
    """Each cell's token, and the log-probability of its likeliest class other than the mask.

    A class that is NaN, −inf or the dtype's minimum in either branch has probability 0. A cell
    with no class left, or with a logit of +inf, gets confidence −inf and the lowest class that
    is not the mask.

    Logits that came from 16 bits often tie exactly. The kernel gives a tie to the lowest class.
    `backend="reference"` settles it by the original's rounding, so it alone replays such a request.

    Args:
        c_logits: Conditional logits, `[B, C, T, V]`.
        u_logits: Unconditional logits, likewise. With no guidance they are unused, and may be None.
        audio_mask_id: The class that marks a masked cell. It is never predicted.
        guidance_scale: g in (1 + g)·c − g·u.
        class_temperature: 0 takes the likeliest class. Above 0, the token is sampled from the
            likeliest tenth, with one `torch.rand` of the logits' shape.
        generator: On any device. The default is the global one of the logits' device.

    Returns:
        Tokens in int64 and confidence in float32 (float64 for float64 logits), both `[B, C, T]`.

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
    """Reveal the best-ranked masked cells of each canvas, in place.

    Ties go to the first cell in (C, T) order. A score of NaN or −inf is revealed last.

    Args:
        tokens: The canvas, `[B, C, T]` int64 or int32.
        pred_tokens: `[B, C, T]`, from `predict_tokens_with_scoring`.
        scores: `[B, C, T]`, the confidence from the same call.
        reveal_count: For each row. One with fewer masked cells reveals them all, and a count of 0
            or less does nothing.
        audio_mask_id: The class that marks a masked cell.
        layer_penalty_factor: What each later codebook loses in rank.
        position_temperature: Above 0, the order of the reveals is sampled, with one `torch.rand`
            of the scores' shape.
        generator: On any device. The default is the global one of the canvas's device.

    Returns:
        `tokens`.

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
    """Always float32: in 16 bits so many draws tie that the first classes win far too often."""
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
    "Tensor? c_offsets, Tensor? u_offsets, float guidance_scale, float class_temperature, "
    "SymInt top_k, float layer_penalty_factor, float position_temperature, str backend) -> ()",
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
