"""A step of text diffusion in plain PyTorch: predict each open position, and keep the confident.

This is the definition and, in float64, the oracle. A batch has B rows of L positions, and each
position has V classes. Nothing here needs a host sync.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tokensieve.reference._dtypes import wide
from tokensieve.reference._masked import best_masked, is_allowed, steps_of
from tokensieve.reference._philox import philox


class Step(NamedTuple):
    """What a step of `B` rows of `L` positions found and did."""

    predicted: Tensor
    """`[B, L]` int64. At a position that was not read, its own token."""
    confidence: Tensor
    """`[B, L]` float32, or float64 for float64 logits. At a position that was not read, 0."""
    changed: Tensor
    """`[B, L]` bool: revealed or edited."""
    done: Tensor
    """`[B]` bool: the row has no mask left, and this step edited nothing."""


def step(
    tokens: Tensor,
    logits: Tensor,
    u_logits: Tensor | None,
    mask_id: int,
    seeds: Tensor,
    step_index: int,
    row_steps: Tensor | None,
    reveal_count: int,
    row_counts: Tensor | None,
    threshold: float | None,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    score: str,
    guidance_scale: float,
    edit_threshold: float | None,
    editable: Tensor | None,
) -> Step:
    """A row is at step `step_index + row_steps[row]`. `row_counts` replaces `reveal_count`."""
    x = guided(logits, u_logits, mask_id, guidance_scale)
    noise = uniforms(tokens, seeds, steps_of(seeds, step_index, row_steps)) if temperature else None
    predicted, confidence = predict(x, mask_id, temperature, top_k, top_p, score, noise)

    is_open = open_positions(tokens, mask_id, edit_threshold, editable)
    predicted, confidence = predicted.where(is_open, tokens), confidence.where(is_open, 0)
    counts = reveal_count if row_counts is None else row_counts
    return reveal(tokens, predicted, confidence, mask_id, counts, threshold, edit_threshold)


def open_positions(
    tokens: Tensor, mask_id: int, edit_threshold: float | None, editable: Tensor | None
) -> Tensor:
    """`[B, L]` bool: those that this step may change."""
    masked = tokens == mask_id
    if edit_threshold is None:
        return masked
    return torch.ones_like(masked) if editable is None else masked | editable


def guided(c: Tensor, u: Tensor | None, mask_id: int, guidance_scale: float) -> Tensor:
    """c + g·(c − u). It is −inf for a class that is ruled out, and else +inf if either is."""
    x, allowed = c.to(wide(c)), is_allowed(c)
    if u is not None:
        allowed &= is_allowed(u)
        x = (x + guidance_scale * (x - u)).masked_fill(c.isposinf() | u.isposinf(), torch.inf)
    x = x.where(allowed & ~x.isnan(), -torch.inf)
    x[..., mask_id] = -torch.inf
    return x


def predict(
    x: Tensor,
    mask_id: int,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    score: str,
    noise: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`[..., V]` -> tokens and confidence. With no class left, or a +inf, confidence is −inf."""
    top, tokens = x.max(-1)
    if noise is None:
        p = x.softmax(-1)
    else:
        p = probabilities(x, temperature, floor(x, temperature, top_k, top_p))
        tokens = draw(p, noise)
    confidence, sound = confidence_of(tokens, x, p, score), top.isfinite()
    return tokens.where(sound, int(mask_id == 0)), confidence.where(sound, -torch.inf)


def probabilities(x: Tensor, temperature: float, lowest: Tensor | None = None) -> Tensor:
    """The softmax of x / τ over the classes from `lowest` up."""
    scaled = (x - x.amax(-1, keepdim=True)) / temperature
    return (scaled if lowest is None else scaled.masked_fill(x < lowest, -torch.inf)).softmax(-1)


def floor(x: Tensor, temperature: float, top_k: int | None, top_p: float | None) -> Tensor | None:
    """`[..., 1]`, the lowest logit among the k largest, and then the fewest with a mass over p."""
    lowest = None if top_k is None else x.topk(top_k).values[..., -1:]
    if top_p is not None:
        falling = x.sort(descending=True).values
        mass = probabilities(falling, temperature, lowest).double().cumsum(-1)
        last = (mass[..., :-1] <= top_p * mass[..., -1:]).sum(-1, keepdim=True)
        lowest = falling.gather(-1, last)
    return lowest


def draw(p: Tensor, noise: Tensor) -> Tensor:
    """The class whose stretch of the running sum holds the uniform. Tiny classes need float64."""
    ends = p.double().cumsum(-1)
    return (ends[..., :-1] <= noise[..., None] * ends[..., -1:]).sum(-1)


def confidence_of(tokens: Tensor, x: Tensor, p: Tensor, score: str) -> Tensor:
    if score == "margin":
        first, second = p.topk(2).values.unbind(-1)
        return first - second
    if score == "entropy":
        return p.xlogy(p).sum(-1)
    return (x.softmax(-1) if score == "untempered" else p).gather(-1, tokens[..., None])[..., 0]


def uniforms(tokens: Tensor, seeds: Tensor, steps: Tensor) -> Tensor:
    """`[B, L]` float64 in [0, 1): from words 0 and 1 of the counter (position, step, 0, 0)."""
    position, zero = torch.arange(tokens.shape[1], device=tokens.device), steps.new_zeros(())
    high, low, _, _ = philox(seeds[:, None], (position, steps[:, None], zero, zero))
    return ((high << 20) | (low >> 12)).double() * 2.0**-52


def reveal(
    tokens: Tensor,
    predicted: Tensor,
    confidence: Tensor,
    mask_id: int,
    counts: Tensor | int,
    threshold: float | None,
    edit_threshold: float | None,
) -> Step:
    """Write the masked positions that are best or above the threshold, and the edits."""
    masked = tokens == mask_id
    revealed, edited = best_masked(confidence, masked, counts), torch.zeros_like(masked)
    if threshold is not None:
        revealed = revealed | (masked & (confidence > threshold))
    if edit_threshold is not None:
        edited = ~masked & (predicted != tokens) & (confidence > edit_threshold)
    changed, done = revealed | edited, ~((masked & ~revealed) | edited).any(1)
    tokens.copy_(predicted.where(changed, tokens))
    return Step(predicted.contiguous(), confidence.contiguous(), changed.contiguous(), done)
