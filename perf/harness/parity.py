"""The rules that judge a result against the oracle, which is the reference run in float64."""

import torch
from torch import Tensor

ERROR_FACTOR = 3
ULPS = 4


class ParityError(AssertionError):
    """A result is wrong."""


def require_equal(name: str, actual: Tensor, expected: Tensor) -> None:
    """Require the same shape, dtype and values. NaN equals nothing."""
    require_form(name, actual, expected.shape, expected.dtype)
    wrong = int((actual != expected.to(actual.device)).sum())
    if wrong:
        raise ParityError(f"{name}: {wrong} of {actual.numel()} entries differ")


def require_close(
    name: str, actual: Tensor, reference: Tensor, oracle: Tensor, least_magnitude: float = 0
) -> float:
    """Allow 3× the float32 reference's worst error plus 4 ulps, and return the worst error.

    Values below `least_magnitude` are given its ulps.
    """
    require_form(name, actual, reference.shape, reference.dtype)
    error = (actual.double() - oracle).abs()
    epsilon, magnitude = torch.finfo(actual.dtype).eps, oracle.abs().clamp(min=least_magnitude)
    reference_error = (reference.double() - oracle).abs().max()
    if not reference_error <= epsilon**0.5 * magnitude.max():  # It would excuse anything.
        raise ParityError(f"{name}: the reference itself is off by {reference_error:.1e}")
    allowed = ERROR_FACTOR * reference_error + ULPS * epsilon * magnitude
    wrong = int((~(error <= allowed)).sum())  # So that NaN fails.
    if wrong:
        raise ParityError(
            f"{name}: {wrong} of {actual.numel()} values are off, by up to {error.max():.1e} "
            f"where {allowed.max():.1e} is allowed"
        )
    return float(error.max())


def require_smallest(name: str, picks: Tensor, scores: Tensor, count: int, rtol: float) -> None:
    """Require the ascending indices of the `count` smallest scores, to a tolerance of `rtol`."""
    require_form(name, picks, torch.Size([count]), torch.int64)
    if ((picks < 0) | (picks >= len(scores))).any() or (picks.diff() <= 0).any():
        raise ParityError(f"{name}: the indices are not distinct, ascending and in range")
    if count in (0, len(scores)):
        return
    worst_taken = scores[picks].max()
    best_left = scores.index_fill(0, picks, torch.inf).min()
    if not (worst_taken <= best_left or worst_taken <= best_left + rtol * best_left.abs()):
        raise ParityError(f"{name}: took a score of {worst_taken:.9g} and left {best_left:.9g}")


def require_form(name: str, actual: Tensor, shape: torch.Size, dtype: torch.dtype) -> None:
    if (actual.shape, actual.dtype) != (shape, dtype):
        raise ParityError(
            f"{name}: expected {dtype} {list(shape)}, got {actual.dtype} {list(actual.shape)}"
        )
