"""A request is one run of the denoising loop. It owns all that a cache remembers of that run."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from tokensieve import _validate
from tokensieve.reference.step_cache_rules import Drift
from tokensieve.step_cache._conditioning import Conditioning
from tokensieve.step_cache._report import Row


class Timeline(NamedTuple):
    """This says which steps of the whole schedule a request runs, and how they are sampled."""

    num_steps: int | None
    """The number of steps that run, if it is known. A cache counts them from 0."""
    first_step: int = 0
    """The number of steps before those, which image-to-image leaves out."""
    switch_step: int | None = None
    """The number of steps that run before a second expert takes over."""
    heun: bool = False
    """Whether each noise level after the first is evaluated at two steps in a row."""
    fresh_noise: bool = False
    """Whether the sampler adds fresh noise at each step."""

    def level(self, step: int) -> int:
        """Return the number of the step's noise level."""
        return (step + 1) // 2 if self.heun else step

    def is_last(self, step: int, count: int = 1) -> bool:
        """Return whether the step is known to be among the last `count`."""
        return self.num_steps is not None and step >= self.num_steps - count


@dataclass
class BranchState:
    """This is what one guidance branch remembers of its request."""

    step: int
    """The branch's latest step."""
    form: object
    """The shapes, dtypes and device that its tensors are valid for."""
    source: object
    conditioning: Conditioning
    drift: Drift = field(default_factory=Drift)
    residuals: list[Tensor] = field(default_factory=list)
    level: int = 0
    earlier: list[Tensor] = field(default_factory=list)
    """The residuals of an earlier noise level. Only a forecast keeps them."""
    earlier_level: int = 0
    signal: list[list[Tensor]] = field(default_factory=list)
    needs_grad: bool = False
    """Whether the blocks' latest result required grad."""


@dataclass(eq=False)
class Request:
    """No tensor passes from one request to another."""

    timeline: Timeline
    calls_per_step: int | None = None
    """If `cache.request` has opened it, the number of calls without a name that make one step."""
    repeated_step: int | None = None
    """Its first step, if that was also the step at which the request before it stopped."""
    branches: dict[int, BranchState] = field(default_factory=dict)
    steps: dict[Hashable, int] = field(default_factory=dict)
    """The latest step of each key. A key is a branch's number, or a host's name for a branch."""
    numbers: dict[Hashable, int] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    @property
    def step(self) -> int:
        """The latest step that has run, or −1."""
        return max(self.steps.values(), default=-1)

    def number(self, key: Hashable, step: int, usual: int) -> int:
        """Return a key's branch. One that is no longer called does not hold on to its number."""
        taken = {n for other, n in self.numbers.items() if self.steps.get(other) == step}
        choices = self.numbers.get(key, usual), *range(len(taken) + 1)
        self.numbers[key] = next(n for n in choices if n not in taken)
        return self.numbers[key]

    def checked_step(self, key: Hashable, step: int | None) -> int:
        """Return the step of a call. If none is given, a branch that comes again starts one."""
        if step is None:
            step = self.step + (self.steps.get(key, -1) == self.step)
            if self.timeline.is_last(step, 0):
                raise ValueError(
                    f"all {step} steps of cache.request({step}) have run. If a step has several "
                    "calls, give each its own branch or cache_context, or give calls_per_step"
                )
        if self.steps.get(key, -1) >= step:
            raise called_twice(step)
        return checked_step("step", step, self.timeline.num_steps)


def called_twice(step: int) -> ValueError:
    return ValueError(
        f"one branch was called twice at step {step}. Windows or threads must not share a "
        "residual, so give each its own branch or cache_context. A pipeline that never steps its "
        "scheduler must give cache_context the step_index"
    )


def checked_step(name: str, step: object, count: int | None) -> int:
    """Return `step` as an int, or raise if it lies outside a request of `count` steps."""
    index = _validate.integer(name, step, -_validate.MAX_INT64)
    if count is not None and not 0 <= index < count:
        raise ValueError(
            f"{name} must be from 0 to {count - 1}, got {index}: "
            f"the step cache has num_steps={count}"
        )
    return _validate.integer(name, index, 0)


def warn_if_short(steps: int, count: int | None) -> None:
    if count is not None and 1 < steps < count:
        message = f"a request ran {steps} steps, and its step cache has num_steps={count}"
        warnings.warn(message, stacklevel=2)
