"""The vision encoder's rows, read where they lie."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tokensieve.integrations.transformers._transfers import to_device


class Features:
    """`[N, D]` rows, in one tensor or several. Indices are on the host, and ascend."""

    def __init__(self, features: Tensor | Sequence[Tensor]) -> None:
        self.is_stacked = isinstance(features, Tensor)
        parts = [features] if isinstance(features, Tensor) else features
        self.parts = [part.flatten(0, -2) for part in parts]
        self.bounds = list(accumulate(map(len, self.parts), initial=0))

    def __len__(self) -> int:
        return self.bounds[-1]

    def rows(self, index: Tensor) -> Tensor:
        """A view, if the rows are side by side."""
        first, last = int(index[0]), int(index[-1])
        if last - first + 1 == len(index):
            for part, start in zip(self.parts, self.bounds, strict=False):
                if start <= first and last < start + len(part):
                    return part[first - start : last - start + 1]
        return self.gather(index)

    def gather(self, index: Tensor) -> Tensor:
        """One copy of those rows, and of no others."""
        bounds, like = torch.tensor(self.bounds), self.parts[0]
        counts = torch.searchsorted(index, bounds).diff()
        within = to_device(index - bounds[:-1].repeat_interleave(counts), like.device)
        result, sizes = like.new_empty((len(index), like.shape[1])), counts.tolist()
        for part, at, out in zip(self.parts, within.split(sizes), result.split(sizes), strict=True):
            if len(at):
                torch.index_select(part, 0, at, out=out)
        return result

    def for_model(self, index: Tensor, counts: list[int]) -> Tensor | list[Tensor]:
        """Of the type that they came in, for prompts that keep `counts` rows.

        No part spans two prompts, which `generate` may repeat.
        """
        rows = self.gather(index)
        if self.is_stacked:
            return rows.view(-1, math.gcd(*counts), rows.shape[1])
        return list(rows.split(counts))


def follows(first: Tensor, second: Tensor) -> bool:
    """Whether one view could hold both."""
    return bool(
        first.is_contiguous()
        and second.is_contiguous()
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and first.storage_offset() + first.numel() == second.storage_offset()
    )


def joined(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat` with no copy, for `[Bᵢ, N, D]` of which each follows the last."""
    if len(parts) == 1:
        return parts[0]
    _, tokens, width = parts[0].shape
    return parts[0].as_strided((sum(map(len, parts)), tokens, width), (tokens * width, width, 1))
