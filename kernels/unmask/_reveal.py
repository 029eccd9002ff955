"""The unmask step's second launch, which ranks each canvas's masked cells and reveals the best."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensieve.autotune import Config, Gpu, tunable
from tokensieve.kernels._keys import PADDING_KEY, apply_cut, falling_key, find_cut, load_keys
from tokensieve.kernels._settings import Setting, factor_of, setting, temperature_of
from tokensieve.kernels._vectors import clamp, entry, with_stride
from tokensieve.kernels.unmask._noise import Noise, exponential, philox_of, position_uniforms


@tunable("unmask.reveal", "num_warps", "BLOCK_CELLS")
def reveal_config(gpu: Gpu, dtype: torch.dtype, cells: int) -> Config:
    """Up to 8,192 cells, the search for the threshold keeps all the keys in registers."""
    block = min(max(cells, 512), 8192)
    return {"BLOCK": block, "BLOCK_CELLS": min(block, 2048), "num_warps": min(block // 128, 8)}


def reveal(
    gpu: Gpu,
    tokens: Tensor,
    predicted: Tensor,
    confidence: Tensor,
    counts: Tensor | int,
    mask_id: int,
    layer_penalty_factor: float | Tensor,
    temperature: float | Tensor,
    noise: Noise,
    step: int = 0,
    lengths: Tensor | None = None,
) -> None:
    """Reveal cells in `tokens`. Only the masked cells of `predicted` and `confidence` are read."""
    rows, codebooks, frames = tokens.shape
    keys = tokens.new_empty((rows, codebooks * frames), dtype=torch.int32)
    per_row = (None, 0, counts) if isinstance(counts, int) else (counts, counts.stride(0), 0)
    _reveal_kernel[(rows,)](
        tokens, *tokens.stride(), predicted, *predicted.stride(), confidence, *confidence.stride(),
        codebooks, frames, *with_stride(lengths), *per_row, mask_id,
        setting(layer_penalty_factor), setting(temperature), noise, step, keys,
        SAMPLE=isinstance(temperature, Tensor) or temperature > 0,
        **reveal_config(gpu, confidence.dtype, codebooks * frames),
        enable_fp_fusion=False,  # Ranks round as the reference's do on a CPU, so the same ones tie.
    )  # fmt: skip


@triton.jit
def _cells(
    first_ptr: tl.tensor,
    codebook: tl.tensor,
    codebook_stride: tl.tensor,
    frame: tl.tensor,
    frame_stride: tl.tensor,
) -> tl.tensor:
    return first_ptr + codebook.to(tl.int64) * codebook_stride + frame.to(tl.int64) * frame_stride


@triton.jit(
    do_not_specialize=[
        "tokens_ptr", "tokens_b", "tokens_c", "tokens_t",
        "predicted_b", "predicted_c", "predicted_t", "confidence_b", "confidence_c", "confidence_t",
        "codebooks", "frames", "lengths_ptr", "lengths_stride", "counts_ptr", "counts_stride",
        "count", "mask_id", "step",
    ]
)  # fmt: skip
def _reveal_kernel(
    tokens_ptr: tl.tensor,
    tokens_b: tl.tensor,
    tokens_c: tl.tensor,
    tokens_t: tl.tensor,
    predicted_ptr: tl.tensor,
    predicted_b: tl.tensor,
    predicted_c: tl.tensor,
    predicted_t: tl.tensor,
    confidence_ptr: tl.tensor,
    confidence_b: tl.tensor,
    confidence_c: tl.tensor,
    confidence_t: tl.tensor,
    codebooks: tl.tensor,
    frames: tl.tensor,
    lengths_ptr: tl.tensor | None,
    lengths_stride: tl.tensor,
    counts_ptr: tl.tensor | None,
    counts_stride: tl.tensor,
    count: tl.tensor,
    mask_id: tl.tensor,
    penalties: Setting,
    temperatures: Setting,
    noise: Noise,
    step: tl.tensor,
    keys_ptr: tl.tensor,
    SAMPLE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
) -> None:
    """One program owns a canvas, up to its length. The suffixes `_b`, `_c` and `_t` mark strides.

    A cell that is not masked gets the padding key, which sorts last, and the count is limited to
    the number of masked cells. So exactly that many masked cells are written, and a tie goes to the
    cell that comes first in the flattened canvas.
    """
    row = tl.program_id(0).to(tl.int64)
    tokens_ptr += row * tokens_b
    predicted_ptr += row * predicted_b
    confidence_ptr += row * confidence_b
    keys_ptr += row * codebooks * frames
    length = clamp(entry(lengths_ptr, lengths_stride, row, frames), frames)
    cells = codebooks * length
    penalty, temperature = factor_of(penalties, row), temperature_of(temperatures, row)

    masked_cells = tl.full((), 0, tl.int32)
    for start in range(0, cells, BLOCK_CELLS):
        at = start + tl.arange(0, BLOCK_CELLS)
        codebook, frame, inside = at // length, at % length, at < cells
        current = tl.load(_cells(tokens_ptr, codebook, tokens_c, frame, tokens_t), inside, -1)
        masked = current == mask_id
        at_confidence = _cells(confidence_ptr, codebook, confidence_c, frame, confidence_t)
        rank = tl.load(at_confidence, masked, 0.0).to(tl.float32)
        rank -= codebook.to(tl.float32) * penalty
        if SAMPLE and (temperatures.vector is None or temperature > 0):
            if noise.uniforms is None:
                uniforms = position_uniforms(philox_of(noise, step, row, codebook, frame))
            else:
                uniforms = tl.load(noise.uniforms + row * cells + at, inside, 0.0)
            rank = tl.div_rn(rank, temperature) - tl.log(exponential(uniforms))
        tl.store(keys_ptr + at, tl.where(masked, falling_key(rank), PADDING_KEY), inside)
        masked_cells += tl.sum(masked.to(tl.int32), 0)

    wanted = clamp(entry(counts_ptr, counts_stride, row, count), masked_cells)
    if wanted == 0:
        return
    tl.debug_barrier()
    cut, ties = find_cut(keys_ptr, cells, wanted, 32, BLOCK)

    for start in range(0, cells, BLOCK_CELLS):
        at = start + tl.arange(0, BLOCK_CELLS)
        codebook, frame = at // length, at % length
        chosen, ties = apply_cut(load_keys(keys_ptr, at, cells), cut, ties)
        token = tl.load(_cells(predicted_ptr, codebook, predicted_c, frame, predicted_t), chosen, 0)
        tl.store(_cells(tokens_ptr, codebook, tokens_c, frame, tokens_t), token, chosen)
