"""Step caches for diffusers' Kandinsky 5 and Kandinsky 6 transformers."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from tokensieve.integrations._modules import unwrapped
from tokensieve.integrations._step_clock import StepClock
from tokensieve.step_cache import Calibrator, MagCache, TeaCache

try:
    import diffusers
    from diffusers.hooks.hooks import BaseState, CacheContext, HookRegistry, ModelHook, StateManager
except ImportError as error:
    raise ImportError(
        f'step caches need diffusers 0.43 or later: pip install ".[diffusers]" ({error})'
    ) from error

__all__ = ["disable_step_cache", "enable_step_cache"]

_NAME = "tokensieve_step_cache"
_BLOCKS = "visual_transformer_blocks"


class _Family(NamedTuple):
    parameters: tuple[str, ...]
    """The first ones of a block. They start with the streams, and end with the time embedding."""
    parts: tuple[str, ...]
    """For each stream, the block's submodule that modulates it."""


_FAMILIES = {
    "Kandinsky5Transformer3DModel": _Family(("visual_embed", "text_embed", "time_embed"), ("",)),
    "Kandinsky6Transformer3DModel": _Family(
        ("vis", "aud", "text_v", "text_a", "time_embed"), ("video_dec_block", "audio_dec_block")
    ),
}


def enable_step_cache(transformer: nn.Module, cache: MagCache | TeaCache | Calibrator) -> None:
    """Run the transformer's visual blocks through `cache`, in place of any earlier one.

    The step and branch come from `transformer.cache_context(name, step_index=...)` where the loop
    gives them, and otherwise from the timesteps and latents, at one host sync a call.

    Example:
        >>> cache = MagCache(KANDINSKY6_PRO_RATIOS, num_steps=50)
        >>> enable_step_cache(pipeline.transformer, cache)  # doctest: +SKIP
    """
    model = unwrapped("transformer", transformer)
    family = _family_of(model)
    if not isinstance(cache, MagCache | TeaCache | Calibrator):
        raise TypeError(
            f"cache must be a MagCache, TeaCache or Calibrator, got {type(cache).__name__}"
        )
    _refuse_a_second_cache(model)
    disable_step_cache(model)
    cache._end_request()
    model.add_module(_NAME, _Attachment(model, family, cache))
    HookRegistry.check_if_exists_or_initialize(model).invalidate_child_registries_cache()


def disable_step_cache(transformer: nn.Module) -> None:
    """Undo `enable_step_cache`, and free the cache's tensors. Without one, it does nothing."""
    model = unwrapped("transformer", transformer)
    if hasattr(model, _NAME):
        getattr(model, _NAME).detach(model)
        delattr(model, _NAME)
        HookRegistry.check_if_exists_or_initialize(model).invalidate_child_registries_cache()


def _refuse_a_second_cache(model: Any) -> None:
    if model.is_cache_enabled:
        raise ValueError("the transformer has one of diffusers' caches: call disable_cache() first")


def _family_of(model: Any) -> _Family:
    names = [base.__name__ for base in type(model).__mro__]
    family = next((_FAMILIES[name] for name in names if name in _FAMILIES), None)
    if family is None:
        raise TypeError(
            f"transformer must be a {' or a '.join(_FAMILIES)}, got {names[0]}. "
            "For another model, put cache.run around its blocks"
        )
    block = next(iter(getattr(model, _BLOCKS, ())), None)
    found = [] if block is None else list(inspect.signature(type(block).forward).parameters)
    if tuple(found[1 : 1 + len(family.parameters)]) != family.parameters:
        raise RuntimeError(
            f"the blocks of {names[0]} in diffusers {diffusers.__version__} are not those of "
            f"0.43: expected {_BLOCKS} that take {family.parameters}, got {tuple(found[1:])}"
        )
    return family


class _Listener(ModelHook):  # type: ignore[misc]
    """What diffusers tells its own caches: each `cache_context`, and the end of a request."""

    _is_stateful = True

    def __init__(self) -> None:
        super().__init__()
        self.contexts = StateManager(BaseState)  # `cache_context` finds it by its type.

    def reset_state(self, attachment: "_Attachment") -> None:
        attachment.finish()

    def context(self) -> CacheContext | None:
        try:
            return self.contexts.context
        except ValueError:
            return None


class _Attachment(nn.Module):
    """Before each forward pass, it puts one callable where the model looks for its blocks.

    The blocks stay registered, so their weights, hooks and compiled code are untouched. Nor is the
    model's `forward` wrapped: offloading swaps it between requests, and would drop the cache. That
    is why the listener sits on this empty submodule.
    """

    def __init__(
        self, model: nn.Module, family: _Family, cache: MagCache | TeaCache | Calibrator
    ) -> None:
        super().__init__()
        self._family, self._cache = family, cache
        self._clock, self._listener, self._running = StepClock(), _Listener(), False
        HookRegistry.check_if_exists_or_initialize(self).register_hook(self._listener, _NAME)
        self._handles = [
            model.register_forward_pre_hook(self._before, with_kwargs=True),
            model.register_forward_hook(self._after, always_call=True),
        ]

    def detach(self, model: nn.Module) -> None:
        for handle in self._handles:
            handle.remove()
        vars(model).pop(_BLOCKS, None)
        self._end_request()

    def finish(self) -> None:
        steps, expected = self._clock.step + 1, self._cache.num_steps
        self._end_request()
        if 0 < steps < expected:
            message = f"the request ran {steps} steps, and its step cache has num_steps={expected}"
            warnings.warn(message, stacklevel=2)

    def _end_request(self) -> None:
        self._clock = StepClock()
        self._cache._end_request()

    def _before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._running or not self._cache._history:  # The last call failed, or `reset` came.
            self._end_request()
        self._running = True
        _refuse_a_second_cache(model)
        inputs = inspect.signature(type(model).forward).bind(model, *args, **kwargs).arguments
        step, branch = self._locate(inputs["timestep"], inputs["hidden_states"])
        vars(model)[_BLOCKS] = [self._as_one_block(model, step, branch)]

    def _after(self, model: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        vars(model).pop(_BLOCKS, None)
        self._running = result is None  # It is after an exception.

    def _locate(self, timestep: Tensor, latents: Tensor) -> tuple[int, int]:
        context = self._listener.context()
        if context is None or context.step_index is None:
            return self._clock.advance(timestep, latents, context and context.name)
        return context.step_index, self._clock.branch_named(context.name)

    def _as_one_block(self, model: nn.Module, step: int, branch: int) -> Callable[..., Any]:
        count, blocks = len(self._family.parts), cast(nn.ModuleList, model._modules[_BLOCKS])

        def call(*arguments: Any) -> Any:
            vars(model).pop(_BLOCKS, None)  # Now, as `_after` does not run on a KeyboardInterrupt.

            def every_block(*streams: Tensor) -> tuple[Tensor, ...]:
                for block in blocks:
                    result = block(*streams, *arguments[count:])
                    streams = result if count > 1 else (result,)
                return streams

            signal = self._signal(blocks[0], arguments) if self._cache._reads_signal else None
            streams = self._cache.run(
                every_block, arguments[:count], step=step, branch=branch, signal=signal
            )
            return streams if count > 1 else streams[0]

        return call

    def _signal(self, block: nn.Module, arguments: tuple[Any, ...]) -> list[Tensor]:
        """What the first block's self-attention would be given, for each stream."""
        parts, times = self._family.parts, arguments[len(self._family.parameters) - 1]
        streams = zip(parts, arguments, times if len(parts) > 1 else [times], strict=False)
        return [
            _modulated(block.get_submodule(part), x, time)
            for part, x, time in streams
            if x is not None
        ]


def _modulated(part: Any, x: Tensor, time: Tensor) -> Tensor:
    shift, scale = part.visual_modulation(time).float()[:, None].chunk(9, dim=-1)[:2]
    normed: Tensor = part.self_attention_norm(x.float())
    return normed.mul_(scale + 1).add_(shift).to(x.dtype)
