"""Carry the vision encoder's state from one call to the next, for one stream of pictures."""

import copy
import threading
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tokensieve import _validate
from tokensieve.integrations._modules import plain_values
from tokensieve.integrations.transformers._encoder.memory import TileMemory


class Picture(NamedTuple):
    """An image that was encoded lately. Its memory has only the outputs, of all its tiles."""

    size: Hashable
    pixels: Tensor
    memory: TileMemory


class PatchCache:
    """Lets each new picture of a stream, such as a screen or a camera, cost only what changed.

    Make one for each stream, and pass it as `patch_cache=` to `prune_inputs` or, after
    `enable_pruning`, to `generate`. It holds the user's pictures, and the model holds none.

    Args:
        pictures: The number of recent images whose features it keeps, in case they are sent again.
        sizes: The number of sizes of picture for which it keeps the encoder's whole state.

    Example::

        screen = PatchCache()
        for inputs in turns:
            output = model.generate(**inputs, patch_cache=screen)
    """

    def __init__(self, *, pictures: int = 8, sizes: int = 2) -> None:
        self._most_pictures = _validate.integer("pictures", pictures, 0)
        self._most_sizes = _validate.integer("sizes", sizes, 1)
        self._lock = threading.Lock()
        self._tower: weakref.ref[nn.Module] | None = None
        self._conditions: Hashable = None
        self._tiles: dict[Hashable, list[TileMemory]] = {}
        self._pictures: list[Picture] = []

    @property
    def nbytes(self) -> int:
        """The memory that it holds, on the model's device."""
        tiles = [tile for tiles in list(self._tiles.values()) for tile in tiles]
        memories = [*tiles, *(picture.memory for picture in self._pictures)]
        tensors = [x for memory in memories for x in memory.tensors()]
        return sum(x.nbytes for x in [*tensors, *(picture.pixels for picture in self._pictures)])

    def reset(self) -> None:
        """Forget everything and free the memory. It may then serve another stream or model."""
        with self._alone():
            self._tower, self._tiles, self._pictures = None, {}, []

    def __deepcopy__(self, memo: dict[int, object]) -> "PatchCache":
        """A copy goes on from the same pictures, as a stream of its own."""
        with self._alone():
            twin = PatchCache()
            vars(twin).update(copy.deepcopy(vars(self), memo | {id(self._lock): twin._lock}))
            return twin

    @contextmanager
    def _serving(self, tower: nn.Module, options: Hashable) -> Iterator[None]:
        """Lend the cache to one call. What it holds is dropped if it would now be computed anew."""
        with self._alone():
            if self._tower is not None and self._tower() is not tower:
                raise ValueError(
                    "patch_cache holds the state of another model: make one for each, or reset it"
                )
            if (conditions := (options, _state_of(tower))) != self._conditions:
                self._conditions, self._tiles, self._pictures = conditions, {}, []
            self._tower = weakref.ref(tower)
            yield

    def _take(self, sizes: dict[Hashable, int]) -> dict[Hashable, list[TileMemory]]:
        """Hand over the memories of the last of these sizes, given each size's number of tiles.

        A call changes them in place, so they are out of the cache until it has succeeded.
        """
        wanted = list(sizes)[-self._most_sizes :]
        taken = {
            x: self._tiles.pop(x, []) or [TileMemory() for _ in range(sizes[x])] for x in wanted
        }
        while len(self._tiles) + len(taken) > self._most_sizes:
            del self._tiles[next(iter(self._tiles))]
        return taken

    def _give_back(self, tiles: dict[Hashable, list[TileMemory]]) -> None:
        self._tiles |= tiles

    def _recall(self, size: Hashable, pixels: Tensor) -> Picture | None:
        """Find a recent image with exactly these pixels, which makes it the most recent."""
        for number, picture in enumerate(self._pictures):
            if picture.size == size and picture.pixels.equal(pixels):
                self._pictures.append(self._pictures.pop(number))
                return picture
        return None

    def _remember(self, size: Hashable, pixels: Tensor, outputs: dict[int, Tensor]) -> None:
        if self._most_pictures and self._recall(size, pixels) is None:
            memory = TileMemory({block: rows.clone() for block, rows in outputs.items()})
            self._pictures.append(Picture(size, pixels.clone(), memory))
            del self._pictures[: -self._most_pictures]

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise RuntimeError("another thread is using this PatchCache: make one for each stream")
        try:
            yield
        finally:
            self._lock.release()


def _state_of(tower: nn.Module) -> Hashable:
    """Return something that changes with the weights, with an adapter's settings, or autocast."""
    weights = tuple(
        (x.data_ptr(), x.dtype, x.device, x.is_inference() or x._version)
        for x in tower.parameters()
    )
    autocast = [
        torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cpu", "cuda")
    ]
    return weights, plain_values(tower), *autocast
