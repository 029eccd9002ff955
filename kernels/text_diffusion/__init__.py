"""A step of text diffusion in three launches, with no host sync.

| Stage | One program owns | Reads the logits |
|---|---|---|
| `_sums` | a chunk of a position's classes | once |
| `_draw` | a position | one chunk |
| `_reveal` | a row | never |

Top-k and top-p each add two launches: `_cut` finds the lowest logit that stays, and `_sums` runs
again over the classes that stay.

`step` matches that of `tokensieve.reference.text_diffusion`, and assumes valid, non-empty input.
"""

from torch import Tensor

from tokensieve.kernels import _device
from tokensieve.kernels._logits import LOG2_E
from tokensieve.kernels._settings import inverted
from tokensieve.kernels.text_diffusion._cut import cut
from tokensieve.kernels.text_diffusion._draw import draw
from tokensieve.kernels.text_diffusion._reveal import reveal
from tokensieve.kernels.text_diffusion._source import source_of
from tokensieve.kernels.text_diffusion._sums import sum_chunks


def step(
    tokens: Tensor,
    logits: Tensor,
    u_logits: Tensor | None,
    mask_id: int,
    seeds: Tensor,
    step_index: int,
    row_steps: Tensor | None,
    reveal_count: int,
    row_counts: Tensor | None,
    threshold: float | Tensor | None,
    temperature: float | Tensor,
    top_k: int | None,
    top_p: float | None,
    score: str,
    guidance_scale: float | Tensor,
    edit_threshold: float | Tensor | None,
    editable: Tensor | None,
    always_cut: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A row is at step `step_index + row_steps[row]`. `row_counts` replaces `reveal_count`."""
    samples = isinstance(temperature, Tensor) or temperature > 0
    temperatures = inverted(temperature, LOG2_E.value)
    source = source_of(tokens, edit_threshold, editable, logits, u_logits, guidance_scale, mask_id)
    with _device.enter(tokens.device) as gpu:
        whole = kept = sum_chunks(gpu, source, temperatures, score, None)
        floors = None
        for limit, by_mass in ((top_k, False), (top_p, True)):
            if (samples or always_cut) and limit is not None:
                floors = cut(gpu, source, temperatures, kept, floors, limit, by_mass, always_cut)
                kept = sum_chunks(gpu, source, temperatures, score, floors.lowest)
        lowest = None if floors is None else floors.lowest
        predicted, confidence = draw(
            gpu, source, temperatures, score, whole, kept, lowest,
            seeds if samples else None, step_index, row_steps,
        )  # fmt: skip
        changed, done = reveal(
            gpu, source, predicted, confidence, reveal_count, row_counts, threshold, edit_threshold
        )
        return predicted, confidence, changed, done
