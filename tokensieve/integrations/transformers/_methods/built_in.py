"""The methods that take one image or video at a time: VidCom2, EVS, and two plain baselines."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import torch

from tokensieve import _validate, evs, vidcom2
from tokensieve.integrations.transformers._methods.base import Method, Task
from tokensieve.integrations.transformers._methods.item import Choice, Item


class _WholeVideo(Method):
    """A method whose op takes all the frames at once. VidCom2 and EVS share an interface."""

    op: ModuleType
    """The public module of the algorithm."""

    def count(self, item: Item, q: float) -> int:
        frames, per_frame = item.places.shape
        return int(self.op.compute_retained_tokens_count(per_frame, frames, q))

    def choose(self, tasks: Sequence[Task]) -> list[Choice]:
        return [
            Choice(self.op.select(item.tokens, x.q, keep=x.keep, backend=self.backend).mask)
            for item, x in tasks
        ]


class VidCom2(_WholeVideo):
    op = vidcom2
    why_least = "VidCom2 keeps a token of each frame or tile"

    def least(self, item: Item) -> int:
        return len(item.places)


class Evs(_WholeVideo):
    op = evs
    why_least = "EVS keeps all of the first frame"

    def applies_to(self, item: Item) -> bool:
        return item.has_later_frames

    def least(self, item: Item) -> int:
        return item.places.shape[1]


class Uniform(Method):
    """Cut an item's tokens into equal runs, and keep the middle one of each."""

    def choose(self, tasks: Sequence[Task]) -> list[Choice]:
        choices = []
        for item, budget in tasks:
            size = item.places.numel()
            count = budget.count(size)
            odd_numbers = torch.arange(1, 2 * count, 2, device="cpu")
            choices.append(Choice(item.mask_of(odd_numbers * size // (2 * count))))
        return choices


@dataclass
class Random(Method):
    """Keep a random subset. Each prompt starts from the seed, so its batch does not affect it."""

    seed: int = 0

    def __post_init__(self) -> None:
        self.seed = _validate.integer("seed", self.seed, 0)

    def choose(self, tasks: Sequence[Task]) -> list[Choice]:
        generators = {item.row: torch.Generator().manual_seed(self.seed) for item, _ in tasks}
        choices = []
        for item, budget in tasks:
            size = item.places.numel()
            order = torch.randperm(size, generator=generators[item.row], device="cpu")
            choices.append(Choice(item.mask_of(order[: budget.count(size)])))
        return choices
