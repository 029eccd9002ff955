"""What all public ops share: the choice of backend, registration with PyTorch, and launch plans."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Literal, ParamSpec, TypeVar

import torch
from torch import Tensor

from tokensieve import _registry, _torch
from tokensieve.kernels import _plans
from tokensieve.reference._dtypes import wide

Backend = Literal["auto", "triton", "reference"]

P = ParamSpec("P")
R = TypeVar("R")


def define(
    schema: str,
    *,
    fake: Callable[..., Any],
    reference: Callable[..., Any],
    triton: Callable[..., Any],
    fast: Callable[..., Any] | None = None,
    prepare: Callable[..., Sequence[Any]] | None = None,
    varying: str | None = None,
    cuda_graphs: bool = True,
) -> Callable[..., Any]:
    """Define an op that picks one of its implementations by its last argument, and return it.

    Args:
        schema: The op's name and signature. It takes the implementations' arguments, and then
            `str backend`. The device of its first tensor decides what `auto` means. A parameter
            that takes a number or a tensor has the type `float|Tensor`, or `float?|Tensor`.
        fake: It returns empty results of the right shapes and dtypes, for `torch.compile`.
        reference: The implementation in plain PyTorch.
        triton: The launcher of the kernels.
        fast: The implementation that `auto` runs off a GPU, in place of the reference.
        prepare: It turns the op's arguments into the implementations', out of sight of
            `torch.compile`. It may keep tensors between calls, so it implies `cuda_graphs=False`.
        varying: The name of an int argument that changes with each call, such as a step's index.
        cuda_graphs: Whether Inductor may capture the op in its own CUDA graphs. It must be False
            if the launcher uploads anything from the host.
    """
    parameters = schema.partition("->")[0].split(",")
    written = [i for i, parameter in enumerate(parameters) if "!" in parameter]  # As `Tensor(a!)`.
    either = [i for i, parameter in enumerate(parameters) if "|Tensor" in parameter]
    # PyTorch's schemas have no unions, so each of those gets a second parameter for its tensor.
    added = "".join(f"Tensor? {parameters[i].split()[-1]}_tensor, " for i in either)
    schema = schema.replace("|Tensor", "").replace("str backend", f"{added}str backend")
    launch = _plans.planned(functools.wraps(reference)(functools.partial(triton)), varying)

    def on_backend(*arguments: Any) -> Any:
        *inputs, backend = arguments
        for i in reversed(either):
            if (tensor := inputs.pop()) is not None:
                inputs[i] = tensor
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

    run = in_place if written else on_backend
    # Where `torch.compile` gives up on the op's caller, it would go on to trace the op's inside.
    _torch.never_trace(run)
    op = _registry.register(schema, run, fake, cuda_graphs and not prepare)
    _plans.OPS[op] = on_backend, written

    def with_tensors_apart(*arguments: Any) -> Any:
        *inputs, backend = arguments
        for i in either:
            inputs[i], tensor = (
                (0.0, inputs[i]) if isinstance(inputs[i], Tensor) else (inputs[i], None)
            )
            inputs.append(tensor)
        return op(*inputs, backend)

    return with_tensors_apart if either else op


def public(varying: str | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a function that checks its arguments and then calls an op.

    A call like an earlier good one then skips the checks and the dispatcher, and only launches.
    """
    return lambda function: _plans.planned(function, varying, hides_op=True)


class LazyModule:
    """Stands for a module of launchers, so that Triton is not imported until the first launch."""

    def __init__(self, name: str) -> None:
        self._name = name

    @functools.cached_property
    def _module(self) -> Any:
        if importlib.util.find_spec("triton") is None:
            raise ValueError(
                "the Triton backend needs the triton package; pass backend='reference'"
            )
        return importlib.import_module(self._name, __package__)

    def __getattr__(self, function: str) -> Callable[..., Any]:
        if function.startswith("_"):  # Tools such as doctest probe for special names.
            raise AttributeError(function)

        def launch(*arguments: Any) -> Any:
            return getattr(self._module, function)(*arguments)

        return launch


def uses_triton(device: torch.device, backend: str) -> bool:
    return backend == "triton" or (backend == "auto" and device.type == "cuda")


def detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def empty_scores(tokens: Tensor) -> Tensor:
    """Allocate `[...]` scores for `[..., D]` tokens, in the dtype that the ops compute in."""
    return tokens.new_empty(tokens.shape[:-1], dtype=wide(tokens))
