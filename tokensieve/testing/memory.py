"""A model of global memory during one launch, which refuses what a GPU would not guarantee.

An *epoch* is the stretch of one program between two barriers. Each element remembers the epochs
that last wrote and read it. An epoch is *ordered* before a program's current one if it is one of
that program's earlier epochs, or if a release atomic published it and the program has acquired it.
An access is a fault if the element's last conflicting access is not ordered before it.

The model does not know which thread owns which element. So a store that is followed by another
access in the same epoch counts as a fault. A load that is followed by a store in the same epoch
passes, because in-place updates need that. The model remembers only the last two programs that
read an element.
"""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

NEVER = 0


class KernelFault(Exception):
    """A kernel did something whose result a GPU does not define."""


class _Buffer:
    """The elements of one storage that a launch was given views of, and their history."""

    def __init__(self, name: str, views: list[Tensor]) -> None:
        self.name = name
        self.itemsize = views[0].element_size()
        if any(view.element_size() != self.itemsize for view in views):
            raise NotImplementedError(f"{name} is passed as dtypes of different sizes")
        self.addresses = _distinct(np.concatenate([_addresses(view) for view in views]))
        history = np.full((3, self.addresses.size), NEVER, np.int32)
        self.written, self.read, self.read_by_other = history
        self.bytes_read = self.bytes_written = 0


def _addresses(view: Tensor) -> NDArray[np.int64]:
    addresses = np.array([view.data_ptr()], np.int64)
    for size, stride in zip(view.shape, view.stride(), strict=True):
        if stride:
            addresses = np.add.outer(addresses, np.arange(size) * stride * view.element_size())
    return addresses.ravel()


def _distinct(values: NDArray[np.int64]) -> NDArray[np.int64]:
    """`np.unique`, but quick on values that are nearly in order."""
    values = np.sort(values, kind="stable")
    distinct: NDArray[np.int64] = values[np.append(True, values[1:] != values[:-1])]
    return distinct


@dataclasses.dataclass
class Program:
    """What one program knows of the order of epochs."""

    epoch: int
    own: list[int]
    ordered: set[int] = dataclasses.field(default_factory=lambda: {NEVER})
    acquired: set[int] = dataclasses.field(default_factory=set)


class Memory:
    """Checks each access of one launch. Addresses are those of the lanes that are not masked."""

    def __init__(self, arguments: Iterable[tuple[str, Tensor]]) -> None:
        storages: dict[int, tuple[str, list[Tensor]]] = {}
        for name, tensor in arguments:
            if tensor.numel():
                key = tensor.untyped_storage().data_ptr()
                storages.setdefault(key, (name, []))[1].append(tensor)
        self.buffers = [_Buffer(name, views) for name, views in storages.values()]
        self.program = Program(NEVER, [])
        """The program that is running."""
        self._epochs = itertools.count(NEVER + 1)
        self._published: dict[int, set[int]] = {}

    def start_program(self) -> None:
        epoch = next(self._epochs)
        self.program = Program(epoch, [epoch])

    def barrier(self) -> None:
        program = self.program
        program.ordered |= program.acquired | {program.epoch}
        program.epoch = next(self._epochs)
        program.own.append(program.epoch)

    def load(self, addresses: NDArray[Any]) -> None:
        if not addresses.size:
            return
        buffer, at = self._locate("load", addresses)
        self._require_order("load", "store", buffer, buffer.written[at])
        last = buffer.read[at]
        own = np.array(self.program.own)  # Ascending.
        by_other = own.take(own.searchsorted(last), mode="clip") != last
        buffer.read_by_other[at[by_other]] = last[by_other]
        buffer.read[at] = self.program.epoch
        buffer.bytes_read += at.size * buffer.itemsize

    def store(self, addresses: NDArray[Any], values: NDArray[Any]) -> None:
        if not addresses.size:
            return
        buffer, at = self._locate("store", addresses)
        self._require_order("store", "store", buffer, buffer.written[at])
        self._require_after_loads("store", buffer, at)
        bits = values.view(f"u{values.itemsize}")
        _, first, owner = np.unique(at, return_index=True, return_inverse=True)
        if (bits != bits[first][owner]).any():
            raise KernelFault(
                f"race: one store puts different values at one place of {buffer.name}"
            )
        buffer.written[at] = self.program.epoch
        buffer.bytes_written += at.size * buffer.itemsize

    def atomic(self, addresses: NDArray[Any], *, acquire: bool, release: bool) -> None:
        """Atomics may meet each other freely, but must be ordered after plain accesses."""
        if not addresses.size:
            return
        buffer, at = self._locate("atomic", addresses)
        self._require_order("atomic", "store", buffer, buffer.written[at])
        self._require_after_loads("atomic", buffer, at)
        for address in set(addresses.tolist()):
            published = self._published.setdefault(address, set())
            if acquire:
                self.program.acquired |= published
            if release:
                published |= self.program.ordered

    def _locate(self, access: str, addresses: NDArray[Any]) -> tuple[_Buffer, NDArray[np.int64]]:
        addresses = addresses.astype(np.int64)
        for buffer in self.buffers:
            if buffer.addresses[0] <= addresses[0] <= buffer.addresses[-1]:
                at = buffer.addresses.searchsorted(addresses)
                if (buffer.addresses.take(at, mode="clip") != addresses).any():
                    raise KernelFault(f"out of bounds: {access} outside {buffer.name}")
                return buffer, at
        raise KernelFault(f"out of bounds: {access} outside every argument")

    def _require_after_loads(self, access: str, buffer: _Buffer, at: NDArray[np.int64]) -> None:
        reads = np.concatenate([buffer.read[at], buffer.read_by_other[at]])
        self._require_order(access, "load", buffer, reads[reads != self.program.epoch])

    def _require_order(
        self, access: str, earlier: str, buffer: _Buffer, epochs: NDArray[np.int32]
    ) -> None:
        unordered = (
            set(np.unique(epochs).tolist()) - self.program.ordered if epochs.any() else set()
        )
        if unordered == {self.program.epoch}:
            raise KernelFault(f"no barrier between a {earlier} and a {access} of {buffer.name}")
        if unordered:
            raise KernelFault(f"race: {access} of {buffer.name} and another program's {earlier}")
