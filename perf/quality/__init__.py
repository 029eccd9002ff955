"""What pruning costs in answers: each way of choosing tokens, against the unpruned model.

The unpruned model answers greedily. A pruned one is then given that same answer, so that one early
slip cannot cascade, and the two are compared on every token of it.
"""

import statistics
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tokensieve import cdpruner
from tokensieve.integrations.transformers import _families, _methods
from tokensieve.integrations.transformers._prompts import Chooser, Item, Prompts
from tokensieve.perf.harness.timing import eager_seconds
from tokensieve.reference.cdpruner import conditional_kernel, unit

Json = dict[str, Any]

QS = (0.5, 0.75, 0.9)
RANDOM, FULL, SPLIT = "random", "CDPruner", "CDPruner, split"
RANDOM_DRAWS, TIMING_ROUNDS, MOST_ANSWER_TOKENS = 3, 3, 256


@torch.inference_mode()
def measure(model: Any, inputs: dict[str, Any], seed: int) -> Json:
    """For one prompt about one image or video, with `mm_encoder_outputs` in place of its pixels."""
    prompts = _families.encode(model, inputs)
    (item,) = prompts.items
    whole = prompts.keep(prompts.attended)
    output = model.generate(**whole, max_new_tokens=MOST_ANSWER_TOKENS, do_sample=False)
    answer = output[0, prompts.ids.shape[1] :]
    # The answer joins after the selection, which must see only the question.
    answered = _families.encode(
        model, {**inputs, "input_ids": output[:, :-1], "attention_mask": None}
    )
    truth = _log_probabilities(model, answered, prompts.attended)

    variants, timed = [], []
    generator = torch.Generator().manual_seed(seed)
    for q in QS:
        for method, choose in _choosers(q, generator).items():
            draws = [prompts.select(choose) for _ in range(RANDOM_DRAWS if method == RANDOM else 1)]
            scores = [
                {
                    **compare(truth, _log_probabilities(model, answered, kept)),
                    "log_determinant": log_determinant(item, kept[item.row, item.places]),
                }
                for kept in draws
            ]
            means = {key: statistics.fmean(score[key] for score in scores) for key in scores[0]}
            picks = draws[0][item.row, item.places].flatten()
            variants.append({"q": q, "method": method, "kept": int(picks.sum()), **means})
            timed.append((choose, prompts.keep(draws[0])))
            if method == FULL:
                full = picks
            elif method == SPLIT:
                variants[-1]["shared_with_full"] = int((picks & full).sum())

    unpruned, times = _times(model, item, whole, timed)
    return {
        "tokens": item.places.numel(),
        "answer_ids": answer.tolist(),
        "prefill_ms": unpruned,
        "variants": [variant | time for variant, time in zip(variants, times, strict=True)],
    }


def compare(truth: Tensor, found: Tensor) -> dict[str, float]:
    """From `[tokens, V]` log-probabilities: the mean KL(truth ‖ found), and top-1 agreement."""
    divergence = (truth.exp() * (truth - found)).sum(1)
    agrees = truth.argmax(1) == found.argmax(1)
    return {"kl": float(divergence.mean()), "agreement": float(agrees.double().mean())}


def log_determinant(item: Item, mask: Tensor) -> float:
    """Of the full DPP's default kernel on the kept tokens, in float64. A video's frames add up."""
    problems = item.problems.cpu().double()
    relevance = cdpruner.relevance(problems, item.text.cpu().double())
    total = 0.0
    for tokens, r, kept in zip(problems, relevance, mask.cpu().view(relevance.shape), strict=True):
        block = conditional_kernel(unit(tokens[kept]), r[kept], 0.5, "blend").matrix
        total += float(block.slogdet().logabsdet)
    return total


@torch.inference_mode()
def prefill_seconds(model: Any, inputs: Mapping[str, Any]) -> float:
    """One pass of the language model over `prune_inputs`' result."""
    return eager_seconds(lambda: _logits(model, inputs, 1), (), model.device)


def _logits(model: Any, inputs: Mapping[str, Any], last: int) -> Tensor:
    if "inputs_embeds" in inputs:  # Only `generate` takes both.
        inputs = {**inputs, "input_ids": None}
    logits: Tensor = model(**inputs, logits_to_keep=last).logits
    return logits


def _choosers(q: float, generator: torch.Generator) -> dict[str, Chooser]:
    """The two baselines keep as many tokens of each image or frame as CDPruner does."""

    def at_random(item: Item) -> Tensor:
        problems, size, _ = item.problems.shape
        order = torch.rand(problems, size, generator=generator).argsort(1)
        return _methods.mask_of(item, order[:, : _methods.keep_count(size, q)])

    def by_stride(item: Item) -> Tensor:
        problems, size, _ = item.problems.shape
        keep = _methods.keep_count(size, q)
        middles = (2 * torch.arange(keep) + 1) * size // (2 * keep)
        return _methods.mask_of(item, middles.expand(problems, keep))

    return {
        RANDOM: at_random,
        "stride": by_stride,
        "VidCom2": _methods.chooser("vidcom2", q, "auto", {}),
        FULL: _methods.chooser("cdpruner", q, "auto", {}),
        SPLIT: _methods.chooser("cdpruner", q, "auto", {"split": True}),
    }


def _log_probabilities(model: Any, answered: Prompts, kept: Tensor) -> Tensor:
    """`[answer tokens, V]`, with the tokens of the question that are true in `kept`."""
    given = answered.attended[:, kept.shape[1] :]
    inputs = answered.keep(torch.cat([kept, given], 1))
    return _logits(model, inputs, given.shape[1] + 1)[0].double().log_softmax(1)


def _times(
    model: Any, item: Item, whole: Mapping[str, Any], variants: list[tuple[Chooser, Any]]
) -> tuple[float, list[Json]]:
    """Medians in milliseconds, from calls that take turns so that drift is fair.

    A prefill's time depends only on its length, so variants of one length share a measurement.
    """
    lengths = [inputs["input_ids"].shape[1] for _, inputs in variants]
    prompts = {0: whole} | {n: inputs for n, (_, inputs) in zip(lengths, variants, strict=True)}
    prefills: dict[int, list[float]] = {length: [] for length in prompts}
    selections: list[list[float]] = [[] for _ in variants]
    for _round in range(TIMING_ROUNDS):
        for length, inputs in prompts.items():
            prefills[length].append(prefill_seconds(model, inputs))
        for samples, (choose, _) in zip(selections, variants, strict=True):
            samples.append(eager_seconds(choose, (item,), model.device))
    return _median_ms(prefills[0]), [
        {"selection_ms": _median_ms(samples), "prefill_ms": _median_ms(prefills[length])}
        for samples, length in zip(selections, lengths, strict=True)
    ]


def _median_ms(seconds: list[float]) -> float:
    return round(statistics.median(seconds) * 1e3, 3)
