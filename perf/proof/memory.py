"""A model of global memory during one launch, which refuses what a GPU would not guarantee.

An *epoch* is the stretch of one program between two barriers. Each element remembers the epochs
that last wrote and read it. A program knows which epochs are *ordered* before its current one:
its own earlier ones, and those that a release atomic published and it has acquired. Touching an
element whose last conflicting access is not ordered is a fault.

The model does not know which thread owns which element. So it takes a store and a later access in
one epoch for a fault, and lets a load and a later store in one epoch pass, as in-place updates
need. It remembers the last two programs to read an element.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

NEVER = 0  # Zeroed pages cost nothing until touched, so a huge storage can be watched.


class KernelFault(Exception):
    """A kernel did something whose result a GPU does not define."""


class _Buffer:
    """One storage that a launch was given, and the history of its elements."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.name = name
        self.itemsize = tensor.element_size()
        self.start = storage.data_ptr()
        self.size = storage.nbytes() // self.itemsize
        self.visible = torch.from_numpy(np.zeros(self.size, bool))
        self.written, self.read, self.read_by_other = np.zeros((3, self.size), np.int32)
        self.bytes_read = self.bytes_written = 0

    def expose(self, view: Tensor) -> None:
        if view.element_size() != self.itemsize:
            raise NotImplementedError(f"{self.name} is passed as dtypes of different sizes")
        shape = [n if stride else 1 for n, stride in zip(view.shape, view.stride(), strict=True)]
        self.visible.as_strided(shape, view.stride(), view.storage_offset()).fill_(True)


class Memory:
    """Checks each access of one launch. Addresses are those of the lanes that are not masked."""

    def __init__(self, arguments: Iterable[tuple[str, Tensor]]) -> None:
        self.buffers: dict[int, _Buffer] = {}
        for name, tensor in arguments:
            if tensor.numel():
                start = tensor.untyped_storage().data_ptr()
                if start not in self.buffers:
                    self.buffers[start] = _Buffer(name, tensor)
                self.buffers[start].expose(tensor)
        self._epoch = self._first_epoch = NEVER
        self._ordered: set[int] = set()
        self._acquired: set[int] = set()
        self._published: dict[int, set[int]] = {}

    def start_program(self) -> None:
        self._epoch += 1
        self._first_epoch = self._epoch
        self._ordered, self._acquired = {NEVER}, set()

    def barrier(self) -> None:
        self._ordered |= self._acquired | {self._epoch}
        self._epoch += 1

    def load(self, addresses: NDArray[Any]) -> None:
        if not addresses.size:
            return
        buffer, at = self._locate("load", addresses)
        self._require_order("load", "store", buffer, buffer.written[at])
        last = buffer.read[at]
        by_other = last < self._first_epoch
        buffer.read_by_other[at[by_other]] = last[by_other]
        buffer.read[at] = self._epoch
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
        buffer.written[at] = self._epoch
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
                self._acquired |= published
            if release:
                published |= self._ordered

    def _locate(self, access: str, addresses: NDArray[Any]) -> tuple[_Buffer, NDArray[np.int64]]:
        addresses = addresses.astype(np.int64)
        for buffer in self.buffers.values():
            if 0 <= addresses[0] - buffer.start < buffer.size * buffer.itemsize:
                at = (addresses - buffer.start) // buffer.itemsize
                if at.min() < 0 or at.max() >= buffer.size or not buffer.visible.numpy()[at].all():
                    raise KernelFault(f"out of bounds: {access} outside {buffer.name}")
                return buffer, at
        raise KernelFault(f"out of bounds: {access} outside every argument")

    def _require_after_loads(self, access: str, buffer: _Buffer, at: NDArray[np.int64]) -> None:
        reads = np.concatenate([buffer.read[at], buffer.read_by_other[at]])
        self._require_order(access, "load", buffer, reads[reads != self._epoch])

    def _require_order(
        self, access: str, earlier: str, buffer: _Buffer, epochs: NDArray[np.int32]
    ) -> None:
        unordered = set(np.unique(epochs).tolist()) - self._ordered if epochs.any() else set()
        if unordered == {self._epoch}:
            raise KernelFault(f"no barrier between a {earlier} and a {access} of {buffer.name}")
        if unordered:
            raise KernelFault(f"race: {access} of {buffer.name} and another program's {earlier}")
