"""Attention for a vision encoder that skips patches: groups of any sizes, read through tables.

An encoder's patches attend within groups, which are frames, tiles or windows. Once it skips some
patches, the groups differ in size, and one computed row may stand for a patch in many frames.
`attend` serves all the groups of a block in one call, whatever their sizes, and copies no row.
"""

from typing import TYPE_CHECKING

from torch import Tensor

from tokensieve import _ops, _validate
from tokensieve._ops import Backend
from tokensieve.reference import patch_attention as reference
from tokensieve.reference.fast import patch_attention as fast
from tokensieve.reference.patch_attention import Attention

if TYPE_CHECKING:
    import tokensieve.kernels.patch_attention as kernels
else:
    kernels = _ops.LazyModule("tokensieve.kernels.patch_attention")

__all__ = ["Attention", "attend"]

MAX_HEADS, MAX_HEAD_CHANNELS = 65_535, 128
MAX_ENTRIES = 2**30  # The kernel numbers rows, entries and groups in 32 bits.


@_ops.public()
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_rows: Tensor,
    key_rows: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float | None = None,
    backend: Backend = "auto",
) -> Attention:
    """Let each group's queries attend to that group's keys, with no causal mask.

    Group g has the queries `query[query_rows[query_bounds[g]:query_bounds[g + 1]]]`, and its keys
    and values are found in the same way. Rows and bounds that are out of range are clamped.

    Args:
        query: `[N, H, D]` for N rows of H heads with D channels, with any strides.
        key: `[R, H, D]`, in the same dtype.
        value: `[R, H, D]`, in the same dtype.
        query_rows: `[M]` int64 or int32, the rows of `query` that attend, group after group.
        key_rows: `[K]`, the rows of `key` and `value` that they attend to, group after group.
        query_bounds: `[G + 1]`, which rises from 0 to M, as FlashAttention's `cu_seqlens` does.
        key_bounds: `[G + 1]`, which rises from 0 to K.
        bias: `[K]` floats that are added to the scaled scores, one for each entry of `key_rows`.
            A bias of −inf hides its key.
        scale: The positive factor of the scores. The default is `D ** -0.5`.
        backend: `"auto"` runs Triton on GPU tensors and tuned PyTorch on others. `"triton"` and
            `"reference"` force one implementation.

    Returns:
        `output`, which is `[M, H, D]`, and `log_sum_exp`, the `[M, H]` float32 logarithm of each
        softmax's denominator. A query with no key to attend to gets zeros and −inf.

    Example:
        >>> x = torch.tensor([1.0, 3.0, 7.0]).view(3, 1, 1)
        >>> rows = torch.tensor([0, 1, 0, 2])  # Two frames, of which the second reuses row 0.
        >>> bounds = torch.tensor([0, 2, 4])
        >>> attend(0 * x, x, x, rows, rows, bounds, bounds).output.flatten()
        tensor([2., 2., 4., 4.])
    """
    _check_rows(query, key, value, backend)
    _check_table("query", query, query_rows, query_bounds)
    _check_table("key", key, key_rows, key_bounds)
    if key_bounds.shape != query_bounds.shape:
        raise ValueError(
            f"key_bounds must have the {len(query_bounds):,} entries that query_bounds has, "
            f"got {len(key_bounds):,}"
        )
    if bias is not None:
        _validate.floats("bias", bias, "[K]", backend)
        _validate.on_device("bias", bias, query.device)
        if bias.shape != key_rows.shape:
            raise ValueError(
                f"bias must have the {len(key_rows):,} entries that key_rows has, got {len(bias):,}"
            )
        bias = _ops.detached(bias)
    default = query.shape[2] ** -0.5
    scale = default if scale is None else _validate.number("scale", scale, 1e-30, 1e30)
    if query_rows.shape[0] == 0:
        return reference.empty(query, 0)
    rows = _ops.detached(query), _ops.detached(key), _ops.detached(value)
    tables = query_rows, key_rows, query_bounds, key_bounds
    return Attention(*_attend(*rows, *tables, bias, scale, backend))


def _check_rows(query: Tensor, key: Tensor, value: Tensor, backend: str) -> None:
    _validate.floats("query", query, "[N, H, D]", backend)
    _, heads, channels = query.shape
    if not (1 <= heads <= MAX_HEADS and 1 <= channels <= MAX_HEAD_CHANNELS):
        raise ValueError(
            f"query must have 1 to {MAX_HEADS:,} heads of 1 to {MAX_HEAD_CHANNELS} channels, "
            f"got {heads:,} of {channels:,}"
        )
    for name, rows in (("key", key), ("value", value)):
        _validate.on_device(name, _validate.tensor(name, rows, "[R, H, D]"), query.device)
        if rows.dtype != query.dtype:
            raise TypeError(f"{name} must be {query.dtype}, as query is, got {rows.dtype}")
        if rows.shape != (key.shape[0], heads, channels):
            raise ValueError(
                f"{name} must have shape {[len(key), heads, channels]}, got {list(rows.shape)}"
            )


def _check_table(name: str, rows: Tensor, table: Tensor, bounds: Tensor) -> None:
    _validate.indices(f"{name}_rows", table, "[entries]", rows.device)
    _validate.indices(f"{name}_bounds", bounds, "[G + 1]", rows.device)
    if bounds.shape[0] < 2:
        raise ValueError(f"{name}_bounds must have at least 2 entries, got {len(bounds)}")
    if table.shape[0] and not rows.shape[0]:
        raise ValueError(f"{name} must have a row for {name}_rows to name, got none")
    for part, x in ((name, rows), (f"{name}_rows", table), (f"{name}_bounds", bounds)):
        if x.shape[0] > MAX_ENTRIES:
            raise ValueError(f"{part} may have a length of {MAX_ENTRIES:,}, got {len(x):,}")


_attend = _ops.define(
    "patch_attention_attend(Tensor query, Tensor key, Tensor value, Tensor query_rows,"
    " Tensor key_rows, Tensor query_bounds, Tensor key_bounds, Tensor? bias, float scale,"
    " str backend) -> (Tensor, Tensor)",
    fake=lambda query, key, value, query_rows, *_: tuple(
        reference.empty(query, query_rows.shape[0])
    ),
    reference=reference.attend,
    triton=kernels.attend,
    fast=fast.attend,
)
