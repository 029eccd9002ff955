"""What all public ops share: the choice of backend, registration with PyTorch, and launch plans."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Literal, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

from tokensieve.kernels import _plans
from tokensieve.reference._dtypes import wide

Backend = Literal["auto", "triton", "reference"]

P = ParamSpec("P")
R = TypeVar("R")

_LIBRARY = torch.library.Library("tokensieve", "DEF")


def define(
    schema: str,
    *,
    fake: Callable[..., Any],
    reference: Callable[..., Any],
    triton: Callable[..., Any],
    fast: Callable[..., Any] | None = None,
    prepare: Callable[..., Sequence[Any]] | None = None,
    varying: str | None = None,
) -> Callable[..., Any]:
    """Register an op in `torch.ops.tokensieve`.

    Args:
        schema: The arguments of the implementations, and a last `str backend`. The first is the
            tensor, or the list of them, whose device decides `auto`.
        fake: Gives empty results of the right shapes and dtypes, for `torch.compile`.
        reference: The implementation in PyTorch.
        triton: The launcher.
        fast: What `auto` runs off a GPU, if not the reference.
        prepare: Turns the op's arguments into the implementations', out of sight of
            `torch.compile`. It may keep tensors between calls, so the compiler's own CUDA graphs
            leave such an op out.
        varying: An int argument that changes with each call, such as a step's index.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.cudagraph_unsafe,) if prepare else ())
    op = getattr(torch.ops.tokensieve, name).default
    written = [i for i, argument in enumerate(op._schema.arguments) if argument.is_write]
    launch = _plans.planned(functools.wraps(reference)(functools.partial(triton)), varying)

    def on_backend(*arguments: Any) -> Any:
        *inputs, backend = arguments
        first = inputs[0][0] if isinstance(inputs[0], list) else inputs[0]
        implementation = fast if fast and backend == "auto" else reference
        if uses_triton(first.device, backend):
            implementation = launch
        return implementation(*(prepare(*inputs) if prepare else inputs))

    def in_place(*arguments: Any) -> Any:
        targets = [arguments[i] for i in written]
        torch.autograd.graph.increment_version(targets)
        # A kernel writes a tensor from inference mode anywhere, and PyTorch only within that mode.
        with torch.inference_mode() if any(map(Tensor.is_inference, targets)) else nullcontext():
            return on_backend(*arguments)

    _LIBRARY.impl(name, _untraced(in_place if written else on_backend), "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    _plans.OPS[op] = on_backend, written
    defined: Callable[..., Any] = op
    return defined


def _untraced(function: Callable[P, R]) -> Callable[P, R]:
    """Where `torch.compile` gives up on an op's caller, it would go on to trace the op's inside.

    Unlike `torch.compiler.disable`, this does not import the compiler, and costs a call nothing.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def public(varying: str | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """For a function that checks its arguments and calls an op.

    A call like an earlier good one then skips the checks and the dispatcher, and only launches.
    """
    return lambda function: _plans.planned(function, varying, hides_op=True)


class LazyModule:
    """Stands for a module of launchers, and imports it, and so Triton, at the first launch."""

    def __init__(self, name: str) -> None:
        self._name = name

    @functools.cached_property
    def _module(self) -> Any:
        if importlib.util.find_spec("triton") is None:
            raise ValueError(
                "the Triton backend needs the triton package; pass backend='reference'"
            )
        return importlib.import_module(self._name)

    def __getattr__(self, function: str) -> Callable[..., Any]:
        if function.startswith("_"):  # Tools such as doctest probe for special names.
            raise AttributeError(function)
        return lambda *arguments: getattr(self._module, function)(*arguments)


def uses_triton(device: torch.device, backend: str) -> bool:
    return backend == "triton" or (backend == "auto" and device.type == "cuda")


def detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def empty_scores(tokens: Tensor) -> Tensor:
    """`[..., D]` -> uninitialised `[...]`, in the dtype that the ops compute in."""
    return tokens.new_empty(tokens.shape[:-1], dtype=wide(tokens))
