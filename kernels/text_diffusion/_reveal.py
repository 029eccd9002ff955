"""The last launch, which reveals each row's confident positions and makes its edits."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensieve.autotune import Config, Gpu, tunable
from tokensieve.kernels._keys import PADDING_KEY, apply_cut, falling_key, find_cut, load_keys
from tokensieve.kernels._settings import Setting, setting, value_of
from tokensieve.kernels._vectors import clamp, entry, with_stride
from tokensieve.kernels.text_diffusion._source import Source


@tunable("text_diffusion.reveal", "num_warps")
def reveal_config(gpu: Gpu, dtype: torch.dtype, positions: int) -> Config:
    """One warp holds a usual block, so its search needs no barrier."""
    return {"BLOCK": 256, "num_warps": 1} if positions <= 256 else {"BLOCK": 2048, "num_warps": 8}


def reveal(
    gpu: Gpu,
    source: Source,
    predicted: Tensor,
    confidence: Tensor,
    count: int,
    row_counts: Tensor | None,
    threshold: float | Tensor | None,
    edit_threshold: float | Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns `changed` and `done`."""
    rows, positions = predicted.shape
    changed = torch.empty_like(predicted, dtype=torch.bool)
    done, keys = changed.new_empty(rows), torch.empty_like(predicted, dtype=torch.int32)
    bars = (setting(math.inf if bar is None else bar) for bar in (threshold, edit_threshold))
    _reveal_kernel[(rows,)](
        source.tokens, source.tokens_b, source.tokens_l, positions, source.mask_id,
        predicted, confidence, *with_stride(row_counts), count, *bars, keys, changed, done,
        **reveal_config(gpu, confidence.dtype, positions), enable_fp_fusion=True,
    )  # fmt: skip
    return changed, done


@triton.jit(
    do_not_specialize=[
        "tokens_ptr", "row_stride", "stride", "positions", "mask_id",
        "counts_ptr", "counts_stride", "count",
    ]
)  # fmt: skip
def _reveal_kernel(
    tokens_ptr: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    positions: tl.tensor,
    mask_id: tl.tensor,
    predicted_ptr: tl.tensor,
    confidence_ptr: tl.tensor,
    counts_ptr: tl.tensor | None,
    counts_stride: tl.tensor,
    count: tl.tensor,
    thresholds: Setting,
    edit_thresholds: Setting,
    keys_ptr: tl.tensor,
    changed_ptr: tl.tensor,
    done_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program owns a row. A position that is not masked gets the padding key.

    One that may not change predicts its own token, so it counts neither as an edit nor as masked.
    """
    row = tl.program_id(0).to(tl.int64)
    tokens_ptr += row * row_stride
    predicted_ptr += row * positions
    confidence_ptr += row * positions
    keys_ptr += row * positions
    changed_ptr += row * positions

    masks = tl.full((), 0, tl.int32)
    for start in range(0, positions, BLOCK):
        at = start + tl.arange(0, BLOCK)
        masked = tl.load(tokens_ptr + at.to(tl.int64) * stride, at < positions, -1) == mask_id
        masked &= tl.load(predicted_ptr + at, masked, 0) != mask_id
        key = falling_key(tl.load(confidence_ptr + at, masked, 0.0))
        tl.store(keys_ptr + at, tl.where(masked, key, PADDING_KEY), at < positions)
        masks += tl.sum(masked.to(tl.int32), 0)
    tl.debug_barrier()
    wanted = clamp(entry(counts_ptr, counts_stride, row, count), masks)
    cut, ties = find_cut(keys_ptr, positions, wanted, 32, BLOCK)

    threshold, edit_threshold = value_of(thresholds, row), value_of(edit_thresholds, row)
    unsettled = tl.full((), 0, tl.int32)
    for start in range(0, positions, BLOCK):
        at = start + tl.arange(0, BLOCK)
        inside, own_ptr = at < positions, tokens_ptr + at.to(tl.int64) * stride
        keys, confidence = (
            load_keys(keys_ptr, at, positions),
            tl.load(confidence_ptr + at, inside, 0),
        )
        current, token = tl.load(own_ptr, inside, 0), tl.load(predicted_ptr + at, inside, 0)
        best, ties = apply_cut(keys, cut, ties)
        masked = keys != PADDING_KEY
        revealed = best | (masked & (confidence > threshold))
        edited = ~masked & (token != current) & (confidence > edit_threshold)
        unsettled += tl.sum(((masked & ~revealed) | edited).to(tl.int32), 0)
        tl.debug_barrier()  # Another thread may still be reading a token that this one replaces.
        tl.store(own_ptr, token, revealed | edited)
        tl.store(changed_ptr + at, revealed | edited, inside)
    tl.store(done_ptr + row, unsettled == 0)
