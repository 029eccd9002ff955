"""EVS in plain PyTorch (Bagrov et al., arXiv 2510.14624).

This is the definition and, in float64, the oracle. A video is T frames of P tokens with D channels.
"""

import torch
from torch import Tensor

from tokensieve.reference._dtypes import wide
from tokensieve.reference._video import MIN_NORM, Selection, count_left, selection_of


def select(tokens: Tensor, keep: int) -> Selection:
    """Keep the `keep` tokens of `[T, P, D]` that changed most since the frame before."""
    return pick(changes(tokens), keep)


def changes(tokens: Tensor) -> Tensor:
    """1. One minus each token's cosine with the token at its place a frame earlier, `[T, P]`.

    That is half the squared distance between the unit tokens, which does not cancel in still video.
    """
    x = tokens.to(wide(tokens))
    norm = x.square().sum(-1).sqrt()
    change = (x / norm[..., None]).diff(dim=0).square().sum(-1) / 2
    repeated = (x[1:] == x[:-1]).all(-1)  # Equal rows at other addresses may sum in another order.
    return with_special_cases(change.masked_fill(repeated, 0), norm)


def with_special_cases(change: Tensor, norm: Tensor) -> Tensor:
    """From the `[T − 1, P]` changes of ordinary tokens and the `[T, P]` norms, to all changes.

    Frame 0 ranks first. A cosine with a zero token is 0. A token with a NaN or an infinity counts
    as zeros, and itself ranks last.
    """
    finite = norm.isfinite()
    directed = finite & (norm >= MIN_NORM)
    change = change.where(directed[1:] & directed[:-1], 1).where(finite[1:], -torch.inf)
    return torch.cat([torch.full_like(norm[:1], torch.inf), change])


def pick(change: Tensor, keep: int) -> Selection:
    """2. The `keep` largest of the whole video, with ties to the lowest index."""
    order = change.flatten().argsort(descending=True, stable=True)
    return selection_of(order[:keep], *change.shape)


def retained_count(frames: int, per_frame: int, q: float) -> int:
    """K: never less than frame 0."""
    return count_left(frames * per_frame, q, least=per_frame)
