"""The Triton kernels of the unmask step, which take two launches and no host sync.

- In `_predict`, one program reads the logits of one masked cell and predicts its token.
- In `_reveal`, one program ranks the cells of one canvas and writes the best predictions into it.

If each row has its own class temperature, `_predict` takes two launches: one for the rows that
sample their tokens, and one for the others.

The functions here match those of `tokensieve.reference.unmask`. They assume that their input is
valid and not empty. `u_logits` is None if there is no guidance, and `uniforms` is None if the
temperature is 0.
"""

from torch import Tensor

from tokensieve.kernels import _device
from tokensieve.kernels._vectors import with_stride
from tokensieve.kernels.unmask._branch import branch
from tokensieve.kernels.unmask._noise import Noise
from tokensieve.kernels.unmask._predict import predict
from tokensieve.kernels.unmask._reveal import reveal


def predict_tokens_with_scoring(
    c_logits: Tensor,
    u_logits: Tensor | None,
    mask_id: int,
    guidance_scale: float,
    class_temperature: float,
    top_k: int,
    uniforms: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return `[B, C, T]` tokens and confidence for `[B, C, T, V]` logits."""
    with _device.enter(c_logits.device) as gpu:
        return predict(
            gpu, branch(c_logits), branch(u_logits), c_logits.shape[:3], mask_id,
            guidance_scale, class_temperature, top_k, _supplied(uniforms),
        )  # fmt: skip


def apply_reveal(
    tokens: Tensor,
    predicted: Tensor,
    confidence: Tensor,
    reveal_count: int,
    mask_id: int,
    layer_penalty_factor: float,
    position_temperature: float,
    uniforms: Tensor | None,
) -> None:
    """Write the predictions for each canvas's highest-ranked masked cells into `tokens`."""
    with _device.enter(tokens.device) as gpu:
        reveal(
            gpu, tokens, predicted, confidence, reveal_count, mask_id,
            layer_penalty_factor, position_temperature, _supplied(uniforms),
        )  # fmt: skip


def step(
    tokens: Tensor,
    c_logits: Tensor,
    u_logits: Tensor | None,
    mask_id: int,
    reveal_counts: Tensor,
    seeds: Tensor,
    step_index: int,
    row_steps: Tensor | None,
    lengths: Tensor | None,
    c_offsets: Tensor | None,
    u_offsets: Tensor | None,
    guidance_scale: float | Tensor,
    class_temperature: float | Tensor,
    top_k: int,
    layer_penalty_factor: float | Tensor,
    position_temperature: float | Tensor,
) -> None:
    """Predict and reveal, with Philox noise. Each row is at step `step_index + row_steps[row]`."""
    noise = Noise(None, *with_stride(seeds), *with_stride(row_steps))
    with _device.enter(tokens.device) as gpu:
        predicted, confidence = predict(
            gpu, branch(c_logits, c_offsets), branch(u_logits, u_offsets), tokens.shape, mask_id,
            guidance_scale, class_temperature, top_k, noise, step_index, tokens, lengths,
        )  # fmt: skip
        reveal(
            gpu, tokens, predicted, confidence, reveal_counts, mask_id,
            layer_penalty_factor, position_temperature, noise, step_index, lengths,
        )  # fmt: skip


def _supplied(uniforms: Tensor | None) -> Noise:
    return Noise(None if uniforms is None else uniforms.contiguous())
