"""Run one block after another on rows that merge, so that each block has fewer than the last.

Rows merge within a *unit*, which is a frame, a tile or a window. The number of rows in each unit
follows a schedule, so the host knows every shape and nothing waits for the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tokensieve import patch_attention, patch_merge
from tokensieve._ops import Backend
from tokensieve.integrations.transformers._transfers import take, to_device
from tokensieve.reference.patch_merge import survivors

Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""It takes `[rows, heads, D]` queries, keys and values with their scale, and gives the outputs."""
Block = Callable[[Tensor, Tensor, Attend], Tensor]
"""It runs a block on `[rows, D]` inputs, given the patch whose position each row has."""


def schedule(patches: int, share: float, depth: int) -> list[int]:
    """Return the number of rows in each block. A merge can at most halve them."""
    rows = [patches]
    for block in range(1, depth + 1):
        rows.append(max(round(patches * (1 - share * block / depth)), -(-rows[-1] // 2)))
    return rows[1:]


@dataclass
class _Batch:
    """U units of P patches each that follow one schedule. They have N rows each by now."""

    patches: Tensor
    """`[U, P]`, on the host."""
    schedule: list[int]

    def start(self, embedded: Tensor) -> None:
        self.origins = to_device(self.patches, embedded.device)
        """`[U, N]`: the patch whose position each row has."""
        self.rows = take(embedded, self.origins.flatten()).unflatten(0, self.patches.shape)
        self.sizes = self.rows.new_ones(self.patches.shape, dtype=torch.float32)
        units, patches = self.patches.shape
        self.owners = torch.arange(patches, device=embedded.device).expand(units, -1)
        """`[U, P]`: the row that stands for each patch."""

    def shrink(self, number: int, backend: Backend) -> None:
        # A tower that is spread over several GPUs has its blocks on different devices.
        self.sizes, self.owners, self.origins = (
            x.to(self.rows.device) for x in (self.sizes, self.owners, self.origins)
        )
        if count := self.rows.shape[1] - self.schedule[number]:
            self.rows, self.sizes, index = patch_merge.merge(
                self.rows, self.sizes, count, backend=backend
            )
            self.owners = index.gather(1, self.owners)
            self.origins = self.origins.gather(1, survivors(index, count))


class Merging:
    """The state of the merging patches, in one pass through a tower's blocks."""

    def __init__(
        self,
        shares: Tensor,
        units: Tensor,
        is_visible: Tensor,
        groups: Sequence[Tensor],
        backends: tuple[Backend, Backend],
    ) -> None:
        """Take the host's view of every patch of the tower.

        Args:
            shares: The share of each patch's unit that merges away. It is 0 for a patch that never
                merges, such as a class token or padding, and NaN for one that is not computed here.
            units: The number of each patch's unit, in ascending order.
            is_visible: Whether the other patches of its group attend to it.
            groups: For each block, the bounds of the groups of patches that attend to one another.
            backends: Those of the merges and of the attention.
        """
        self._is_visible, self._groups, self._backends = is_visible, groups, backends
        patches, self._batches = (shares > 0).nonzero()[:, 0], list[_Batch]()
        sizes, shares_of = units[patches].bincount()[units[patches]], shares[patches]
        for share in shares_of.unique().tolist():
            for size in sizes[shares_of == share].unique().tolist():
                alike = patches[(shares_of == share) & (sizes == size)].view(-1, size)
                self._batches.append(_Batch(alike, schedule(size, share, len(groups))))
        if len(whole := (shares == 0).nonzero()):  # Each of these is a unit by itself.
            self._batches.append(_Batch(whole, [1] * len(groups)))

    def start(self, embedded: Tensor) -> None:
        """Take the `[patches, D]` input of the first block."""
        for batch in self._batches:
            batch.start(embedded)

    def run(self, number: int, block: Block) -> None:
        for batch in self._batches:
            batch.shrink(number, self._backends[0])
        rows, origins = self._all("rows"), self._all("origins")
        counts = [batch.sizes.numel() for batch in self._batches]
        self._share_out(rows, counts)  # This frees the parts, if they had to be copied.
        self._share_out(block(rows, origins, partial(self._attend, number)), counts)

    def stand_in(self, table: Tensor, first: int) -> Tensor:
        """Return the rows. Enter the one for each patch in `table`, numbering them from `first`."""
        for batch in self._batches:
            units, count = batch.sizes.shape
            starts = torch.arange(first, first + units * count, count, device=table.device)
            owners = batch.owners.to(table.device) + starts[:, None]
            table.index_copy_(0, to_device(batch.patches.flatten(), table.device), owners.flatten())
            first += units * count
        return self._all("rows")

    def note_work(self, shares: Tensor) -> None:
        """Enter each patch's share of a row in `shares`, as a mean over the blocks."""
        for batch in self._batches:
            shares[batch.patches] = sum(batch.schedule) / len(self._groups) / batch.patches.shape[1]

    def _all(self, name: str) -> Tensor:
        parts: list[Tensor] = [getattr(batch, name).flatten(0, 1) for batch in self._batches]
        return torch.cat([x.to(parts[0].device) for x in parts]) if parts[1:] else parts[0]

    def _share_out(self, rows: Tensor, counts: list[int]) -> None:
        for batch, part in zip(self._batches, rows.split(counts), strict=True):
            batch.rows = part.unflatten(0, batch.sizes.shape)

    def _attend(
        self, number: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        """A key counts once for each patch that it stands for."""
        bounds, device = self._groups[number], value.device
        members = torch.cat(
            [x.patches[:, 0].repeat_interleave(x.schedule[number]) for x in self._batches]
        )
        groups, queries = torch.searchsorted(bounds, members, right=True).sort(stable=True)
        is_key, edges = self._is_visible[members[queries]], torch.arange(len(bounds)) + 1
        starts = (torch.searchsorted(x, edges) for x in (groups, groups[is_key]))
        tables = [to_device(x, device) for x in (queries, queries[is_key], *starts)]
        bias = self._all("sizes").to(device).log()[tables[1]]
        output = patch_attention.attend(
            query, key, value, *tables, bias=bias, scale=scale, backend=self._backends[1]
        ).output
        return output if (queries.diff() == 1).all() else take(output, queries.argsort())
