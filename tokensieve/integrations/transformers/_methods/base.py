"""What every pruning method has, and how a budget and `keep_last` are applied to any of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.nn.functional import pad

from tokensieve._ops import Backend
from tokensieve.integrations.transformers._methods.budget import Budget
from tokensieve.integrations.transformers._methods.item import Choice, Item

Task = tuple[Item, Budget]


@dataclass
class Method:
    """A way to choose tokens under a budget. A subclass's further fields are its options."""

    backend: Backend

    why_least: ClassVar[str] = "a method keeps at least one token"

    def reads_text(self) -> bool:
        """Return whether the choice depends on the question."""
        return False

    def prepared(self, items: Sequence[Item]) -> Sequence[Item]:
        """Add to the items whatever the method's options say about each of them."""
        return items

    def applies_to(self, item: Item) -> bool:
        """Return false for an item that the method leaves whole."""
        return True

    def least(self, item: Item) -> int:
        """Return the smallest budget that the method can meet."""
        return 1

    def count(self, item: Item, q: float) -> int:
        """Return the number of tokens that it keeps when it prunes the fraction q."""
        return Budget(q).count(item.places.numel())

    def choose(self, tasks: Sequence[Task]) -> list[Choice]:
        """Choose each item's tokens. A budget's `keep` is at most the item's size."""
        raise NotImplementedError


def within_budget(
    method: Method, budget: Budget, keep_last: bool, items: Sequence[Item]
) -> list[Choice]:
    """Run a method on the items that it applies to, and keep the others whole."""
    tasks = {}
    for number, item in enumerate(method.prepared(items)):
        if method.applies_to(item) and (task := _task(method, budget, keep_last, item)):
            tasks[number] = task
    found = dict(zip(tasks, method.choose(list(tasks.values())), strict=True))
    if keep_last:
        found = {number: _with_last(items[number], choice) for number, choice in found.items()}
    return [found.get(number) or item.whole() for number, item in enumerate(items)]


def _task(method: Method, budget: Budget, keep_last: bool, item: Item) -> Task | None:
    """Return what the method chooses among, and how many. None means that nothing is left."""
    rest, reserved = (item.without_last(), len(item.places)) if keep_last else (item, 0)
    least = reserved + min(method.least(rest), rest.places.numel())
    if budget.q is not None and not keep_last:
        return item, budget
    if budget.keep is not None and budget.keep < least:
        kind = "a video" if item.is_video else "an image"
        also = ", besides the last token of each frame or tile" if keep_last else ""
        raise ValueError(
            f"keep must be at least {least:,} for {kind} of prompt {item.row}, as "
            f"{method.why_least}{also}, got {budget.keep:,}"
        )
    total = budget.count(item.places.numel()) if budget.q is None else method.count(item, budget.q)
    return (rest, Budget(keep=max(total, least) - reserved)) if rest.places.numel() else None


def _with_last(item: Item, choice: Choice) -> Choice:
    features = choice.features
    if features is not None:
        features = torch.cat([features, item.tokens[:, -1:]], 1)
    return Choice(pad(choice.mask, (0, 1), value=True), features)
