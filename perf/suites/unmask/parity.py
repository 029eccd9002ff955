"""Judge the unmask step against the oracle: its tokens, its confidence, and what it reveals."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor

from tokensieve import _unmask_arguments, unmask
from tokensieve._ops import Backend
from tokensieve.perf.harness.parity import ParityError, require_close, require_equal
from tokensieve.reference import unmask as reference
from tokensieve.reference._masked import steps_of

DEFAULTS = {k: v for k, v in inspect.unwrap(unmask.step).__kwdefaults__.items() if k != "backend"}
SETTINGS = {
    "guidance_scale", "class_temperature", "layer_penalty_factor", "position_temperature",
    "temperature", "threshold", "edit_threshold",
}  # fmt: skip
"""The options of the two diffusion steps that are a number, or a tensor with one for each row."""
TOLERANCE = 1e-5
"""A log-probability x may be off by TOLERANCE·(1 + |g|)·(1 + |x|), where g is the guidance scale.

A value of the noise may be off by TOLERANCE itself.
"""


def with_tensors(options: dict[str, Any], device: torch.device | str) -> dict[str, Any]:
    """Return the options with a tensor in place of each list."""
    return {
        name: torch.tensor(value, device=device) if isinstance(value, list) else value
        for name, value in options.items()
    }


def is_mixed(options: dict[str, Any]) -> bool:
    return any(isinstance(options.get(name), Tensor) for name in SETTINGS)


def kind_of(options: dict[str, Any], temperature: str) -> str:
    """Return the word for these options in a workload's name."""
    return "mixed" if is_mixed(options) else "sampled" if options.get(temperature) else "greedy"


def alone(options: dict[str, Any], row: int) -> dict[str, Any]:
    """Return one request's options, with plain numbers for its settings."""

    def own(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = value[row : row + 1] if value.ndim else value
        if name not in SETTINGS:
            return value
        return None if value == math.inf and name.endswith("threshold") else value.item()

    return {name: own(name, value) for name, value in options.items()}


def verify_step(
    tokens: Tensor, c_logits: Tensor, u_logits: Tensor | None, *, backend: Backend, **options: Any
) -> str:
    """Check `step` with `options`, on copies of the canvas.

    One run reveals every cell, to expose all the predicted tokens. A second run reveals the
    requested counts, to check the choice of cells. A request of a mixed batch is checked alone, and
    must get the same canvas in the batch.
    """
    if is_mixed(options):
        together = unmask.step(tokens.clone(), c_logits, u_logits, backend=backend, **options)
        for row in range(len(tokens)):
            at, own = slice(row, row + 1), alone(options, row)
            pair = c_logits[at], None if u_logits is None else u_logits[at]
            verify_step(tokens[at], *pair, backend=backend, **own)
            expected = unmask.step(tokens[at].clone(), *pair, backend=backend, **own)
            require_equal(f"request {row} in the batch", together[at], expected)
        return f"{len(tokens)} requests, each as it is alone"

    o = DEFAULTS | options
    mask_id, guidance, counts = o["mask_id"], o["guidance_scale"], o["reveal_counts"]
    masked = reference.masked_cells(tokens, mask_id, o["lengths"])
    cells, vocabulary = reference.all_cells(tokens), c_logits.shape[-1]
    c, u = reference.logits_of(cells, c_logits, o["c_offsets"]), None
    if u_logits is not None and guidance:
        u = reference.logits_of(cells, u_logits, o["u_offsets"])
    oracle = reference.guided_log_probs(
        c.double(), u if u is None else u.double(), mask_id, guidance
    )
    zeros = torch.zeros_like(o["seeds"], dtype=torch.int64)
    keys = cells, o["seeds"], steps_of(zeros, 0, zeros + o["step_index"])

    def run(counts: Tensor) -> Tensor:
        arguments = {**options, "reveal_counts": counts, "backend": backend}
        return unmask.step(tokens.clone(), c_logits, u_logits, **arguments)

    predicted = run(torch.full_like(counts, tokens[0].numel()))
    require_equal("cells that were not masked", predicted[~masked], tokens[~masked])
    temperature, top_k, noise = o["class_temperature"], 1, None
    if temperature:
        top_k = _unmask_arguments.top_k(o["top_k_ratio"], vocabulary)
        noise = reference.gumbel(reference.class_uniforms(*keys, vocabulary)[masked])
    require_tokens(predicted[masked], oracle[masked], mask_id, guidance, top_k, temperature, noise)

    plain, ours = (
        unmask.predict_tokens_with_scoring(c, u, mask_id, guidance, 0, backend=name)[1]
        for name in ("reference", backend)
    )
    confidence = oracle.amax(-1)
    error = require_confidence(ours, plain, confidence)

    temperature = o["position_temperature"]
    uniforms = reference.position_uniforms(*keys) if temperature else None
    rank = reference.rank_cells(confidence, o["layer_penalty_factor"], temperature, uniforms)
    slack = _slack(confidence, guidance) / (temperature or 1) + _slack(rank, 0)
    canvas = run(counts)
    revealed = canvas != tokens
    require_equal("revealed tokens", canvas, predicted.where(revealed, tokens))
    require_reveals(revealed, masked, counts, rank, slack)
    return f"{int(masked.sum()):,} tokens, {int(revealed.sum()):,} reveals, within {error:.1e}"


def require_tokens(
    tokens: Tensor,
    log_probs: Tensor,
    mask_id: int,
    guidance: float,
    top_k: int = 1,
    temperature: float = 0.0,
    noise: Tensor | None = None,
) -> None:
    """Require that each of the `[N]` tokens is one that the oracle could have chosen.

    Within the tolerance, the token must be among the top k. No class that is certainly among the
    top k may have a clearly better score after the noise is added.
    """
    vocabulary = log_probs.shape[-1]
    refuse_tokens(
        "are the mask, or no class", (tokens < 0) | (tokens >= vocabulary) | (tokens == mask_id)
    )
    alive = log_probs.amax(-1) > -torch.inf
    refuse_tokens("of empty cells are not the lowest class", ~alive & (tokens != int(mask_id == 0)))

    at, slack = tokens.long()[:, None], _slack(log_probs, guidance)
    low, high = log_probs - slack, log_probs + slack
    own = high.gather(1, at)
    refuse_tokens("have probability 0", alive & own[:, 0].isinf())
    refuse_tokens(f"are outside the top {top_k}", (low > own).sum(1) >= top_k)
    if noise is not None:
        first_out = high.topk(min(top_k + 1, vocabulary)).values[:, -1:]  # The mask, at the worst.
        rivals = (low / temperature + noise).where(low > first_out, -torch.inf)
        best = rivals.amax(1, keepdim=True)
        refuse_tokens(
            "did not win the draw", best > own / temperature + noise.gather(1, at) + TOLERANCE
        )


def require_confidence(actual: Tensor, plain: Tensor, oracle: Tensor) -> float:
    """Judge the confidence by the parity rule for values, and return its error.

    Near 0, a log-probability is only as precise as the probability, which is near 1. So the rule
    counts ulps at a magnitude of at least 1.
    """
    alive = oracle > -torch.inf
    require_equal("empty cells", actual == -torch.inf, ~alive)
    actual, plain, oracle = (x.where(alive, 0) for x in (actual, plain, oracle))
    return require_close("confidence", actual, plain, oracle, least_magnitude=1)


def require_reveals(
    revealed: Tensor, masked: Tensor, counts: Tensor, rank: Tensor, slack: Tensor
) -> None:
    """Require that each row revealed its count of cells, and skipped no clearly better one."""
    wanted = counts.long().clamp(min=0).minimum(masked.sum((1, 2)))
    require_equal("reveals per row", (revealed & masked).sum((1, 2)), wanted)
    worst_taken = (rank + slack).where(revealed, torch.inf).amin((1, 2))
    best_left = (rank - slack).where(masked & ~revealed, -torch.inf).amax((1, 2))
    if (worst_taken < best_left).any():
        raise ParityError(
            f"a cell was left that ranks {(best_left - worst_taken).max():.1e} higher"
        )


def _slack(values: Tensor, guidance: float) -> Tensor:
    return (TOLERANCE * (1 + abs(guidance)) * (1 + values.abs())).nan_to_num(posinf=0)


def refuse_tokens(fault: str, wrong: Tensor) -> None:
    if wrong.any():
        raise ParityError(f"{int(wrong.sum())} of {wrong.numel()} tokens {fault}")
