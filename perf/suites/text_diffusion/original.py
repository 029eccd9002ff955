"""The rival: diffusers' `BlockRefinementScheduler`, as LLaDA 2's pipeline runs it."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokensieve.perf.suites.unmask.parity import is_mixed

Original = Callable[[Tensor, Tensor, dict[str, Any]], Tensor]
"""From the tokens, the logits and the options of `step`, to the new tokens."""


def find_original() -> tuple[str, Original]:
    """The scheduler itself where diffusers is installed, and otherwise `eager_step`."""
    try:
        diffusers = importlib.import_module("diffusers")
        kind = diffusers.BlockRefinementScheduler
    except (ImportError, AttributeError):
        return "a stand-in with the tensor ops of diffusers' BlockRefinementScheduler", eager_step

    @functools.cache
    def scheduler(count: int, device: torch.device) -> Any:
        made = kind()
        made.set_timesteps(1, device, block_length=count)
        return made

    def step(tokens: Tensor, logits: Tensor, o: dict[str, Any]) -> Tensor:
        _require_its_rule(o)
        sampling = {name: o[name] for name in ("temperature", "top_k", "top_p")}
        result: Tensor = scheduler(o["reveal_counts"], tokens.device).step(
            logits, 0, tokens, mask_token_id=o["mask_id"], threshold=_threshold(o), **sampling
        )[0]
        return result

    return f"diffusers {diffusers.__version__}'s BlockRefinementScheduler", step


def eager_step(tokens: Tensor, logits: Tensor, o: dict[str, Any]) -> Tensor:
    _require_its_rule(o)
    rows = logits.flatten(0, 1)
    if o["temperature"]:
        p = _filtered(rows, o["temperature"], o["top_k"], o["top_p"]).float().softmax(-1)
        drawn = p.multinomial(1)
    else:
        p, drawn = rows.float().softmax(-1), rows.argmax(-1, keepdim=True)
    masked = tokens == o["mask_id"]
    confidence = p.gather(1, drawn).view_as(tokens).where(masked, -torch.inf)
    taken = confidence > _threshold(o)
    for row in range(len(tokens)):
        if int(taken[row].sum()) < o["reveal_counts"]:
            count = min(o["reveal_counts"], int(masked[row].sum()))
            taken[row, confidence[row].topk(count).indices] = True
    return drawn.view_as(tokens).where(taken, tokens)


def _filtered(rows: Tensor, temperature: float, top_k: int | None, top_p: float | None) -> Tensor:
    rows, lowest = rows if temperature == 1 else rows / temperature, torch.finfo(rows.dtype).min
    if top_k is not None:
        rows = rows.masked_fill(rows < rows.topk(top_k).values[:, -1:], lowest)
    if top_p is not None:
        falling, order = rows.sort(descending=True)
        beyond = (falling.softmax(-1).cumsum(-1) > top_p).roll(1, -1)
        beyond[:, 0] = False
        rows = rows.scatter(1, order, falling.masked_fill(beyond, lowest))
    return rows


def _threshold(o: dict[str, Any]) -> float:
    return 1.0 if o["threshold"] is None else float(o["threshold"])


def _require_its_rule(o: dict[str, Any]) -> None:
    if is_mixed(o):
        raise NotImplementedError("the original takes the same settings for every row")
    plain = o["score"] == "probability" and not o["guidance_scale"] and o["edit_threshold"] is None
    cuts_greedily = o["always_cut"] and not o["temperature"]
    if (
        not plain
        or cuts_greedily
        or not isinstance(o["reveal_counts"], int)
        or o["reveal_counts"] < 1
    ):
        raise NotImplementedError(
            "the original takes one count, and no guidance, edits or always_cut"
        )
