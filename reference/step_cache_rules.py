"""These rules decide whether a step cache skips a step. They run on the host, on plain numbers.

The rules are those of MagCache (Ma et al., 2025), TeaCache (Liu et al., CVPR 2025), ParaAttention's
FirstBlockCache, and Spectrum's widening schedule (arXiv 2603.01623). The tensor passes that measure
the distances are in `step_cache.py`.

Where a rule measures the data, it gets one measurement for each group that is judged separately,
such as a sample's video or its audio. It skips the step only if every group allows that.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Table = tuple[tuple[float, ...], ...]
"""MagCache's ratios, with one row for each step and one column for each guidance branch."""
Sums = Sequence[float]
"""The three results of `l1_sums`: the change, the previous size and the current size."""

WARM_UP = "warm-up"
"""A step that is computed for this reason leaves the accumulated error as it is."""


class Decision(NamedTuple):
    """A rule's answer for one step."""

    reason: str | None
    """Why the step must be computed, or None if it may be skipped."""
    errors: tuple[float, ...] = ()
    """The values that were compared with the threshold, one for each group of streams."""


@dataclass
class Drift:
    """This is what one guidance branch has accumulated since its last computed step."""

    ratio: float = 1.0
    """The product of MagCache's ratios."""
    errors: tuple[float, ...] = ()
    """The estimated error of each group of streams."""
    count: int = 0
    """The number of steps since then, including the one that is being decided."""

    def add(self, errors: Sequence[float]) -> None:
        self.errors = tuple(map(sum, itertools.zip_longest(self.errors, errors, fillvalue=0.0)))
        self.count += 1

    def scale(self, ratio: float) -> None:
        self.ratio *= ratio
        self.add([abs(1 - self.ratio)])


@dataclass(frozen=True)
class Limits:
    """These are the two limits that every adaptive rule applies."""

    threshold: float
    max_skip_steps: int | None
    inclusive: bool = False
    """Whether an error that equals the threshold still allows a skip."""

    def decide(self, errors: tuple[float, ...], count: int) -> Decision:
        """Decide on a step that would be the `count`-th skipped one in a row."""
        if not all(map(math.isfinite, errors)):
            return Decision("no usable distance", errors)
        worst = max(errors)
        within = worst <= self.threshold if self.inclusive else worst < self.threshold
        # Even where an equal error allows a skip, a threshold of 0 never does.
        if not within or self.threshold == 0:
            return Decision("threshold", errors)
        if self.max_skip_steps is not None and count > self.max_skip_steps:
            return Decision("max_skip_steps", errors)
        return Decision(None, errors)


@dataclass(frozen=True)
class MagRule:
    """MagCache skips while its table says that the residual's magnitude has barely changed."""

    table: Table
    """The row of each step that runs. A table with one column serves every branch."""
    limits: Limits
    retention_ratio: float
    """The share of the steps, at the start, that are always computed."""
    retention: Literal["calls", "nearest step", "each expert", "second expert"] = "calls"
    """Which steps that share counts, and how it is rounded. The authors vary this by model."""
    switch_step: int = 0
    """The first step of the second expert, for a model that has two."""
    never_skip: frozenset[int] = frozenset()

    def retains(self, step: int, branch: int) -> bool:
        """Return whether the step belongs to the warm-up."""
        steps, branches, share = len(self.table), len(self.table[0]), self.retention_ratio
        call, calls = branches * step + self._column(branch), branches * steps
        switch = branches * self.switch_step
        warm = switch + share * (calls - switch)
        match self.retention:
            case "calls":
                return call < int(calls * share)
            case "nearest step":
                return step < int(steps * share + 0.5)
            case "each expert":
                return call < int(switch * share) or switch <= call <= warm
            case "second expert":
                return call < int(warm)

    def decide(self, drift: Drift, step: int, branch: int) -> Decision:
        if self.retains(step, branch):
            return Decision(WARM_UP)
        if step in self.never_skip:
            return Decision("preset")
        drift.scale(self.table[step][self._column(branch)])
        return self.limits.decide(drift.errors, drift.count)

    def _column(self, branch: int) -> int:
        return branch if len(self.table[0]) > 1 else 0


class VllmOmniRule(MagRule):
    """vllm-omni reads its table as one flat list, whatever its length, and has no warm-up.

    It also skips at an error that equals the threshold, even if both are 0.
    """

    def decide(self, drift: Drift, step: int, branch: int) -> Decision:
        row, column = divmod(step, len(self.table[0]))
        drift.scale(self.table[row][column] if row < len(self.table) else 1.0)
        limits = Limits(math.nextafter(self.limits.threshold, math.inf), self.limits.max_skip_steps)
        return limits.decide(drift.errors, drift.count)


@dataclass(frozen=True)
class TeaRule:
    """TeaCache skips while a polynomial of the signal's change, summed over steps, stays small."""

    coefficients: tuple[float, ...]
    """The polynomial, with the highest power first."""
    num_steps: int
    limits: Limits
    first_steps: int = 1
    """The number of steps at the start that are never skipped."""
    last_steps: int = 1
    """The number of steps at the end that are never skipped."""

    def decide(self, drift: Drift, step: int, sums: Sequence[Sums]) -> Decision:
        """Decide from `sums`, which compare each group's signal with the previous step's."""
        if step < self.first_steps:
            return Decision(WARM_UP)
        if step >= self.num_steps - self.last_steps:
            return Decision("last step")
        changes = [self._polynomial(_distance(each)) for each in sums]
        if any(change < 0 for change in changes):  # The polynomial was not fitted to this distance.
            return Decision("negative estimate", tuple(changes))
        drift.add(changes)
        return self.limits.decide(drift.errors, drift.count)

    def _polynomial(self, x: float) -> float:
        # Starting from 0 lets NaN through a polynomial of degree 0 as well.
        return functools.reduce(lambda y, coefficient: y * x + coefficient, self.coefficients, 0.0)


@dataclass(frozen=True)
class FirstBlockRule:
    """FirstBlockCache skips while the first block's residual stays near the last computed one."""

    limits: Limits
    warmup_steps: int = 0

    def decide(self, drift: Drift, step: int, sums: Sequence[Sums]) -> Decision:
        """Decide from `sums`, which compare each group's residual with the last computed step's."""
        distances = tuple(map(_distance, sums))
        if step < self.warmup_steps:
            return Decision(WARM_UP, distances)
        drift.count += 1
        return self.limits.decide(distances, drift.count)


@dataclass(frozen=True)
class WideningSteps:
    """This endless set holds the steps that Spectrum computes: all at first, then ever fewer."""

    warmup_steps: int
    window: float
    growth: float

    def __contains__(self, step: int) -> bool:
        computed, window = max(self.warmup_steps - 1, 0), self.window
        if step <= computed:
            return True
        while computed < step:
            computed, window = computed + math.floor(window), window + self.growth
        return computed == step


def nearest_rows(rows: int, num_steps: int) -> list[int]:
    """Return the row of a table for each of `num_steps` steps. A half is rounded to even."""
    return [round(i * (rows - 1) / max(num_steps - 1, 1)) for i in range(num_steps)]


def _distance(sums: Sums) -> float:
    """Return the relative L1 change, or NaN if either side is zero or not finite."""
    change, before, now = sums
    return change / before if 0 < before < math.inf and 0 < now < math.inf else math.nan
