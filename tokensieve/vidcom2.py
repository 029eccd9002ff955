"""VidCom2 video token pruning (Liu et al., EMNLP 2025, arXiv 2505.14454).

It keeps the tokens least like their own frame and least like the video, and gives unusual frames
a larger share. Shapes are T frames of P tokens with D channels.

Every op takes `backend`: `"auto"` is Triton for GPU tensors and tuned PyTorch elsewhere. Tokens
are float32, float16 or bfloat16 with any strides, and the reference also takes float64.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tokensieve import _ops, _validate, _video
from tokensieve._ops import Backend
from tokensieve.reference import vidcom2 as reference
from tokensieve.reference._video import Selection
from tokensieve.reference.fast import vidcom2 as fast

if TYPE_CHECKING:
    import tokensieve.kernels.vidcom2 as kernels
else:
    kernels = _ops.LazyModule("tokensieve.kernels.vidcom2")

__all__ = [
    "Selection",
    "compute_retained_tokens_count",
    "compute_retention_mask",
    "gaussian_similarity",
    "low_variance_channels",
    "select",
]

_MAX_FRAMES = 65_536  # Each frame's program weighs all the frames.


@_ops.public()
def select(
    tokens: Tensor, q: float | None = None, *, keep: int | None = None, backend: Backend = "auto"
) -> Selection:
    """Prune the fraction `q` of a video's tokens, or all but `keep` of them.

    At least one token stays in each frame. Ties go to the lowest index. A token with a NaN or an
    infinity counts as zeros and is kept last. An empty video gives an empty selection.

    Args:
        tokens: `[T, P, D]`.
        q: The fraction to prune, in [0, 1). K is then `compute_retained_tokens_count(P, T, q)`.
        keep: K itself, from T to T·P, in place of `q`.

    Returns:
        `mask` `[T, P]` bool, `indices` `[K]` int64 ascending, and `frame_counts` `[T]` int64.

    Example:
        >>> tokens = torch.randn(8, 64, 576)
        >>> kept = tokens.flatten(0, 1)[select(tokens, 0.75).indices]
        >>> kept.shape
        torch.Size([128, 576])
    """
    _video.check_tokens("tokens", tokens, "[T, P, D]", backend)
    frames = _validate.integer("the number of frames", tokens.shape[0], 0, _MAX_FRAMES)
    keep = _video.checked_keep(tokens, q, keep, least=frames)
    op, amount = (_select, _validate.fraction("q", q)) if keep is None else (_select_count, keep)
    if tokens.numel() == 0:
        return _video.nothing_kept(tokens)
    return Selection(*op(_ops.detached(tokens), amount, backend))


@_ops.public()
def low_variance_channels(tokens: Tensor, count: int, *, backend: Backend = "auto") -> Tensor:
    """The channels of lowest population variance. `select` uses `max(1, D // 2)` of them.

    Args:
        tokens: `[..., D]`.
        count: From 0 to D.

    Returns:
        `[count]` int64, ascending.

    Example:
        >>> low_variance_channels(torch.tensor([[0.0, 5.0, 1.0], [9.0, 5.0, 2.0]]), 2)
        tensor([1, 2])
    """
    _video.check_tokens("tokens", tokens, "[..., D]", backend)
    count = _validate.integer("count", count, 0, tokens.shape[-1])
    if tokens.numel() == 0 or count == 0:
        return torch.arange(count, device=tokens.device)  # With no tokens, all channels tie.
    channels: Tensor = _low_variance_channels(_ops.detached(tokens), count, backend)
    return channels


@_ops.public()
def gaussian_similarity(
    tokens: Tensor, channels: Tensor, *, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """How like the video, and how like its own frame, each token is over `channels`.

    A token with a NaN or an infinity in any channel scores as a token of zeros does.

    Args:
        tokens: `[T, P, D]`.
        channels: `[C]` int64 or int32, on the same device. They are a set: order and repeats do
            not matter, and each is clamped to [0, D − 1].

    Returns:
        `to_video` and `to_frame`, both `[T, P]` float32 (float64 for float64 tokens), at most 5.

    Example:
        >>> gaussian_similarity(torch.ones(1, 2, 4), torch.arange(4))
        (tensor([[5., 5.]]), tensor([[5., 5.]]))
    """
    _video.check_tokens("tokens", tokens, "[T, P, D]", backend)
    _validate.indices("channels", channels, "[C]", tokens.device)
    if tokens.numel() == 0:
        return _ops.empty_scores(tokens), _ops.empty_scores(tokens)
    to_video, to_frame = _gaussian_similarity(_ops.detached(tokens), channels, backend)
    return to_video, to_frame


def compute_retained_tokens_count(tokens_per_frame: int, num_frames: int, q: float) -> int:
    """The number of tokens that pruning keeps. A drop-in for vLLM's function of this name.

    Example:
        >>> compute_retained_tokens_count(100, 10, 0.9)  # 1 − 0.9 is just under 0.1.
        99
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
        >>> int(compute_retention_mask(torch.randn(4 * 49, 64), (4, 14, 14), 2, 0.5).sum())
        98
    """
    tokens = _video.unflattened(video_embeds, video_size_thw, spatial_merge_size, backend)
    return select(tokens, _validate.fraction("q", q), backend=backend).mask.flatten()


def _empty_selection(tokens: Tensor, q: float, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    frames, per_frame, _ = tokens.shape
    return _video.empty_selection(tokens, reference.retained_count(frames, per_frame, q))


def _by_count(by_fraction: Callable[[Tensor, float], Any]) -> Callable[[Tensor, int], Any]:
    """The count becomes a fraction inside the op, as `torch.compile` recompiles for each float."""

    def select(tokens: Tensor, keep: int) -> Any:
        frames, per_frame, _ = tokens.shape
        return by_fraction(tokens, reference.fraction_for(frames, per_frame, keep))

    return select


_select = _ops.define(
    "vidcom2_select(Tensor tokens, float q, str backend) -> (Tensor, Tensor, Tensor)",
    fake=_empty_selection,
    reference=reference.select,
    triton=kernels.select,
    fast=fast.select,
)
_select_count = _ops.define(
    "vidcom2_select_count(Tensor tokens, SymInt keep, str backend) -> (Tensor, Tensor, Tensor)",
    fake=lambda tokens, keep, _: _video.empty_selection(tokens, keep),
    reference=_by_count(reference.select),
    triton=_by_count(kernels.select),
    fast=_by_count(fast.select),
)
_low_variance_channels = _ops.define(
    "vidcom2_low_variance_channels(Tensor tokens, SymInt count, str backend) -> Tensor",
    fake=lambda tokens, count, _: tokens.new_empty(count, dtype=torch.int64),
    reference=reference.low_variance_channels,
    triton=kernels.low_variance_channels,
    fast=fast.low_variance_channels,
)
_gaussian_similarity = _ops.define(
    "vidcom2_gaussian_similarity(Tensor tokens, Tensor channels, str backend) -> (Tensor, Tensor)",
    fake=lambda tokens, *_: (_ops.empty_scores(tokens), _ops.empty_scores(tokens)),
    reference=reference.gaussian_similarity,
    triton=kernels.gaussian_similarity,
    fast=fast.gaussian_similarity,
)
