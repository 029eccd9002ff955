"""VidCom2 in seven launches and three reads of the input, with no host sync.

| Stage | Launches | Reads the input |
|---|---|---|
| `_channels` | moments; variances and the choice of channels | once |
| `_similarity` | norms with partial centres; centres; scores | twice |
| `_picks` | budgets with each frame's picks; the reconcile to K | never |

A long video takes four more launches to reconcile.

The functions match those of `tokensieve.reference.vidcom2`, and assume valid, non-empty input.
"""

import torch
from torch import Tensor

from tokensieve.kernels import _device
from tokensieve.kernels.vidcom2._channels import choose_channels, mark_channels
from tokensieve.kernels.vidcom2._picks import pick_tokens
from tokensieve.kernels.vidcom2._similarity import score_tokens


def select(tokens: Tensor, q: float) -> tuple[Tensor, Tensor, Tensor]:
    """`[T, P, D]` -> mask `[T, P]`, indices `[K]`, frame counts `[T]`."""
    with _device.enter(tokens.device) as gpu:
        chosen = choose_channels(gpu, tokens, max(1, tokens.shape[-1] // 2))
        scores = score_tokens(gpu, tokens, chosen)
        return pick_tokens(gpu, scores.keys, scores.tile_sums, q)


def low_variance_channels(tokens: Tensor, count: int) -> Tensor:
    """`[..., D]` -> `[count]` int64, ascending."""
    video = tokens.flatten(0, -3) if tokens.ndim > 2 else torch.atleast_2d(tokens)[None]
    with _device.enter(tokens.device) as gpu:
        indices = tokens.new_empty(count, dtype=torch.int64)
        choose_channels(gpu, video, count, indices)
        return indices


def gaussian_similarity(tokens: Tensor, channels: Tensor) -> tuple[Tensor, Tensor]:
    """`[T, P, D]` -> similarity to the video and to the frame, both `[T, P]` float32."""
    with _device.enter(tokens.device) as gpu:
        chosen = mark_channels(gpu, tokens, channels)
        scores = score_tokens(gpu, tokens, chosen)
        return scores.to_video, scores.to_frame
