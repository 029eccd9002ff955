"""Make the interpreter compute as a GPU does, or refuse where it would give silent garbage."""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter

from tokensieve.perf.proof._patching import Patches
from tokensieve.perf.proof.memory import KernelFault

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle

TF32_BITS = 0xFFFFE000


def install(patches: Patches) -> None:
    @patches.around(Builder, "cast_impl")
    def cast(original: Any, builder: Any, value: Any, dtype: Any) -> Any:
        value = _widened(value)
        if dtype.scalar == tl.bfloat16:  # The interpreter truncates; GPUs round to nearest even.
            return Handle(_bfloat16_bits(value.data), tl.bfloat16)
        return original(builder, value, dtype)

    @patches.around(Builder, "binary_op")
    def binary(original: Any, builder: Any, left: Any, right: Any, operation: Any) -> Any:
        _refuse_bfloat16(left)
        return original(builder, left, right, operation)

    @patches.around(interpreter.ReduceScanOpInterface, "check_tensor")
    def reduce(original: Any, operation: Any, tensors: Any) -> None:
        for tensor in tensors:
            _refuse_bfloat16(tensor)
        original(operation, tensors)

    @patches.around(Builder, "create_dot")
    def dot(original: Any, builder: Any, a: Any, b: Any, c: Any, precision: Any, *rest: Any) -> Any:
        if precision.name == "TF32" and a.dtype.scalar == tl.float32:
            a, b = (Handle((x.data.view("u4") & TF32_BITS).view("f4"), tl.float32) for x in (a, b))
        return original(builder, _widened(a), _widened(b), c, precision, *rest)

    # A GPU's maximum and minimum ignore a NaN, and some interpreters return it.
    patches.replace(Builder, "create_maxnumf", lambda self, a, b: self.binary_op(a, b, np.fmax))
    patches.replace(Builder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin))
    patches.replace(Builder, "get_bf16", lambda _, x: Handle(_bfloat16_bits([x]), tl.bfloat16))


def _widened(value: Any) -> Any:
    if value.dtype.scalar != tl.bfloat16:
        return value
    return Handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _bfloat16_bits(values: Any) -> NDArray[Any]:
    return torch.from_numpy(np.array(values, np.float32)).bfloat16().view(torch.uint16).numpy()


def _refuse_bfloat16(value: Any) -> None:
    if value.dtype.scalar == tl.bfloat16:
        raise KernelFault("bfloat16 arithmetic: convert to float32 first")
