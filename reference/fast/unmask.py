"""The unmask step tuned for CPUs.

It reads the logits of masked cells only, and draws noise only for each cell's top k classes.
"""

import torch
from torch import Tensor

from tokensieve.reference import unmask as plain
from tokensieve.reference._dtypes import wide
from tokensieve.reference._masked import steps_of
from tokensieve.reference._philox import philox, uniform
from tokensieve.reference._settings import Setting
from tokensieve.reference.fast._logits import allows_all, copy_rows, parts
from tokensieve.reference.unmask import Cells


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
    """Update `tokens` to exactly the canvas that the reference gives."""
    steps = steps_of(seeds, step_index, row_steps)
    masked = plain.masked_cells(tokens, mask_id, lengths)
    predicted = torch.zeros_like(tokens, dtype=torch.int64)
    confidence = torch.zeros_like(tokens, dtype=wide(c_logits))

    for at, guidance, temperature in parts(masked, c_logits, guidance_scale, class_temperature):
        cells = Cells._make(at)
        c = _logits_of(cells, c_logits, c_offsets)
        u = _logits_of(cells, u_logits, u_offsets) if guidance and u_logits is not None else None
        log_probs = _guided_log_probs(c, u, mask_id, guidance)
        if temperature:
            best, chosen = _draw(log_probs, cells, seeds, steps, temperature, top_k)
        else:
            best, chosen = _greedy(log_probs)
        predicted[cells] = chosen.where(best > -torch.inf, int(mask_id == 0))
        confidence[cells] = best

    rank = plain.seeded_ranks(confidence, seeds, steps, layer_penalty_factor, position_temperature)
    plain.reveal(tokens, predicted, rank, masked, reveal_counts)


def _logits_of(cells: Cells, logits: Tensor, offsets: Tensor | None) -> Tensor:
    return copy_rows(logits, plain.shifted(cells, offsets, logits.shape[2] - 1))


def _guided_log_probs(c: Tensor, u: Tensor | None, mask_id: int, guidance_scale: float) -> Tensor:
    """Compute the reference's result in place and without masks, unless a class is ruled out."""
    if not (allows_all(c) and (u is None or allows_all(u))):
        return plain.guided_log_probs(c, u, mask_id, guidance_scale, shift=plain.subtract_max)
    logits = c.to(wide(c))
    if u is not None:
        c, u = (x.sub_(x.amax(-1, keepdim=True)) for x in (logits, u.to(wide(u))))
        logits = torch.sub(c, u, out=u).mul_(guidance_scale).add_(c)
    log_probs = logits.log_softmax(-1)
    log_probs[:, mask_id] = -torch.inf
    return log_probs.nan_to_num_(nan=-torch.inf, neginf=-torch.inf)


def _greedy(log_probs: Tensor) -> tuple[Tensor, Tensor]:
    """Return each cell's largest log-probability and its first class. NumPy finds it faster."""
    if not log_probs.is_cpu:
        return log_probs.max(-1)
    chosen = torch.from_numpy(log_probs.numpy().argmax(-1))
    return log_probs.gather(1, chosen[:, None])[:, 0], chosen


def _draw(
    log_probs: Tensor, cells: Cells, seeds: Tensor, steps: Tensor, temperature: float, top_k: int
) -> tuple[Tensor, Tensor]:
    """Return the largest log-probability and the sampled token of each of N cells."""
    classes = _largest(log_probs, top_k)
    kept = log_probs.gather(1, classes)
    best = kept.amax(-1, keepdim=True)
    row, codebook, frame = (index[:, None] for index in cells)
    words = torch.stack(philox(seeds[row], (classes >> 2, frame, codebook, steps[row])))
    noise = plain.gumbel(uniform(words.gather(0, classes[None] & 3)[0]))
    scores = (kept - best) / temperature + noise
    winners = classes.where(scores == scores.amax(-1, keepdim=True), log_probs.shape[-1])
    return best[:, 0], winners.amin(-1)


def _largest(values: Tensor, k: int) -> Tensor:
    """Return the indices of each row's `k` largest values, `[N, k]`, in any order.

    Ties go to the lowest index.
    """
    if k == values.shape[-1]:
        return torch.arange(k, device=values.device).expand(values.shape)
    top, indices = values.topk(k + 1, sorted=False)
    last, places = top.topk(2, largest=False)
    indices.scatter_(1, places[:, :1], indices[:, k:].clone())
    tied = (last[:, 0] == last[:, 1]).nonzero()[:, 0]
    indices[tied, :k] = plain.largest(values[tied], k).nonzero()[:, 1].view(-1, k)
    return indices[:, :k]
