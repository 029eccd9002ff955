"""From a GPU, a dtype and sizes to one kernel's config."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import NamedTuple

import torch

Config = Mapping[str, int]
"""Upper-case keys are a kernel's `constexpr` arguments; the others steer the launch."""


class Gpu(NamedTuple):
    """What a config may depend on in a device."""

    name: str
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one program may use."""
    float32_dot: str = "tf32x3"
    """The `input_precision` at which the matrix units multiply float32 to float32's accuracy."""


def bucket(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


class Tunable:
    """One kernel's config lookup. Use it to decorate `heuristic(gpu, dtype, *sizes)`.

    The heuristic sees bucketed sizes only, so it cannot cause a compile per length.
    """

    def __init__(self, heuristic: Callable[..., Config]) -> None:
        self._heuristic = heuristic
        self._configs: dict[tuple[object, ...], Config] = {}
        self._overrides: Config = {}

    def __call__(self, gpu: Gpu, dtype: torch.dtype, *sizes: int) -> Config:
        key = (gpu, dtype, *map(bucket, sizes))
        config = self._configs.get(key)
        if config is None:
            config = self._configs[key] = MappingProxyType(dict(self._heuristic(*key)))
        return {**config, **self._overrides} if self._overrides else config

    @contextmanager
    def override(self, **values: int) -> Iterator[None]:
        """Replace some values of every config, in all threads, for the length of a block."""
        previous, self._overrides = self._overrides, {**self._overrides, **values}
        try:
            yield
        finally:
            self._overrides = previous
