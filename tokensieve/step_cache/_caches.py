"""MagCache and TeaCache skip all of the blocks while their estimate of the error stays small."""

from dataclasses import replace
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor

from tokensieve import _validate
from tokensieve._ops import Backend
from tokensieve.reference.step_cache_rules import Decision, MagRule, TeaRule, nearest_rows
from tokensieve.step_cache import _presets, _settings, _streams
from tokensieve.step_cache._base import HasThreshold, MeasuresTensors, StackCache
from tokensieve.step_cache._host import BlockPass
from tokensieve.step_cache._request import Timeline
from tokensieve.step_cache._settings import Forecast, Setting


class MagCache(HasThreshold, StackCache):
    """Skip the steps on which a calibrated table says that the residual's magnitude barely changes.

    The decisions do not depend on the data, so they need no host sync, and all ranks agree.

    Args:
        ratios: The table, as `[steps, B]` for B guidance branches, or as `[steps]` for any branch.
            A table for another number of steps is resampled.
        num_steps: The number of steps in a request. A pipeline or `request` can give it instead.
        threshold: The estimated error that may accumulate between two computed steps. At 0, nothing
            is skipped.
        max_skip_steps: The largest number of steps that are skipped in a row, or None for no limit.
        retention_ratio: The share of the steps, at the start of a request, that is always computed.
        last_steps: The number of steps at the end that are never skipped. The authors have none.
        forecast: With `"linear"`, a skipped step extrapolates from the last two residuals. With
            None, it reuses the last one, as the authors do, which saves the memory of a residual.
        backend: `"auto"`, `"triton"` or `"reference"`.

    Example:
        >>> cache = MagCache([1.0, 1.01, 1.01, 1.01, 1.3], num_steps=5)
        >>> for step in range(5):
        ...     video, audio = torch.randn(6, 8), torch.randn(3, 4)
        ...     video, audio = cache.run(lambda v, a: (v + 1, a - 1), (video, audio), step=step)
        >>> cache.skipped_steps()
        [1, 2]
    """

    ratios = Setting(lambda _, value: _settings.table(value))
    retention_ratio = Setting(_settings.share)
    last_steps = Setting(_settings.count)
    switch_step = _settings.Fixed()

    _resampled: tuple[object, MagRule] | None = None
    _switch_step: int | None = None

    def __init__(
        self,
        ratios: _settings.Ratios,
        *,
        num_steps: int | None = None,
        threshold: float = 0.12,
        max_skip_steps: int | None = 2,
        retention_ratio: float = 0.2,
        last_steps: int = 1,
        forecast: Forecast = "linear",
        backend: Backend = "auto",
    ) -> None:
        super().__init__(num_steps, forecast, backend)
        self.ratios, self.retention_ratio, self.last_steps = ratios, retention_ratio, last_steps
        self.threshold, self.max_skip_steps = threshold, max_skip_steps

    @classmethod
    def for_model(
        cls,
        model: str,
        *,
        num_steps: int | None = None,
        variant: str | None = None,
        switch_step: int | None = None,
        **settings: Any,
    ) -> Self:
        """Make a cache with the table, settings and rule that MagCache's authors publish.

        Args:
            model: The checkpoint's name, such as `"Wan2.1-T2V-14B"`, or its name on the Hugging
                Face Hub. The error for an unknown name lists the known ones.
            num_steps: The number of steps in a request, if no pipeline's scheduler will give it.
            variant: Which table to use, where a model has several. The default is the first.
            switch_step: The first step of Wan 2.2's second expert. By default, it is taken from the
                running pipeline, or else from the table.
            settings: Any arguments of the constructor, which replace the authors' values. The
                forecast is on, unlike theirs, unless you give `forecast=None`.

        Example:
            >>> cache = MagCache.for_model("black-forest-labs/FLUX.1-dev", threshold=0.1)
        """
        preset = _presets.find("MagCache", model, variant)
        cache = cls(**{**preset.arguments, **settings}, num_steps=num_steps)
        if switch_step is not None:
            if "switch_row" not in preset.rule:
                raise ValueError(f"switch_step is for two experts, and {model} has one")
            cache._switch_step = _validate.integer("switch_step", switch_step, 0, cache.num_steps)
        cache.preset = preset
        return cache

    def _last_branch(self) -> int | None:
        branches = len(self.ratios[0])
        return branches - 1 if branches > 1 else None

    def _rule(self, timeline: Timeline) -> MagRule:
        """Make the rule for the steps that run, which are the last ones of the table's schedule."""
        count, first, switch, *_ = timeline
        assert count is not None
        rows = nearest_rows(len(self.ratios), first + count)[first:]
        published = self.preset.rule if self.preset else {}
        if self._switch_step is not None:
            switch = self._switch_step
        elif switch is None:
            switch = sum(row < published.get("switch_row", 0) for row in rows)
        never = published.get("never_skip_rows", ())
        return MagRule(
            tuple(self.ratios[row] for row in rows),
            self._limits(published.get("inclusive", False)),
            self.retention_ratio,
            published.get("retention", "calls"),
            switch,
            frozenset(step for step, row in enumerate(rows) if row in never),
        )

    def _decide(self, call: BlockPass, inputs: list[Tensor], signal: list[Tensor]) -> Decision:
        timeline = call.request.timeline
        if self._resampled is None or self._resampled[0] != (timeline, self.ratios):
            self._resampled = (timeline, self.ratios), self._rule(timeline)
        rule = self._resampled[1]
        limits = self._limits(rule.limits.inclusive)  # The settings may have been assigned since.
        rule = replace(rule, limits=limits, retention_ratio=self.retention_ratio)
        if timeline.is_last(call.step, self.last_steps):
            return Decision("last step")
        return rule.decide(call.state.drift, call.step, call.branch)


class TeaCache(HasThreshold, MeasuresTensors, StackCache):
    """Skip the steps on which the first block's input, the `signal` of `run`, barely changes.

    Each decision takes one host sync. The first and last steps are always computed. So is a step
    whose signal, or whose previous step's signal, is zero or not finite, and a step at which the
    polynomial is negative.

    Args:
        coefficients: A polynomial that was fitted to the model, with the highest power first. It
            turns the relative L1 change of the signal into an estimate of the residual's change.
        threshold: The estimated change that may accumulate between two computed steps. At 0,
            nothing is skipped.
        group: The process group whose ranks each hold a shard of the signal. They then decide as
            one process would, and every rank must make every call.
        num_steps, max_skip_steps, forecast, backend: These are as for `MagCache`.

    Example:
        >>> cache = TeaCache([1.0, 0.0], num_steps=5, threshold=0.25)
        >>> for step in range(5):
        ...     x = torch.full((6, 8), 1.1**step)
        ...     (y,) = cache.run(torch.sin, (x,), step=step, signal=x)
        >>> cache.skipped_steps()
        [1, 2]
    """

    coefficients = Setting(lambda _, value: _settings.polynomial(value))

    signal_kind = "modulated input"

    def __init__(
        self,
        coefficients: _settings.Numbers,
        *,
        num_steps: int | None = None,
        threshold: float = 0.2,
        max_skip_steps: int | None = 2,
        group: "dist.ProcessGroup | None" = None,
        forecast: Forecast = "linear",
        backend: Backend = "auto",
    ) -> None:
        super().__init__(num_steps, forecast, backend)
        self.coefficients, self.group = coefficients, group
        self.threshold, self.max_skip_steps = threshold, max_skip_steps

    @classmethod
    def for_model(
        cls,
        model: str,
        *,
        num_steps: int | None = None,
        variant: str | None = None,
        **settings: Any,
    ) -> Self:
        """Make a cache with the polynomial, threshold and warm-up that TeaCache's authors publish.

        The arguments are as for `MagCache.for_model`.

        Example:
            >>> cache = TeaCache.for_model("Wan2.1-T2V-14B", variant="use_ret_steps")
        """
        preset = _presets.find("TeaCache", model, variant)
        cache = cls(**{**preset.arguments, **settings}, num_steps=num_steps)
        cache.preset = preset
        return cache

    def _decide(self, call: BlockPass, inputs: list[Tensor], signal: list[Tensor]) -> Decision:
        count = call.request.timeline.num_steps
        assert count is not None
        published = self.preset.rule if self.preset else {}
        rule = TeaRule(self.coefficients, count, self._limits(), **published)
        sums = self._over_ranks(advance_signal(call, signal, self.backend))
        return rule.decide(call.state.drift, call.step, sums.tolist())


def advance_signal(call: BlockPass, signal: list[Tensor], backend: str) -> list[Tensor]:
    """Remember `signal`, and return the `l1_sums` of each of its groups against the last signal."""
    state, groups = call.state, call.groups(signal)
    if not state.signal:
        state.signal = [_streams.snapshot(group, backend) for group in groups]
        return list(map(_streams.unknown_sums, groups))
    pairs = zip(groups, state.signal, strict=True)
    results = [_streams.l1_sums(*pair, True, backend) for pair in pairs]
    state.signal = [copies for _, copies in results]
    return [sums for sums, _ in results]
