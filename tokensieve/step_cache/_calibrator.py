"""Measure a model for MagCache and TeaCache."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from tokensieve import _validate
from tokensieve._ops import Backend
from tokensieve.reference._dtypes import wide
from tokensieve.step_cache import _settings, _streams
from tokensieve.step_cache._base import Branch, Call, StackCache
from tokensieve.step_cache._caches import advance_signal
from tokensieve.step_cache._calibration import Calibration
from tokensieve.step_cache._streams import Streams


class Calibrator(StackCache):
    """A cache that never skips. Run a few requests through it, and ask for the `result`.

    TeaCache's polynomial is fitted only if `run` is given a `signal`.

    Args:
        num_steps: The steps of a request.
        group: The ranks that each hold a shard of the streams. All must call `result`.

    Example:
        >>> calibrator = Calibrator(num_steps=3)
        >>> for step in range(3):
        ...     _ = calibrator.run(lambda x: x + 2**step, (torch.zeros(6, 4),), step=step)
        >>> calibrator.result()
        Calibration(ratios=((1.0,), (2.0,), (2.0,)), coefficients=None)
    """

    _reads_signal = True

    def __init__(
        self, *, num_steps: int, group: "dist.ProcessGroup | None" = None, backend: Backend = "auto"
    ) -> None:
        super().__init__(num_steps, backend)
        self._group = _settings.group(group)
        self._pending: tuple[list[Tensor], Tensor | None] = [], None
        """While the blocks run: the last step's residuals, and the signal's sums."""
        self._places: list[tuple[int, int]] = []
        self._fractions: list[Tensor] = []
        """For each (step, branch) in `_places`, `[3, 2]` numerators and denominators: of the
        magnitude ratio, the residuals' change and the signal's. Ranks can add those up."""

    def result(self, degree: int = 4) -> Calibration:
        """The mean ratio of each step and branch, and a least-squares polynomial of `degree`.

        The degree is lowered where there are too few distinct points for it.
        """
        degree = _validate.integer("degree", degree, 0)
        if not any(step for step, _ in self._places):
            raise ValueError("nothing is measured yet: run a request of at least 2 steps first")
        fractions = torch.stack(self._fractions)
        if self._group is not None:
            dist.all_reduce(fractions, group=self._group)
        fractions = fractions.cpu().double()
        known = ~fractions[:, 0, 1].isnan()
        ratios, residual, signal = torch.div(*fractions[known].unbind(-1)).T.numpy()
        return Calibration(self._table(ratios, known.numpy()), _fit(signal, residual, degree))

    def reset(self) -> None:
        super().reset()
        self._places.clear()
        self._fractions.clear()

    def _signal(self, signal: Streams | None) -> list[Tensor]:
        return [] if signal is None else super()._signal(signal)

    def _skips(
        self, state: Branch, branch: int, inputs: list[Tensor], signal: list[Tensor]
    ) -> bool:
        sums = advance_signal(state, signal, self._backend) if signal else None
        self._pending = state.residuals, sums
        return False

    def _store(self, call: Call, result: Any) -> tuple[Any, ...]:
        (previous, signal), self._pending = self._pending, ([], None)
        outputs = super()._store(call, result)
        state, inputs = call.state, _streams.present(call.streams)
        # Every call adds a row, so that the ranks' rows line up. NaN marks one with no last step.
        fractions = inputs[0].new_full((3, 2), 0 if previous else torch.nan, dtype=wide(*inputs))
        if tokens := sum(x.numel() // x.shape[-1] for x in previous):  # A shard may be empty.
            ratio = _streams.magnitude_ratio(state.residuals, previous, backend=self._backend)
            change, _ = _streams.l1_sums(state.residuals, previous, False, self._backend)
            fractions[0, 0], fractions[0, 1], fractions[1] = ratio * tokens, tokens, change[:2]
        if signal is not None:
            fractions[2] = signal[:2]
        self._places.append((state.step, call.branch))
        self._fractions.append(fractions)
        return outputs

    def _table(self, ratios: NDArray[Any], known: NDArray[Any]) -> tuple[tuple[float, ...], ...]:
        """A cache computes wherever nothing could be measured, so any stand-in there is harmless.

        The other branches' mean also serves a later request with guidance on more steps.
        """
        places = np.array(self._places)
        steps, branches = set(places[:, 0]), set(places[:, 1])
        table = np.ones((self._num_steps, max(branches) + 1))
        for step, branch in list(np.ndindex(table.shape))[table.shape[1] :]:
            at_step, own = (places[known] == (step, branch)).T
            measured = ratios[at_step & own if (at_step & own).any() else at_step]
            table[step, branch] = measured.mean() if measured.size else 1
            has_run = branch in branches and {step - 1, step} <= steps
            if not has_run or not 0 < table[step, branch] < np.inf:
                fault = "a token's residual is zero or not finite" if has_run else "it has not run"
                raise ValueError(
                    f"branch {branch} has no ratio at step {step} of {self._num_steps}: "
                    f"{fault} at that step or the one before"
                )
        return _settings.table(table)


def _fit(x: NDArray[Any], y: NDArray[Any], degree: int) -> tuple[float, ...] | None:
    usable = np.isfinite(x) & np.isfinite(y)
    if not usable.any():
        return None
    for trial in range(min(degree, usable.sum() - 1), 0, -1):
        if x[usable].any():
            coefficients, _, rank, *_ = np.polyfit(
                x[usable], y[usable], trial, rcond=1e-6, full=True
            )
            if rank > trial:
                return tuple(coefficients.tolist())
    return (float(y[usable].mean()),)
