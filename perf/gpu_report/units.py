"""The stages, their units, and what a worker does for each."""

import functools
import gc
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tokensieve.perf.harness import bench, candidates, check, results_file, suite, tune
from tokensieve.perf.harness.meter import Meter, Rehearsal
from tokensieve.perf.harness.parity import ParityError
from tokensieve.perf.proof.targets import TARGETS, Target

STAGES = ("compile", "parity", "graphs", "tune", "bench", "sweep")
CHECKS = ("parity", "graphs")
SHARES = 4
"""A workload's candidates compile in this many units."""

Json = dict[str, Any]


class Unit(NamedTuple):
    stage: str
    algorithm: str
    name: str
    """Of a case or a workload."""
    share: int = 0

    def __str__(self) -> str:
        share = f" #{self.share}" if self.share else ""
        return f"{self.stage} {self.algorithm}: {self.name}{share}"


class Machine(NamedTuple):
    environment: Json
    target: Target
    memory_bytes: int


def plan(stage: str, algorithms: Sequence[str], rehearsal: bool) -> list[Unit]:
    """Algorithms take turns, each with its most telling units first, so a short run covers all."""
    lists = [_units_of(stage, algorithm, rehearsal) for algorithm in algorithms]
    numbered = [(turn, unit) for units in lists for turn, unit in enumerate(units)]
    return [unit for _, unit in sorted(numbered, key=lambda pair: pair[0])]


def _units_of(stage: str, algorithm: str, rehearsal: bool) -> list[Unit]:
    definition = load(algorithm, rehearsal)
    if stage in CHECKS:
        cases = [case for case in definition.cases if case.streams == (stage == "graphs")]
        if rehearsal:
            cases = [case for case in cases if not case.slow][:1]
        return [Unit(stage, algorithm, case.name) for case in cases]
    if stage == "tune":
        return [Unit(stage, algorithm, workload.name) for workload in tune.workloads(definition)]

    workloads = sorted(definition.with_sweep(), key=lambda workload: -len(workload.goals))
    if stage == "compile":
        shares = [(w, s) for w in workloads for s in range(SHARES if w.scale in (0, 1) else 1)]
        return [
            Unit(stage, algorithm, w.name, share) for w, share in shares[: 1 if rehearsal else None]
        ]
    chosen = [w for w in workloads if (w.scale in (0, 1)) == (stage == "bench")]
    return [Unit(stage, algorithm, workload.name) for workload in chosen]


def load(algorithm: str, rehearsal: bool) -> suite.Suite:
    return suite.load(algorithm).in_miniature() if rehearsal else suite.load(algorithm)


def describe_machine(rehearsal: bool) -> Machine:
    from tokensieve.kernels import _device

    if rehearsal:
        environment = results_file.new("bench", torch.device("cpu"))["environment"]
        return Machine({**environment, "gpu": Rehearsal().gpu}, TARGETS["sm_90"], 0)
    device = torch.device("cuda", torch.cuda.current_device())
    properties = torch.cuda.get_device_properties(device)
    with _device.enter(device) as gpu:
        if torch.version.hip:
            architecture = properties.gcnArchName.partition(":")[0]
            target = Target(gpu, "hip", architecture, properties.warp_size)
        else:
            target = Target(gpu, "cuda", 10 * properties.major + properties.minor, 32)
    return Machine(
        results_file.new("bench", device)["environment"], target, properties.total_memory
    )


def perform(unit: Unit, target: Target, rehearsal: bool) -> Json:
    """In a worker. A wrong result is an error with `"wrong"` set, and any other failure raises."""
    try:
        return _perform(unit, target, rehearsal)
    except ParityError as error:
        return {"error": f"ParityError: {error}", "wrong": True, "restart": True}


def _perform(unit: Unit, target: Target, rehearsal: bool) -> Json:
    definition = load(unit.algorithm, rehearsal)
    if unit.stage == "compile":
        workload = definition.named(unit.name)
        tuned = workload.scale in (0, 1) and not rehearsal
        share = slice(unit.share, None, SHARES)
        return {"configs": candidates.precompile(definition, workload, target, share, tuned)}

    meter = _meter(rehearsal)
    gc.collect()
    torch.cuda.empty_cache()  # Other workers may need what the last unit held.
    if unit.stage in CHECKS:
        case = next(case for case in definition.cases if case.name == unit.name)
        outcome = check.run_case(unit.algorithm, case, meter.device)
        if outcome.status == "FAIL":
            raise AssertionError(outcome.detail)
        return {"outcome": outcome._asdict()}
    with check.kernels_on(meter.device):
        if unit.stage == "tune":
            return _tune(definition, definition.named(unit.name), meter)
        measured = bench.measure(definition, definition.named(unit.name), meter)
    restart = any("error" in timings for timings in measured["timings"].values())
    return {"heading": bench.heading(definition, meter), "workload": measured, "restart": restart}


def _tune(definition: suite.Suite, workload: suite.Workload, meter: Meter) -> Json:
    """A candidate that is wrong on this GPU is not chosen, but it is a fault of its kernel."""
    faults: dict[str, Exception] = {}
    entries = list(tune.run(definition, workload, meter, faults.__setitem__))
    if faults:
        wrong = any(isinstance(error, ParityError) for error in faults.values())
        raise (ParityError if wrong else AssertionError)("\n".join(faults))
    return {"entries": len(entries)}


@functools.cache
def _meter(rehearsal: bool) -> Meter:
    return Rehearsal() if rehearsal else Meter(torch.device("cuda"))
