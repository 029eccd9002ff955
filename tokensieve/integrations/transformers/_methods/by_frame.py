"""CDPruner and DivPrune, which prune each frame of a video, or a whole image, by itself.

A batch of prompts takes as few calls of the op as need no copy of the tokens.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokensieve import _validate, cdpruner, divprune
from tokensieve.integrations.transformers._encoder.feature_rows import follows, joined
from tokensieve.integrations.transformers._methods.base import Method, Task
from tokensieve.integrations.transformers._methods.budget import Budget
from tokensieve.integrations.transformers._methods.item import Choice, Item
from tokensieve.integrations.transformers._transfers import to_device


class _Share(NamedTuple):
    """The problems of one item that keep the same number of tokens."""

    item: Item
    tokens: Tensor
    """`[problems, N, D]`."""
    keep: int
    relevance: Tensor | None


class _ByFrame(Method):
    def least(self, item: Item) -> int:
        return len(item.places) if item.is_video else 1

    def count(self, item: Item, q: float) -> int:
        problems = self.least(item)
        return problems * Budget(q).count(item.places.numel() // problems)

    def choose(self, tasks: Sequence[Task]) -> list[Choice]:
        masks: dict[int, list[Tensor]] = {item.number: [] for item, _ in tasks}
        for batch in self._batches(share for task in tasks for share in self._shares(*task)):
            tokens = joined([share.tokens for share in batch])
            picks = self.select(tokens, batch)
            mask = picks.new_zeros(tokens.shape[:2], dtype=torch.bool).scatter_(1, picks, True)
            for share, part in zip(batch, mask.split([len(x.tokens) for x in batch]), strict=True):
                masks[share.item.number].append(part)
        return [Choice(torch.cat(masks[item.number]).view(item.places.shape)) for item, _ in tasks]

    def select(self, tokens: Tensor, batch: list[_Share]) -> Tensor:
        """Return the `[problems, keep]` picks for a batch, whose tokens are joined."""
        raise NotImplementedError

    def shares_calls_between_prompts(self) -> bool:
        return True

    def _shares(self, item: Item, budget: Budget) -> Iterator[_Share]:
        """Divide a budget evenly. The first frames get the tokens that are left over."""
        tokens = item.problems
        relevance = None if item.relevance is None else item.relevance.reshape(tokens.shape[:2])
        total = (
            budget.count(item.places.numel()) if budget.q is None else self.count(item, budget.q)
        )
        keep, extra = divmod(total, len(tokens))
        for part, count in ((slice(extra), keep + 1), (slice(extra, None), keep)):
            if len(tokens[part]):
                yield _Share(
                    item, tokens[part], count, None if relevance is None else relevance[part]
                )

    def _batches(self, shares: Iterator[_Share]) -> list[list[_Share]]:
        """Group the shares of one shape and count that lie end to end in memory."""
        batches: list[list[_Share]] = []
        open_batches: dict[object, list[_Share]] = {}
        for share in shares:
            key = (
                share.tokens.shape[1],
                share.keep,
                share.item.is_video,
                share.relevance is None,
                None if self.shares_calls_between_prompts() else share.item.row,
            )
            if key not in open_batches or not follows(open_batches[key][-1].tokens, share.tokens):
                open_batches[key] = []
                batches.append(open_batches[key])
            open_batches[key].append(share)
        return batches


class DivPrune(_ByFrame):
    why_least = "DivPrune keeps a token of each frame"

    def select(self, tokens: Tensor, batch: list[_Share]) -> Tensor:
        return divprune.select(tokens, batch[0].keep, backend=self.backend)


@dataclass
class CDPruner(_ByFrame):
    relevance_weight: float = 0.5
    weighting: Any = "blend"
    negate: bool = False
    split: bool = False
    relevance: Any = None

    why_least = "CDPruner keeps a token of each frame"

    def __post_init__(self) -> None:
        cdpruner.select([], None, 0, **self._options)  # With nothing to select, it only checks.
        if not isinstance(self.relevance, Tensor | list | tuple | None):
            raise TypeError(
                "relevance must be a list with a tensor for each image or video, "
                f"got {type(self.relevance).__name__}"
            )

    def reads_text(self) -> bool:
        return True

    def prepared(self, items: Sequence[Item]) -> Sequence[Item]:
        if self.relevance is None:
            return items
        if len(self.relevance) != len(items):
            raise ValueError(
                f"relevance must have an entry for each of the {len(items)} images and videos, "
                f"got {len(self.relevance)}"
            )
        return list(map(_with_relevance, items, self.relevance))

    def shares_calls_between_prompts(self) -> bool:
        # Prompts share a call by passing it their relevance. That would change the result where
        # the relevance is scaled in each half, or is computed in float64.
        return not self.split and self.backend != "reference"

    def select(self, tokens: Tensor, batch: list[_Share]) -> Tensor:
        text, keep, relevance = batch[0].item.text, batch[0].keep, self._relevance(batch)
        return cdpruner.select(tokens, text, keep, relevance=relevance, **self._options)

    @property
    def _options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "relevance"}

    def _relevance(self, batch: list[_Share]) -> Tensor | None:
        """Return None if the text of one prompt serves the whole batch."""
        if given := [share.relevance for share in batch if share.relevance is not None]:
            return torch.cat(given)
        prompts = [list(shares) for _, shares in groupby(batch, lambda share: share.item.row)]
        if len(prompts) == 1:
            return None
        pairs = ((joined([x.tokens for x in shares]), shares[0].item.text) for shares in prompts)
        return torch.cat(
            [cdpruner.relevance(*pair, negate=self.negate, backend=self.backend) for pair in pairs]
        )


def _with_relevance(item: Item, relevance: Any) -> Item:
    if relevance is None:
        return item
    name, count = f"relevance[{item.number}]", item.places.numel()
    if _validate.tensor(name, relevance, "[..., N]").numel() != count:
        raise ValueError(
            f"{name} must have a value for each of {count:,} patches, "
            f"got shape {list(relevance.shape)}"
        )
    relevance = to_device(relevance, item.tokens.device)
    return item._replace(relevance=relevance.reshape(item.places.shape))
