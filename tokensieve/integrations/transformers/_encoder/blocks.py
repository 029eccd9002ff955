"""Run one block after another on the computed patches, which a change may spread to.

Attention gives every patch an output, from the row that stands for it. A reused patch whose output
has moved too far *joins* the computed ones: it gets a new row, and keeps it in all later blocks.
"""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tokensieve import patch_attention, patch_reuse
from tokensieve._ops import Backend
from tokensieve.integrations.transformers._encoder import updates
from tokensieve.integrations.transformers._encoder.memory import BlockMemory, Softmax
from tokensieve.integrations.transformers._encoder.merging import Attend, Merging
from tokensieve.integrations.transformers._encoder.row_table import Chain, RowTable
from tokensieve.integrations.transformers._transfers import take, to_device, to_host
from tokensieve.reference.patch_reuse import with_sources

_IMPLEMENTATION, _HANDLER = "tokensieve", "_tokensieve_attend"
_PROJECTIONS = ("query", "key", "value")


class Spreading(NamedTuple):
    """The tolerance of `patch_reuse.spread`, and the backends of the two ops that a block calls."""

    tolerance: float
    backend: Backend
    attention_backend: Backend


@dataclass
class Blocks:
    """The state of one pass through a tower's blocks."""

    table: RowTable
    spreading: Spreading
    groups: Sequence[Tensor]
    """For each block, the patch at which each of its groups starts, and then the patches' count."""
    has_windows: bool
    unpacked_after: Collection[int]
    """The blocks whose output the model reads, which must then have a row for every patch."""
    block_arguments: Callable[[dict[str, Any], Tensor], dict[str, Any]]
    merging: Merging | None
    """It runs each block on the patches that merge, which the table has no rows for."""

    def __post_init__(self) -> None:
        table = self.table
        self.finished = set[int]()
        """The blocks that have run here, with our attention."""
        self.outputs: dict[int, Tensor] = {}
        """If anything is to be remembered, the outputs that the model reads."""
        self._changing = [x for x in table.chains if len(x.changing)]
        self._bounds = {
            starts: [pad(x.cumsum(0), (1, 0))[starts] for x in (table.attends, table.is_key)]
            for starts in set(self.groups)
        }
        self._shape = torch.Size()
        self._joined: tuple[Tensor, Tensor] | None = None
        self._attention: Attend | None = None

    def take_over(self, number: int, block: Any, attention: Any) -> None:
        """Make the twins of a block and of its attention module run through this."""
        from transformers import AttentionInterface

        AttentionInterface.register(_IMPLEMENTATION, _call_handler)
        attention.config = copy.copy(attention.config)
        attention.config._attn_implementation = _IMPLEMENTATION
        vars(attention)[_HANDLER] = partial(self._handle, number)
        # The block's own method would make a cycle, and keep the weights alive after `del model`.
        block.forward = partial(self._run, number, copy.copy(block).forward)

    def _run(
        self, number: int, forward: Callable[..., Tensor], rows: Tensor, *others: Any, **named: Any
    ) -> Tensor:
        """Between the blocks, the new rows travel as `[rows, D]`."""

        def block(inputs: Tensor, patches: Tensor, attention: Attend) -> Tensor:
            arguments = self.block_arguments(named, to_device(patches, inputs.device))
            inputs, self._attention = inputs[None] if len(self._shape) == 3 else inputs, attention
            try:
                return forward(inputs, *others, **arguments).flatten(0, -2)
            finally:
                self._attention = None  # It would make a cycle, which keeps the rows alive.

        table, attend = self.table, partial(self._attend, number)
        if self.merging and number == 0:
            self.merging.start(rows.flatten(0, -2))
        if number == 0 or number - 1 in self.unpacked_after:
            self._shape, rows = rows.shape, take(rows.flatten(0, -2), table.patches)
        if self.merging:
            self.merging.run(number, block)
        elif not len(rows):
            self.finished.add(number)
        result = block(rows, table.patches, attend) if len(rows) else rows
        if self._joined is not None:
            # A patch that joins starts from its source's input, and its attention is known.
            patches = self._joined[0]
            inputs = take(self._after_remembered(number, "input", rows), self._rows_of(patches))
            result = torch.cat([result, block(inputs, patches, attend)])
        self._remember(number, "input", rows)
        if self._joined is not None:
            table.add(self._joined[0], len(self.groups) - number)
            self._joined = None
        return self._unpacked(number, result) if number in self.unpacked_after else result

    def _unpacked(self, number: int, rows: Tensor) -> Tensor:
        chains = self.table.chains
        old = [x.memory.outputs[number] for x in chains if x.memory and x.remembered is not None]
        parts, table = [*old, rows], self.table.row
        if self.merging:
            table = to_device(table.clone(), rows.device)
            parts.append(self.merging.stand_in(table, sum(map(len, parts))))
        rows = take(_after(parts[:-1], parts[-1]), table)
        if any(chain.memory for chain in chains):
            self.outputs[number] = rows
        return rows.view(self._shape)

    def _handle(
        self, number: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        """Attend for the rows that a block is running on. They are `[rows, heads, D]` tensors."""
        assert self._attention is not None
        self.finished.add(number)
        # Under autocast, rotary positions can leave the queries and keys wider than the values.
        return self._attention(query.to(value.dtype), key.to(value.dtype), value, scale)

    def _attend(
        self, number: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        if self._joined is not None:
            return self._joined[1]
        table, new = self.table, dict(zip(_PROJECTIONS, (query, key, value), strict=True))
        backend = self.spreading.attention_backend
        attend = partial(patch_attention.attend, scale=scale, backend=backend)
        candidates: list[Any]
        if self._can_update(number):
            found = [self._updated(chain, x, new, attend) for chain, x in self._memories(number)]
            parts, candidates = map(list, zip(*found, strict=True))
            outputs = _after(parts[:-1], parts[-1]).to(value.dtype)
        else:
            rows = (self._after_remembered(number, *pair) for pair in new.items())
            outputs = self._attended(number, partial(attend, *rows), value.device)
            candidates = [slice(None)] * len(self._changing)
            for pair in new.items():
                self._remember(number, *pair)

        is_computed = self._grown(number, outputs, candidates)
        self._remember_outputs(number, outputs, is_computed)
        if len(joined := (is_computed & ~table.is_computed).nonzero()[:, 0]):
            self._joined = joined, take(outputs, table.entry[joined])
        return take(outputs, table.entry[table.patches])

    def _attended(self, number: int, attend: Callable[..., Any], device: torch.device) -> Tensor:
        """Return the output of every patch that attends, from one call."""
        table = self.table
        rows = (self._rows_of(flags) for flags in (table.attends, table.is_key))
        # A tower that is spread over several GPUs has its blocks on different devices.
        found = attend(*(to_device(x, device) for x in (*rows, *self._bounds[self.groups[number]])))
        for chain, memory in self._memories(number):
            if found.output.is_cpu and self.spreading.attention_backend == "auto":
                memory.softmax = Softmax.exact(
                    *(take(x, table.entry[chain.changing[-1]]) for x in found)
                )
        output: Tensor = found.output
        return output

    def _can_update(self, number: int) -> bool:
        """Return whether the only work is a small change to each of some remembered tiles."""
        table, memories = self.table, self._memories(number)
        covered = sum(chain.changing.shape[1] for chain, memory in memories if memory.softmax)
        return bool(
            not self.has_windows
            and covered == table.attends.sum() == table.is_key.sum()
            and len(table.patches) <= updates.MOST_CHANGED * covered
        )

    def _updated(
        self, chain: Chain, memory: BlockMemory, new: dict[str, Tensor], attend: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        places, rows = self._renewed(chain)
        new = {name: take(x, rows) for name, x in new.items()}
        tolerance = self.spreading.tolerance
        memory.softmax, candidates = updates.updated(attend, memory, places, new, tolerance)
        return memory.softmax.output, candidates

    def _grown(self, number: int, outputs: Tensor, candidates: Sequence[Tensor | slice]) -> Tensor:
        """Return the mask of the patches that are computed from this block on. It syncs once.

        `candidates` has the places of each changing track at which a patch may join.
        """
        is_computed, (tolerance, backend, _) = self.table.is_computed, self.spreading
        judged, masks = [], []
        for chain, places in zip(self._changing, candidates, strict=True):
            patches = chain.changing[:, places]
            if (mask := is_computed[patches]).all():
                continue
            entries = self.table.entry[patches].flatten()
            first, last = int(entries[0]), int(entries[-1])
            is_in_a_row = last - first + 1 == len(entries)
            views = outputs[first : last + 1] if is_in_a_row else take(outputs, entries)
            if chain.memory and chain.remembered is not None:
                views = _after([chain.memory.blocks[number].rows["held"][places]], views)
                mask = pad(mask, (0, 0, 1, 0), value=True)
            views, mask = views.view(*mask.shape, -1), to_device(mask, outputs.device)
            grown = patch_reuse.spread(views, mask, tolerance, backend=backend).mask
            judged.append(patches)
            masks.append(grown[-len(patches) :])
        for patches, mask in zip(judged, to_host(masks), strict=True):
            is_computed[patches] = mask
        return is_computed

    def _rows_of(self, patches: Tensor) -> Tensor:
        """Return the rows that stand for some patches, in a result of `_after_remembered`."""
        return self.table.row[patches] - self.table.dormant

    def _after_remembered(self, number: int, name: str, rows: Tensor) -> Tensor:
        memories = self._memories(number)
        return _after([x.rows[name] for chain, x in memories if chain.remembered is not None], rows)

    def _memories(self, number: int) -> list[tuple[Chain, BlockMemory]]:
        return [
            (x, x.memory.blocks.setdefault(number, BlockMemory()))
            for x in self._changing
            if x.memory
        ]

    def _remember(self, number: int, name: str, rows: Tensor) -> None:
        """Note the new rows that stand for each track's last view. Joining changes no value."""
        for chain, memory in self._memories(number):
            places, last = self._renewed(chain)
            memory.write(name, to_device(places, rows.device), take(rows, last))

    def _renewed(self, chain: Chain) -> tuple[Tensor, Tensor]:
        """Return the places of a track's last view that new rows stand for, and those rows."""
        last = self.table.row[chain.changing[-1]] - self.table.first_new
        places = (last >= 0).nonzero()[:, 0]
        return places, last[places]

    def _remember_outputs(self, number: int, outputs: Tensor, is_computed: Tensor) -> None:
        for chain, memory in self._memories(number):
            mask, source = with_sources(is_computed[chain.changing])
            places = mask.any(0).nonzero()[:, 0]
            entries = self.table.entry[chain.changing[source[-1, places], places]]
            memory.write("held", to_device(places, outputs.device), take(outputs, entries))


def _after(earlier: list[Tensor], rows: Tensor) -> Tensor:
    return torch.cat([*(x.to(rows.device) for x in earlier), rows]) if earlier else rows


def _call_handler(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, scaling: float, **__: Any
) -> tuple[Tensor, None]:
    """Take `[1, heads, N, D]` tensors and return `[1, N, heads, D]`, as transformers expects."""
    rows = (x[0].transpose(0, 1) for x in (query, key, value))
    return vars(module)[_HANDLER](*rows, scaling)[None], None
