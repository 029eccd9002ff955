"""FirstBlockCache runs the first block at every step, and decides from that block's residual."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from tokensieve._ops import Backend
from tokensieve.reference.step_cache_rules import Decision, FirstBlockRule
from tokensieve.step_cache import _settings, _streams
from tokensieve.step_cache._base import HasThreshold, MeasuresTensors, StepCache
from tokensieve.step_cache._host import BlockPass
from tokensieve.step_cache._settings import Forecast, Setting


class FirstBlockCache(HasThreshold, MeasuresTensors, StepCache):
    """Always run the first block, and skip the others while its residual barely changes.

    This cache needs no table. Each decision takes one host sync, and every sample of a batch must
    allow a skip.

    Args:
        threshold: The largest relative L1 change in the first block's residual, since the last
            computed step, at which the other blocks are skipped. At 0, nothing is skipped.
        max_skip_steps: The largest number of steps that are skipped in a row, or None for no limit.
        warmup_steps: The number of steps at the start of a request that are never skipped.
        min_steps: A request of fewer steps than this skips nothing.
        num_steps, group, forecast, backend: These are as for `TeaCache`. Only `min_steps` needs
            `num_steps`, but with it a branch frees its tensors at the last step.

    Example:
        >>> cache = FirstBlockCache(threshold=0.25, warmup_steps=0)
        >>> for step in range(5):
        ...     x = torch.full((6, 8), 1.1**step)
        ...     (y,) = cache.run([lambda x: 2 * x, torch.sin, torch.cos], (x,), step=step)
        >>> cache.skipped_steps()
        [1, 2, 4]
    """

    warmup_steps, min_steps = Setting(_settings.count), Setting(_settings.count)

    signal_kind = "first block"

    def __init__(
        self,
        *,
        threshold: float = 0.2,
        max_skip_steps: int | None = 2,
        warmup_steps: int = 3,
        min_steps: int = 0,
        num_steps: int | None = None,
        group: "dist.ProcessGroup | None" = None,
        forecast: Forecast = "linear",
        backend: Backend = "auto",
    ) -> None:
        super().__init__(num_steps, forecast, backend)
        self.warmup_steps, self.min_steps, self.group = warmup_steps, min_steps, group
        self.threshold, self.max_skip_steps = threshold, max_skip_steps

    def run(
        self,
        blocks: Iterable[Callable[..., Any]],
        streams: Sequence[Tensor | None],
        *,
        step: int | None = None,
        branch: int = 0,
        conditioning: Any = None,
    ) -> tuple[Any, ...]:
        """Call the first block, and then either call the others or add their stored residual.

        Args:
            blocks: Two or more blocks, such as a `ModuleList` or `(first, rest)`. Each one takes
                the streams and returns them.
            streams, step, branch, conditioning: These are as for `MagCache.run`.
        """
        listed = list(blocks) if isinstance(blocks, Iterable) else []
        if len(listed) < 2 or not all(map(callable, listed)):
            raise TypeError(
                "blocks must be two or more callables, such as (first, rest), "
                f"got {[type(x).__name__ for x in listed] or type(blocks).__name__}"
            )
        call = self._pass_of(streams, step, branch, conditioning)
        inputs = _streams.tensors("streams", streams, self.backend)
        before = _streams.placed(_streams.snapshot(inputs, self.backend), streams)
        result = listed[0](*streams)
        _streams.pairs("the result of blocks[0]", result, "streams", before, self.backend)
        result = _streams.placed(_streams.present(result), streams)
        self.begin(call, result, before)
        del before
        for block in () if call.skips else listed[1:]:
            result = block(result) if isinstance(result, Tensor) else block(*result)
        return self.finish(call, result)

    def needs_num_steps(self) -> bool:
        return self.min_steps > 0

    def _decide(self, call: BlockPass, inputs: list[Tensor], signal: list[Tensor]) -> Decision:
        """Here `signal` is what the first block was given, and `inputs` is what it returned."""
        _streams.require_alike("the first block's result", inputs, "its streams", signal)
        state, timeline = call.state, call.request.timeline
        if timeline.num_steps and timeline.level(timeline.num_steps - 1) + 1 < self.min_steps:
            return Decision("min_steps")
        pairs = list(zip(call.groups(inputs), call.groups(signal), strict=True))
        if state.signal:
            groups = zip(pairs, state.signal, strict=True)
            results = [_streams.residual_sums(*pair, last, self.backend) for pair, last in groups]
        else:
            residuals = [_streams.store_residuals(*pair, self.backend) for pair in pairs]
            results = [(_streams.unknown_sums(group), group) for group in residuals]
        sums = self._over_ranks([each for each, _ in results])
        rule = FirstBlockRule(self._limits(inclusive=True), self.warmup_steps)
        decision = rule.decide(state.drift, call.step, sums.tolist())
        if decision.reason or call.veto:
            state.signal = [group for _, group in results]  # The step will be computed.
        return decision
