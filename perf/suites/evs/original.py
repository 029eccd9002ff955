"""The rival: EVS as engines run it today, in eager PyTorch and in the input's dtype."""

import torch
from torch import Tensor

from tokensieve.perf.harness.rivals import VideoMask, from_vllm
from tokensieve.reference.evs import retained_count


def find_original() -> tuple[str, VideoMask]:
    """vLLM's own function where it is installed, and otherwise `eager_mask`."""
    return from_vllm("evs") or ("a stand-in: a cosine and a sort", eager_mask)


def eager_mask(tokens: Tensor, q: float) -> Tensor:
    """The `[T·P]` mask."""
    frames, per_frame, _ = tokens.shape
    change = tokens.new_full((frames, per_frame), torch.inf)
    change[1:] = 1 - torch.cosine_similarity(tokens[1:], tokens[:-1], dim=2)
    ranked = change.flatten().argsort(descending=True, stable=True)
    kept = ranked[: retained_count(frames, per_frame, q)]
    return torch.zeros_like(ranked, dtype=torch.bool).index_fill_(0, kept, True)
