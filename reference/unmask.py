"""OmniVoice's unmask step in plain PyTorch: predict every cell, and reveal the most confident.

This module defines the algorithm, and the kernels are checked against its results in float64. A
batch has B canvases, each a grid of tokens with C codebooks and T frames, and each cell can take
one of V classes. `c` and `u` stand for the conditional and the unconditional logits, which the
model gives with and without the prompt. Predicting and revealing need no host sync.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tokensieve.reference._dtypes import wide
from tokensieve.reference._masked import best_masked, is_allowed, steps_of
from tokensieve.reference._philox import philox, uniform
from tokensieve.reference._settings import Setting, factors, is_used, temperatures, unless_unguided

TINY = 1e-10
POSITION_GROUP = -1
"""The first word of the Philox counter for the noise on a cell's rank.

The noise on its classes uses 0, 1, 2 and so on, so the two never share a counter.
"""


class Cells(NamedTuple):
    """Indices of cells in a `[B, C, T]` batch. They broadcast against each other."""

    row: Tensor
    codebook: Tensor
    frame: Tensor


def get_time_steps(
    num_step: int,
    t_shift: float,
    t_start: float = 0.0,
    t_end: float = 1.0,
    device: torch.device | str | None = None,
) -> Tensor:
    """Return the `[num_step + 1]` shifted times.

    They are float32, as in the original, because float64 would change some of the schedules.
    """
    t = torch.linspace(t_start, t_end, num_step + 1, dtype=torch.float32, device="cpu").to(device)
    return t_shift * t / (1 + (t_shift - 1) * t)


@functools.lru_cache(maxsize=4096)
def build_reveal_schedule(
    target_len: int, num_codebook: int, num_step: int, t_shift: float
) -> tuple[int, ...]:
    """Return how many cells each step reveals.

    A step's share of the cells is its length in time, rounded up. The last step takes the rest.
    """
    t = get_time_steps(num_step, t_shift).tolist()
    left = cells = target_len * num_codebook
    counts = []
    for i in range(num_step - 1):
        counts.append(min(max(math.ceil(cells * (t[i + 1] - t[i])), 0), left))
        left -= counts[-1]
    return (*counts, left)


def predict_tokens_with_scoring(
    c_logits: Tensor,
    u_logits: Tensor | None,
    mask_id: int,
    guidance_scale: float,
    class_temperature: float,
    top_k: int,
    uniforms: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return `[B, C, T]` tokens and confidence for `[B, C, T, V]` logits.

    The arithmetic is in the original's order, so it has the same rounding errors.
    """
    log_probs = guided_log_probs(c_logits, u_logits, mask_id, guidance_scale)
    return choose(log_probs, mask_id, class_temperature, top_k, uniforms)


def apply_reveal(
    tokens: Tensor,
    predicted: Tensor,
    confidence: Tensor,
    reveal_count: int,
    mask_id: int,
    layer_penalty_factor: float,
    position_temperature: float,
    uniforms: Tensor | None,
) -> None:
    """Write the predictions for each canvas's highest-ranked masked cells into `tokens`."""
    rank = rank_cells(confidence, layer_penalty_factor, position_temperature, uniforms)
    reveal(tokens, predicted, rank, tokens == mask_id, reveal_count)


def step(
    tokens: Tensor,
    c_logits: Tensor,
    u_logits: Tensor | None,
    mask_id: int,
    reveal_counts: Tensor,
    seeds: Tensor,
    step_index: int,
    row_steps: Tensor | None,
    lengths: Tensor | None,
    c_offsets: Tensor | None,
    u_offsets: Tensor | None,
    guidance_scale: Setting,
    class_temperature: Setting,
    top_k: int,
    layer_penalty_factor: Setting,
    position_temperature: Setting,
) -> None:
    """Predict and reveal, with Philox noise. Each row is at step `step_index + row_steps[row]`.

    Each setting is a number, or a `[B]` tensor with an entry for each row.
    """
    cells, steps = all_cells(tokens), steps_of(seeds, step_index, row_steps)
    c = logits_of(cells, c_logits, c_offsets)
    u, guidance = None, factors(guidance_scale, c)
    if u_logits is not None:
        u = unless_unguided(logits_of(cells, u_logits, u_offsets), c, guidance)
    log_probs = guided_log_probs(c, u, mask_id, guidance, shift=subtract_max)
    noise = class_uniforms(cells, seeds, steps, c.shape[-1]) if is_used(class_temperature) else None
    temperature = temperatures(class_temperature, c)
    predicted, confidence = choose(log_probs, mask_id, temperature, top_k, noise, centre=True)

    rank = seeded_ranks(confidence, seeds, steps, layer_penalty_factor, position_temperature)
    reveal(tokens, predicted, rank, masked_cells(tokens, mask_id, lengths), reveal_counts)


def _log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1)


def subtract_max(logits: Tensor) -> Tensor:
    return logits - logits.amax(-1, keepdim=True)


def guided_log_probs(
    c_logits: Tensor,
    u_logits: Tensor | None,
    mask_id: int,
    guidance_scale: Setting,
    shift: Callable[[Tensor], Tensor] = _log_softmax,
) -> Tensor:
    """Apply classifier-free guidance: return log_softmax(c + g·(c − u)).

    Afterwards the mask class, and any NaN, become −inf.

    `shift` normalises c and u before they are combined, and affects only the rounding. The original
    uses a log-softmax, whose rounding breaks the exact ties that are common in 16-bit logits.
    Subtracting the maximum preserves those ties.
    """
    allowed = is_allowed(c_logits)
    if u_logits is None:
        logits = c_logits.to(wide(c_logits))
    else:
        allowed &= is_allowed(u_logits)
        c, u = (shift(x.to(wide(x)).where(allowed, -torch.inf)) for x in (c_logits, u_logits))
        logits = (c - u).mul_(guidance_scale).add_(c)
    log_probs = _log_softmax(logits.where(allowed, -torch.inf))
    log_probs[..., mask_id] = -torch.inf
    return log_probs.nan_to_num_(nan=-torch.inf, neginf=-torch.inf)


def choose(
    log_probs: Tensor,
    mask_id: int,
    temperature: Setting,
    top_k: int,
    uniforms: Tensor | None,
    centre: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return each cell's token and its confidence, which is its largest log-probability.

    Without `uniforms` the token is the most likely class. With them it is sampled from the `top_k`
    most likely classes by the Gumbel-max trick. `centre` first subtracts the largest
    log-probability, so that the noise is not lost to rounding when the temperature is tiny.
    """
    confidence, tokens = log_probs.max(-1)
    if uniforms is not None:
        kept = log_probs.where(largest(log_probs, top_k), -torch.inf)
        kept = subtract_max(kept) if centre else kept
        score, drawn = (kept / temperature + gumbel(uniforms)).max(-1)
        # The score is NaN at a temperature of 0, and a tiny one can overflow. The best class stays.
        tokens = drawn.where(score > -torch.inf, tokens)
    return tokens.where(confidence > -torch.inf, int(mask_id == 0)), confidence


def largest(values: Tensor, k: int) -> Tensor:
    """Mark exactly the `k` largest values in the last dimension. Ties go to the lowest index."""
    threshold = values.topk(k, sorted=False).values.amin(-1, keepdim=True)
    above, tied = values > threshold, values == threshold
    places = k - above.sum(-1, keepdim=True, dtype=torch.int32)
    return above | (tied & (tied.cumsum(-1, dtype=torch.int32) <= places))


def seeded_ranks(
    confidence: Tensor, seeds: Tensor, steps: Tensor, penalty: Setting, temperature: Setting
) -> Tensor:
    """Return `rank_cells` with each row's own settings and Philox noise."""
    noise = position_uniforms(all_cells(confidence), seeds, steps) if is_used(temperature) else None
    return rank_cells(
        confidence, factors(penalty, confidence), temperatures(temperature, confidence), noise
    )


def rank_cells(
    confidence: Tensor, layer_penalty_factor: Setting, temperature: Setting, uniforms: Tensor | None
) -> Tensor:
    """Return each cell's rank, `[B, C, T]`. The higher it is, the sooner the cell is revealed.

    A rank of NaN becomes −inf.
    """
    codebook = torch.arange(confidence.shape[1], dtype=wide(confidence), device=confidence.device)
    rank = confidence - codebook[:, None] * layer_penalty_factor
    if uniforms is not None:
        noisy = rank / temperature + gumbel(uniforms)
        rank = noisy.where(temperature > 0, rank) if isinstance(temperature, Tensor) else noisy
    return rank.masked_fill(rank.isnan(), -torch.inf)


def gumbel(uniforms: Tensor) -> Tensor:
    return -torch.log(-torch.log(uniforms + TINY) + TINY)


def masked_cells(tokens: Tensor, mask_id: int, lengths: Tensor | None) -> Tensor:
    """Mark the cells that are still masked and lie within their row's length, as `[B, C, T]`."""
    if lengths is None:
        return tokens == mask_id
    frame = torch.arange(tokens.shape[-1], device=tokens.device)
    return (tokens == mask_id) & (frame < lengths[:, None, None])


def all_cells(canvas: Tensor) -> Cells:
    row, codebook, frame = (torch.arange(size, device=canvas.device) for size in canvas.shape)
    return Cells(row[:, None, None], codebook[:, None], frame)


def logits_of(cells: Cells, logits: Tensor, offsets: Tensor | None) -> Tensor:
    """Gather the cells' logits, `[..., V]`.

    Each row's logits start at its offset. A cell beyond their end gets those of the last frame.
    """
    return logits[tuple(shifted(cells, offsets, logits.shape[2] - 1))]


def shifted(cells: Cells, offsets: Tensor | None, last: int) -> Cells:
    """Add each row's offset to its cells' frames, and clamp them to the frame `last`."""
    frame = cells.frame if offsets is None else cells.frame + offsets.clamp(0, last)[cells.row]
    return cells._replace(frame=frame.clamp(max=last))


def class_uniforms(cells: Cells, seeds: Tensor, steps: Tensor, vocabulary: int) -> Tensor:
    """Return uniform noise for each class of each cell, `[..., V]`.

    Class v takes word v % 4 of Philox's output for the counter (v // 4, frame, codebook, step).
    """
    row, codebook, frame = (index[..., None] for index in cells)
    groups = torch.arange((vocabulary + 3) // 4, device=seeds.device)
    words = philox(seeds[row], (groups, frame, codebook, steps[row]))
    return torch.stack([uniform(word) for word in words], dim=-1).flatten(-2)[..., :vocabulary]


def position_uniforms(cells: Cells, seeds: Tensor, steps: Tensor) -> Tensor:
    """Return uniform noise for each cell's rank.

    It is word 0 of Philox's output for the counter (`POSITION_GROUP`, frame, codebook, step).
    """
    counter = steps.new_full((), POSITION_GROUP), cells.frame, cells.codebook, steps[cells.row]
    return uniform(philox(seeds[cells.row], counter)[0])


def reveal(
    tokens: Tensor, predicted: Tensor, rank: Tensor, masked: Tensor, counts: Tensor | int
) -> None:
    taken = best_masked(rank.flatten(1), masked.flatten(1), counts)
    tokens.copy_(predicted.where(taken.view(tokens.shape), tokens))
