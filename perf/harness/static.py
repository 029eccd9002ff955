"""Find what can be known about an algorithm's kernels without a GPU.

That is their launches, registers, spills and memory traffic, and the host's time for a call. None
of it is a kernel's speed.
"""

import functools
import itertools
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from tokensieve import _torch
from tokensieve.kernels import _plans
from tokensieve.perf.harness import suite
from tokensieve.testing import processes
from tokensieve.testing.targets import TARGETS

TARGET = "sm_90"


def facts(
    algorithms: Sequence[str], progress: Callable[[str], None], timed: bool = False
) -> Iterator[dict[str, Any]]:
    """Yield each algorithm's static figures. With `timed`, they include the host's times."""
    with (
        processes.worker(interpreter=False) as compiler,
        processes.worker(interpreter=True) as interpreter,
    ):
        for algorithm in algorithms:
            progress(f"{algorithm}: compiling for {TARGET} and counting bytes")
            counted = interpreter.submit(count_bytes, algorithm)
            compiled = compiler.submit(compile_workloads, algorithm, TARGET).result()
            traffic, *small = counted.result()
            if timed:
                times = compiler.submit(host_times, algorithm).result()  # On a quiet machine.
                compiled = [entry | time for entry, time in zip(compiled, times, strict=True)]
            yield {
                "target": TARGET,
                "compiled": compiled,
                "traffic": traffic,
                "small_traffic": small,
            }


def uninitialised_call(definition: suite.Suite, workload: suite.Workload) -> Callable[[], object]:
    """Return a call of the op on the Triton backend, with CPU tensors that are never touched."""
    arguments = blank(workload.make(torch.device("meta")), "cpu")
    return functools.partial(definition.op, *arguments, backend="triton")


def compile_workloads(algorithm: str, target: str) -> list[dict[str, Any]]:
    """Compile each production workload, and return its launches and allocations."""
    from tokensieve.testing.autotuned import first_config_only
    from tokensieve.testing.recorder import recording

    definition = suite.load(algorithm)
    fields = ("kernel", "grid", "warps", "registers", "spilled", "shared_bytes")
    results = []
    for workload in definition.workloads:
        with recording(target, even_sums=False) as record, first_config_only():
            uninitialised_call(definition, workload)()
        launches = [
            {
                **{field: getattr(launch, field) for field in fields},
                "widest_load": launch.widest_load,
            }
            for launch in record.launches
        ]
        results.append(
            {
                "workload": workload.name,
                "allocated_bytes": record.allocated_bytes,
                "torch_ops": record.torch_ops,
                "launches": launches,
            }
        )
    return results


def host_times(algorithm: str) -> list[dict[str, float | None]]:
    """Return the microseconds that a call spends in Python, with a driver that does nothing.

    It is the best of 300 batches, with a plan and without. They take turns, so that a busy spell
    spares some of each. Large workloads get None: a CPU maps their outputs slowly.
    """
    from tokensieve.testing.autotuned import first_config_only
    from tokensieve.testing.recorder import idle_driver

    definition = suite.load(algorithm)
    small = [each for each in definition.workloads if each.captures and each.floor_bytes < 2**25]
    calls = {workload.name: uninitialised_call(definition, workload) for workload in small}
    paths: dict[str, Callable[[], Any]] = {
        "host_us": nullcontext,
        "unplanned_host_us": _plans.suspended,
    }
    best: dict[tuple[str, str], float] = {}
    with idle_driver(TARGET), first_config_only():
        for _, (name, call), (key, path) in itertools.product(
            range(300), calls.items(), paths.items()
        ):
            with path():
                time = round(timeit.timeit(call, number=20) / 20 * 1e6, 1)
            best[name, key] = min(best.get((name, key), time), time)
    return [{key: best.get((each.name, key)) for key in paths} for each in definition.workloads]


def count_bytes(algorithm: str) -> list[dict[str, Any]]:
    """Count the bytes that each launch asks for, on the first workload and on the small ones.

    The launches have the target's configs.
    """
    from tokensieve.testing.autotuned import first_config_only
    from tokensieve.testing.interpreter import checked

    definition, results = suite.load(algorithm), []
    workloads = {each.name: each for each in [definition.workloads[0], *definition.small()]}
    for workload in workloads.values():
        with checked(TARGETS[TARGET].gpu, float_atomics=True) as traffic, first_config_only():
            definition.op(*workload.make(torch.device("cpu")), backend="triton")
        sizes = {"workload": workload.name, "input_bytes": workload.input_bytes}
        results.append({**sizes, "launches": list(map(vars, traffic))})
    return results


def blank(arguments: tuple[Any, ...], device: str) -> tuple[Any, ...]:
    """Return the arguments with an uninitialised tensor on `device` in place of each tensor.

    Vectors are ones, since an op may check the values of those that are on the host.
    """

    def like(x: torch.Tensor) -> torch.Tensor:
        return (torch.ones_like if x.ndim < 2 else torch.empty_like)(x, device=device)

    return tuple(_torch.map_tensors(like, arguments))
