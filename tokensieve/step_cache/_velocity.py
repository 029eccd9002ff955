"""VelocityCache is the step cache that vllm-omni's Kandinsky 6 loop consults."""

import functools
from typing import Any, Literal

from torch import Tensor

from tokensieve import _validate
from tokensieve.reference.step_cache_rules import Drift, MagRule, Table, VllmOmniRule, nearest_rows
from tokensieve.step_cache import _settings
from tokensieve.step_cache._base import HasThreshold
from tokensieve.step_cache._request import checked_step, warn_if_short
from tokensieve.step_cache._settings import Setting


def _checked_rule(name: str, rule: str) -> str:
    if rule not in ("magcache", "vllm-omni"):
        raise ValueError(f"{name} must be 'magcache' or 'vllm-omni', got {rule!r}")
    return rule


class VelocityCache(HasThreshold):
    """Reuse the model's whole output on the steps that MagCache would skip for branch 0.

    This class replaces the object that vllm-omni reads from `transformer._k6_step_cache`. That loop
    is newer than vllm-omni 0.30. A step that does not follow the last one starts a new request, so
    one object serves request after request.

    Args:
        ratios, threshold, max_skip_steps, retention_ratio: These are as for `MagCache`.
        num_steps: The number of steps in a request.
        rule: With `"vllm-omni"`, the cache follows that engine's own schedule, so that it
            reproduces outputs that were made with it.

    Example:
        >>> from tokensieve.step_cache import KANDINSKY6_PRO_RATIOS
        >>> cache = VelocityCache(KANDINSKY6_PRO_RATIOS, num_steps=20)
        >>> for step in range(20):
        ...     if not cache.should_skip(step):
        ...         cache.store(torch.randn(4), torch.randn(4))
        ...     velocity = cache.last_cond
        >>> len(cache.skipped_steps())
        15
    """

    ratios = Setting(lambda _, value: _settings.table(value))
    retention_ratio = Setting(_settings.share)
    rule = Setting(_checked_rule)

    last_cond: Any
    last_uncond: Any
    _step: int
    _drift: Drift

    def __init__(
        self,
        ratios: _settings.Ratios,
        *,
        num_steps: int,
        threshold: float = 0.24,
        max_skip_steps: int | None = 5,
        retention_ratio: float = 0.1,
        rule: Literal["magcache", "vllm-omni"] = "magcache",
    ) -> None:
        self._num_steps = _validate.integer("num_steps", num_steps, 1)
        self.ratios, self.retention_ratio, self.rule = ratios, retention_ratio, rule
        self.threshold, self.max_skip_steps = threshold, max_skip_steps
        self.reset()

    @property
    def num_steps(self) -> int:
        return self._num_steps

    def should_skip(self, step_index: int) -> bool:
        """Return whether to skip this step. Call it exactly once for each step.

        If it returns False, compute the velocity and pass it to `store`.
        """
        step = checked_step("step_index", step_index, self._num_steps)
        if step == 0:
            warn_if_short(self._step + 1, self._num_steps)
        if step == 0 or step != self._step + 1:
            self.reset()
        self._step = step
        if self.last_cond is not None and not self._rule().decide(self._drift, step, 0).reason:
            self._skipped.append(step)
            return True
        self._drift = Drift()
        return False

    def store(self, cond: Any, uncond: Any) -> None:
        """Keep copies of the velocities, which are tensors or tuples of tensors.

        The copies are `last_cond` and `last_uncond`. Read them, but do not change them.
        """
        self.last_cond = _copied(cond)
        self.last_uncond = self.last_cond if uncond is cond else _copied(uncond)

    def attach(self, transformer: object) -> None:
        """Put this cache where the loop looks. Setting that attribute to None takes it off."""
        transformer._k6_step_cache = self  # type: ignore[attr-defined]

    def skipped_steps(self) -> list[int]:
        """Return the steps that were skipped in the latest request."""
        return list(self._skipped)

    def reset(self) -> None:
        """Free the stored velocities, and forget the current request."""
        self.last_cond = self.last_uncond = None
        self._step = -1
        self._drift = Drift()
        self._skipped: list[int] = []

    def _rule(self) -> MagRule:
        if self.rule == "vllm-omni":
            return VllmOmniRule(self.ratios, self._limits(), self.retention_ratio)
        return MagRule(
            _resampled(self.ratios, self._num_steps), self._limits(), self.retention_ratio
        )


@functools.lru_cache(8)
def _resampled(table: Table, num_steps: int) -> Table:
    return tuple(table[row] for row in nearest_rows(len(table), num_steps))


def _copied(velocity: Any) -> Any:
    if isinstance(velocity, tuple):
        return tuple(map(_copied, velocity))
    if isinstance(velocity, list):
        return list(map(_copied, velocity))
    return velocity.detach().clone() if isinstance(velocity, Tensor) else velocity
