"""This module says which request, step and branch each call of a transformer belongs to."""

import itertools
import threading
import warnings
import weakref
from typing import Any

from diffusers import DiffusionPipeline, ModularPipeline
from diffusers.hooks.hooks import CacheContext

from tokensieve import _validate
from tokensieve.integrations.diffusers._calls import pipelines
from tokensieve.integrations.diffusers._models import fit
from tokensieve.integrations.diffusers._models.families import Family, conditioning_of, left_out
from tokensieve.step_cache._base import StepCache
from tokensieve.step_cache._conditioning import Conditioning
from tokensieve.step_cache._host import BlockPass
from tokensieve.step_cache._request import Request, Timeline, called_twice

_LOOP = "__tokensieve_loop__"
_PIPELINES = DiffusionPipeline, ModularPipeline


class _Counter:
    """This stands in for a scheduler's `step` during a request, and counts its calls."""

    def __init__(self, scheduler: Any) -> None:
        if isinstance(earlier := vars(scheduler).get("step"), _Counter):
            earlier.remove()
        self._scheduler, self.count = scheduler, 0
        self._hidden = {"step": scheduler.step} if "step" in vars(scheduler) else {}
        self.adds_noise = pipelines.adds_noise(scheduler)
        self.__wrapped__ = scheduler.step  # Some pipelines read its signature.
        vars(scheduler)["step"] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.count += 1
        self.adds_noise |= bool(kwargs.get("eta") or kwargs.get("s_churn"))
        return self.__wrapped__(*args, **kwargs)

    def remove(self) -> None:
        if vars(self._scheduler).get("step") is self:
            del vars(self._scheduler)["step"]
            vars(self._scheduler).update(self._hidden)


class _Loop:
    """This is one run of a pipeline through its schedule, with a request for each of its caches.

    It is stored among the local variables of the pipeline's `__call__`. So it ends with that call,
    even if the call is cancelled, and no other call can find it.
    """

    def __init__(self, pipeline: Any) -> None:
        self.timesteps, self.counter = pipeline.scheduler.timesteps, _Counter(pipeline.scheduler)
        self.latents = Conditioning({})
        self._first_step = len(self.timesteps) - pipelines.steps_that_run(pipeline)
        self.requests: dict[StepCache, Request] = {}
        self._first_expert_steps: int | None = None
        weakref.finalize(self, self.counter.remove)

    def request(self, cache: StepCache, pipeline: Any, step: int) -> Request:
        scheduler = pipeline.scheduler
        if cache not in self.requests and cache.preset:
            fit.check_shift(cache.preset, scheduler)
            if "switch_row" in cache.preset.rule:
                self._first_expert_steps = pipelines.first_expert_steps(pipeline)
        # A pipeline may start late without saying so. Its scheduler shows that after one step.
        index, switch = getattr(scheduler, "step_index", None), self._first_expert_steps
        first = self._first_step if index is None else max(index - step, 0)
        heun = any("Heun" in kind.__name__ for kind in type(scheduler).__mro__)
        switch = switch and max(switch - first, 0)
        timeline = Timeline(len(self.timesteps) - first, first, switch, heun)
        if (request := self.requests.get(cache)) is None:
            request = self.requests[cache] = cache.open_request(timeline)
            weakref.finalize(self, request.branches.clear)
        if self.counter.adds_noise and not request.timeline.fresh_noise:
            warnings.warn(
                f"every step is computed, because this {type(scheduler).__name__} adds fresh noise "
                "at each step, and a residual from other noise would spoil the result",
                stacklevel=2,
            )
        request.timeline = timeline._replace(fresh_noise=self.counter.adds_noise)
        return request


def locate(
    cache: StepCache, model: Any, family: Family, inputs: dict[str, Any], context: CacheContext
) -> BlockPass | None:
    """Return the pass of a call whose first input is its latents, or None if no request has it."""
    told, omits = context.step_index, left_out(family, inputs)
    step = None if told is None else _validate.integer("step_index", told, 0)
    first, *others = inputs.items()
    request, (callers, is_in_callback) = cache.own_request, pipelines.running_pipelines()
    if is_in_callback or any(cache in x[_LOOP].requests for x in callers[1:] if _LOOP in x):
        return None  # It is a preview.
    variables = callers[0] if callers else {}
    pipeline, is_told = variables.get("self"), step is not None or request.calls_per_step
    # An engine of the user's own may have a scheduler that it does not step.
    if pipeline is None or (is_told and not isinstance(pipeline, _PIPELINES)):
        key = _key(request, context.name, omits, request.step, request.calls_per_step)
        request, step = cache.locate(key, step, cache.num_steps or context.num_inference_steps)
    else:
        loop = variables.get(_LOOP)
        if loop is None or loop.timesteps is not pipeline.scheduler.timesteps:
            loop = variables[_LOOP] = _Loop(pipeline)
        step = loop.counter.count if step is None else step
        request = loop.request(cache, pipeline, step)
        if request.timeline.is_last(step, 0):  # The pipeline calls again after its last step.
            return None
        request.checked_step(key := _key(request, context.name, omits, step, None), step)
        # A further call without a name is a guidance branch only if it has the first's latents.
        if key[0] == 0:
            loop.latents = Conditioning(dict([first]))
        is_new = not context.name and key[0] and key not in request.steps
        if is_new and Conditioning(dict([first])).change_from(loop.latents):
            raise called_twice(step)
    if request.timeline.num_steps is None and cache.needs_num_steps():
        warnings.warn(
            f"every step is computed, because this {type(cache).__name__} does not know their "
            "number: give it num_steps=, or put your loop in `with cache.request(num_steps):`",
            stacklevel=2,
        )
        return None
    for branch in [b for b, state in request.branches.items() if state.step < step - 1]:
        del request.branches[branch]  # A branch that has missed a step can never use its tensors.
    # Several ControlNets' samples come as one sum, so only their pipeline shows that one stopped.
    given = dict(others, conditioning_scale=variables.get("cond_scale"))
    conditioning = conditioning_of(model, family, given, syncs=bool(cache.signal_kind))
    branch = request.number(key, step, int(key[0] == "uncond"))
    source = id(model), key, threading.get_ident()
    return BlockPass(request, step, branch, key, source, conditioning)


def _key(
    request: Request, name: str, omits: object, step: int, calls: int | None
) -> tuple[str | int, object]:
    """Name a branch. Calls without a name go by their order, and start again after `calls`."""
    places = itertools.count() if calls is None else range(calls)
    return name or next((i for i in places if request.steps.get((i, omits)) != step), 0), omits
