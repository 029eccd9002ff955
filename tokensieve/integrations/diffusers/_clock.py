"""Tell a call's step and branch from its inputs, for pipelines that do not say."""

import math

import torch
from torch import Tensor

from tokensieve import _validate

KNOWN_BRANCHES = {"cond": 0, "uncond": 1}
OTHER_NOISE = 0.25
"""Of the largest latent. A step too short to change a rounded timestep moves the latents by a few
hundredths of that at most, and another request's noise differs by about the whole of it."""


class StepClock:
    """Follows one request. Timesteps fall, and the branches of a step share its timestep.

    Counting calls would need no sync, but it goes wrong in silence when guidance is turned off or
    a request is cut short.
    """

    def __init__(self) -> None:
        self.step = -1
        self._time = self._first_time = -math.inf
        self._latents: Tensor | None = None
        """Those of the step's first call."""
        self._seen: list[int] = []
        self._named: dict[str, int] = {}

    def told(self, step: int, name: str) -> tuple[int, int]:
        self.step = _validate.integer("step_index", step, 0)
        return self.step, self._branch_named(name)

    def advance(self, timestep: Tensor, latents: Tensor, name: str | None) -> tuple[int, int]:
        """The step and branch of a call. With no name, the same latents mean the next branch."""
        timestep = torch.as_tensor(timestep)
        time, moved = self._measure(timestep, latents.detach())
        named = None if name is None else self._branch_named(name)
        repeats = time == self._time and (moved > 0 if named is None else named in self._seen)

        if repeats and time == self._first_time:  # The next step, or a request after a short one.
            starts = moved > OTHER_NOISE or (moved == 0 and self.step == 0)
        elif repeats and timestep.is_floating_point() and timestep.element_size() > 2:
            # Only a rounded timestep is shared by two steps.
            raise ValueError(
                f"the step cache cannot tell the step, as timestep {time:g} came again with other "
                "latents: call the transformer within cache_context(branch_name, step_index=i)"
            )
        else:
            starts = time > self._time
        if starts:
            self.step, self._first_time = -1, time
        if repeats or time != self._time:
            self.step, self._time, self._seen = self.step + 1, time, []
            self._latents = latents.detach().clone()
        self._seen.append(len(self._seen) if named is None else named)
        return self.step, self._seen[-1]

    def _measure(self, timestep: Tensor, latents: Tensor) -> tuple[float, float]:
        """In one sync: the time, and the latents' largest change over their largest value.

        Tokens that are given, such as a first frame's, have a lower timestep than the others.
        """
        time, before = timestep.max().float(), self._latents
        if before is None or (before.shape, before.device) != (latents.shape, latents.device):
            return time.item(), math.inf
        change, size = (x.nan_to_num().abs().max().float() for x in (latents - before, before))
        now, moved = torch.stack([time.to(size), (change / size).nan_to_num()]).tolist()
        return now, moved

    def _branch_named(self, name: str) -> int:
        """Names other than diffusers' own two take the lowest free number."""
        if name not in self._named:
            choices = KNOWN_BRANCHES.get(name, 0), *range(len(self._named) + 1)
            self._named[name] = next(n for n in choices if n not in self._named.values())
        return self._named[name]
