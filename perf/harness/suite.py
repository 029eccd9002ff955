"""Define a suite, which gives `check`, `bench` and `tune` an algorithm's cases and workloads."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from tokensieve._ops import Backend
from tokensieve.perf import suites

# The contenders of a benchmark, and the two ways to time one.
OURS, ORIGINAL, REFERENCE, COMPILED, FLOOR = (
    "tokensieve",
    "eager original",
    "reference",
    "torch.compile",
    "floor",
)
UNPRUNED, PLAIN = "unpruned", "plain transformers"  # The rivals of a whole request.
SCALES = (0.1, 0.3, 1, 3, 10)
Mode = Literal["eager", "graph"]


@dataclass(frozen=True)
class Case:
    """One parity check. `run` returns a note on what it saw, or raises."""

    name: str
    run: Callable[[torch.device, Backend], str]
    needs_gpu: bool = False
    slow: bool = False
    """Whether it is slow in the interpreter, so that `tokensieve check` runs it only on a GPU."""
    streams: bool = False
    """Whether it checks CUDA graphs or streams, rather than values."""


@dataclass(frozen=True)
class Goal:
    """On `device`, our time must be at most `rival`'s divided by `speedup`."""

    device: Literal["Hopper", "CPU"]
    mode: Mode
    rival: str
    speedup: float
    rival_us: float | None = None
    """For a target that is a fixed time, this stands in for the time of a contender."""


@dataclass(frozen=True)
class Workload:
    """One benchmark input. `make(device)` gives the op's arguments, the same each time."""

    name: str
    make: Callable[[torch.device], tuple[Any, ...]]
    input_bytes: int
    floor_bytes: int
    """The bytes that any implementation has to read or write."""
    goals: Sequence[Goal] = ()
    on_cpu: bool = False
    """Whether it is small enough to time without a GPU."""
    long_loop: bool = False
    """Whether the reference is a long Python loop. It is then timed only in a graph: an eager
    call would time the host, and `torch.compile` would unroll it."""
    captures: bool = True
    """Whether a CUDA graph can capture our op here. If not, only eager calls are timed."""
    reset: Callable[..., None] | None = None
    """Given the arguments, it undoes what a call has changed. It runs off the clock."""
    flops: int = 0
    """The floating-point operations that any implementation has to do, where they matter."""
    scale: float = 0
    """Its size as a multiple of the production workload that the sweep scales."""
    curve: int = 0
    """Its place, from 1, among the workloads of one `--shape` or `--input`. A plot joins those with
    the same place."""

    def on(self, *arguments: Any) -> "Workload":
        """Return this workload with arguments of its sizes that are already on the device."""
        return replace(self, make=lambda _: arguments)


@dataclass(frozen=True, kw_only=True)
class Suite:
    """Everything that the commands need to know about an op. Only the first four are required."""

    op: Callable[..., Any]
    """`op(*arguments, backend=...)` runs the kernels if `backend` is "triton". It has a default."""
    reference: Callable[..., Any]
    verify: Callable[..., str]
    """`verify(*arguments, backend=...)` raises unless `op` is right on a workload."""
    workloads: Sequence[Workload]
    """The smallest is first, since without a GPU the interpreter counts the first one's bytes."""
    cases: Sequence[Case] = ()
    """Without any, the workloads are the cases."""
    rivals: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Other functions to time on the same arguments, by name, both eagerly and in a CUDA graph."""
    original: Callable[[], tuple[str, Callable[..., Any]]] | None = None
    """It returns a description of the eager PyTorch that users run today, and that function."""
    original_syncs: bool = True
    """Whether the original waits for the GPU, so that no CUDA graph can capture it."""
    scaled: Callable[[float], Workload] | None = None
    """It returns the sweep's workload at a scale. At 1, that is the headline among `workloads`."""
    shaped: Callable[[tuple[int, ...], torch.dtype], Sequence[Workload]] | None = None
    """It returns workloads of a user's shape, which between them launch every tunable kernel."""
    dimensions: str = ""
    """The names of that shape's dimensions, such as "ROWSxCHANNELS"."""
    small_shape: tuple[int, ...] = ()
    """A shape that the interpreter gets through in about a second."""
    given: Callable[..., Sequence[Workload]] | None = None
    """Workloads on a user's own tensors, which are on the device. Its parameters are the names that
    `--input` and `--set` take: a lone tensor is the first, and the others have defaults. Ours
    check only what they read, since the op is then tried on meta tensors."""

    def __post_init__(self) -> None:
        for name, function in (("op", self.op), ("verify", self.verify)):
            try:
                inspect.signature(function).bind_partial(backend="triton")
            except TypeError:
                raise TypeError(f"`{name}` must take the keyword `backend`") from None
        if not self.workloads:
            raise ValueError("a suite needs at least one workload")
        for kind, members in (("workloads", self.workloads), ("cases", self.cases)):
            names = [member.name for member in members]
            if twice := sorted({name for name in names if names.count(name) > 1}):
                raise ValueError(f"two {kind} have the name {twice[0]!r}")
        if taken := {OURS, ORIGINAL, REFERENCE, COMPILED, FLOOR} & set(self.rivals):
            raise ValueError(f"a rival cannot be called {min(taken)!r}, which is a name of ours")
        if self.shaped and not self.dimensions:
            raise ValueError('`shaped` needs `dimensions`, such as "ROWSxCHANNELS"')

    def checks(self) -> Sequence[Case]:
        """Return the cases. Of workloads that stand in for them, a CPU checks the first."""
        first, *others = map(self.case_of, self.workloads)
        return self.cases or [first, *(replace(case, slow=True) for case in others)]

    def case_of(self, workload: Workload) -> Case:
        return Case(workload.name, lambda d, b: self.verify(*workload.make(d), backend=b))

    def rival_names(self) -> list[str]:
        """Return the rivals that the suite brings. The harness adds two forms of the reference."""
        return [*([ORIGINAL] if self.original else []), *self.rivals]

    def with_sweep(self) -> list[Workload]:
        """Return the production workloads and the sweep's. A CPU times only the scales below 1.

        The headline has the scale 1. In a suite with no sweep, it is the last workload.
        """
        if self.scaled is None:
            return [*self.workloads[:-1], replace(self.workloads[-1], scale=1)]
        workloads = {workload.name: workload for workload in self.workloads}
        for scale in SCALES:
            scaled = replace(self.scaled(scale), goals=(), on_cpu=scale < 1)
            workloads[scaled.name] = replace(workloads.get(scaled.name, scaled), scale=scale)
        return list(workloads.values())

    def can_capture(self, workload: Workload, contender: str) -> bool:
        return workload.captures and not (contender == ORIGINAL and self.original_syncs)

    def named(self, name: str) -> Workload:
        return next(workload for workload in self.with_sweep() if workload.name == name)

    def small(self, dtype: torch.dtype = torch.float32) -> Sequence[Workload]:
        """Return workloads for the interpreter. Without a small shape, that is the first one."""
        if self.shaped and self.small_shape:
            return self.shaped(self.small_shape, dtype)
        return self.workloads[:1]

    def in_miniature(self) -> "Suite":
        """Return a suite for a rehearsal, with one small workload and a sweep of one other."""
        goals = next((workload.goals for workload in self.workloads if workload.goals), ())
        first, other = replace(self.small()[0], goals=goals), self.small(torch.float16)[0]
        scaled = None if first.name == other.name else lambda x: first if x == 1 else other
        return replace(self, workloads=[first], scaled=scaled)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def algorithms() -> list[str]:
    """Return the names of the algorithms that have a suite."""
    return sorted(module.name for module in pkgutil.iter_modules(suites.__path__))


def is_external(algorithm: str) -> bool:
    """Return whether this names a suite in another package, as `my_package.suites:SUITE` does."""
    return ":" in algorithm


def load(algorithm: str) -> Suite:
    place = algorithm if is_external(algorithm) else f"{suites.__name__}.{algorithm}:SUITE"
    suite = pkgutil.resolve_name(place)
    if not isinstance(suite, Suite):
        raise TypeError(f"it must be a Suite, got {type(suite).__name__}")
    return suite
