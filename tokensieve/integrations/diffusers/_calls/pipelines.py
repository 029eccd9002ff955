"""This module reads a diffusers pipeline: its transformers, and what its scheduler knows."""

import functools
import inspect
import re
from typing import Any

from torch import nn

from tokensieve.integrations._modules import unwrapped

TRANSFORMERS = "transformer", "transformer_2", "transformer_ref"
STOCHASTIC = re.compile(
    "Ancestral|DDPM|LCM|TCD|SCM|SDE|Sde|Stochastic|SASolver|CosineDPM|CogVideoXDPM|RePaint|UnCLIP"
)
"""The schedulers that have one of these in their names add fresh noise at their steps."""


def transformers_of(given: object) -> list[nn.Module]:
    """Return the transformers of a pipeline, or a list of the one transformer that is given."""
    if isinstance(given, nn.Module):
        return [unwrapped("transformer", given)]
    parts = {name: getattr(given, name, None) for name in TRANSFORMERS}
    models = [unwrapped(name, part) for name, part in parts.items() if part is not None]
    if not models:
        raise TypeError(
            f"transformer must be a torch module, got {type(given).__name__}. "
            "It may also be a pipeline that has a transformer"
        )
    return list(dict.fromkeys(models))


def running_pipelines() -> tuple[list[Any], bool]:
    """Return the local variables of this thread's running pipelines, from the innermost outwards.

    Also return whether any of them is in its callback. A scheduler cannot say whether it is in
    use, because it is not told when a request is cancelled, and several pipelines may share one
    transformer. The call stack can, for classic and modular pipelines alike.
    """
    frame, passed, found, is_in_callback = inspect.currentframe(), [], [], False
    while frame is not None:
        if frame.f_code.co_name == "__call__":
            variables = frame.f_locals
            scheduler = getattr(variables.get("self"), "__dict__", {}).get("scheduler")
            if hasattr(scheduler, "timesteps"):
                found.append(variables)
                is_in_callback |= _code_of(variables.get("callback_on_step_end")) in passed
        passed.append(frame.f_code)
        frame = frame.f_back
    return found, is_in_callback


def _code_of(callback: Any) -> object:
    """Return the code that is on the stack while `callback` runs, or None."""
    while isinstance(callback, functools.partial):
        callback = callback.func
    if isinstance(callback, nn.Module):  # Its `__call__` is the transformer's too.
        callback = callback.forward
    elif callable(callback) and not inspect.isroutine(callback):
        callback = callback.__call__
    return getattr(inspect.unwrap(callback), "__code__", None)


def steps_that_run(pipeline: Any) -> int:
    """Return the number of steps in the latest request, which `strength` may have shortened."""
    total = len(pipeline.scheduler.timesteps)
    if (begin := getattr(pipeline.scheduler, "begin_index", None)) is not None:
        return int(total - begin)
    return min(getattr(pipeline, "num_timesteps", None) or total, total)


def adds_noise(scheduler: Any) -> bool:
    """Return whether the scheduler's class or config says that it adds fresh noise at each step."""
    if (eta := config_of(scheduler, "eta")) is not None:
        return bool(eta)
    return bool(
        config_of(scheduler, "stochastic_sampling")
        or str(config_of(scheduler, "algorithm_type")).startswith("sde")
        or any(STOCHASTIC.search(kind.__name__) for kind in type(scheduler).__mro__)
    )


def first_expert_steps(pipeline: Any) -> int | None:
    """Return how many steps of the whole schedule belong to Wan 2.2's first expert. This syncs."""
    ratio, scheduler = config_of(pipeline, "boundary_ratio"), pipeline.scheduler
    if ratio is None:
        return None
    return int((scheduler.timesteps >= ratio * scheduler.config.num_train_timesteps).sum())


def shift_of(scheduler: Any) -> float | None:
    """Return a flow-matching scheduler's shift, or None if it has no fixed one."""
    if config_of(scheduler, "use_dynamic_shifting"):
        return None
    name = "flow_shift" if config_of(scheduler, "use_flow_sigmas") else "shift"
    # `getattr` alone would fall back on the config, with a deprecation warning.
    current = scheduler.shift if "shift" in dir(scheduler) else None
    shift: float | None = current or config_of(scheduler, name)
    return shift


def config_of(owner: object, key: str) -> Any:
    """Return an entry of a model's, scheduler's or pipeline's config, or None."""
    return getattr(getattr(owner, "config", None), key, None)
