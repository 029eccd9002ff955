"""From a GPU, a dtype and sizes to one kernel's config."""

import importlib
import inspect
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from tokensieve.autotune import store
from tokensieve.autotune._source import source_digest

Config = Mapping[str, int]
"""Upper-case keys are a kernel's `constexpr` arguments; the others steer the launch."""

Key = tuple[Any, ...]
"""A heuristic's arguments: the `Gpu`, the dtype, and the buckets of the sizes."""

DEFAULT, THEN = "default", " + "
"""A *variant* is the default, or the moves that lead from it, such as "BLOCK up + STAGES down"."""
MOST_MOVES = 6
MOST_WARPS = 16  # AMD's 64-wide warps allow no more.

TUNABLES: dict[str, "Tunable"] = {}
TRACES: dict[int, dict[tuple["Tunable", Key], None]] = {}
"""By thread, the lookups that it has made since it began to trace, in order."""
ON_CHANGE: list[Callable[[], None]] = []
"""Each is called after a lookup's answer has changed."""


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
    return 1 << (size - 1).bit_length() if size > 0 else 1


def tunable(
    name: str, *knobs: str, **ranges: tuple[int, int]
) -> Callable[[Callable[..., Config]], "Tunable"]:
    """Decorates `heuristic(gpu, dtype, *sizes)`, which sees only the buckets of the sizes.

    Each knob has two moves: its values doubled, and halved. Stages go up or down by one.
    A knob such as "BLOCK num_warps" moves several values together. `ranges` bound the values,
    however many moves the tuner makes.
    """

    def decorate(heuristic: Callable[..., Config]) -> Tunable:
        folder = heuristic.__module__.partition("tokensieve.kernels.")[2].partition(".")[0]
        if folder and not name.startswith(f"{folder}."):
            raise ValueError(
                f"a tunable of kernels/{folder} must be named '{folder}.KERNEL', by which "
                f"`tune` and `gpu-report` find it, got {name!r}"
            )
        TUNABLES[name] = Tunable(name, heuristic, knobs, {"num_warps": (1, MOST_WARPS), **ranges})
        return TUNABLES[name]

    return decorate


class Tunable:
    """One kernel's config lookup."""

    def __init__(
        self,
        name: str,
        heuristic: Callable[..., Config],
        knobs: Sequence[str],
        ranges: Mapping[str, tuple[int, int]],
    ) -> None:
        self.name = name
        self._heuristic, self._knobs, self._ranges = heuristic, knobs, ranges
        self._moves = [f"{knob} {direction}" for knob in knobs for direction in ("up", "down")]
        self._configs: dict[Key, Config] = {}
        self._overrides: Config = {}

    def __call__(self, gpu: Gpu, dtype: torch.dtype, *sizes: int) -> Config:
        key = (gpu, dtype, *map(bucket, sizes))
        config = self._configs.get(key)
        if config is None:
            config = self._configs[key] = self._resolve(key)
        if TRACES and (trace := TRACES.get(threading.get_ident())) is not None:
            trace[self, key] = None
        return {**config, **self._overrides} if self._overrides else config

    def config(self, key: Key, variant: str) -> Config | None:
        """The heuristic's config after a variant's moves, or None if this kernel forbids one."""
        config = dict(self._heuristic(*key))
        moves = [] if variant == DEFAULT else variant.split(THEN)
        if len(moves) > MOST_MOVES or not set(moves) <= set(self._moves):
            return None
        for *names, direction in map(str.split, moves):
            for name in names:
                config[name] = _moved(name, config[name], direction)
                low, high = self._ranges.get(name, (1, math.inf))
                if not low <= config[name] <= high:
                    return None
        return MappingProxyType(config)

    def candidates(self, key: Key, around: str = DEFAULT) -> dict[str, Config]:
        """By variant: the config of `around`, and then those that are one move from it."""
        start = "" if around == DEFAULT else around + THEN
        variants = [around, *(start + move for move in self._moves)]
        return {x: config for x in variants if (config := self.config(key, x)) is not None}

    def allows(self, key: Key, entry: store.Entry) -> bool:
        """Whether an entry's moves lead to its config."""
        return self.config(key, entry.variant) == entry.config

    def untuned(self, key: Key) -> Config:
        """What a lookup gives if the user's cache has nothing for it."""
        config = self.config(key, self._shipped_variant(key))
        return self.candidates(key)[DEFAULT] if config is None else config

    def place(self, key: Key) -> store.Place:
        gpu, dtype, *sizes = key
        triton = importlib.import_module("triton").__version__
        dtype = str(dtype).removeprefix("torch.")
        return store.Place(gpu.name, self.name, dtype, tuple(sizes), triton, self.source())

    def source(self) -> str:
        return source_digest(Path(inspect.getfile(self._heuristic)))

    def remember(self, key: Key, config: Config) -> None:
        self._configs[key] = config
        _announce_change()

    @contextmanager
    def pinned(self, key: Key, config: Config) -> Iterator[None]:
        """Give `config` for one key, in all threads, for the length of a block."""
        previous = self(*key) if key not in self._configs else self._configs[key]
        self.remember(key, config)
        try:
            yield
        finally:
            self.remember(key, previous)

    @contextmanager
    def override(self, **values: int) -> Iterator[None]:
        """Replace some values of every config, in all threads, for the length of a block."""
        previous, self._overrides = self._overrides, {**self._overrides, **values}
        _announce_change()
        try:
            yield
        finally:
            self._overrides = previous
            _announce_change()

    def _resolve(self, key: Key) -> Config:
        """Only what the moves lead to is ever given, whatever a file says."""
        if not store.is_ignored() and (entry := store.find(self.place(key))):
            if self.allows(key, entry):
                return self.candidates(key, entry.variant)[entry.variant]
            store.warn_once(f"the cached config of {self.name} is not one of its candidates")
        return self.untuned(key)

    def _shipped_variant(self, key: Key) -> str:
        """That of the entry with the nearest sizes, among those that are still allowed.

        For other sizes it lends only its first move: more might not fit the GPU there.
        """
        (gpu, dtype, *_), place = key, self.place(key)

        def is_alive(entry: store.Entry) -> bool:
            own_key = gpu, dtype, *entry.place.sizes
            return entry.place.is_like(place) and self.allows(own_key, entry)

        def distance(entry: store.Entry) -> int:
            pairs = zip(entry.place.sizes, place.sizes, strict=True)
            return sum(abs(a.bit_length() - b.bit_length()) for a, b in pairs)

        nearest = min(filter(is_alive, store.shipped()), key=distance, default=None)
        if nearest is None:
            return DEFAULT
        return nearest.variant.partition(THEN)[0] if distance(nearest) else nearest.variant


def _announce_change() -> None:
    for listener in ON_CHANGE:
        listener()


def _moved(name: str, value: int, direction: str) -> int:
    if name.lower().endswith("stages"):
        return value + (1 if direction == "up" else -1)
    return value * 2 if direction == "up" else value // 2
