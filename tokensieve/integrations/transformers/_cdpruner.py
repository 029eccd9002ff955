"""CDPruner over a batch of prompts, in as few calls as need no copy of the tokens."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokensieve import _validate, cdpruner
from tokensieve._ops import Backend
from tokensieve.integrations.transformers._budget import Budget
from tokensieve.integrations.transformers._features import follows, joined
from tokensieve.integrations.transformers._prompts import Chooser, Item
from tokensieve.integrations.transformers._transfers import to_device


class _Share(NamedTuple):
    """The problems of one item that keep the same number."""

    number: int
    item: Item
    tokens: Tensor
    """`[problems, N, D]`."""
    keep: int
    relevance: Tensor | None


def chooser(budget: Budget, backend: Backend, relevance: Any = None, **options: Any) -> Chooser:
    cdpruner.select([], None, 0, **options)  # With nothing to select, it only checks them.
    if not isinstance(relevance, Tensor | list | tuple | None):
        raise TypeError(
            "relevance must be a list with a tensor for each image or video, "
            f"got {type(relevance).__name__}"
        )
    # Prompts share a call by passing it their relevance. That would change the result where it is
    # scaled in each half, or computed in float64.
    across_prompts = not options.get("split") and backend != "reference"

    def choose(items: Sequence[Item]) -> list[Tensor]:
        masks: list[list[Tensor]] = [[] for _ in items]
        for batch in _batches(_shares(items, budget, relevance), across_prompts):
            tokens, first = joined([share.tokens for share in batch]), batch[0]
            r = _relevance(batch, options.get("negate", False), backend)
            picks = cdpruner.select(
                tokens, first.item.text, first.keep, relevance=r, backend=backend, **options
            )
            parts = mask_of(tokens, picks).split([len(share.tokens) for share in batch])
            for share, part in zip(batch, parts, strict=True):
                masks[share.number].append(part)
        return [torch.cat(x).view(item.places.shape) for item, x in zip(items, masks, strict=True)]

    return choose


def mask_of(problems: Tensor, indices: Tensor) -> Tensor:
    """`[problems, N]` bool, from indices into each of `[problems, N, D]`."""
    return indices.new_zeros(problems.shape[:2], dtype=torch.bool).scatter_(1, indices, True)


def _shares(items: Sequence[Item], budget: Budget, relevance: Any) -> Iterator[_Share]:
    if relevance is not None and len(relevance) != len(items):
        raise ValueError(
            f"relevance must have an entry for each of the {len(items)} images and videos, "
            f"got {len(relevance)}"
        )
    for number, item in enumerate(items):
        tokens = item.problems
        r = None if relevance is None else _checked(number, relevance[number], tokens)
        total = budget.exact(item, len(tokens), "CDPruner keeps a token of each frame")
        if total is None:
            total = len(tokens) * budget.count(tokens.shape[1])
        keep, extra = divmod(total, len(tokens))
        for part, count in ((slice(extra), keep + 1), (slice(extra, None), keep)):
            if len(tokens[part]):
                yield _Share(number, item, tokens[part], count, None if r is None else r[part])


def _checked(number: int, r: Any, tokens: Tensor) -> Tensor | None:
    if r is None:
        return None
    name, count = f"relevance[{number}]", tokens.shape[:2].numel()
    if _validate.tensor(name, r, "[..., N]").numel() != count:
        raise ValueError(
            f"{name} must have a value for each of {count:,} patches, got shape {list(r.shape)}"
        )
    return to_device(r, tokens.device).reshape(tokens.shape[:2])


def _batches(shares: Iterator[_Share], across_prompts: bool) -> list[list[_Share]]:
    """Those of one shape and count that lie end to end. An item's shares stay in order."""
    batches: list[list[_Share]] = []
    open_batches: dict[object, list[_Share]] = {}
    for share in shares:
        prompt = None if across_prompts else share.item.row
        key = (
            share.tokens.shape[1],
            share.keep,
            share.item.is_video,
            share.relevance is None,
            prompt,
        )
        if key not in open_batches or not follows(open_batches[key][-1].tokens, share.tokens):
            open_batches[key] = []
            batches.append(open_batches[key])
        open_batches[key].append(share)
    return batches


def _relevance(batch: list[_Share], negate: bool, backend: Backend) -> Tensor | None:
    """None if the text of one prompt serves the whole batch."""
    if given := [share.relevance for share in batch if share.relevance is not None]:
        return torch.cat(given)
    prompts = [list(shares) for _, shares in groupby(batch, lambda share: share.item.row)]
    if len(prompts) == 1:
        return None
    pairs = ((joined([x.tokens for x in shares]), shares[0].item.text) for shares in prompts)
    return torch.cat([cdpruner.relevance(*pair, negate=negate, backend=backend) for pair in pairs])
