"""Every private name of torch that launch plans use.

torch may rename any of these in a release, and we do not pin its version. So importing this module
never fails. It tries each name, and `PROBLEM` describes the first that
does not work. Plans are then off, and every op takes the ordinary path.
"""

from contextlib import AbstractContextManager

import torch


def is_intercepted() -> bool:
    """Return whether a torch mode or a transform expects to see each op, or a dry run could not."""
    return any(
        (
            torch._C._is_torch_function_mode_enabled(),
            torch._C._is_torch_function_all_disabled(),
            torch._C._len_torch_dispatch_stack(),
            torch._C._are_functorch_transforms_active(),
        )
    )


def is_recorded() -> bool:
    """Return whether the profiler or `torch.jit.trace` is recording the ops that run."""
    return torch.autograd.profiler._is_profiler_enabled | torch._C._is_tracing()


def without_torch_functions() -> AbstractContextManager[object]:
    """Within this, no `__torch_function__` is called."""
    guard: AbstractContextManager[object] = torch._C.DisableTorchFunction()
    return guard


PROBLEM: str | None = None
try:
    # It replaces Dynamo's hook on Python frames, and returns the previous hook. A Python wrapper
    # around it would itself be a frame that the hook sees.
    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
    set_eval_frame(set_eval_frame(None))
    with without_torch_functions():
        is_intercepted(), is_recorded()
except (AttributeError, TypeError) as error:
    PROBLEM = f"torch {torch.__version__} has changed a private name that they need ({error})"
