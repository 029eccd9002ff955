"""Make the interpreter compute as a GPU does, or refuse where it would give silent garbage."""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter

from tokensieve.testing._patching import Patches
from tokensieve.testing.memory import KernelFault

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle

TF32_BITS = 0xFFFFE000
FLOAT32_BITS = np.uint64(0xFFFFFFFFE0000000)  # Of a float64.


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
        if c.dtype.scalar != tl.float32 or (a.dtype.scalar, precision.name) == (tl.float32, "IEEE"):
            return original(builder, _widened(a), _widened(b), c, precision, *rest)
        left, right, total = _widened(a).data, _widened(b).data, c.data
        if a.dtype.scalar != tl.float32:
            return Handle(_tensor_core(left, right, total, step=16), tl.float32)
        if precision.name == "TF32x3":
            (left, left_rest), (right, right_rest) = _split(left), _split(right)
            total = _tensor_core(left, right_rest, _tensor_core(left_rest, right, total))
        return Handle(_tensor_core(_tf32(left), _tf32(right), total), tl.float32)

    # A GPU's maximum and minimum ignore a NaN, and some interpreters return it.
    patches.replace(Builder, "create_maxnumf", lambda self, a, b: self.binary_op(a, b, np.fmax))
    patches.replace(Builder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin))
    patches.replace(Builder, "get_bf16", lambda _, x: Handle(_bfloat16_bits([x]), tl.bfloat16))


def _tensor_core(
    a: NDArray[Any], b: NDArray[Any], total: NDArray[Any], step: int = 8
) -> NDArray[Any]:
    """`total + a @ b`, which is rounded toward zero after every `step` exact products."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    for k in range(0, a.shape[-1], step):
        total = total + a[..., k : k + step] @ b[..., k : k + step, :]
        total = (total.view("u8") & FLOAT32_BITS).view("f8")
    return total.astype(np.float32)


def _split(x: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """float32 as the nearest tf32, and the rest as a second one."""
    nearest = _tf32((x.view("u4") + 0x1000).view("f4"))
    return np.where(np.isfinite(x), nearest, x), _tf32(np.nan_to_num(x - nearest))


def _tf32(x: NDArray[Any]) -> NDArray[Any]:
    truncated: NDArray[Any] = (x.view("u4") & TF32_BITS).view("f4")
    return truncated


def _widened(value: Any) -> Any:
    if value.dtype.scalar != tl.bfloat16:
        return value
    return Handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _bfloat16_bits(values: Any) -> NDArray[Any]:
    return torch.from_numpy(np.array(values, np.float32)).bfloat16().view(torch.uint16).numpy()


def _refuse_bfloat16(value: Any) -> None:
    if value.dtype.scalar == tl.bfloat16:
        raise KernelFault("bfloat16 arithmetic: convert to float32 first")
