"""The rule by which a result of patch reuse is judged."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tokensieve.patch_reuse import Reuse
from tokensieve.perf.harness.parity import ParityError, require_equal, require_form
from tokensieve.reference import patch_reuse as reference

THRESHOLD_RTOL = 2e-6
"""How far from its limit, as a share of that limit, float32's rounding may change a decision."""


def require_reuse(patches: Tensor, threshold: float, patch_size: int | None, reuse: Reuse) -> int:
    """Require that each of `select`'s decisions is right, and return the near-ties' count."""

    def changed(_: int, frame: Tensor, held: Tensor, factor: float) -> Tensor:
        return ~reference.is_small(frame - held, threshold * factor)

    frames = (reference.as_rows(x, patch_size)[0].double() for x in patches.split(1))
    return _require_decisions(frames, len(patches), changed, reuse, "threshold", THRESHOLD_RTOL)


def require_spread(
    outputs: Tensor, mask: Tensor, tolerance: float, reuse: Reuse, rtol: float = THRESHOLD_RTOL
) -> int:
    """Require that each of `spread`'s decisions is right, and return the near-ties' count."""

    def changed(number: int, frame: Tensor, held: Tensor, factor: float) -> Tensor:
        return mask[number] | reference.has_moved(frame, held, tolerance * factor)

    frames = map(Tensor.double, outputs)
    return _require_decisions(frames, len(outputs), changed, reuse, "tolerance", rtol)


def _require_decisions(
    frames: Iterator[Tensor],
    count: int,
    changed: Callable[[int, Tensor, Tensor, float], Tensor],
    reuse: Reuse,
    limit: str,
    rtol: float,
) -> int:
    """Require that each decision is the oracle's or a near-tie.

    The oracle follows the result's own earlier decisions, so one near-tie does not cascade.
    `changed` applies the rule to one frame, with the `limit` multiplied by a factor.
    """
    held, mask, near_ties = next(frames), reuse.mask, 0
    require_form("mask", mask, torch.Size([count, len(held)]), torch.bool)
    if not mask[0].all():
        raise ParityError("mask: a patch of frame 0 is not computed")
    for number, frame in enumerate(frames, 1):
        computed = mask[number]
        may, should, must = (changed(number, frame, held, 1 + x) for x in (-rtol, 0, rtol))
        if (computed & ~may).any():
            raise ParityError(f"mask: frame {number} computes a patch within the {limit}")
        if (must & ~computed).any():
            raise ParityError(f"mask: frame {number} reuses a patch beyond the {limit}")
        near_ties += int((computed != should).sum())
        held = frame.where(computed[:, None], held)
    require_equal("source", reuse.source, reference.with_sources(mask).source)
    return near_ties
