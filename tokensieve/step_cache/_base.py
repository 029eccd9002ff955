"""This module has `StepCache`, the base class that decides and fills each step."""

import inspect
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tokensieve import _validate
from tokensieve._ops import Backend
from tokensieve.reference.step_cache_rules import WARM_UP, Decision, Drift, Limits
from tokensieve.step_cache import _request, _settings, _streams
from tokensieve.step_cache._conditioning import Conditioning
from tokensieve.step_cache._host import BlockPass
from tokensieve.step_cache._presets import Preset
from tokensieve.step_cache._report import Report, Row
from tokensieve.step_cache._request import BranchState, Request, Timeline
from tokensieve.step_cache._settings import Forecast, Setting
from tokensieve.step_cache._streams import Streams


class StepCache(ABC):
    """This is the part of a cache that does not depend on how it decides.

    An integration, which this package calls the cache's *host*, leaves the loop over the blocks to
    the model. So in place of `run` it calls `open_request` or `locate`, and then `begin` and
    `finish`. Those, and the attributes that are not settings, are internal to the library.
    """

    forecast = Setting(_settings.forecast)
    backend = Setting(_settings.backend)

    signal_kind: ClassVar[Literal["modulated input", "first block"] | None] = None
    """What `begin` takes as its signal. With "first block", the host runs that block, and then
    gives its inputs as the signal and its outputs as the streams."""
    preset: Preset | None = None

    def __init__(self, num_steps: int | None, forecast: Forecast, backend: Backend) -> None:
        self.forecast, self.backend = forecast, backend
        self._num_steps = _settings.optional_count("num_steps", num_steps, 1)
        self.own_request = self._latest = Request(Timeline(None))

    @property
    def num_steps(self) -> int | None:
        """The number of steps that the cache was made for, if it was given."""
        return self._num_steps

    @contextmanager
    def request(
        self, num_steps: int, *, first_step: int = 0, calls_per_step: int = 1, heun: bool = False
    ) -> Iterator[None]:
        """Open one request around a loop of your own, and free its tensors when the block ends.

        The cache counts the steps: a new one starts whenever a branch comes again.

        Args:
            num_steps: The number of steps that run. It takes the place of the cache's own.
            first_step: The number of steps before those, which image-to-image leaves out.
            calls_per_step: How often each step calls a diffusers transformer outside any
                `cache_context`. Each of those calls is a branch.
            heun: Whether the solver is Heun's. Each of its evaluations then counts as a step.
        """
        count = _validate.integer("num_steps", num_steps, 1)
        first = _validate.integer("first_step", first_step, 0)
        calls = _validate.integer("calls_per_step", calls_per_step, 1)
        _validate.flag("heun", heun)
        if self.own_request.calls_per_step:
            raise RuntimeError("a step cache serves one request at a time, and one is open")
        self.own_request = request = self.open_request(Timeline(count, first, heun=heun))
        request.calls_per_step = calls
        try:
            yield
        finally:
            request.branches.clear()
            self.own_request = Request(Timeline(None))
        _request.warn_if_short(request.step + 1, count)

    def skipped_steps(self, branch: int = 0) -> list[int]:
        """Return the steps that a branch skipped in the latest request, counted from 0."""
        branch = _validate.integer("branch", branch, 0)
        return [row.step for row in self._latest.rows if row.skipped and row.branch == branch]

    def report(self) -> Report:
        """Return the decision for every step and branch of the latest request.

        The result prints as a table. It is also a tuple of rows, which have the fields `step`,
        `branch`, `error`, `errors`, `threshold`, `skipped` and `reason`.
        """
        return Report(sorted(self._latest.rows, key=lambda row: (row.step, row.branch)))

    def reset(self) -> None:
        """Free the cache's tensors, so that the next step is computed, and forget its decisions."""
        self.free()
        self._latest.rows.clear()

    def __repr__(self) -> str:
        """Name the preset, the threshold, and each other setting that is not at its default."""
        parameters = inspect.signature(type(self)).parameters
        defaults = {name: parameter.default for name, parameter in parameters.items()}
        name, shown = type(self).__name__, []
        if self.preset is not None:
            defaults |= self.preset.arguments
            name, shown = f"{name}.for_model", [repr(self.preset.model)]
        for key, default in defaults.items():
            value = getattr(self, key, default)
            if key == "threshold" or (value != default and not isinstance(value, tuple)):
                shown.append(f"{key}={value!r}")
        return f"{name}({', '.join(shown)})"

    def needs_num_steps(self) -> bool:
        return True

    def free(self) -> None:
        """Free the tensors. A request that counts its own steps goes on counting."""
        self._latest.branches.clear()
        self.own_request.branches.clear()
        if not self.own_request.calls_per_step:
            self.own_request.steps.clear()

    def open_request(self, timeline: Timeline) -> Request:
        """Make a request, which shares nothing with any other."""
        if self.preset and timeline.num_steps:
            self.preset.check_length(timeline.first_step + timeline.num_steps)
        if self._latest is not self.own_request:  # A pipeline may run a preview within that one.
            self._latest.branches.clear()
        self._latest = Request(timeline)
        return self._latest

    def locate(self, key: Hashable, step: int | None, count: int | None) -> tuple[Request, int]:
        """Return the request and the step of a call from the user's own loop of `count` steps.

        Outside `request`, a branch that comes to a step which it has passed opens a new request.
        """
        request = self.own_request
        if request.calls_per_step:
            return request, request.checked_step(key, step)
        if step is None:
            raise ValueError(
                "the step cache was not told the step: put your loop in `with "
                "cache.request(num_steps):`, or give step= to run, or step_index= to cache_context"
            )
        step, last = _request.checked_step("step", step, count), request.steps.get(key, -1)
        if last == step and request.repeated_step == step - 1:  # Once, it may be a new request.
            raise _request.called_twice(step)
        if last >= step or not request.steps or request.timeline.num_steps != count:
            if last != step:
                _request.warn_if_short(request.step + 1, request.timeline.num_steps)
            self.own_request = self.open_request(Timeline(count))
            self.own_request.repeated_step = step if last == step else None
        return self.own_request, step

    def begin(
        self, call: BlockPass, streams: Sequence[Tensor | None], signal: Streams | None = None
    ) -> None:
        """Decide on a step. The host then runs the blocks unless it `skips`, and calls `finish`."""
        inputs, signals = _streams.tensors("streams", streams, self.backend), self._signal(signal)
        _validate.integer("branch", call.branch, 0, self._last_branch())
        places = len(streams), _streams.places(streams), signals and _streams.places(signal)
        form = places, [(x.shape, x.dtype, x.device) for x in (*inputs, *signals)]
        self._take_state(call, form)
        if torch.is_grad_enabled() and (call.state.needs_grad or _streams.need_grad(streams)):
            call.veto = "gradients"
        elif call.request.timeline.fresh_noise:
            call.veto = "fresh noise"
        call.decision = self._decide(call, inputs, signals)
        if call.veto:
            call.decision = Decision(WARM_UP if call.decision.reason == WARM_UP else call.veto)
        if not call.skips:
            self._replace_residuals(call)
        # The inputs are copied because the blocks may change them.
        kept = self._fill(call, inputs) if call.skips else _streams.snapshot(inputs, self.backend)
        call.streams = _streams.placed(list(kept), streams)

    def finish(self, call: BlockPass, result: Any = None) -> tuple[Any, ...]:
        """Return the streams after the blocks. `result` is what the blocks gave, if they ran."""
        outputs = tuple(call.streams) if call.skips else self._store(call, result)
        request, (reason, errors) = call.request, call.decision
        # After a step that was called twice, the next could belong with either of the two calls.
        if not request.timeline.is_last(call.step) and not request.repeated_step == call.step > 0:
            request.branches[call.branch] = call.state
        if errors and call.labels:  # The report shows each stream's worst sample.
            values, labels = np.array(errors), np.array(call.labels)
            errors = tuple(float(values[labels == each].max()) for each in np.unique(labels))
        threshold = getattr(self, "threshold", None)
        request.rows.append(Row(call.step, call.branch, errors, threshold, reason))
        request.steps[call.key], self._latest = call.step, request
        return outputs

    @abstractmethod
    def _decide(self, call: BlockPass, inputs: list[Tensor], signal: list[Tensor]) -> Decision:
        """Apply the rule. This is called at every step, even if there is no residual to reuse."""

    def _last_branch(self) -> int | None:
        return None

    def _signal(self, signal: Streams | None) -> list[Tensor]:
        return _streams.tensors("signal", signal, self.backend) if self.signal_kind else []

    def _pass_of(
        self, streams: Sequence[Tensor | None], step: int | None, branch: int, conditioning: Any
    ) -> BlockPass:
        """Check the arguments of `run`, and place the call in its request."""
        if isinstance(streams, Tensor):
            raise TypeError("streams must be a tuple of tensors, got one tensor: pass (x,)")
        if self.needs_num_steps() and not (self.num_steps or self.own_request.calls_per_step):
            raise ValueError(
                f"this {type(self).__name__} needs num_steps=, or a loop within "
                "`with cache.request(num_steps):`"
            )
        _streams.tensors("streams", streams, self.backend)
        branch = _validate.integer("branch", branch, 0, self._last_branch())
        request, step = self.locate(branch, step, self.num_steps)
        seen = Conditioning({"conditioning": conditioning}, syncs=bool(self.signal_kind))
        return BlockPass(request, step, branch, branch, threading.get_ident(), seen)

    def _take_state(self, call: BlockPass, form: object) -> None:
        """Remove the branch's state until `finish`, so that none is left if the blocks raise."""
        last = call.request.branches.pop(call.branch, None)
        call.state = BranchState(call.step, form, call.source, call.conditioning)
        if last is None or last.step != call.step - 1 or last.form != form:
            call.veto = "no residual"
        elif last.source != call.source:
            call.veto, call.state.drift = "no residual", last.drift
        elif change := call.conditioning.change_from(last.conditioning):
            call.veto = f"new {change}"
        else:
            call.state = replace(last, step=call.step, conditioning=call.conditioning)

    def _fill(self, call: BlockPass, inputs: list[Tensor]) -> Any:
        """Return the results of a skipped step."""
        state, level = call.state, call.request.timeline.level(call.step)
        if self.forecast and state.earlier:
            ahead, gap = level - state.level, state.level - state.earlier_level
            tensors = state.residuals, state.earlier, inputs
            return _streams.apply_forecast(*tensors, ahead, gap, self.backend)
        return _streams.apply_residuals(state.residuals, inputs, self.backend)

    def _replace_residuals(self, call: BlockPass) -> None:
        """Free what a computed step replaces, before the blocks need the memory."""
        state, level = call.state, call.request.timeline.level(call.step)
        if level != state.level:  # Two evaluations of one level give no slope.
            state.earlier = state.residuals if self.forecast else []
            state.earlier_level, state.level = state.level, level
        state.residuals = []
        if call.decision.reason != WARM_UP:  # Wan 2.2's error stands still in its second warm-up.
            state.drift = Drift()

    def _store(self, call: BlockPass, result: Any) -> tuple[Any, ...]:
        outputs, inputs = _streams.pairs(
            "the result of blocks", result, "streams", call.streams, self.backend
        )
        call.state.residuals = _streams.store_residuals(outputs, inputs, self.backend)
        call.state.needs_grad = _streams.need_grad(result)
        return _streams.placed(_streams.present(result), call.streams)


class StackCache(StepCache):
    """This is a cache that runs either all of the blocks or none of them."""

    def run(
        self,
        blocks: Callable[..., Any],
        streams: Sequence[Tensor | None],
        *,
        step: int | None = None,
        branch: int = 0,
        signal: Streams | None = None,
        conditioning: Any = None,
    ) -> tuple[Any, ...]:
        """Call `blocks(*streams)`, or skip it and add a stored or forecast residual to each stream.

        A branch always computes if it has no residual, if a shape, dtype, device or the calling
        thread has changed, if `step` does not follow its last step, or if gradients are needed.

        Args:
            blocks: A function that returns one tensor of the same shape for each stream. It may
                work in place.
            streams: A tuple of `[..., D]` tensors on one device. An absent stream may be None.
            step: The number of the denoising step, from 0 to `num_steps` − 1. One that does not
                increase starts a new request. Within `with cache.request(...)`, you may omit it.
            branch: The number of the guidance branch, from 0.
            signal: For TeaCache, this is the first block's timestep-modulated input, as a tensor or
                a tuple of tensors.
            conditioning: Tensors or numbers, in any lists and dicts, that the blocks also depend
                on, such as the prompt's embedding. A step is computed if they have changed.

        Returns:
            A tuple like `streams`. The cache keeps no reference to any stream or signal.
        """
        if not callable(blocks):
            raise TypeError(f"blocks must be callable, got {type(blocks).__name__}")
        call = self._pass_of(streams, step, branch, conditioning)
        self.begin(call, streams, signal)
        return self.finish(call, None if call.skips else blocks(*streams))


class HasThreshold:
    """This holds the two limits of a cache that estimates its error."""

    threshold = Setting(_settings.threshold)
    max_skip_steps = Setting(_settings.optional_count)

    def _limits(self, inclusive: bool = False) -> Limits:
        return Limits(self.threshold, self.max_skip_steps, inclusive)


class MeasuresTensors:
    """This holds the process group of a cache whose ranks each measure a shard."""

    group = Setting(_settings.group)

    def _over_ranks(self, sums: list[Tensor]) -> Tensor:
        stacked = torch.stack(sums)
        if self.group is not None:
            dist.all_reduce(stacked, group=self.group)
        return stacked
