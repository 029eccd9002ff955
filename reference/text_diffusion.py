"""A step of text diffusion in plain PyTorch: it predicts tokens, and reveals the confident ones.

This module is the definition. In float64 it is also the oracle that the other backends are checked
against. A batch has B rows of L positions, and each position has V classes. A position is *open* if
the step may change it. Nothing here needs a host sync.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tokensieve.reference._dtypes import wide
from tokensieve.reference._masked import best_masked, is_allowed, steps_of
from tokensieve.reference._philox import philox
from tokensieve.reference._settings import Setting, factors, per_row, temperatures, unless_unguided


class Step(NamedTuple):
    """What a step predicted and changed, in B rows of L positions."""

    predicted: Tensor
    """The `[B, L]` int64 predictions. A position that could not change holds its own token."""
    confidence: Tensor
    """Their `[B, L]` confidence, which is 0 at a position that could not change. It is float32, or
    float64 for float64 logits."""
    changed: Tensor
    """A `[B, L]` bool tensor that is true where this step revealed or edited a token."""
    done: Tensor
    """A `[B]` bool tensor that is true where a row has no mask left, and nothing was edited."""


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
    threshold: Setting | None,
    temperature: Setting,
    top_k: int | None,
    top_p: float | None,
    score: str,
    guidance_scale: Setting,
    edit_threshold: Setting | None,
    editable: Tensor | None,
    always_cut: bool = False,
) -> Step:
    """Run one step, and update `tokens` in place.

    A row is at step `step_index + row_steps[row]`. If `row_counts` is given, it takes the place of
    `reveal_count`. Each setting is a number, or a `[B]` tensor with an entry for each row.
    """
    guidance = factors(guidance_scale, logits)
    u = None if u_logits is None else unless_unguided(u_logits, logits, guidance)
    x = guided(logits, u, mask_id, guidance)

    def greedy() -> tuple[Tensor, Tensor]:
        cuts = (top_k, top_p) if always_cut else (None, None)
        return predict(x, mask_id, 1, *cuts, score, None)

    def sampled() -> tuple[Tensor, Tensor]:
        noise = uniforms(tokens, seeds, steps_of(seeds, step_index, row_steps))
        return predict(x, mask_id, temperatures(temperature, x), top_k, top_p, score, noise)

    if isinstance(temperature, Tensor):
        samples = temperatures(temperature, x)[..., 0] > 0
        predicted, confidence = map(torch.where, (samples, samples), sampled(), greedy())
    else:
        predicted, confidence = sampled() if temperature else greedy()

    is_open = open_positions(tokens, mask_id, edit_threshold, editable)
    predicted, confidence = predicted.where(is_open, tokens), confidence.where(is_open, 0)
    counts = reveal_count if row_counts is None else row_counts
    return reveal(tokens, predicted, confidence, mask_id, counts, threshold, edit_threshold)


def open_positions(
    tokens: Tensor, mask_id: int, edit_threshold: Setting | None, editable: Tensor | None
) -> Tensor:
    """Return a `[B, L]` bool tensor that is true where this step may change the token.

    A row whose own edit threshold is +inf or NaN makes no edits.
    """
    edits = edit_threshold is not None and per_row(edit_threshold, tokens) < torch.inf
    is_open = (tokens == mask_id) | edits
    return is_open if editable is None else is_open & editable


def guided(c: Tensor, u: Tensor | None, mask_id: int, guidance_scale: Setting) -> Tensor:
    """Return the guided logits, c + g·(c − u).

    A class that either input rules out gets −inf. Any other gets +inf if either input is +inf.
    """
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
    temperature: Setting,
    top_k: int | None,
    top_p: float | None,
    score: str,
    noise: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return a token and its confidence for each row of the `[..., V]` logits.

    Without `noise` the token is the likeliest one, and the temperature must be 1. A row that has no
    class left, or has a logit of +inf, gets a confidence of −inf.
    """
    top, tokens = x.max(-1)
    if noise is None and top_k is None and top_p is None:
        p = x.softmax(-1)
    else:
        p = probabilities(x, temperature, floor(x, temperature, top_k, top_p))
    if noise is not None:
        tokens = draw(p, noise)
    confidence, sound = confidence_of(tokens, x, p, score), top.isfinite()
    return tokens.where(sound, int(mask_id == 0)), confidence.where(sound, -torch.inf)


def probabilities(x: Tensor, temperature: Setting, lowest: Tensor | None = None) -> Tensor:
    """Return the softmax of x / τ, over the classes whose logit is at least `lowest`."""
    scaled = (x - x.amax(-1, keepdim=True)) / temperature
    return (scaled if lowest is None else scaled.masked_fill(x < lowest, -torch.inf)).softmax(-1)


def floor(x: Tensor, temperature: Setting, top_k: int | None, top_p: float | None) -> Tensor | None:
    """Return the lowest logit that top-k and then top-p keep, as `[..., 1]`."""
    lowest = None if top_k is None else x.topk(top_k).values[..., -1:]
    if top_p is not None:
        falling = x.sort(descending=True).values
        mass = probabilities(falling, temperature, lowest).double().cumsum(-1)
        last = (mass[..., :-1] <= top_p * mass[..., -1:]).sum(-1, keepdim=True)
        lowest = falling.gather(-1, last)
    return lowest


def draw(p: Tensor, noise: Tensor) -> Tensor:
    """Sample by inverse CDF. The running sum is float64, or it would lose the unlikely classes."""
    ends = p.double().cumsum(-1)
    return (ends[..., :-1] <= noise[..., None] * ends[..., -1:]).sum(-1)


def confidence_of(tokens: Tensor, x: Tensor, p: Tensor, score: str) -> Tensor:
    """Return each token's confidence, from the logits x and the probabilities p that chose it."""
    if score == "margin":
        first, second = p.topk(2).values.unbind(-1)
        return first - second
    if score == "entropy":
        # The order of a sum depends on the batch, and in float64 that hardly ever shows.
        return p.xlogy(p).sum(-1, dtype=torch.float64).to(p.dtype)
    return (x.softmax(-1) if score == "untempered" else p).gather(-1, tokens[..., None])[..., 0]


def uniforms(tokens: Tensor, seeds: Tensor, steps: Tensor) -> Tensor:
    """Return `[B, L]` uniforms of 52 bits, from Philox at the counter (position, step, 0, 0)."""
    position, zero = torch.arange(tokens.shape[1], device=tokens.device), steps.new_zeros(())
    high, low, _, _ = philox(seeds[:, None], (position, steps[:, None], zero, zero))
    return ((high << 20) | (low >> 12)).double() * 2.0**-52


def reveal(
    tokens: Tensor,
    predicted: Tensor,
    confidence: Tensor,
    mask_id: int,
    counts: Tensor | int,
    threshold: Setting | None,
    edit_threshold: Setting | None,
) -> Step:
    """Reveal the most confident masked positions and all above the threshold, and make edits."""
    masked = (tokens == mask_id) & (predicted != mask_id)  # Only a closed position predicts it.
    revealed, edited = best_masked(confidence, masked, counts), torch.zeros_like(masked)
    if threshold is not None:
        revealed = revealed | (masked & (confidence > per_row(threshold, confidence)))
    if edit_threshold is not None:
        edited = (
            ~masked & (predicted != tokens) & (confidence > per_row(edit_threshold, confidence))
        )
    changed, done = revealed | edited, ~((masked & ~revealed) | edited).any(1)
    tokens.copy_(predicted.where(changed, tokens))
    return Step(predicted.contiguous(), confidence.contiguous(), changed.contiguous(), done)
