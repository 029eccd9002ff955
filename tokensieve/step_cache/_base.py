"""What every cache does around the blocks: keep branches and requests apart, store and reuse."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tokensieve import _validate
from tokensieve._ops import Backend
from tokensieve.reference.step_cache import Drift
from tokensieve.step_cache import _streams
from tokensieve.step_cache._presets import Preset
from tokensieve.step_cache._steps import Steps
from tokensieve.step_cache._streams import Streams


@dataclass
class Branch:
    """What one guidance branch remembers of its request."""

    step: int
    """Its latest step."""
    form: object
    """The shapes, dtypes and device that its tensors are good for."""
    model: object
    """The transformer that made them, where several share the cache."""
    drift: Drift = field(default_factory=Drift)
    residuals: list[Tensor] = field(default_factory=list)
    signal: list[Tensor] = field(default_factory=list)


@dataclass
class Call:
    """One pass through the blocks, from the decision to the result."""

    branch: int
    state: Branch
    streams: Sequence[Tensor | None]
    """On a skipped step the result, and on a computed one a copy of the inputs."""
    skips: bool


class StepCache(ABC):
    """The part of a cache that does not depend on how it decides.

    A pass is `_begin`, then the blocks unless it skips, then `_finish`. That is two calls so that
    an integration can leave the loop over the blocks to the model.
    """

    _reads_signal = False
    _last_branch: int | None = None
    _preset: Preset | None = None

    def __init__(self, num_steps: int | None, backend: Backend) -> None:
        _validate.backend_name(backend)
        self._steps = Steps(num_steps)
        self._backend = backend
        self._branches: dict[int, Branch] = {}
        self._history: dict[int, tuple[int, tuple[int, ...]]] = {}
        """By branch: the last step, and those skipped. It outlives the request."""

    def skipped_steps(self, branch: int = 0) -> list[int]:
        """The steps that a branch skipped in its latest request."""
        branch = _validate.integer("branch", branch, 0)
        return list(self._history[branch][1]) if branch in self._history else []

    def reset(self) -> None:
        """Forget everything."""
        self._end_request()
        self._history.clear()

    def _end_request(self) -> None:
        self._branches.clear()
        self._steps.forget()

    @abstractmethod
    def _skips(
        self, state: Branch, branch: int, inputs: list[Tensor], signal: list[Tensor]
    ) -> bool:
        """Asked on every call, even when the branch has no residual to reuse."""

    def _warms_up(self, step: int, branch: int) -> bool:
        """Whether the step is computed without touching what has built up."""
        return False

    def _checked(
        self, streams: Sequence[Tensor | None], step: int, branch: int
    ) -> tuple[list[Tensor], int, int]:
        if isinstance(streams, Tensor):
            raise TypeError("streams must be a tuple of tensors, got one tensor: pass (x,)")
        return (
            _streams.tensors("streams", streams, self._backend),
            self._steps.checked("step", step),
            _validate.integer("branch", branch, 0, self._last_branch),
        )

    def _signal(self, signal: Streams | None) -> list[Tensor]:
        if not self._reads_signal:
            return []
        return _streams.tensors("signal", signal, self._backend)

    def _begin(
        self,
        streams: Sequence[Tensor | None],
        step: int,
        branch: int,
        signal: Streams | None,
        model: object = None,
    ) -> Call:
        inputs, step, branch = self._checked(streams, step, branch)
        signals = self._signal(signal)
        self._steps.reach(step)

        places = len(streams), _streams.places(streams), signals and _streams.places(signal)
        form = places, [(x.shape, x.dtype, x.device) for x in (*inputs, *signals)]
        state = self._branches.pop(branch, None)  # If the blocks raise, nothing stale is left.
        if state is None or state.step != step - 1 or state.form != form:
            state = Branch(step, form, model)
        elif state.model != model:
            state = Branch(step, form, model, state.drift)
        state.step = step

        skips = self._skips(state, branch, inputs, signals) and bool(state.residuals)
        if skips:
            kept = _streams.apply_residuals(state.residuals, inputs, self._backend)
        else:
            state.residuals = []  # Their memory is better spent on the blocks.
            state.drift = state.drift if self._warms_up(step, branch) else Drift()
            kept = _streams.snapshot(inputs, self._backend)
        return Call(branch, state, _streams.placed(kept, streams), skips)

    def _finish(self, call: Call, result: Any = None) -> tuple[Any, ...]:
        """`result` is that of the blocks, if they ran."""
        step, branch = call.state.step, call.branch
        outputs = tuple(call.streams) if call.skips else self._store(call, result)
        if not self._steps.is_last(step):
            self._branches[branch] = call.state
        last, skipped = self._history.get(branch, (step, ()))
        skipped = skipped if step > last else ()
        self._history[branch] = step, (*skipped, step) if call.skips else skipped
        return outputs

    def _store(self, call: Call, result: Any) -> tuple[Any, ...]:
        outputs, inputs = _streams.pairs(
            "the result of blocks", result, "streams", call.streams, self._backend
        )
        call.state.residuals = _streams.store_residuals(outputs, inputs, self._backend)
        return _streams.placed(_streams.present(result), call.streams)


class StackCache(StepCache):
    """A cache that runs all of the blocks or none, on a schedule of `num_steps`."""

    def __init__(self, num_steps: int, backend: Backend) -> None:
        self._num_steps = _validate.integer("num_steps", num_steps, 1)
        super().__init__(self._num_steps, backend)

    @property
    def num_steps(self) -> int:
        return self._num_steps

    def run(
        self,
        blocks: Callable[..., Any],
        streams: Sequence[Tensor | None],
        *,
        step: int,
        branch: int = 0,
        signal: Streams | None = None,
    ) -> tuple[Any, ...]:
        """Call `blocks(*streams)`, or skip it and add each stream's last residual to it.

        A branch computes when it has no residual, when a shape, dtype or device has changed, and
        unless `step` follows its last step. A step that does not increase starts a new request.

        Args:
            blocks: Returns one tensor of the same shape for each stream. It may work in place.
            streams: A tuple of `[..., D]` tensors on one device. An absent stream may be None.
            step: From 0 to `num_steps` − 1.
            branch: The guidance branch, from 0.
            signal: For TeaCache, the first block's timestep-modulated input: a tensor or a tuple.

        Returns:
            A tuple like `streams`. The cache keeps no tensor of the caller's.
        """
        if not callable(blocks):
            raise TypeError(f"blocks must be callable, got {type(blocks).__name__}")
        call = self._begin(streams, step, branch, signal)
        return self._finish(call, None if call.skips else blocks(*streams))
