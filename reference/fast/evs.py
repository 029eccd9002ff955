"""EVS tuned for a CPU, where allocating a temporary costs more than the arithmetic on it.

The video is processed in parts that stay in the cache, in one buffer that every part reuses. On a
short clip the fixed cost of each PyTorch op would dominate, so NumPy, whose ops cost less, ranks
the scores and does all the work on the shortest clips. Other devices run the reference.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from tokensieve.reference import evs as reference
from tokensieve.reference._dtypes import wide
from tokensieve.reference._video import MIN_NORM, Selection
from tokensieve.reference.fast._cosines import Array, as_array, row_products

SHORT_CLIP = 600_000
"""Up to this many elements, PyTorch's threads save less than its ops cost."""
PART_ELEMENTS = 2**21
LARGE_FRAME = 2**18
"""A frame of this many elements is worth ops of its own, in which each thread keeps to its rows."""


def select(tokens: Tensor, keep: int) -> Selection:
    """Keep the `keep` tokens of `[T, P, D]` that changed most since the frame before."""
    if not tokens.is_cpu:
        return reference.select(tokens, keep)
    frames, per_frame, _ = tokens.shape
    count = keep - per_frame  # Frame 0 is always kept.
    if tokens.numel() > SHORT_CLIP or (order := _order_of_a_short_clip(tokens, count)) is None:
        distances, norms = _distances(tokens)
        if not _are_ordinary(norms):
            change, norm = torch.from_numpy(distances).square() / 2, torch.from_numpy(norms)
            return reference.pick(reference.with_special_cases(change, norm), keep)
        order = (-distances).argsort(axis=None, kind="stable")  # The change grows with them.

    flat = np.zeros(frames * per_frame, bool)
    flat[:per_frame] = flat[per_frame:][order[:count]] = True
    mask = flat.reshape(frames, per_frame)
    return Selection(*map(torch.from_numpy, (mask, flat.nonzero()[0], mask.sum(1, np.int64))))


def _are_ordinary(norms: Array) -> bool:
    """Return whether no token is zero, and all are finite."""
    return bool(MIN_NORM <= norms.min() <= norms.max() < np.inf)


def _order_of_a_short_clip(tokens: Tensor, count: int) -> Array | None:
    """Order the tokens after frame 0 so that the `count` which changed most come first.

    A cosine takes one read and no write, but rounds small changes away. So the tokens whose cosines
    are too near the last one taken are ordered by their distances. Special tokens give None.
    """
    _, per_frame, width = tokens.shape
    x = as_array(tokens).reshape(-1, width)
    with np.errstate(all="ignore"):
        norms = np.sqrt(row_products(x, x))
    if not _are_ordinary(norms):
        return None
    cosines = row_products(x[per_frame:], x[:-per_frame]) / (norms[per_frame:] * norms[:-per_frame])
    order: Array = cosines.argsort()
    if 0 < count < len(order):
        ranked, error = cosines[order], (width + 1000) * 2.0**-26
        first, last = ranked.searchsorted((ranked[count] - error, ranked[count - 1] + error))
        if first < count < last:
            near = np.sort(order[first:last])
            steps = (
                x[near + per_frame] / norms[near + per_frame, None] - x[near] / norms[near, None]
            )
            order[first:last] = near[(-row_products(steps, steps)).argsort(kind="stable")]
    return order


def _distances(tokens: Tensor) -> tuple[Array, Array]:
    """Return the `[T − 1, P]` distances between successive unit tokens, and the `[T, P]` norms."""
    frames, per_frame, width = tokens.shape
    is_large = per_frame * width >= LARGE_FRAME and frames > 1
    measure, held = (_frame_by_frame, 2) if is_large else (_all_frames_at_once, frames)
    places = math.ceil(per_frame / math.ceil(held * per_frame * width / PART_ELEMENTS))
    buffer = tokens.new_empty((held, places, width), dtype=wide(tokens))
    if places == per_frame:
        distance, norm = measure(tokens, buffer)
    else:
        parts = (measure(x, buffer[:, : x.shape[1]]) for x in tokens.split(places, dim=1))
        distance, norm = (torch.cat(field, 1) for field in zip(*parts, strict=True))
    return distance.numpy(), norm.numpy()[..., 0]


def _all_frames_at_once(tokens: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
    x, norm = _with_norms(tokens, unit)
    return vector_norm(torch.div(x, norm, out=unit).diff(dim=0), dim=-1), norm


def _frame_by_frame(tokens: Tensor, buffer: Tensor) -> tuple[Tensor, Tensor]:
    (before, unit), (first, *rest) = buffer.unbind(), tokens.unbind()
    x, norm = _with_norms(first, before)
    torch.div(x, norm, out=before)
    distances, norms = [], [norm]
    for frame in rest:
        x, norm = _with_norms(frame, unit)
        if frame is rest[-1]:  # No later frame needs its unit tokens, so they are not stored.
            before.addcdiv_(x, norm, value=-1)
        else:
            before.sub_(torch.div(x, norm, out=unit))
        distances.append(vector_norm(before, dim=-1))
        norms.append(norm)
        before, unit = unit, before
    return torch.stack(distances), torch.stack(norms)


def _with_norms(tokens: Tensor, buffer: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tokens, copied into `buffer` if they must be converted, and their norms.

    A CPU sums every contiguous row in the same order, so a repeated token gets the same bits.
    """
    x = tokens if tokens.dtype == buffer.dtype and tokens.stride(-1) == 1 else buffer.copy_(tokens)
    return x, vector_norm(x, dim=-1, keepdim=True)
