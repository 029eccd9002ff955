"""Speed the interpreter up by caching the types and shapes that it works out for every operation.

Triton's own code computes each answer the first time, so no result or error changes.
"""

from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from tokensieve.testing._patching import Patches


def install(patches: Patches) -> None:
    to_numpy = interpreter._get_np_dtype
    build_block, build_tensor = tl.block_type.__init__, tl.tensor.__init__
    numpy_dtypes: dict[str, Any] = {}
    blocks: dict[tuple[object, ...], dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}

    def numpy_dtype(dtype: Any) -> Any:
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = to_numpy(dtype)
        return numpy_dtypes[dtype.name]

    def block(self: Any, element_ty: Any, shape: Any) -> None:
        key = element_ty.name, type(shape), *map(repr, shape)
        if key not in blocks:
            build_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key], element_ty=element_ty)

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            build_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    patches.replace(interpreter, "_get_np_dtype", numpy_dtype)
    patches.replace(tl.block_type, "__init__", block)
    patches.replace(tl.tensor, "__init__", tensor)
