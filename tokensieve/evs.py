"""EVS, Efficient Video Sampling (Bagrov et al., arXiv 2510.14624).

It keeps the first frame, and the tokens that changed most since the frame before. Shapes are T
frames of P tokens with D channels.

Every op takes `backend`: `"auto"` is Triton for GPU tensors and tuned PyTorch elsewhere. Tokens
are float32, float16 or bfloat16 with any strides, and the reference also takes float64.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from tokensieve import _ops, _validate, _video
from tokensieve._ops import Backend
from tokensieve.reference import evs as reference
from tokensieve.reference._video import Selection
from tokensieve.reference.fast import evs as fast

if TYPE_CHECKING:
    import tokensieve.kernels.evs as kernels
else:
    kernels = _ops.LazyModule("tokensieve.kernels.evs")

__all__ = ["Selection", "compute_retained_tokens_count", "compute_retention_mask", "select"]


@_ops.public()
def select(
    tokens: Tensor, q: float | None = None, *, keep: int | None = None, backend: Backend = "auto"
) -> Selection:
    """Prune the fraction `q` of a video's tokens, or all but `keep` of them.

    All of frame 0 stays, and a later frame may keep nothing. Ties go to the lowest index. A token
    with a NaN or an infinity counts as zeros and, outside frame 0, is kept last. An empty video
    gives an empty selection.

    Args:
        tokens: `[T, P, D]`.
        q: The fraction to prune, in [0, 1). K is then `compute_retained_tokens_count(P, T, q)`.
        keep: K itself, from P to T·P, in place of `q`.

    Returns:
        `mask` `[T, P]` bool, `indices` `[K]` int64 ascending, and `frame_counts` `[T]` int64.

    Example:
        >>> tokens = torch.ones(3, 4, 8)
        >>> tokens[2, 1, 0] = 5  # The only token that changes.
        >>> select(tokens, keep=5).indices
        tensor([0, 1, 2, 3, 9])
    """
    _video.check_tokens("tokens", tokens, "[T, P, D]", backend)
    frames, per_frame, _ = tokens.shape
    keep = _video.checked_keep(tokens, q, keep, least=per_frame)
    if keep is None:
        keep = reference.retained_count(frames, per_frame, _validate.fraction("q", q))
    if tokens.numel() == 0:
        return _video.nothing_kept(tokens)
    return Selection(*_select(_ops.detached(tokens), keep, backend))


def compute_retained_tokens_count(tokens_per_frame: int, num_frames: int, q: float) -> int:
    """The number of tokens that pruning keeps. A drop-in for vLLM's function of this name.

    Example:
        >>> compute_retained_tokens_count(100, 2, 0.75)  # A quarter is less than frame 0.
        100
    """
    return reference.retained_count(*_video.checked_count(tokens_per_frame, num_frames, q))


@_ops.public()
def compute_retention_mask(
    video_embeds: Tensor,
    video_size_thw: Sequence[int] | Tensor,
    spatial_merge_size: int,
    q: float,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """`select`'s mask for a flattened video. A drop-in for vLLM's function of this name.

    Args:
        video_embeds: `[T·P, D]`, where P = (H // merge)·(W // merge).
        video_size_thw: (T, H, W). A tensor on the GPU costs one host sync.
        spatial_merge_size: The vision encoder's merge factor.
        q: The fraction to prune, in [0, 1).

    Returns:
        `[T·P]` bool.

    Example:
        >>> int(compute_retention_mask(torch.randn(8 * 49, 64), (8, 14, 14), 2, 0.75).sum())
        98
    """
    tokens = _video.unflattened(video_embeds, video_size_thw, spatial_merge_size, backend)
    return select(tokens, _validate.fraction("q", q), backend=backend).mask.flatten()


_select = _ops.define(
    "evs_select(Tensor tokens, SymInt keep, str backend) -> (Tensor, Tensor, Tensor)",
    fake=lambda tokens, keep, _: _video.empty_selection(tokens, keep),
    reference=reference.select,
    triton=kernels.select,
    fast=fast.select,
)
