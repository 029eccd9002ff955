"""FirstBlockCache."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from tokensieve import _validate
from tokensieve._ops import Backend
from tokensieve.reference.step_cache import FirstBlockRule
from tokensieve.step_cache import _settings, _streams
from tokensieve.step_cache._base import Branch, StepCache


class FirstBlockCache(StepCache):
    """Always runs the first block, and skips the others while its residual barely changes.

    It needs no table. Each decision is one host sync.

    Args:
        threshold: The most relative L1 change in the first block's residual since the last
            computed step. At 0 nothing is skipped.
        max_skip_steps: The most steps skipped in a row, or None.
        num_steps: The steps of a request, if known. A branch then frees its tensors at the last.
        group: As for `TeaCache`.

    Example:
        >>> cache = FirstBlockCache(threshold=0.25)
        >>> for step in range(5):
        ...     x = torch.full((6, 8), 1.1**step)
        ...     (y,) = cache.run([lambda x: 2 * x, torch.sin, torch.cos], (x,), step=step)
        >>> cache.skipped_steps()
        [1, 2, 4]
    """

    _reads_signal = True
    """To `_begin`, the first block's inputs are the signal, and its outputs the streams."""

    def __init__(
        self,
        *,
        threshold: float = 0.05,
        max_skip_steps: int | None = None,
        num_steps: int | None = None,
        group: "dist.ProcessGroup | None" = None,
        backend: Backend = "auto",
    ) -> None:
        count = None if num_steps is None else _validate.integer("num_steps", num_steps, 1)
        super().__init__(count, backend)
        self._rule = FirstBlockRule(*_settings.limits(threshold, max_skip_steps))
        self._group = _settings.group(group)

    @property
    def num_steps(self) -> int | None:
        return self._steps.count

    def run(
        self,
        blocks: Iterable[Callable[..., Any]],
        streams: Sequence[Tensor | None],
        *,
        step: int,
        branch: int = 0,
    ) -> tuple[Any, ...]:
        """Call the first block, and then either the others or add their last residual.

        Args:
            blocks: Two or more, such as a `ModuleList` or `(first, rest)`. Each takes the streams
                and returns them.
            streams, step, branch: As for `MagCache.run`.
        """
        listed = list(blocks) if isinstance(blocks, Iterable) else []
        if len(listed) < 2 or not all(map(callable, listed)):
            raise TypeError(
                "blocks must be two or more callables, such as (first, rest), "
                f"got {[type(x).__name__ for x in listed] or type(blocks).__name__}"
            )
        inputs, step, branch = self._checked(streams, step, branch)
        before = _streams.placed(_streams.snapshot(inputs, self._backend), streams)
        result = listed[0](*streams)
        _streams.pairs("the result of blocks[0]", result, "streams", before, self._backend)
        result = _streams.placed(_streams.present(result), streams)

        call = self._begin(result, step, branch, before)
        del before
        for block in () if call.skips else listed[1:]:
            result = block(result) if isinstance(result, Tensor) else block(*result)
        return self._finish(call, result)

    def _skips(
        self, state: Branch, branch: int, inputs: list[Tensor], signal: list[Tensor]
    ) -> bool:
        _streams.require_alike("the first block's result", inputs, "its streams", signal)
        if state.signal:
            sums, residuals = _streams.residual_sums(inputs, signal, state.signal, self._backend)
        else:
            sums = _streams.unknown_sums(inputs)
            residuals = _streams.store_residuals(inputs, signal, self._backend)
        if self._group is not None:
            dist.all_reduce(sums, group=self._group)
        skips = self._rule.skips(state.drift, sums.tolist())
        state.signal = state.signal if skips else residuals
        return skips
