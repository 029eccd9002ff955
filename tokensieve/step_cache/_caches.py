"""MagCache and TeaCache."""

from dataclasses import replace
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor

from tokensieve import _validate
from tokensieve._ops import Backend
from tokensieve.reference.step_cache import MagRule, TeaRule, nearest_rows, resampled
from tokensieve.step_cache import _presets, _settings, _streams
from tokensieve.step_cache._base import Branch, StackCache


class MagCache(StackCache):
    """Skips steps on which, by a calibrated table, the residual's magnitude barely changes.

    The schedule does not depend on the data, so there is no sync, and all ranks agree.

    Args:
        ratios: `[steps, B]` for B branches, or `[steps]` for any branch. A table for another
            number of steps is resampled.
        num_steps: The steps of a request.
        threshold: The error that may build up between computed steps. At 0 nothing is skipped.
        max_skip_steps: The most steps skipped in a row, or None.
        retention_ratio: This first share of the steps is always computed.

    Example:
        >>> cache = MagCache([1.0, 1.01, 1.01, 1.01, 1.3], num_steps=5)
        >>> for step in range(5):
        ...     video, audio = torch.randn(6, 8), torch.randn(3, 4)
        ...     video, audio = cache.run(lambda v, a: (v + 1, a - 1), (video, audio), step=step)
        >>> cache.skipped_steps()
        [1, 2]
    """

    _follows_pipeline = False
    """Whether a pipeline may say at which step its second expert starts."""

    def __init__(
        self,
        ratios: _settings.Ratios,
        *,
        num_steps: int,
        threshold: float = 0.12,
        max_skip_steps: int | None = 2,
        retention_ratio: float = 0.2,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(num_steps, backend)
        table = resampled(_settings.table(ratios), self._num_steps)
        retention_ratio = _validate.fraction("retention_ratio", retention_ratio, closed=True)
        self._rule = MagRule(table, *_settings.limits(threshold, max_skip_steps), retention_ratio)
        if len(table[0]) > 1:
            self._last_branch = len(table[0]) - 1

    @classmethod
    def for_model(
        cls,
        model: str,
        *,
        num_steps: int,
        variant: str | None = None,
        switch_step: int | None = None,
        **settings: Any,
    ) -> Self:
        """The table that MagCache's authors publish for a checkpoint, with their settings and rule.

        Args:
            model: Such as `"Wan2.1-T2V-14B"`. An unknown name lists the known ones.
            num_steps: The steps of a request.
            variant: Where a model has several tables. By default it is the first.
            switch_step: For Wan 2.2's two experts, the second one's first step. By default it is
                that of the pipeline given to `enable_step_cache`, or else that of the table.
            settings: Arguments of the constructor, in place of the authors'.

        Example:
            >>> cache = MagCache.for_model("FLUX.1-dev", num_steps=28, threshold=0.1)
        """
        preset = _presets.find("MagCache", model, variant)
        cache = cls(**{**preset.arguments, **settings}, num_steps=num_steps)
        rule = dict(preset.rule)
        rows = nearest_rows(len(preset.arguments["ratios"]), cache.num_steps)
        never, switch_row = rule.pop("never_skip_rows", ()), rule.pop("switch_row", None)
        rule["never_skip"] = frozenset(step for step, row in enumerate(rows) if row in never)
        if switch_step is not None:
            if switch_row is None:
                raise ValueError(f"switch_step is for two experts, and {model} has one")
            rule["switch_step"] = _validate.integer("switch_step", switch_step, 0, cache.num_steps)
        elif switch_row is not None:
            rule["switch_step"] = sum(row < switch_row for row in rows)
            cache._follows_pipeline = True
        cache._preset, cache._rule = preset, replace(cache._rule, **rule)
        return cache

    def _switch_at(self, step: int) -> None:
        self._rule = replace(self._rule, switch_step=step)

    def _warms_up(self, step: int, branch: int) -> bool:
        return self._rule.retains(step, branch)

    def _skips(
        self, state: Branch, branch: int, inputs: list[Tensor], signal: list[Tensor]
    ) -> bool:
        return self._rule.skips(state.drift, state.step, branch)


class TeaCache(StackCache):
    """Skips steps on which `run`'s `signal` barely changes. Each decision is one host sync.

    The first and last steps are computed, and so is one whose signal is, or was, zero or NaN.

    Args:
        coefficients: A polynomial fitted to the model, highest power first. It turns the signal's
            relative L1 change into the residual's.
        num_steps: The steps of a request.
        threshold: The change that may build up between computed steps. At 0 nothing is skipped.
        max_skip_steps: The most steps skipped in a row, or None.
        group: The ranks that each hold a shard of the signal. They then decide as one process
            would, and all must make every call.

    Example:
        >>> cache = TeaCache([1.0, 0.0], num_steps=5, threshold=0.25)
        >>> for step in range(5):
        ...     x = torch.full((6, 8), 1.1**step)
        ...     (y,) = cache.run(torch.sin, (x,), step=step, signal=x)
        >>> cache.skipped_steps()
        [1, 2]
    """

    _reads_signal = True

    def __init__(
        self,
        coefficients: _settings.Numbers,
        *,
        num_steps: int,
        threshold: float = 0.2,
        max_skip_steps: int | None = None,
        group: "dist.ProcessGroup | None" = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(num_steps, backend)
        limits = _settings.limits(threshold, max_skip_steps)
        self._rule = TeaRule(_settings.polynomial(coefficients), self._num_steps, *limits)
        self._group = _settings.group(group)

    @classmethod
    def for_model(
        cls, model: str, *, num_steps: int, variant: str | None = None, **settings: Any
    ) -> Self:
        """The polynomial that TeaCache's authors publish, with their threshold and warm-up.

        The arguments are as for `MagCache.for_model`.

        Example:
            >>> cache = TeaCache.for_model("Wan2.1-T2V-14B", num_steps=50, variant="use_ret_steps")
        """
        preset = _presets.find("TeaCache", model, variant)
        cache = cls(**{**preset.arguments, **settings}, num_steps=num_steps)
        cache._preset, cache._rule = preset, replace(cache._rule, **preset.rule)
        return cache

    def _skips(
        self, state: Branch, branch: int, inputs: list[Tensor], signal: list[Tensor]
    ) -> bool:
        sums = advance_signal(state, signal, self._backend)
        if self._group is not None:
            dist.all_reduce(sums, group=self._group)
        return self._rule.skips(state.drift, state.step, sums.tolist())


def advance_signal(state: Branch, signal: list[Tensor], backend: str) -> Tensor:
    """Remember `signal`, and return its `l1_sums` against the last one."""
    if state.signal:
        result: tuple[Tensor, list[Tensor]] = _streams.l1_sums(signal, state.signal, True, backend)
        sums, state.signal = result
        return sums
    state.signal = _streams.snapshot(signal, backend)
    return _streams.unknown_sums(signal)
