"""Attention within groups of any sizes, in one launch, with no gather and no host sync.

`attend` has the signature of the function in `tokensieve.reference.patch_attention`. It assumes
that its input is valid and not empty. The online softmax is FlashAttention's (Dao, 2023).
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensieve.autotune import Config, Gpu, bucket, tunable
from tokensieve.kernels import _device
from tokensieve.kernels._cosines import WIDEN
from tokensieve.kernels._logits import LOG2_E
from tokensieve.kernels._primitives import INFINITY, Constant
from tokensieve.kernels._vectors import clamp, with_stride

LN_2 = Constant(math.log(2))
NARROWEST_DOT = 16
WIDEST_FLOAT32_DOT = 64  # The temporaries of a wider one do not fit in the registers.


@tunable(
    "patch_attention.attend",
    "BLOCK_Q num_warps",
    "BLOCK_K",
    "num_warps",
    "num_stages",
    BLOCK_Q=(16, 256),
    BLOCK_K=(16, 256),
)
def attend_config(gpu: Gpu, dtype: torch.dtype, channels: int, queries: int) -> Config:
    """`queries` is the mean number in a group."""
    if not gpu.tensor_cores:  # A thread then holds all the operands of its share of a dot.
        return {"BLOCK_Q": 16, "BLOCK_K": 16, "num_warps": 8, "num_stages": 1}
    is_roomy = gpu.shared_bytes >= 160 * 1024
    if dtype.itemsize == 4:
        rows = 64 if channels <= 64 else 16
        return {"BLOCK_Q": rows, "BLOCK_K": 16, "num_warps": 4, "num_stages": 3}
    if is_roomy and queries > 64:
        # A tile of keys is fetched in two dependent steps, and so needs more stages than usual.
        return {"BLOCK_Q": 128, "BLOCK_K": 64, "num_warps": 8, "num_stages": 5}
    # A window has one tile of keys, so more stages would only leave room for fewer programs.
    return {"BLOCK_Q": 64, "BLOCK_K": 64 if is_roomy else 32, "num_warps": 4, "num_stages": 3}


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_rows: Tensor,
    key_rows: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    bias: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Return the `[M, H, D]` output and the `[M, H]` log-sum-exp."""
    (_, heads, channels), count, groups = query.shape, len(query_rows), len(query_bounds) - 1
    # A head of 72 or 80 channels is multiplied as 64 and 16, rather than padded to 128.
    first = max(bucket(channels + 1) // 2, NARROWEST_DOT)
    if query.dtype == torch.float32:
        first = min(first, WIDEST_FLOAT32_DOT)
    rest = max(bucket(channels - first), NARROWEST_DOT) if channels > first else 0
    # Triton sees only whether a stride divides by 16, and a head of 72 does not. So the kernel
    # gets the strides in units that it knows at compile time, and can still load vectors.
    outer = (stride for x in (query, key, value) for stride in x.stride()[:2])
    unit = math.gcd(*outer, 16 // query.dtype.itemsize)

    def with_strides(x: Tensor) -> tuple[Tensor, int, int, int]:
        return x, x.stride(0) // unit, x.stride(1) // unit, x.stride(2)

    with _device.enter(query.device) as gpu:
        output = query.new_empty((count, heads, channels))
        log_sum_exp = query.new_empty((count, heads), dtype=torch.float32)
        config = attend_config(gpu, query.dtype, channels, max(count // groups, 1))
        _attend_kernel[(count // config["BLOCK_Q"] + groups, heads)](
            *with_strides(query), *with_strides(key), *with_strides(value),
            *with_stride(query_rows), *with_stride(key_rows),
            *with_stride(query_bounds), *with_stride(key_bounds), *with_stride(bias),
            len(query) - 1, len(key) - 1, count, len(key_rows), groups, scale, output, log_sum_exp,
            D=channels, FIRST=first, REST=rest, UNIT=unit, PRECISION=gpu.float32_dot,
            **config, enable_fp_fusion=True,
        )  # fmt: skip
        return output, log_sum_exp


@triton.jit(
    do_not_specialize=[
        *("q_stride_n", "q_stride_h", "k_stride_n", "k_stride_h", "v_stride_n", "v_stride_h"),
        *("last_query", "last_key", "queries", "keys", "groups"),
    ],
    do_not_specialize_on_alignment=[
        *("query_rows_ptr", "key_rows_ptr", "query_bounds_ptr", "key_bounds_ptr", "bias_ptr")
    ],
)
def _attend_kernel(
    q_ptr: tl.tensor,
    q_stride_n: tl.tensor,
    q_stride_h: tl.tensor,
    q_stride_d: tl.tensor,
    k_ptr: tl.tensor,
    k_stride_n: tl.tensor,
    k_stride_h: tl.tensor,
    k_stride_d: tl.tensor,
    v_ptr: tl.tensor,
    v_stride_n: tl.tensor,
    v_stride_h: tl.tensor,
    v_stride_d: tl.tensor,
    query_rows_ptr: tl.tensor,
    query_rows_stride: tl.tensor,
    key_rows_ptr: tl.tensor,
    key_rows_stride: tl.tensor,
    query_bounds_ptr: tl.tensor,
    query_bounds_stride: tl.tensor,
    key_bounds_ptr: tl.tensor,
    key_bounds_stride: tl.tensor,
    bias_ptr: tl.tensor | None,
    bias_stride: tl.tensor,
    last_query: tl.tensor,
    last_key: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    groups: tl.tensor,
    scale: tl.tensor,
    output_ptr: tl.tensor,
    log_sum_exp_ptr: tl.tensor,
    D: tl.constexpr,
    FIRST: tl.constexpr,
    REST: tl.constexpr,
    UNIT: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program owns one head of a tile of one group's queries, and walks that group's keys.

    The group that starts at entry s of the table, after g others, owns the programs from
    `s // BLOCK_Q + g` on. That is always enough for its tiles, so the host needs to know no size.
    A head's channels are in two parts, of `FIRST` and of `REST` channels.
    """
    program, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    group, beyond = tl.full((), 0, tl.int32), groups
    while beyond - group > 1:
        middle = group + (beyond - group) // 2
        bound = _bound(query_bounds_ptr, query_bounds_stride, middle, groups, queries)
        is_reached = bound // BLOCK_Q + middle <= program
        group, beyond = tl.where(is_reached, middle, group), tl.where(is_reached, beyond, middle)
    start = _bound(query_bounds_ptr, query_bounds_stride, group, groups, queries)
    end = _bound(query_bounds_ptr, query_bounds_stride, group + 1, groups, queries)
    tile = program - (start // BLOCK_Q + group)
    if tile >= tl.cdiv(end - start, BLOCK_Q):
        return

    entry = (start + tile * BLOCK_Q + tl.arange(0, BLOCK_Q)).to(tl.int64)
    is_query = entry < end
    row = clamp(tl.load(query_rows_ptr + entry * query_rows_stride, is_query, 0), last_query)
    q_ptr += (row.to(tl.int64) * q_stride_n + head * q_stride_h)[:, None] * UNIT
    q = _channels(q_ptr, q_stride_d, None, 0, FIRST, D)
    q_rest = _channels(q_ptr, q_stride_d, None, FIRST, REST, D) if REST else q

    # These are the running maximum of the scores and the running sums that are relative to it.
    # Without a bias, the maximum is that of the products before they are scaled.
    top, total = tl.full((BLOCK_Q,), -INFINITY, tl.float32), tl.zeros((BLOCK_Q,), tl.float32)
    sums, sums_rest = tl.zeros(q.shape, tl.float32), tl.zeros(q_rest.shape, tl.float32)
    k = (k_ptr + head * k_stride_h * UNIT, k_stride_n, k_stride_d)
    v = (v_ptr + head * v_stride_h * UNIT, v_stride_n, v_stride_d)
    key_start = _bound(key_bounds_ptr, key_bounds_stride, group, groups, keys)
    key_end = tl.maximum(
        _bound(key_bounds_ptr, key_bounds_stride, group + 1, groups, keys), key_start
    )
    tail = key_end - (key_end - key_start) % BLOCK_K
    for at in range(key_start, tail, BLOCK_K):
        top, total, sums, sums_rest = _add_keys(
            top, total, sums, sums_rest, q, q_rest, k, v, key_rows_ptr, key_rows_stride, last_key,
            bias_ptr, bias_stride, scale, at, None, D, FIRST, REST, UNIT, PRECISION, BLOCK_K,
        )  # fmt: skip
    if tail < key_end:  # Only this tile pays for masks.
        top, total, sums, sums_rest = _add_keys(
            top, total, sums, sums_rest, q, q_rest, k, v, key_rows_ptr, key_rows_stride, last_key,
            bias_ptr, bias_stride, scale, tail, key_end, D, FIRST, REST, UNIT, PRECISION, BLOCK_K,
        )  # fmt: skip

    result = entry * tl.num_programs(1) + head
    top = top * scale if bias_ptr is None else top
    tl.store(log_sum_exp_ptr + result, top + tl.log2(total) * LN_2, is_query)
    inverse = tl.div_rn(1.0, tl.where(total == 0, 1.0, total))[:, None]
    _store(output_ptr + result[:, None] * D, sums * inverse, is_query, 0, D)
    if REST:
        _store(output_ptr + result[:, None] * D, sums_rest * inverse, is_query, FIRST, D)


@triton.jit
def _add_keys(
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    sums_rest: tl.tensor,
    q: tl.tensor,
    q_rest: tl.tensor,
    k: tl.tuple,
    v: tl.tuple,
    rows_ptr: tl.tensor,
    rows_stride: tl.tensor,
    last_row: tl.tensor,
    bias_ptr: tl.tensor | None,
    bias_stride: tl.tensor,
    scale: tl.tensor,
    start: tl.tensor,
    end: tl.tensor | None,
    D: tl.constexpr,
    FIRST: tl.constexpr,
    REST: tl.constexpr,
    UNIT: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Take one tile of keys into the softmax. `end` is None if the tile is full.

    `k` and `v` each hold a head's pointer, the stride of its rows, and that of its channels.
    """
    entry = (tl.arange(0, BLOCK_K) + start).to(tl.int64)
    is_key = None if end is None else entry < end
    if end is not None:
        entry = tl.where(is_key, entry, start)
    row = clamp(tl.load(rows_ptr + entry * rows_stride), last_row).to(tl.int64)[:, None]
    k_ptr, v_ptr = k[0] + row * k[1] * UNIT, v[0] + row * v[1] * UNIT

    scores = _dot(q, tl.trans(_channels(k_ptr, k[2], None, 0, FIRST, D)), None, PRECISION)
    if REST:
        k_rest = _channels(k_ptr, k[2], None, FIRST, REST, D)
        scores = _dot(q_rest, tl.trans(k_rest), scores, PRECISION)
    to_base_2 = scale * LOG2_E
    if bias_ptr is not None:
        scores = scores * scale + tl.load(bias_ptr + entry * bias_stride).to(tl.float32)[None, :]
        to_base_2 = LOG2_E
    if is_key is not None:
        scores = tl.where(is_key[None, :], scores, -INFINITY)

    new_top = tl.maximum(top, tl.max(scores, 1))
    shift = tl.where(new_top == -INFINITY, 0.0, new_top)  # Every key so far may be hidden.
    # The subtraction must come first. A fused multiply-add would leave the largest score with the
    # rounding error of its product, and with a bias of -1e9, that error's exponential overflows.
    weights = tl.exp2((scores - shift[:, None]) * to_base_2)
    fading = tl.exp2((top - shift) * to_base_2)
    total = total * fading + tl.sum(weights, 1)
    weights = weights.to(v_ptr.dtype.element_ty)
    values = _channels(v_ptr, v[2], is_key, 0, FIRST, D)
    sums = _dot(weights, values, sums * fading[:, None], PRECISION)
    if REST:
        values = _channels(v_ptr, v[2], is_key, FIRST, REST, D)
        sums_rest = _dot(weights, values, sums_rest * fading[:, None], PRECISION)
    return new_top, total, sums, sums_rest


@triton.jit
def _bound(
    bounds_ptr: tl.tensor, stride: tl.tensor, group: tl.tensor, groups: tl.tensor, size: tl.tensor
) -> tl.tensor:
    """Return the entry at which a group starts, in a table of `size` entries."""
    bound = clamp(tl.load(bounds_ptr + group.to(tl.int64) * stride), size)
    return tl.where(group == 0, 0, tl.where(group == groups, size, bound))


@triton.jit
def _channels(
    rows_ptr: tl.tensor,
    stride: tl.tensor,
    is_row: tl.tensor | None,
    START: tl.constexpr,
    COUNT: tl.constexpr,
    D: tl.constexpr,
) -> tl.tensor:
    """Load `COUNT` channels of each row. Those from `D` on, and the rows left out, are zeros."""
    channel = tl.arange(START, START + COUNT)[None, :]
    at = rows_ptr + channel.to(tl.int64) * stride
    if is_row is not None:
        return tl.load(at, is_row[:, None] & (channel < D), 0.0)
    else:
        return tl.load(at) if START + COUNT <= D else tl.load(at, channel < D, 0.0)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor | None, PRECISION: tl.constexpr) -> tl.tensor:
    """Return `total + a @ b` in float32.

    Tensor cores truncate as they accumulate, which would show in float32 after many keys. There the
    product is subtracted with its sign changed, since the compiler would fold an addition back in.
    """
    if a.dtype == tl.float32 and total is not None:
        return total - tl.dot(a * -1.0, b, input_precision=PRECISION)
    elif WIDEN and a.dtype == tl.bfloat16:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def _store(
    rows_ptr: tl.tensor, tile: tl.tensor, is_row: tl.tensor, START: tl.constexpr, D: tl.constexpr
) -> None:
    channel = tl.arange(0, tile.shape[1])[None, :] + START
    tl.store(rows_ptr + channel, tile, is_row[:, None] & (channel < D))
