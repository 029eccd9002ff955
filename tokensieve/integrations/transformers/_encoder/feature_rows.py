"""Read the rows of the vision encoder's output where they lie, with as few copies as possible."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tokensieve.integrations.transformers._transfers import to_device


class Features:
    """`[N, D]` rows that lie in one tensor or in several. Indices are on the host, and ascend."""

    def __init__(self, features: Tensor | Sequence[Tensor]) -> None:
        self.is_stacked = isinstance(features, Tensor)
        parts = [features] if isinstance(features, Tensor) else features
        self.parts = [part.flatten(0, -2) for part in parts]
        self.bounds = list(accumulate(map(len, self.parts), initial=0))

    def __len__(self) -> int:
        return self.bounds[-1]

    def rows(self, index: Tensor) -> Tensor:
        """Return those rows, as a view if they lie side by side."""
        first, last = int(index[0]), int(index[-1])
        if last - first + 1 == len(index):
            for part, start in zip(self.parts, self.bounds, strict=False):
                if start <= first and last < start + len(part):
                    return part[first - start : last - start + 1]
        return self.gather(index)

    def gather(self, index: Tensor) -> Tensor:
        """Return a copy of those rows, without copying any others."""
        bounds, like = torch.tensor(self.bounds), self.parts[0]
        counts = torch.searchsorted(index, bounds).diff()
        within = to_device(index - bounds[:-1].repeat_interleave(counts), like.device)
        result, sizes = like.new_empty((len(index), like.shape[1])), counts.tolist()
        for part, at, out in zip(self.parts, within.split(sizes), result.split(sizes), strict=True):
            if len(at):
                torch.index_select(part, 0, at, out=out)
        return result

    def for_model(self, rows: Tensor, counts: list[int]) -> Tensor | list[Tensor]:
        """Put gathered rows in the form that these came in, for prompts that keep `counts` rows.

        No part spans two prompts, because `generate` may repeat each prompt's parts.
        """
        if self.is_stacked:
            return rows.view(-1, math.gcd(*counts), rows.shape[1])
        return list(rows.split(counts))


def follows(first: Tensor, second: Tensor) -> bool:
    """Return whether the second starts where the first ends, so that one view holds both."""
    return bool(
        first.is_contiguous()
        and second.is_contiguous()
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and first.storage_offset() + first.numel() == second.storage_offset()
    )


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate `[Bᵢ, N, D]` tensors with no copy. Each must follow the one before."""
    if len(parts) == 1:
        return parts[0]
    _, tokens, width = parts[0].shape
    return parts[0].as_strided((sum(map(len, parts)), tokens, width), (tokens * width, width, 1))
