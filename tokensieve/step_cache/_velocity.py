"""The cache that vllm-omni's Kandinsky 6 loop consults."""

from typing import Any, Literal

from torch import Tensor

from tokensieve import _validate
from tokensieve.reference.step_cache import Drift, MagRule, VllmOmniRule, resampled
from tokensieve.step_cache import _settings
from tokensieve.step_cache._steps import Steps


class VelocityCache:
    """Reuses the model's whole output on the steps that MagCache would skip for branch 0.

    It is a drop-in for the object at `transformer._k6_step_cache`. A step that does not follow the
    last one starts afresh, so one object serves request after request.

    Args:
        ratios, num_steps, threshold, max_skip_steps, retention_ratio: As for `MagCache`.
        rule: `"vllm-omni"` gives that engine's own schedule, to match old outputs.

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
        num_steps = _validate.integer("num_steps", num_steps, 1)
        self._steps = Steps(num_steps)
        table, limits = _settings.table(ratios), _settings.limits(threshold, max_skip_steps)
        retention_ratio = _validate.fraction("retention_ratio", retention_ratio, closed=True)
        if rule == "magcache":
            self._rule = MagRule(resampled(table, num_steps), *limits, retention_ratio)
        elif rule == "vllm-omni":
            self._rule = VllmOmniRule(table, *limits, retention_ratio)
        else:
            raise ValueError(f"rule must be 'magcache' or 'vllm-omni', got {rule!r}")
        self.reset()

    def should_skip(self, step_index: int) -> bool:
        """Ask once for each step. If not, compute the velocity and `store` it."""
        step = self._steps.checked("step_index", step_index)
        self._steps.reach(step)
        if step == 0 or step != self._step + 1:
            self._start_request()
        self._step = step
        if self.last_cond is not None and self._rule.skips(self._drift, step, 0):
            self._skipped.append(step)
            return True
        self._drift = Drift()
        return False

    def store(self, cond: Any, uncond: Any) -> None:
        """Keep copies of the velocities: tensors, or tuples of them. Only read those copies."""
        self.last_cond = _copied(cond)
        self.last_uncond = self.last_cond if uncond is cond else _copied(uncond)

    def attach(self, transformer: object) -> None:
        """Put this cache where the loop looks. Setting that attribute to None takes it off."""
        transformer._k6_step_cache = self  # type: ignore[attr-defined]

    def skipped_steps(self) -> list[int]:
        """The steps skipped in the latest request."""
        return list(self._skipped)

    def reset(self) -> None:
        """Forget everything."""
        self._steps.forget()
        self._start_request()

    def _start_request(self) -> None:
        self.last_cond = self.last_uncond = None
        self._step = -1
        self._drift = Drift()
        self._skipped: list[int] = []


def _copied(velocity: Any) -> Any:
    if isinstance(velocity, tuple):
        return tuple(map(_copied, velocity))
    if isinstance(velocity, list):
        return list(map(_copied, velocity))
    return velocity.detach().clone() if isinstance(velocity, Tensor) else velocity
