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
from tokensieve.step_cache._streams import Streams


@dataclass
class Branch:
    """What one guidance branch remembers of its request."""

    step: int
    """Its last finished step."""
    form: object
    """The shapes, dtypes and device that its tensors are good for."""
    drift: Drift = field(default_factory=Drift)
    residuals: list[Tensor] = field(default_factory=list)
    signal: list[Tensor] = field(default_factory=list)


class StepCache(ABC):
    """The part of a cache that does not depend on how it decides."""

    _reads_signal = False
    _needs_signal = False
    _last_branch: int | None = None

    def __init__(self, num_steps: int, backend: Backend) -> None:
        _validate.backend_name(backend)
        self._num_steps = _validate.integer("num_steps", num_steps, 1)
        self._backend = backend
        self._branches: dict[int, Branch] = {}
        self._history: dict[int, tuple[int, tuple[int, ...]]] = {}
        """By branch: the last step, and those skipped. It outlives the request."""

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
        if isinstance(streams, Tensor):
            raise TypeError("streams must be a tuple of tensors, got one tensor: pass (x,)")
        inputs = _streams.tensors("streams", streams, self._backend)
        step = _validate.integer("step", step, 0, self._num_steps - 1)
        branch = _validate.integer("branch", branch, 0, self._last_branch)
        signals = []
        if self._needs_signal or (self._reads_signal and signal is not None):
            signals = _streams.tensors("signal", signal, self._backend)

        form = [None if x is None else (x.shape, x.dtype, x.device) for x in (*streams, *signals)]
        state = self._branches.pop(branch, None)  # If the blocks raise, nothing stale is left.
        if state is None or state.step != step - 1 or state.form != form:
            state = Branch(step, form)
        state.step = step

        skips = self._skips(state, step, branch, signals) and bool(state.residuals)
        if skips:
            reused = iter(_streams.apply_residuals(state.residuals, inputs, self._backend))
            outputs = tuple(None if x is None else next(reused) for x in streams)
        else:
            state.drift = Drift()
            outputs = self._compute(state, branch, blocks, streams, inputs)

        if step < self._num_steps - 1:
            self._branches[branch] = state
        last, skipped = self._history.get(branch, (step, ()))
        skipped = skipped if step > last else ()
        self._history[branch] = step, (*skipped, step) if skips else skipped
        return outputs

    def skipped_steps(self, branch: int = 0) -> list[int]:
        """The steps that a branch skipped in its latest request."""
        return list(self._history[branch][1]) if branch in self._history else []

    def reset(self) -> None:
        """Forget everything."""
        self._end_request()
        self._history.clear()

    def _end_request(self) -> None:
        self._branches.clear()

    @abstractmethod
    def _skips(self, state: Branch, step: int, branch: int, signal: list[Tensor]) -> bool:
        """Asked on every call, even when the branch has no residual to reuse."""

    def _compute(
        self,
        state: Branch,
        branch: int,
        blocks: Callable[..., Any],
        streams: Sequence[Tensor | None],
        inputs: list[Tensor],
    ) -> tuple[Any, ...]:
        state.residuals = []  # Their memory is better spent on the blocks.
        inputs = _streams.snapshot(inputs, self._backend)
        result = blocks(*streams)
        outputs = _streams.tensors("the result of blocks", result, self._backend)
        _streams.require_alike("the result of blocks", outputs, "streams", inputs)
        state.residuals = _streams.store_residuals(outputs, inputs, self._backend)
        return (result,) if isinstance(result, Tensor) else tuple(result)
