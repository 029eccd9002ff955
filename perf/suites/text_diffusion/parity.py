"""Judge a step of text diffusion against the oracle: its tokens, confidence and reveals."""

import inspect
from typing import Any

import torch
from torch import Tensor

from tokensieve import text_diffusion
from tokensieve._ops import Backend
from tokensieve.perf.harness.parity import require_close, require_equal
from tokensieve.perf.suites.unmask.parity import alone, is_mixed, refuse_tokens
from tokensieve.reference import text_diffusion as reference
from tokensieve.reference._masked import steps_of

DEFAULTS = {**inspect.unwrap(text_diffusion.step).__kwdefaults__}
del DEFAULTS["backend"]
TOLERANCE = 1e-5
"""How far a mass may be off: relatively in a draw, and as a share of the whole at top-p."""
RESOLUTION = 2e-7
"""What a draw's place in the running sum may be off besides, as a chunk's mass is a float32."""
ORACLE_LOGITS = 2**22


def verify_step(tokens: Tensor, logits: Tensor, *, backend: Backend, **options: Any) -> str:
    """Check `step` on a copy of the tokens. The reveal is replayed on the backend's confidence.

    A row of a mixed batch is checked alone, and must get the same bits in the batch.
    """
    o, canvas = DEFAULTS | options, tokens.clone()
    result = text_diffusion.step(canvas, logits, backend=backend, **options)
    if is_mixed(options):
        for row in range(len(tokens)):
            at, own = slice(row, row + 1), alone(options, row)
            verify_step(own_tokens := tokens[at].clone(), logits[at], backend=backend, **own)
            expected_step = text_diffusion.step(own_tokens, logits[at], backend=backend, **own)
            require_equal(f"row {row}'s tokens in the batch", canvas[at], own_tokens)
            for name, batch, one in zip(result._fields, result, expected_step, strict=True):
                require_equal(f"row {row}'s {name} in the batch", batch[at], one)
        return f"{len(tokens)} rows, each as it is alone"

    is_open = reference.open_positions(tokens, o["mask_id"], o["edit_threshold"], o["editable"])
    require_equal("unread predictions", result.predicted[~is_open], tokens[~is_open].long())
    refuse_tokens("were not read, and have a confidence", result.confidence[~is_open] != 0)

    zeros = torch.zeros_like(o["seeds"], dtype=torch.int64)
    noise = reference.uniforms(tokens, o["seeds"], steps_of(zeros, 0, zeros + o["step_index"]))
    error = 0.0
    for part in is_open.nonzero().split(ORACLE_LOGITS // logits.shape[-1]):
        if len(part):
            at = part.unbind(1)
            u = o["u_logits"][at] if o["guidance_scale"] else None
            predictions = result.predicted[at], result.confidence[at]
            error = max(error, require_predictions(*predictions, logits[at], u, noise[at], o))

    expected = tokens.clone()
    replay = reference.reveal(
        expected, result.predicted, result.confidence, o["mask_id"], zeros + o["reveal_counts"],
        o["threshold"], o["edit_threshold"],
    )  # fmt: skip
    require_equal("tokens", canvas, expected)
    require_equal("changed", result.changed, replay.changed)
    require_equal("done", result.done, replay.done)
    return (
        f"{int(is_open.sum()):,} tokens, {int(replay.changed.sum()):,} changes, within {error:.1e}"
    )


def require_predictions(
    tokens: Tensor,
    confidence: Tensor,
    c: Tensor,
    u: Tensor | None,
    noise: Tensor,
    o: dict[str, Any],
) -> float:
    """For `[N]` open positions. Returns the worst error of the confidence."""
    mask_id, guidance, temperature = o["mask_id"], o["guidance_scale"], o["temperature"]
    plain = reference.guided(c, u, mask_id, guidance)
    x = reference.guided(c.double(), u if u is None else u.double(), mask_id, guidance)
    sound = x.amax(-1).isfinite()
    refuse_tokens("are no class", (tokens < 0) | (tokens >= x.shape[-1]))
    refuse_tokens("of empty positions are not the lowest", ~sound & (tokens != int(mask_id == 0)))
    require_equal("empty positions", confidence == -torch.inf, ~sound)
    if not sound.any():
        return 0.0
    tokens, confidence, plain, x, noise = (v[sound] for v in (tokens, confidence, plain, x, noise))

    # Guidance rounds a logit, so classes that nearly tie may change places.
    slack = 6 * (plain - x).nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
    floors = (x.new_tensor(-torch.inf),) * 2
    if temperature or o["always_cut"]:
        floors = _floors(x, slack, temperature or 1, o["top_k"], o["top_p"])
    if temperature:
        _require_draws(tokens, x, slack, temperature, floors, noise)
    else:
        own = x.gather(1, tokens[:, None])
        earlier = torch.arange(x.shape[1], device=x.device) < tokens[:, None]
        beaten = (x > own + slack) | (earlier & (x == own) & (slack == 0))
        refuse_tokens("are not the first of the likeliest", beaten.any(1))

    def measured(logits: Tensor, lowest: Tensor) -> Tensor:
        # The token itself was kept, wherever the cut fell.
        kept = logits.masked_fill(x < lowest.minimum(x.gather(1, tokens[:, None])), -torch.inf)
        p = reference.probabilities(kept, temperature or 1)
        return _comparable(reference.confidence_of(tokens, logits, p, o["score"]), o["score"])

    ours, (narrow, wide) = _comparable(confidence, o["score"]), (measured(x, f) for f in floors)
    give = slack[:, 0] / min(temperature or 1, 1)
    oracle = ours.clamp(narrow.minimum(wide) - give, narrow.maximum(wide) + give)
    rival = oracle + measured(plain, floors[0]) - narrow
    dtype = confidence.dtype
    return require_close("confidence", ours.to(dtype), rival.to(dtype), oracle, least_magnitude=1)


def _comparable(confidence: Tensor, score: str) -> Tensor:
    """A probability is judged by its logarithm, so that a small one must have its digits too."""
    if score in ("margin", "entropy"):
        return confidence.double()
    return confidence.double().clamp(min=1e-30).log()


def _floors(
    x: Tensor, slack: Tensor, temperature: float, top_k: int | None, top_p: float | None
) -> tuple[Tensor, Tensor]:
    """The highest and the lowest place where the cut may fall."""
    top_k = None if top_k is None else min(top_k, x.shape[1])
    top, give = x.amax(-1, keepdim=True), min(TOLERANCE + float(slack.max()) / temperature, 1)

    def at(sign: int) -> Tensor:
        first = reference.floor(x, temperature, top_k, None)
        lowest = top - torch.inf if first is None else (first + sign * slack).minimum(top)
        if top_p is not None and top_p < 1:
            kept = x.masked_fill(x < lowest, -torch.inf)
            second = reference.floor(kept, temperature, None, top_p - sign * give)
            assert second is not None
            lowest = lowest.maximum((second + sign * slack).minimum(top))
        return lowest

    return at(1), at(-1)


def _require_draws(
    tokens: Tensor,
    x: Tensor,
    slack: Tensor,
    temperature: float,
    floors: tuple[Tensor, Tensor],
    noise: Tensor,
) -> None:
    """Each token's stretch of the running sum holds its uniform, for a cut between the floors."""
    at, terms = tokens[:, None], reference.probabilities(x, temperature)
    own = x.gather(1, at)
    refuse_tokens("have probability 0", (own == -torch.inf) | (own < floors[1]))
    narrow, wide = (terms.masked_fill(x < lowest, 0) for lowest in floors)
    start = (narrow.cumsum(1) - narrow).gather(1, at) / wide.sum(1, keepdim=True)
    end = wide.cumsum(1).gather(1, at) / narrow.sum(1, keepdim=True)
    point = noise[:, None]
    give = (TOLERANCE + slack / temperature) * point.minimum(1 - point) + RESOLUTION
    refuse_tokens("were not drawn by their uniform", (point < start - give) | (point > end + give))
