"""The benchmark's baseline: one step for a whole batch in eager PyTorch, as the M* engine runs it.

It packs the frames of all requests end to end, scores them together with OmniVoice's arithmetic,
and ranks their cells with two stable sorts. It never waits for the GPU.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

DESCRIPTION = "a stand-in for the M* engine's batched step"


class Request(NamedTuple):
    """One request's entries of the arguments of `unmask.step`, on the host."""

    reveal_counts: int
    lengths: int
    c_offsets: int
    u_offsets: int
    guidance_scale: float
    class_temperature: float
    layer_penalty_factor: float
    position_temperature: float


class Packing(NamedTuple):
    """The indices and the settings of N packed frames, on the device."""

    c_frames: Tensor | slice
    u_frames: Tensor | slice
    sampled: Tensor | slice
    """The frames whose tokens are sampled."""
    cells: Tensor
    """Each cell's index in the flattened canvas, `[N, C]`."""
    owners: Tensor
    """Each cell's request, `[N·C]`."""
    places: Tensor
    """The places of the cells to reveal, when all are sorted by request and then by rank."""
    guidance: Tensor
    class_temperatures: Tensor
    """Those of the sampled frames."""
    penalties: Tensor
    position_temperatures: Tensor
    """They are 1 where `noise_weights` is 0."""
    noise_weights: Tensor


def eager_step(
    tokens: Tensor,
    c_logits: Tensor,
    u_logits: Tensor | None,
    requests: tuple[Request, ...],
    mask_id: int,
    top_k_ratio: float,
) -> None:
    """Run one step in float32. The unconditional logits must be finite, even with no guidance."""
    u_length = c_logits.shape[2] if u_logits is None else u_logits.shape[2]
    at = _packing(requests, *tokens.shape[1:], c_logits.shape[2], u_length, tokens.device)
    log_probs = _packed(c_logits, at.c_frames).log_softmax(-1, dtype=torch.float32)
    if u_logits is not None and any(request.guidance_scale for request in requests):
        u = _packed(u_logits, at.u_frames).log_softmax(-1, dtype=torch.float32)
        log_probs = guided(log_probs, u, at.guidance)
    log_probs[..., mask_id] = -math.inf
    confidence, predicted = log_probs.max(-1)
    if len(at.class_temperatures):
        drawn = draw(_take(log_probs, at.sampled), at.class_temperatures, top_k_ratio)
        predicted[at.sampled] = drawn

    current, rank = tokens.take(at.cells), confidence - at.penalties
    if any(request.position_temperature for request in requests):
        rank = rank / at.position_temperatures + _gumbel_like(rank) * at.noise_weights
    masked = current == mask_id
    order = rank.where(masked, -math.inf).flatten().argsort(descending=True, stable=True)
    best = order[at.owners[order].argsort(stable=True)[at.places]]
    tokens.put_(at.cells.take(best), predicted.to(tokens.dtype).where(masked, current).take(best))


def guided(c: Tensor, u: Tensor, guidance: Tensor | float) -> Tensor:
    """Combine the conditional and the unconditional log-probabilities."""
    return (c + guidance * (c - u)).log_softmax(-1)


def draw(log_probs: Tensor, temperature: Tensor | float, top_k_ratio: float) -> Tensor:
    top = log_probs.topk(math.ceil(top_k_ratio * log_probs.shape[-1]))
    kept = torch.full_like(log_probs, -math.inf).scatter_(-1, top.indices, top.values)
    return (kept / temperature + _gumbel_like(kept)).argmax(-1)


def _gumbel_like(scores: Tensor) -> Tensor:
    return -(-(torch.rand_like(scores) + 1e-10).log() + 1e-10).log()


def _packed(logits: Tensor, frames: Tensor | slice) -> Tensor:
    return _take(logits.transpose(1, 2).flatten(0, 1), frames)


def _take(values: Tensor, rows: Tensor | slice) -> Tensor:
    return values[rows] if isinstance(rows, slice) else values.index_select(0, rows)


@functools.cache
def _packing(
    requests: tuple[Request, ...],
    codebooks: int,
    frames: int,
    c_length: int,
    u_length: int,
    device: torch.device,
) -> Packing:
    """Work out the packing once, so that the baseline pays for no upload."""
    table = torch.tensor(requests, dtype=torch.float64).T
    counts, lengths, c_offsets, u_offsets = table[:4].clamp(0, 2**40).long()
    lengths = lengths.clamp(max=frames)
    row, frame = (torch.arange(frames) < lengths[:, None]).nonzero().T
    codebook = torch.arange(codebooks)
    owners = row.repeat_interleave(codebooks)
    place = torch.arange(len(owners)) - (lengths.cumsum(0) - lengths)[owners] * codebooks
    guidance, class_temperature, penalty, position_temperature = table[4:, row, None].float()
    sampled = class_temperature[:, 0].nonzero()[:, 0]
    packing = (
        _as_view(row * c_length + (frame + c_offsets[row]).clamp(max=c_length - 1)),
        _as_view(row * u_length + (frame + u_offsets[row]).clamp(max=u_length - 1)),
        _as_view(sampled),
        (row[:, None] * codebooks + codebook) * frames + frame[:, None],
        owners.int(),
        (place < counts[owners]).nonzero()[:, 0],
        guidance[..., None],
        class_temperature[sampled, None],
        penalty * codebook,
        position_temperature.where(position_temperature > 0, 1),
        (position_temperature > 0).float(),
    )
    return Packing._make(x if isinstance(x, slice) else x.to(device) for x in packing)


def _as_view(indices: Tensor) -> Tensor | slice:
    """Turn consecutive indices into a slice, which takes them without a copy."""
    if len(indices) and (indices.diff() == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return indices
