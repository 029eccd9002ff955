"""A `BlockPass` goes between a step cache and its host, such as the diffusers hooks."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tokensieve.reference.step_cache_rules import Decision
from tokensieve.step_cache._conditioning import Conditioning
from tokensieve.step_cache._request import BranchState, Request


@dataclass
class BlockPass:
    """This is one pass through the blocks. The host makes it, and `begin` adds the decision."""

    request: Request
    step: int
    branch: int
    key: Hashable
    source: object
    """What computes the residual. One source never gets the residual of another."""
    conditioning: Conditioning
    separately: bool = False
    """Whether each stream is judged by itself. Otherwise all streams are pooled."""
    references: Sequence[Tensor] = ()
    """For each of the first streams, a `[batch or 1, tokens]` mask that no distance measures."""
    state: BranchState = field(init=False)
    veto: str | None = None
    """Why the step must be computed, whatever the rule says."""
    decision: Decision = field(init=False)
    streams: Sequence[Tensor | None] = field(init=False)
    """On a skipped step these are the results, and on a computed one a copy of the inputs."""
    measurements: Any = None
    """Whatever a `Calibrator` keeps while the blocks run."""
    labels: list[int] = field(default_factory=list)
    """The stream of each of the latest `groups`, or 0 where streams are pooled."""

    @property
    def skips(self) -> bool:
        return self.decision.reason is None

    def groups(self, tensors: list[Tensor]) -> list[list[Tensor]]:
        """Cut one tensor for each stream into the groups that must each allow a skip.

        Each sample of a batch is in a group of its own, and reference tokens become zeros.
        """
        groups: dict[tuple[int, int, int], list[Tensor]] = {}
        for i, x in enumerate(tensors):
            if i < len(self.references) and x.shape[1:-1] == self.references[i].shape[1:]:
                x = x.masked_fill(self.references[i][..., None].to(x.device), 0)
            samples = x.split(1) if x.ndim > 2 else [x]
            for n, sample in enumerate(samples):
                groups.setdefault((i * self.separately, len(samples), n), []).append(sample)
        self.labels = [label for label, *_ in groups]
        return list(groups.values())
