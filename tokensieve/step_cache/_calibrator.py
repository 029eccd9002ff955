"""The calibrator measures a model's table for MagCache and its polynomial for TeaCache."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from tokensieve import _validate
from tokensieve._ops import Backend
from tokensieve.reference._dtypes import wide
from tokensieve.reference.step_cache_rules import Decision
from tokensieve.step_cache import _settings, _streams
from tokensieve.step_cache._base import MeasuresTensors, StackCache
from tokensieve.step_cache._caches import advance_signal
from tokensieve.step_cache._calibration import Calibration
from tokensieve.step_cache._host import BlockPass
from tokensieve.step_cache._request import Timeline
from tokensieve.step_cache._streams import Streams

NEVER_RUN = 2.0
"""This is the ratio of the steps before the first that image-to-image has run. It gives an error of
at least 1, so MagCache computes those steps if a later request does run them."""


class Calibrator(MeasuresTensors, StackCache):
    """This cache never skips. Run a few requests through it, and then ask for its `result`.

    It fits TeaCache's polynomial only if it is given a `signal`.

    Args:
        num_steps: The number of steps in a request. A pipeline or `request` can give it instead.
            All requests must use schedules of one length.
        group: The process group whose ranks each hold a shard of the streams. Every rank must call
            `result`.
        backend: `"auto"`, `"triton"` or `"reference"`.

    Example:
        >>> calibrator = Calibrator(num_steps=3)
        >>> for step in range(3):
        ...     _ = calibrator.run(lambda x: x + 2**step, (torch.zeros(6, 4),), step=step)
        >>> calibrator.result()
        Calibration(ratios=((1.0,), (2.0,), (2.0,)), coefficients=None)
    """

    signal_kind = "modulated input"

    def __init__(
        self,
        *,
        num_steps: int | None = None,
        group: "dist.ProcessGroup | None" = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(num_steps, None, backend)
        self.group = group
        self._forget_measurements()

    def result(self, degree: int = 4) -> Calibration:
        """Return the mean ratio of each step and branch, and a least-squares polynomial.

        The polynomial has the given `degree`, or a lower one if there are too few distinct points.
        """
        degree = _validate.integer("degree", degree, 0)
        if not self._places:
            raise ValueError("nothing is measured yet: run a request of at least 2 steps first")
        fractions = self._over_ranks(self._fractions).cpu().double()
        known = ~fractions[:, 0, 1].isnan().numpy()
        ratios, residual, signal = torch.div(*fractions.unbind(-1)).T.numpy()
        places = np.array(self._places)
        tables = [
            self._table(places[own, :2], ratios[own], known[own])
            for own in (places[:, 2] == group for group in np.unique(places[:, 2]))
        ]
        # Ratios that never fall below 1 cannot cancel, so their error bounds that of each stream.
        table = tables[0] if len(tables) == 1 else 1 + np.abs(np.array(tables) - 1).max(0)
        return Calibration(_settings.table(table), _fit(signal[known], residual[known], degree))

    def reset(self) -> None:
        """Forget everything that has been measured."""
        super().reset()
        self._forget_measurements()

    def _forget_measurements(self) -> None:
        self._rows: int | None = None
        self._first_row = _validate.MAX_INT64
        """The row of the earliest step at which a request has started."""
        self._places: list[tuple[int, int, int]] = []
        """The row, the branch and the stream of each measurement."""
        self._fractions: list[Tensor] = []
        """Each measurement is `[3, 2]`: the numerators and denominators of the magnitude ratio, of
        the residuals' change and of the signal's change. Ranks can add those up."""

    def _signal(self, signal: Streams | None) -> list[Tensor]:
        return [] if signal is None else super()._signal(signal)

    def _decide(self, call: BlockPass, inputs: list[Tensor], signal: list[Tensor]) -> Decision:
        sums = advance_signal(call, signal, self.backend) if signal else []
        call.measurements = call.state.residuals, sums
        return Decision("calibration")

    def _store(self, call: BlockPass, result: Any) -> tuple[Any, ...]:
        outputs = super()._store(call, result)
        if call.step == 0:
            return outputs
        row = self._start_row(call.request.timeline) + call.step
        current, (previous, signal_sums) = call.state.residuals, call.measurements
        ones = [x.new_ones(*x.shape[:-1], 1, dtype=torch.float32) for x in current]
        groups = zip(*map(call.groups, (current, previous or current, ones)), strict=True)
        for index, (now, before, counted) in enumerate(groups):
            # NaN marks a step with nothing to compare. It is kept so that the ranks' lists line up.
            fractions = now[0].new_full((3, 2), 0 if previous else torch.nan, dtype=wide(*now))
            tokens = sum(x.numel() for x in counted)  # A shard may be empty.
            if previous and tokens:
                ratio = _streams.magnitude_ratio(now, before, backend=self.backend)
                fractions[1] = _streams.l1_sums(now, before, False, self.backend)[0][:2]
                references = tokens - sum(x.sum() for x in counted)  # Each has a ratio of 1.
                fractions[0, 0], fractions[0, 1] = ratio * tokens - references, tokens - references
            if signal_sums:
                fractions[2] = signal_sums[index % len(signal_sums)][:2]
            self._places.append((row, call.branch, call.labels[index]))
            self._fractions.append(fractions)
        return outputs

    def _start_row(self, timeline: Timeline) -> int:
        """Return the row of a request's first step, after checking that the table fits it."""
        first = timeline.first_step
        assert timeline.num_steps is not None
        rows = first + timeline.num_steps
        if self._rows not in (None, rows):
            raise ValueError(
                f"this Calibrator measures a schedule of {self._rows} steps, got one of {rows}: "
                "use another Calibrator for another num_steps"
            )
        self._rows, self._first_row = rows, min(self._first_row, first)
        return first

    def _table(
        self, places: NDArray[Any], ratios: NDArray[Any], known: NDArray[Any]
    ) -> NDArray[Any]:
        """Average the ratios of one group of streams by row and branch.

        A cache computes wherever nothing could be measured, so a placeholder there is harmless. The
        other branches' mean also serves a later request that has guidance on more steps.
        """
        assert self._rows is not None
        table = np.ones((self._rows, places[:, 1].max() + 1))
        table[1 : self._first_row + 1] = NEVER_RUN
        for step, branch in list(np.ndindex(table.shape))[(self._first_row + 1) * table.shape[1] :]:
            at_step, own = (places == (step, branch)).T
            has_run, at_step = at_step.any() and own.any(), at_step & known
            measured = ratios[at_step & own if (at_step & own).any() else at_step]
            table[step, branch] = measured.mean() if measured.size else 1
            if not has_run or not 0 < table[step, branch] < np.inf:
                fault = "a token's residual is zero or not finite" if has_run else "it has not run"
                raise ValueError(
                    f"branch {branch} has no ratio at step {step} of {self._rows}: "
                    f"{fault} at that step or the one before"
                )
        return table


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
