"""What the CPU paths of CDPruner, DivPrune and EVS share: cosines at full precision.

They work on NumPy arrays, because a call of NumPy costs a fifth of one of PyTorch.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokensieve.reference._cosines import MAX_NORM, MIN_NORM, Picks
from tokensieve.reference._dtypes import no_autocast, wide

Array = NDArray[Any]

ONE_THREAD = 2**18
"""NumPy's BLAS computes a product of up to this many multiplications on the calling thread."""
_WEIGHTS = np.sqrt(np.arange(2.0, 10.0))


def as_array(tensor: Tensor) -> Array:
    """Return the values as a contiguous array of float32 or wider, which must not be written."""
    wide_tensor = tensor if tensor.dtype == torch.float64 else tensor.float()
    return np.ascontiguousarray(wide_tensor.numpy(force=True))


def picks_of(order: Array, device: torch.device) -> Picks:
    return Picks(torch.from_numpy(np.sort(order)).to(device), torch.from_numpy(order).to(device))


def product(a: Array, b: Array, out: Array | None = None) -> Array:
    """Return `a @ b` for a matrix `b`. PyTorch computes a large one, unless it may round coarsely.

    NumPy's BLAS has threads of its own. The idle threads of each library spin for milliseconds, so
    a call that woke both would wait for a core for longer than it computes.
    """
    if a.size * b.shape[1] > ONE_THREAD and matmul_dtype(left := torch.from_numpy(a)) == left.dtype:
        out = np.empty((*a.shape[:-1], b.shape[1]), a.dtype) if out is None else out
        rows = torch.from_numpy(out.reshape(-1, b.shape[1]))
        torch.mm(left if a.ndim == 2 else left[None], torch.from_numpy(b), out=rows)
        return out
    result: Array = a.dot(b, out)
    return result


def token_products(few: Array, many: Array) -> Array:
    """Return `few @ many.T`. For a very large one, PyTorch's 1×1 convolution is faster."""
    if many.size * len(few) < 2**29 or matmul_dtype(torch.from_numpy(few)) != torch.float32:
        return product(few, many.T)
    image = torch.from_numpy(many)[None, :, None].permute(0, 3, 1, 2)
    with no_autocast(image):
        channels = torch.conv2d(image, torch.from_numpy(few)[:, :, None, None])
    return channels[0, :, :, 0].contiguous().numpy()


def row_products(rows: Array, others: Array) -> Array:
    """Return the dot product of each of the `[..., D]` rows with its entry of `others`.

    Unlike those of a matrix product, the bits do not depend on where a row stands.
    """
    products: Array = np.matmul(rows[..., None, :], others[..., None])
    return products[..., 0, 0]


def inverse_norms(squares: Array) -> Array:
    """Return 1 / norm from the squared norms, or NaN for a zero or non-finite token."""
    return np.where((squares > MIN_NORM**2) & (squares < MAX_NORM**2), 1 / np.sqrt(squares), np.nan)


def later_copies(rows: Array, extra: Array) -> list[int]:
    """Return the rows that equal an earlier one, in their entry of `extra` too.

    Only rows that agree in a weighted sum of their first values are compared in full.
    """
    first = rows[:, : len(_WEIGHTS)]
    sums = np.einsum("nd,d->n", first, _WEIGHTS[: first.shape[1]]) + extra
    order = sums.argsort()
    sums = sums[order]
    repeated = sums[1:] == sums[:-1]
    if not repeated.any():
        return []
    originals: dict[tuple[bytes, float], int] = {}
    suspects = np.union1d(order[1:][repeated], order[:-1][repeated]).tolist()
    # Adding 0 turns −0 into 0.
    return [i for i in suspects if originals.setdefault(((rows[i] + 0).tobytes(), extra[i]), i) < i]


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """Return float32, unless the input is wider or the process lets matmuls round coarsely."""
    if torch.compiler.is_compiling():
        return wide(tensor)
    cpu: Any = torch.backends.mkldnn
    settings = [torch.backends.cuda.matmul] if tensor.is_cuda else [cpu.matmul, cpu.conv]
    coarse = any(setting.fp32_precision in ("tf32", "bf16") for setting in settings)
    return torch.float64 if coarse or tensor.dtype == torch.float64 else torch.float32
