"""A cache on a transformer: its hooks, and where each of its requests starts and ends."""

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from diffusers.hooks.hooks import BaseState, CacheContext, HookRegistry, ModelHook, StateManager
from torch import nn

from tokensieve.integrations.diffusers._clock import StepClock
from tokensieve.integrations.diffusers._families import (
    Family,
    blocks_of,
    built_in_class,
    parameters,
)
from tokensieve.integrations.diffusers._forward import Forward
from tokensieve.step_cache import FirstBlockCache, MagCache, TeaCache
from tokensieve.step_cache._base import StepCache

_NAME = "tokensieve_step_cache"


@dataclass
class _Shared:
    """What the transformers of one cache have in common. A second expert goes on counting."""

    clock: StepClock = field(default_factory=StepClock)
    pipeline: "weakref.ref[Any] | None" = None


_SHARED: "weakref.WeakKeyDictionary[StepCache, _Shared]" = weakref.WeakKeyDictionary()


def require_fit(model: nn.Module, family: Family, cache: StepCache) -> None:
    name, preset = type(model).__name__, cache._preset
    _refuse_conflicts(model, family, cache)
    if preset and built_in_class(model) not in (None, preset.transformer):
        raise ValueError(f"the preset {preset.model} is for a {preset.transformer}, got a {name}")
    if isinstance(cache, FirstBlockCache) and len(blocks_of(model, family)) < 2:
        raise ValueError(f"FirstBlockCache needs two or more blocks, and this {name} has one")
    if isinstance(cache, TeaCache):
        if not family.attention and not family._embeddings:
            raise ValueError("TeaCache needs a signal: name the family's attention")
        if preset and preset.signal not in (family._embeddings or ["first_block_modulated_input"]):
            raise ValueError(
                f"the preset {preset.model} compares the {preset.signal}, which the family of "
                f"this {name} does not give"
            )


def attach(model: nn.Module, family: Family, cache: StepCache, pipeline: Any) -> None:
    model.add_module(_NAME, _Attachment(model, family, cache))
    _SHARED[cache] = _Shared(pipeline=None if pipeline is None else weakref.ref(pipeline))
    cache._end_request()
    HookRegistry.check_if_exists_or_initialize(model).invalidate_child_registries_cache()


def detach(model: nn.Module) -> None:
    if hasattr(model, _NAME):
        getattr(model, _NAME).release(model)
        delattr(model, _NAME)
        HookRegistry.check_if_exists_or_initialize(model).invalidate_child_registries_cache()


def _refuse_conflicts(model: Any, family: Family, cache: StepCache) -> None:
    """Asked at every call too, as these can be turned on after the cache."""
    if getattr(model, "is_cache_enabled", False):
        raise ValueError("the transformer has one of diffusers' caches: call disable_cache() first")
    parallel = getattr(model, "_parallel_config", None)
    if parallel is None or parallel.context_parallel_config is None:
        return
    if any(path.partition(".")[0] in family.blocks for path in model._cp_plan or ()):
        raise ValueError(
            f"context parallelism splits the tokens of {type(model).__name__} within its first "
            "block, so the blocks' output has no residual against their input"
        )
    if cache._reads_signal and getattr(cache, "_group", None) is None:
        raise ValueError(
            f"under context parallelism, give {type(cache).__name__} the process group as group=, "
            "or its ranks would decide apart"
        )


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
    """Opens a `Forward` before each call of the model.

    The model's `forward` is not wrapped: offloading swaps it between requests, and would drop the
    cache. That is why the listener sits on this empty submodule.
    """

    def __init__(self, model: nn.Module, family: Family, cache: StepCache) -> None:
        super().__init__()
        self._family, self._cache, self._parameter_names = family, cache, parameters(model)
        self._listener = _Listener()
        self._forward: Forward | None = None
        HookRegistry.check_if_exists_or_initialize(self).register_hook(self._listener, _NAME)
        del self.forward  # The registry's wrapper is never called, and cannot be pickled.
        self._handle = model.register_forward_pre_hook(self._before, with_kwargs=True)
        # No hook runs after a KeyboardInterrupt, so this goes around them all.
        vars(model)["_call_impl"] = functools.partial(self._around, model)

    def forward(self) -> None:
        """Only the hook registry asks for it."""

    def release(self, model: nn.Module) -> None:
        self._handle.remove()
        del vars(model)["_call_impl"]
        self._end_request()

    def finish(self) -> None:
        try:
            self._cache._steps.finish()
        finally:
            self._end_request()

    @property
    def _shared(self) -> _Shared:
        return _SHARED.setdefault(self._cache, _Shared())  # A copy of a cache starts with none.

    def _end_request(self) -> None:
        if self._forward is not None:
            self._forward.close()
        self._forward, self._shared.clock = None, StepClock()
        self._cache._end_request()

    def _is_midway(self) -> bool:
        return self._forward is not None and self._forward.is_open

    def _around(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = type(model)._call_impl(model, *args, **kwargs)
            if self._is_midway():
                raise RuntimeError(
                    f"{type(model).__name__} did not call the last of its {self._family.blocks}, "
                    "so its step cache has no residual"
                )
        except BaseException:
            self._end_request()
            raise
        return result

    @torch.compiler.disable
    def _before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A model that is compiled whole fails past `_around`. With no history, `reset` has come.
        if self._is_midway() or not self._cache._history:
            self._end_request()
        _refuse_conflicts(model, self._family, self._cache)
        step, branch = self._locate(dict(zip(self._parameter_names, args, strict=False)) | kwargs)
        self._follow_pipeline()
        self._forward = Forward(model, self._family, self._cache, step, branch)
        self._forward.open()

    def _locate(self, inputs: dict[str, Any]) -> tuple[int, int]:
        context, clock = self._listener.context(), self._shared.clock
        last = clock.step
        if context is not None and context.step_index is not None:
            step, branch = clock.told(context.step_index, context.name)
        else:
            timestep, latents = inputs[self._family.timestep], inputs[self._parameter_names[0]]
            step, branch = clock.advance(timestep, latents, context and context.name)
        if step < last:  # A branch that joins late must not meet an abandoned request's residual.
            self._cache._branches.clear()
        return step, branch

    def _follow_pipeline(self) -> None:
        """Wan 2.2's presets warm up by the step at which the second expert takes over."""
        cache, reference = self._cache, self._shared.pipeline
        if (
            not isinstance(cache, MagCache)
            or not cache._follows_pipeline
            or self._shared.clock.step
        ):
            return
        pipeline: Any = None if reference is None else reference()
        if (
            ratio := getattr(getattr(pipeline, "config", None), "boundary_ratio", None)
        ) is not None:
            scheduler = pipeline.scheduler
            boundary = ratio * scheduler.config.num_train_timesteps
            cache._switch_at(int((scheduler.timesteps >= boundary).sum()))
