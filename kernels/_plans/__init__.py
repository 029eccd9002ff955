"""Launch plans: a call's Python runs once, and later calls like it only repeat its launches.

| File | Job |
|---|---|
| `_key` | says which calls are alike |
| `_trace` | runs one without launching, and notes its allocations and launches |
| `_replay` | turns those notes into a function |
| `_triton` | all that this needs of Triton's private API |

A plan is made when a key comes for the second time, so a shape that never returns costs no more
than its key. Whatever a plan could not repeat exactly takes the ordinary path. Importing this
package imports no Triton.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.autograd import profiler

from tokensieve.autotune._lookup import ON_CHANGE, TRACES
from tokensieve.kernels._plans._key import (
    Call,
    HookedError,
    Key,
    UnplannableError,
    Varying,
    describe,
)

P = ParamSpec("P")
R = TypeVar("R")

MOST_PLANS = 1024
MOST_FIRST_CALLS = 256

OPS: dict[object, tuple[Callable[..., Any], list[int]]] = {}
"""For each registered op, its Python function and the positions of the arguments that it writes."""


class _Cache:
    """Plans, and the keys that have come once. When either is full, its oldest entry goes."""

    def __init__(self) -> None:
        self.plans: dict[Key, Any] = {}
        """None for a call that cannot be planned."""
        self.first_calls: dict[Key, None] = {}


_cache = _Cache()
_lock = threading.Lock()
_suspensions: list[None] = []


def planned(
    function: Callable[P, R], varying: str | None = None, hides_op: bool = False
) -> Callable[P, R]:
    """`function`, with plans. It must depend only on its arguments and the launch configs.

    Args:
        varying: An int argument that changes from call to call, and that the kernels take as it is
            and do not specialise on. All its positive values share a plan.
        hides_op: `function` calls a registered op, which a profiler should see.
    """
    slot = Varying.of(function, varying) if varying else None

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        if (dynamo := set_eval_frame(None)) is not None or _is_watched(hides_op):
            set_eval_frame(dynamo)  # It has passed over this frame, and would trace those below.
            return function(*args, **kwargs)
        try:
            key, tensors, value = describe(function, args, kwargs, slot)
        except UnplannableError:
            key = None
        if key is None:
            return function(*args, **kwargs)

        cache = _cache  # If a config changes from here on, what we add is dropped with the rest.
        plan = cache.plans.get(key)
        if plan is None and key not in cache.plans:
            if key not in cache.first_calls:
                result = function(*args, **kwargs)
                _add(cache.first_calls, key, None, MOST_FIRST_CALLS)
                return result
            with suppress(HookedError):
                plan = _make_plan(Call(function, args, kwargs, tensors, slot if value else None))
                _add(cache.plans, key, plan, MOST_PLANS)
        if plan is None or plan.is_hooked():
            return function(*args, **kwargs)
        return plan.replay(value, *tensors)

    # torch.compile limits the recompiles of each code object, so no two functions share one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Callable[P, R], functools.wraps(function)(call))


def forget() -> None:
    """Drop every plan."""
    global _cache
    _cache = _Cache()


ON_CHANGE.append(forget)


@contextmanager
def suspended() -> Iterator[None]:
    """Within this, all threads take the ordinary path."""
    _suspensions.append(None)
    try:
        yield
    finally:
        _suspensions.pop()


def _is_watched(hides_op: bool) -> bool:
    """Whether anything would miss the steps that a plan leaves out, or no kernel has run yet."""
    return bool(
        sys.modules.get("triton") is None
        or _suspensions
        or TRACES
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_torch_function_all_disabled()  # A dry run would see nothing.
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or (hides_op and (profiler._is_profiler_enabled or torch._C._is_tracing()))
    )


def _make_plan(call: Call) -> Any:
    if os.environ.get("TOKENSIEVE_PLANS", "").lower() in ("0", "false", "no", "off"):
        return None
    try:
        from tokensieve.kernels._plans import _replay, _trace

        return _replay.plan_of(_trace.trace(call, OPS))
    except (ImportError, UnplannableError):
        return None


def _add(entries: dict[Key, Any], key: Key, value: object, most: int) -> None:
    with _lock:
        entries[key] = value
        if len(entries) > most:
            del entries[next(iter(entries))]
