"""CDPruner in plain PyTorch (Zhang et al., NeurIPS 2025, arXiv 2506.10967).

This is the definition, the CPU path and, in float64, the oracle. It builds the DPP's kernel with
the options of OpenVINO GenAI's port, and `_greedy` picks from it.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from tokensieve.reference import _greedy
from tokensieve.reference._dtypes import wide
from tokensieve.reference._greedy import Kernel

MIN_NORM, MAX_NORM = 1e-15, 1e19
"""Outside these, a token counts as zero or as non-finite: float32 cannot square its norm."""

FLAT = 1e-6
"""Mean cosines that differ by no more than this are rounding noise, and count as constant."""


class Picks(NamedTuple):
    indices: Tensor
    """int64, ascending within each item."""
    order: Tensor
    """The same tokens in the order picked. With `split`, the first half's come first."""


def select(
    tokens: Tensor,
    text: Tensor | None,
    keep: int,
    relevance: Tensor | None,
    relevance_weight: float,
    weighting: str,
    negate: bool,
    split: bool,
) -> Picks:
    """Pick `[B, keep]` of `[B, N, D]`. A `[B, N]` `relevance` replaces `text` and `negate`."""
    options = (relevance, relevance_weight, weighting, negate, split)
    return select_with(_greedy.greedy, tokens, text, keep, *options, find_copies=True)


def select_ragged(
    tokens: Tensor,
    lengths: Sequence[int],
    text: Tensor | None,
    keeps: Sequence[int],
    relevance: Tensor | None,
    relevance_weight: float,
    weighting: str,
    negate: bool,
    split: bool,
) -> Picks:
    """`select` for items that lie end to end in `[ΣNᵢ, D]`. Their picks lie likewise."""
    items = tokens[None].split(list(lengths), 1)
    given = [None] * len(items) if relevance is None else relevance[None].split(list(lengths), 1)
    picks = [
        select(item, text, keep, r, relevance_weight, weighting, negate, split)
        for item, keep, r in zip(items, keeps, given, strict=True)
    ]
    return Picks(*(torch.cat(field, 1)[0] for field in zip(*picks, strict=True)))


def relevance(tokens: Tensor, text: Tensor | None, negate: bool) -> Tensor:
    """`[B, N, D]` -> r `[B, N]` in [0, 1]. It is 0 for a zero or non-finite token."""
    direction = _direction(text, tokens, negate)
    scaled = [_scaled_cosines(x, _inverse_norms(x), direction) for x in map(_widened, tokens)]
    return torch.stack(scaled).nan_to_num(0)


def greedy_map(kernel: Tensor, keep: int) -> Tensor:
    """`[B, N, N]` -> `[B, keep]`, in the order picked."""
    with _no_autocast(kernel):
        return _greedy.greedy(map(matrix_kernel, kernel), keep).contiguous()


def select_with(
    greedy: Callable[[Iterable[Kernel], int], Tensor],
    tokens: Tensor,
    text: Tensor | None,
    keep: int,
    relevance: Tensor | None = None,
    relevance_weight: float = 0.5,
    weighting: str = "blend",
    negate: bool = False,
    split: bool = False,
    *,
    find_copies: bool = False,
) -> Picks:
    """`select`, with a choice of the loop that picks. `find_copies` syncs."""
    direction = _direction(text if relevance is None else None, tokens, negate)
    order = tokens.new_empty((len(tokens), keep), dtype=torch.int64)
    with _no_autocast(tokens):
        for part, places in parts(tokens.shape[1], keep, split):
            given = [None] * len(tokens) if relevance is None else relevance[:, part]
            kernels = (
                token_kernel(item, r, relevance_weight, weighting, direction, find_copies)
                for item, r in zip(tokens[:, part], given, strict=True)
            )
            order[:, places] = part.start + greedy(kernels, places.stop - places.start)
    return Picks(order.sort().values, order)


def parts(n: int, keep: int, split: bool) -> list[tuple[slice, slice]]:
    """The independent problems of an item: the tokens of each, and its places among the picks."""
    first_n, first_keep = (n // 2, keep // 2) if split else (0, 0)
    halves = (slice(0, first_n), slice(0, first_keep)), (slice(first_n, n), slice(first_keep, keep))
    return [(part, places) for part, places in halves if places.stop > places.start]


def token_kernel(
    tokens: Tensor,
    given: Tensor | None,
    weight: float,
    weighting: str,
    direction: Tensor | None = None,
    find_copies: bool = False,
) -> Kernel:
    """L for `[N, D]`, with r as `given` or from the text's `direction`. `find_copies` syncs."""
    x = _widened(tokens).contiguous()
    scales = _inverse_norms(x)
    r = _scaled_cosines(x, scales, direction) if given is None else _supplied(given, scales)
    x, scales, r = (values.to(_matmul_dtype(x)) for values in (x, scales, r))

    handicap = torch.zeros_like(r, dtype=torch.float64)
    if weighting == "exp" and weight < 1:
        handicap = weight / (1 - weight) * (_extremes(r)[1].double() - r.double())
        weight = 0

    def entries(at: Tensor | None, square: bool) -> Tensor:
        whole = (x, scales, r)
        left = whole if at is None else tuple(values.index_select(0, at) for values in whole)
        right = left if square else whole
        similarity = _products(right[0], left[0]).mul_(right[1].outer(left[1]))
        return similarity.mul_(right[2].outer(left[2]).mul_(weight).add_(1 - weight)).T

    group = _copies(x, r) if find_copies else torch.arange(len(x), device=x.device)
    return Kernel(entries, _usable(1 - weight + weight * r * r), handicap, group)


def _products(many: Tensor, few: Tensor) -> Tensor:
    """`many @ few.T`. On a CPU, a 1×1 convolution does a thin product faster than a matmul."""
    if many.is_cpu and many.dtype == torch.float32 and len(few) < len(many):
        image = many[None, :, None].permute(0, 3, 1, 2)
        return torch.conv2d(image, few[:, :, None, None])[0, :, :, 0].T
    return many @ few.T


def matrix_kernel(matrix: Tensor) -> Kernel:
    def entries(at: Tensor | None, square: bool) -> Tensor:
        rows = matrix if at is None else matrix[at[:, None], at] if square else matrix[at]
        return rows.to(diagonal.dtype)

    diagonal = _usable(matrix.diagonal().to(_matmul_dtype(matrix)))
    handicap = torch.zeros_like(diagonal, dtype=torch.float64)
    return Kernel(entries, diagonal, handicap, _copies(_widened(matrix), diagonal))


def _copies(rows: Tensor, extra: Tensor) -> Tensor:
    """`[N]` labels, equal where both the rows and `extra` are. Sums narrow down the search."""
    labels = torch.arange(len(rows), device=rows.device)
    sums = (rows.sum(1) + extra).sort()
    repeated = sums.values[1:] == sums.values[:-1]
    suspects = torch.cat([sums.indices[1:][repeated], sums.indices[:-1][repeated]]).unique()
    if len(suspects):
        contents = torch.cat([rows[suspects], extra[suspects, None]], 1)
        labels[suspects] = len(rows) + contents.unique(dim=0, return_inverse=True)[1]
    return labels


def _direction(text: Tensor | None, tokens: Tensor, negate: bool) -> Tensor | None:
    """The text's mean unit vector, `[D]`. A zero or non-finite row counts as zeros."""
    if text is None or not len(text):
        return None
    rows = text.to(wide(tokens))
    mean = (rows * _inverse_norms(rows)[:, None]).nan_to_num(0).mean(0)
    return -mean if negate else mean


def _scaled_cosines(tokens: Tensor, scales: Tensor, direction: Tensor | None) -> Tensor:
    """r, which is NaN where a token is zero or non-finite."""
    cosines = 0 * scales
    if direction is not None:  # Not a matmul, whose rounding depends on where a token stands.
        cosines = torch.cat([(x * direction).sum(1) for x in tokens.split(64)]) * scales
    low, high = _extremes(cosines)
    r = torch.where(high - low > FLAT, (cosines - low) / (high - low + FLAT), 1)
    return r.masked_fill(scales.isnan(), torch.nan)


def _supplied(r: Tensor, scales: Tensor) -> Tensor:
    """The caller's r, or ones if it is constant. It is NaN where it or the token is unusable."""
    r = r.to(scales.dtype)
    unusable = scales.isnan() | ~r.isfinite()
    low, high = _extremes(r.masked_fill(unusable, torch.nan))
    return torch.where(high > low, r, 1).masked_fill(unusable, torch.nan)


def _inverse_norms(rows: Tensor) -> Tensor:
    """1 / norm, or NaN for a row that is zero or non-finite."""
    norms = vector_norm(rows, dim=-1)
    return torch.where((norms > MIN_NORM) & (norms < MAX_NORM), 1 / norms, torch.nan)


def _extremes(values: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest of the values that are not NaN."""
    return values.nan_to_num(torch.inf).min(), values.nan_to_num(-torch.inf).max()


def _usable(diagonal: Tensor) -> Tensor:
    return torch.where((diagonal >= 0) & (diagonal < torch.inf), diagonal, torch.nan)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(wide(tensor))


def _no_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    return nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)


def _matmul_dtype(tensor: Tensor) -> torch.dtype:
    """float32, unless the input is wider or the process has let float32 matmuls round coarsely."""
    if torch.compiler.is_compiling():
        return wide(tensor)
    cpu: Any = torch.backends.mkldnn
    settings = [torch.backends.cuda.matmul] if tensor.is_cuda else [cpu.matmul, cpu.conv]
    coarse = any(setting.fp32_precision in ("tf32", "bf16") for setting in settings)
    return torch.float64 if coarse or tensor.dtype == torch.float64 else torch.float32
