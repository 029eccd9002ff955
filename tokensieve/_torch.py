"""The private names of torch that tokensieve uses outside launch plans.

torch may rename any of these in a release, and we do not pin its version. So each is looked up only
when it is used, and every eager call of an op works without them.
"""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch


def never_trace(function: Callable[..., Any]) -> None:
    """Ask Dynamo not to start tracing in `function`, or in anything that it calls.

    Unlike `torch.compiler.disable`, this does not import the compiler, and costs a call nothing. It
    only saves compile time, so it does nothing on a torch that has changed these names.
    """
    with suppress(AttributeError, TypeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def graph_break(reason: str) -> None:
    """End the graph that Dynamo is tracing. With `fullgraph=True`, the error gives `reason`."""
    torch._dynamo.graph_break(reason)


def flash_attention_on_cpu() -> Any:
    """Return the kernel behind `scaled_dot_product_attention` on a CPU, or None if it is renamed.

    Unlike that function, it also returns the log-sum-exp.
    """
    return getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)


def tensors_in(value: object) -> list[torch.Tensor]:
    """Return the tensors in nested tuples, lists and dicts."""
    leaves = importlib.import_module("torch.utils._pytree").tree_leaves(value)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], object], value: object) -> Any:
    """Return nested tuples, lists and dicts with `function` applied to each of their tensors."""
    pytree = importlib.import_module("torch.utils._pytree")
    return pytree.tree_map_only(torch.Tensor, function, value)


def watching_ops(watch: Callable[[Any, Any], None]) -> AbstractContextManager[object]:
    """Within this, `watch(op, result)` is called after each op that PyTorch dispatches."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = op(*args, **(kwargs or {}))
            watch(op, result)
            return result

    return Watcher()
