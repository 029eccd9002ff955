"""Launch plans: a call's Python runs once, and later calls like it only repeat its launches.

| File | Job |
|---|---|
| `_key` | decides which calls may share a plan |
| `_trace` | runs a call without launching, and notes its allocations and launches |
| `_replay` | turns those notes into a function |
| `_torch` | holds every private name of torch that plans use |
| `_triton` | holds all that plans need of Triton's private API |

A plan is made when a key comes for the second time, so a shape that never returns costs no more
than its key. Plans are a layer on top of the ordinary path, which a call takes whenever they are
off or could not repeat it exactly. Importing this package does not import Triton.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec, TypeVar, cast

import torch

from tokensieve.autotune._lookup import ON_CHANGE, TRACES
from tokensieve.kernels._plans import _torch
from tokensieve.kernels._plans._key import (
    HookedError,
    Invocation,
    Key,
    UnplannableError,
    Varying,
    describe,
)

P = ParamSpec("P")
R = TypeVar("R")

MOST_PLANS = 1024
MOST_FIRST_CALLS = 256
_OFF = ("0", "false", "no", "off")

OPS: dict[object, tuple[Callable[..., Any], list[int]]] = {}
"""For each registered op, its Python function and the positions of the arguments that it writes."""


class _Cache:
    """The plans, and the keys that have come once. When either is full, its oldest entry goes."""

    def __init__(self) -> None:
        self.plans: dict[Key, Any] = {}
        """A call that cannot be planned has None."""
        self.first_calls: dict[Key, None] = {}

    @functools.cached_property
    def obstacle(self) -> str | None:
        """The reason that no call can have a plan, or None. The first call works it out."""
        if (switch := os.environ.get("TOKENSIEVE_PLANS", "")).lower() in _OFF:
            return f"TOKENSIEVE_PLANS is {switch}"
        if _torch.PROBLEM:
            return _torch.PROBLEM
        try:
            from tokensieve.kernels._plans import _replay, _triton  # noqa: F401
        except (ImportError, AttributeError) as error:
            return f"the planner cannot be imported ({type(error).__name__}: {error})"
        return _triton.obstacle()


_cache = _Cache()
_lock = threading.Lock()
_suspensions: list[None] = []


def planned(
    function: Callable[P, R], varying: str | None = None, hides_op: bool = False
) -> Callable[P, R]:
    """Wrap `function`, so that a call like an earlier one only allocates and launches.

    Args:
        function: It must depend only on its arguments and on the launch configs.
        varying: The name of an int argument that changes from call to call, and that the kernels
            take as it is and do not specialise on. All its positive values share a plan.
        hides_op: Whether `function` calls a registered op, which a profiler should see.
    """
    if _torch.PROBLEM:
        return function
    set_eval_frame = _torch.set_eval_frame
    slot = Varying.of(function, varying) if varying else None

    def call_with_plans(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        if (dynamo := set_eval_frame(None)) is not None or _is_ruled_out(hides_op):
            set_eval_frame(dynamo)  # If Dynamo has passed over this frame, it traces those below.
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
                call = Invocation(function, args, kwargs, tensors, slot if value else None)
                plan = _make_plan(call)
                _add(cache.plans, key, plan, MOST_PLANS)
        if plan is None or plan.is_hooked():
            return function(*args, **kwargs)
        return plan.replay(value, *tensors)

    # torch.compile limits the recompiles of each code object, so no two functions share one.
    call_with_plans.__code__ = call_with_plans.__code__.replace()
    return cast(Callable[P, R], functools.wraps(function)(call_with_plans))


def why_off() -> str | None:
    """Return the reason that calls get no plans in this process, or None if they do."""
    if _cache.obstacle:
        return _cache.obstacle
    from tokensieve.kernels._plans import _triton

    return "Triton's profiling or debugging is on" if _triton.is_hooked() else None


def forget() -> None:
    """Drop every plan, and decide again whether plans are on."""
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


def _is_ruled_out(hides_op: bool) -> bool:
    """Return whether plans are off, or something would miss the steps that a plan leaves out."""
    return bool(
        sys.modules.get("triton") is None  # No kernel has run yet.
        or _cache.obstacle
        or _suspensions
        or TRACES
        or _torch.is_intercepted()
        or (hides_op and _torch.is_recorded())
    )


def _make_plan(call: Invocation) -> Any:
    from tokensieve.kernels._plans import _replay, _trace

    try:
        return _replay.plan_of(_trace.trace(call, OPS))
    except UnplannableError:
        return None


def _add(entries: dict[Key, Any], key: Key, value: object, most: int) -> None:
    with _lock:
        entries[key] = value
        if len(entries) > most:
            del entries[next(iter(entries))]
