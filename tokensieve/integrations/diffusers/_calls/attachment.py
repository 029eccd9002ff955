"""An attachment puts a cache on a transformer, and runs each of its calls through that cache."""

import functools
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from diffusers.hooks.hooks import CacheContext, HookRegistry, ModelHook, StateManager
from torch import Tensor, nn

from tokensieve.integrations.diffusers._calls.forward import NO_FULL_GRAPH, Forward
from tokensieve.integrations.diffusers._calls.requests import locate
from tokensieve.integrations.diffusers._models.families import Family, parameters, running_blocks
from tokensieve.integrations.diffusers._models.fit import refuse_conflicts
from tokensieve.step_cache._base import StepCache
from tokensieve.step_cache._conditioning import leaves

_NAME = "tokensieve_step_cache"


def attach(model: Any, family: Family, cache: StepCache) -> "_Attachment":
    """Put the cache on the model, in place of any earlier one."""
    detach(model)
    model.add_module(_NAME, attachment := _Attachment(model, family, cache))
    cache.free()
    _forget_registries(model)
    return attachment


def detach(model: Any) -> "_Attachment | None":
    attachment: _Attachment | None = getattr(model, _NAME, None)
    if attachment is not None:
        attachment.release(model)
        delattr(model, _NAME)
        _forget_registries(model)
    return attachment


def _forget_registries(model: Any) -> None:
    if hasattr(model, "_diffusers_hook"):  # To make one would put the model in a reference cycle.
        model._diffusers_hook.invalidate_child_registries_cache()


class _Parent(weakref.ref[nn.Module]):
    """A strong reference would keep the weights alive after `del`. A copy refers to the copy."""

    def __reduce__(self) -> Any:
        return _Parent, (self(),)


class _Listener(ModelHook, StateManager):  # type: ignore[misc]
    """`cache_context` tells each `StateManager` of a stateful hook. This keeps threads apart."""

    _is_stateful = True

    def __init__(self) -> None:
        super().__init__()
        self.manager = self
        self.by_thread: dict[int, CacheContext] = {}

    def set_context(self, context: CacheContext | None) -> None:
        self.by_thread.pop(threading.get_ident(), None)
        if context is not None:
            self.by_thread[threading.get_ident()] = context

    def reset_state(self, attachment: "_Attachment") -> None:
        """A request ends with its pipeline's call, so this signal is not needed."""


class _Attachment(nn.Module):
    """This opens a `Forward` around each call of the model.

    It does not wrap the model's `forward`, because offloading swaps that between requests and would
    drop the cache. For the same reason, the listener is registered on this empty submodule.
    """

    def __init__(self, model: nn.Module, family: Family, cache: StepCache) -> None:
        super().__init__()
        self.family, self.cache, self._model = family, cache, _Parent(model)
        self._parameter_names, self._listener = parameters(model), _Listener()
        self._is_released = self._has_split_graph = False
        self._caller: dict[str, int] = {}
        """This holds the thread that is inside the model. Unlike a lock, it can be copied."""
        HookRegistry.check_if_exists_or_initialize(self).register_hook(self._listener, _NAME)
        del self.forward  # The registry's wrapper is never called, and cannot be pickled.
        # No hook runs after a KeyboardInterrupt, so this goes around them all.
        vars(model)["_call_impl"] = functools.partial(self._around, None)
        if (compiled := model._compiled_call_impl) is not None:  # `model.compile()` came first.
            vars(model)["_compiled_call_impl"] = functools.partial(self._around, compiled)

    def forward(self) -> None:
        """Only the hook registry asks for this method."""

    def release(self, model: nn.Module) -> None:
        del vars(model)["_call_impl"]
        compiled = model._compiled_call_impl
        if isinstance(compiled, functools.partial) and compiled.func == self._around:
            vars(model)["_compiled_call_impl"] = compiled.args[0]
        self._is_released = True  # If `model.compile()` came second, it still calls `_around`.
        self.cache.free()

    def rejoin_graph(self) -> None:
        """If this cache has split a compiled model's graph, let it be compiled whole again."""
        if self._has_split_graph:
            _drop_compiled_code()

    @torch.compiler.disable(recursive=False, reason=NO_FULL_GRAPH)
    def _around(self, compiled: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        run = compiled or functools.partial(type(model)._call_impl, model)
        if self._is_released or not self._enter(model):
            return run(*args, **kwargs)
        forward = None
        try:
            forward = self._open(model, args, kwargs)
            result = run(*args, **kwargs)
            if forward is not None and not forward.was_entered:
                self._has_split_graph = True
                _drop_compiled_code()
                result = run(*args, **kwargs)
            if forward is not None and forward.is_open:
                raise RuntimeError(
                    f"{type(model).__name__} did not call the last of its {self.family.blocks}, "
                    "so its step cache has no residual"
                )
            return result
        finally:
            if forward is not None:
                forward.close()
            self._caller.clear()

    @torch.compiler.disable
    def _enter(self, model: nn.Module) -> bool:
        """Take the model for this thread, or return False if one of its own hooks is calling."""
        thread = threading.get_ident()
        if self._caller.get("thread") != thread:
            if self._caller.setdefault("thread", thread) == thread:
                return True
            raise RuntimeError(
                "another thread is using this step cache, which serves one call at a time: hold a "
                "lock around each request, or give each thread its own transformer and cache"
            )
        if self.family.blocks[0] in vars(model):  # The stand-ins of the outer call are in place.
            raise RuntimeError(
                f"with a step cache, a hook may call {type(model).__name__} again only after its "
                "last block has run, as a forward hook on the model does"
            )
        return False

    @torch.compiler.disable
    def _open(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Forward | None:
        family, cache, names = self.family, self.cache, self._parameter_names
        inputs = {names[0]: None} | dict(zip(names, args, strict=False)) | kwargs
        context = self._listener.by_thread.get(threading.get_ident(), CacheContext(""))
        given = (x for _, x in leaves(inputs) if isinstance(x, Tensor))
        tensors = itertools.chain(model.parameters(), given)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            if cache.own_request.calls_per_step or context.step_index:
                warnings.warn("no step is skipped outside torch.no_grad()", stacklevel=2)
            return None
        refuse_conflicts(model, family, cache)
        call = locate(cache, model, family, inputs, context)
        # FLUX.2 Klein's first call fills a cache of keys and values, and is like no later call.
        fills_kv_cache = inputs.get("kv_cache_mode") == "extract"
        if call is None or fills_kv_cache or not running_blocks(model, family, inputs):
            return None
        return Forward(model, family, cache, inputs, call)


@torch.compiler.disable
def _drop_compiled_code() -> None:
    """Code that was compiled without the cache calls the blocks directly, past their stand-ins.

    None of its guards notices the stand-ins, and PyTorch's only public way to drop it drops all
    compiled code.
    """
    torch.compiler.reset()
