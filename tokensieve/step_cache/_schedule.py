"""A schedule is a step cache whose computed steps are fixed in advance."""

from collections.abc import Iterable
from typing import Any, Self

from torch import Tensor

from tokensieve import _validate
from tokensieve._ops import Backend
from tokensieve.reference.step_cache_rules import Decision, WideningSteps
from tokensieve.step_cache import _settings
from tokensieve.step_cache._base import StackCache
from tokensieve.step_cache._host import BlockPass
from tokensieve.step_cache._settings import Fixed, Forecast, Setting


def _checked_steps(name: str, steps: Any) -> frozenset[int] | WideningSteps:
    if isinstance(steps, WideningSteps):
        return steps
    if isinstance(steps, str | bytes) or not isinstance(steps, Iterable):
        raise TypeError(f"{name} must be the numbers of the steps to compute, got {steps!r}")
    return frozenset(_validate.integer(f"each of {name}", step, 0) for step in steps)


class Schedule(StackCache):
    """Compute the given steps, and skip all others.

    A step that has no usable residual is computed too, such as the first step of a request or of a
    second expert. A schedule works with any model, and it needs no table and no host sync.

    Args:
        steps: The numbers of the steps to compute. They count from the first step that runs.
        num_steps, last_steps, forecast, backend: These are as for `MagCache`. The last steps can
            be computed only if the number of steps is known.

    Example:
        >>> cache = Schedule([0, 1, 4])
        >>> for step in range(4):
        ...     (y,) = cache.run(lambda x: x + 10 * step, (torch.zeros(1),), step=step)
        >>> y, cache.skipped_steps()
        (tensor([30.]), [2, 3])
    """

    steps = Setting(_checked_steps)
    last_steps = Setting(_settings.count)
    warmup_steps, window, growth = Fixed(), Fixed(), Fixed()

    def __init__(
        self,
        steps: Iterable[int],
        *,
        num_steps: int | None = None,
        last_steps: int = 0,
        forecast: Forecast = "linear",
        backend: Backend = "auto",
    ) -> None:
        super().__init__(num_steps, forecast, backend)
        self.steps, self.last_steps = steps, last_steps

    @classmethod
    def widening(
        cls, warmup_steps: int = 5, window: float = 2.0, growth: float = 0.75, **settings: Any
    ) -> Self:
        """Make Spectrum's schedule (arXiv 2603.01623), whose gaps widen as a request goes on.

        After the warm-up, a step is computed if it is the ⌊window⌋-th since the last scheduled one,
        and the window then grows. Of 50 steps, the defaults compute 0 to 4, 6, 8, 11, 15, 20, 25,
        31, 38, 46 and the last.

        Args:
            warmup_steps: The number of steps at the start that are all computed.
            window: The first distance between two computed steps. It must be at least 1.
            growth: What is added to the window after each computed step.
            settings: The constructor's other arguments. Here `last_steps` defaults to 1.

        Example:
            >>> cache = Schedule.widening()
            >>> for step in range(12):
            ...     (y,) = cache.run(torch.sin, (torch.ones(6, 8),), step=step)
            >>> cache.skipped_steps()
            [5, 7, 9, 10]
        """
        steps: Any = WideningSteps(
            _validate.integer("warmup_steps", warmup_steps, 0),
            _validate.number("window", window, 1, _validate.MAX_INT32),
            _validate.number("growth", growth, 0, _validate.MAX_INT32),
        )
        return cls(steps, **{"last_steps": 1, **settings})

    def __repr__(self) -> str:
        steps = self.steps
        if isinstance(steps, WideningSteps):
            start = f"Schedule.widening({steps.warmup_steps}, {steps.window}, {steps.growth}"
        else:
            start = f"Schedule({sorted(steps)}"
        return f"{start}, last_steps={self.last_steps}, forecast={self.forecast!r})"

    def needs_num_steps(self) -> bool:
        return False

    def _decide(self, call: BlockPass, inputs: list[Tensor], signal: list[Tensor]) -> Decision:
        if call.request.timeline.is_last(call.step, self.last_steps):
            return Decision("last step")
        return Decision("schedule" if call.step in self.steps else None)
