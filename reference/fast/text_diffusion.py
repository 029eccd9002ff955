"""A step of text diffusion for a CPU. It reads only the positions that may change, in parts."""

import torch
from torch import Tensor

from tokensieve.reference import text_diffusion as plain
from tokensieve.reference._dtypes import wide
from tokensieve.reference._masked import steps_of
from tokensieve.reference._settings import Setting, is_used
from tokensieve.reference.fast._logits import allows_all, copy_rows, parts
from tokensieve.reference.text_diffusion import Step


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
    """Return the results of the reference's `step`, which describes the arguments."""
    steps = steps_of(seeds, step_index, row_steps)
    noise = plain.uniforms(tokens, seeds, steps) if is_used(temperature) else None
    predicted = tokens.to(torch.int64, copy=True)
    confidence = torch.zeros_like(tokens, dtype=wide(logits))
    is_open = plain.open_positions(tokens, mask_id, edit_threshold, editable)
    for at, guidance, own_temperature in parts(is_open, logits, guidance_scale, temperature):
        c = copy_rows(logits, at)
        u = copy_rows(u_logits, at) if guidance and u_logits is not None else None
        if u is None and allows_all(c):
            x = c.to(wide(c))
            x[:, mask_id] = -torch.inf
        else:
            x = plain.guided(c, u, mask_id, guidance)
        cuts = (top_k, top_p) if own_temperature or always_cut else (None, None)
        own_noise = noise[at] if own_temperature and noise is not None else None
        predicted[at], confidence[at] = plain.predict(
            x, mask_id, own_temperature or 1, *cuts, score, own_noise
        )
    counts = reveal_count if row_counts is None else row_counts
    return plain.reveal(tokens, predicted, confidence, mask_id, counts, threshold, edit_threshold)
