"""Hold requests to the number of steps that their cache was built for."""

import warnings

from tokensieve import _validate


class Steps:
    """A schedule is wrong for a request of another length, so a longer one raises.

    A shorter one warns, once it is known to be over. With no `count`, any length will do.
    """

    def __init__(self, count: int | None) -> None:
        self.count = count
        self._reached = 0

    def checked(self, name: str, step: object) -> int:
        index = _validate.integer(name, step, -_validate.MAX_INT64)
        if self.count is not None and not 0 <= index < self.count:
            raise ValueError(
                f"{name} must be from 0 to {self.count - 1}, got {index}: "
                f"the step cache has num_steps={self.count}"
            )
        return _validate.integer(name, index, 0)

    def is_last(self, step: int) -> bool:
        return step + 1 == self.count

    def reach(self, step: int) -> None:
        if step == 0 and self._reached > 1:  # Further branches come to step 0 too.
            self.finish()
        self._reached = max(self._reached, step + 1)

    def finish(self) -> None:
        steps = self._reached
        self.forget()
        if self.count is not None and 0 < steps < self.count:
            message = f"a request ran {steps} steps, and its step cache has num_steps={self.count}"
            warnings.warn(message, stacklevel=2)

    def forget(self) -> None:
        self._reached = 0
