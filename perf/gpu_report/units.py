"""Define the stages of a report, the units in each stage, and what a worker does for a unit."""

import functools
import gc
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

import torch

from tokensieve.autotune import tuner
from tokensieve.perf.gpu_report import whole_requests
from tokensieve.perf.harness import bench, candidates, check, results_file, suite, tune
from tokensieve.perf.harness.meter import Meter, Rehearsal
from tokensieve.perf.harness.parity import ParityError
from tokensieve.perf.harness.suite import COMPILED, ORIGINAL, OURS, REFERENCE, Suite, Workload
from tokensieve.testing.targets import TARGETS, Target

TIMED = {
    "ours": (OURS,),
    "originals": (ORIGINAL,),
    "retime": (OURS,),
    "rivals": (REFERENCE, COMPILED),
}
"""The stages that time workloads, and their contenders. A suite's own rivals join the original."""
CHECKS = ("parity", "graphs")
OFFLINE = ("compile", "candidates")
"""These stages compile kernels without using the GPU."""
AHEAD = {
    "compile": ("ours", "originals", "tune", "retime"),
    "candidates": ("tune",),
    "inductor": ("rivals",),
}
"""These stages only fill a compiler's cache, each for the later stages that it maps to."""

Part = Literal["headline", "production", "sweep", None]
"""Which workloads a pass takes: the headline, the other production ones, or the sweep's."""

_IN_FULL = ("compile", "ours", "originals", "inductor", "rivals")
_ORDER: list[tuple[str, Part]] = [
    ("compile", "headline"),
    ("graphs", None),
    ("ours", "headline"),
    ("originals", "headline"),
    ("parity", None),
    ("requests", None),
    ("inductor", "headline"),
    ("rivals", "headline"),
    *((stage, "production") for stage in _IN_FULL),
    ("candidates", None),
    ("tune", None),
    ("retime", "headline"),
    ("retime", "production"),
    *((stage, "sweep") for stage in _IN_FULL),
]
STAGES = (*dict.fromkeys(stage for stage, _ in _ORDER), "bench", "sweep")
"""The names that `--stage` accepts.

"bench" stands for all timing of the production workloads, and "sweep" for all timing of the rest.
"""

SHARES = 4
"""Compiling a workload's candidate configs is divided into this many units."""
TURN_SECONDS = 30
"""After this many seconds, the tuning of one workload pauses to let the others have a turn."""

Json = dict[str, Any]


class Unit(NamedTuple):
    stage: str
    algorithm: str
    name: str
    """The name of a parity case or of a workload."""
    share: int = 0

    def __str__(self) -> str:
        share = f" #{self.share}" if self.share else ""
        return f"{self.stage} {self.algorithm}: {self.name}{share}"


class Machine(NamedTuple):
    environment: Json
    target: Target
    memory_bytes: int


def plan(
    algorithms: Sequence[str], rehearsal: bool, stages: Collection[str] = STAGES
) -> list[Unit]:
    """List the units in the order in which they should run.

    Within a stage the algorithms take turns, each with its most important units first, so that even
    a short run covers all of them.
    """
    planned: list[Unit] = []
    for stage, part in _ORDER:
        alias = "sweep" if part == "sweep" else "bench"
        timing = stage in (*TIMED, "inductor") and alias in stages
        if not (stage in stages or timing or (stage in OFFLINE and "compile" in stages)):
            continue
        if stage != "requests":
            lists = [_units_of(stage, part, algorithm, rehearsal) for algorithm in algorithms]
            planned += (unit for turn in zip_longest(*lists) for unit in turn if unit)
        elif whole_requests.is_possible():
            planned += (Unit(stage, *request) for request in whole_requests.listed(algorithms))
    return planned


def _units_of(stage: str, part: Part, algorithm: str, rehearsal: bool) -> list[Unit]:
    definition = load(algorithm, rehearsal)
    if stage in CHECKS:
        cases = [case for case in definition.checks() if case.streams == (stage == "graphs")]
        if rehearsal:
            cases = [case for case in cases if not case.slow][:1]
        return [Unit(stage, algorithm, case.name) for case in cases]
    if stage in ("candidates", "tune"):
        shares = range(SHARES if stage == "candidates" and not rehearsal else 1)
        return [
            Unit(stage, algorithm, w.name, s) for w in tune.workloads(definition) for s in shares
        ]

    def has_work(workload: Workload) -> bool:
        if stage == "inductor":
            return COMPILED in contenders("rivals", definition, workload)
        return stage == "compile" or bool(contenders(stage, definition, workload))

    return [
        Unit(stage, algorithm, workload.name)
        for workload in sorted(definition.with_sweep(), key=lambda each: -len(each.goals))
        if part == {1.0: "headline", 0.0: "production"}.get(workload.scale, "sweep")
        and has_work(workload)
        and not (rehearsal and part == "sweep" and stage == "compile")
    ]


def contenders(stage: str, definition: Suite, workload: Workload) -> list[str]:
    """Return what one of the `TIMED` stages times on a workload."""
    wanted = definition.rival_names() if stage == "originals" else TIMED[stage]
    return [x for x in bench.contender_names(definition, workload, on_gpu=True) if x in wanted]


def load(algorithm: str, rehearsal: bool) -> Suite:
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
    """Do one unit, in a worker process.

    A failed parity check is returned as an error with `"wrong"` set. Any other failure raises.
    """
    try:
        return _perform(unit, target, rehearsal)
    except ParityError as error:
        return {"error": f"ParityError: {error}", "wrong": True, "restart": True}


def _perform(unit: Unit, target: Target, rehearsal: bool) -> Json:
    definition = load(unit.algorithm, rehearsal)
    if unit.stage in OFFLINE:
        share = slice(unit.share, 1 if rehearsal else None, SHARES)
        wanted = definition.named(unit.name), target, None if unit.stage == "compile" else share
        return {"configs": candidates.precompile(definition, *wanted)}

    meter = _meter(rehearsal)
    gc.collect()
    torch.cuda.empty_cache()  # Other workers may need what the last unit held.
    if unit.stage in CHECKS:
        case = next(case for case in definition.checks() if case.name == unit.name)
        outcome = check.run_case(unit.algorithm, case, meter.device)
        if outcome.status == "FAIL":
            raise AssertionError(outcome.detail)
        if outcome.status == "skip" and not rehearsal:  # On a GPU, only for lack of memory.
            error = f"OutOfMemoryError: it was skipped, as {outcome.detail}"
            return {"outcome": outcome._asdict(), "error": error, "wrong": False}
        return {"outcome": outcome._asdict()}
    if unit.stage == "requests":
        heading = bench.heading(definition, meter)
        return {"heading": heading, "request": whole_requests.measure(unit.name, meter, rehearsal)}
    workload = definition.named(unit.name)
    with check.kernels_on(meter.device):
        if unit.stage == "inductor":
            bench.contender(COMPILED, definition, meter)(*workload.make(meter.device))
            return {"compiled": True}
        if unit.stage == "tune":
            return _tune(definition, workload, meter)
        if unit.stage == "retime" and not _is_tuned(definition, workload, meter):
            return {"timings": {}}
        return _time(definition, workload, meter, contenders(unit.stage, definition, workload))


def _time(definition: Suite, workload: Workload, meter: Meter, names: Sequence[str]) -> Json:
    result: Json = {"heading": bench.heading(definition, meter)}
    result["timings"] = bench.measure(definition, workload, meter, names)
    return {**result, "restart": any("error" in modes for modes in result["timings"].values())}


def _tune(definition: Suite, workload: Workload, meter: Meter) -> Json:
    """Tune one workload for one turn.

    A candidate config that gives a wrong result is never chosen. It still fails the unit, because
    it shows a bug in the kernel.
    """
    faults: dict[str, Exception] = {}
    deadline = time.monotonic() + TURN_SECONDS
    result: Json = {"paused": True}
    with suppress(TimeoutError):
        entries = list(tune.run(definition, workload, meter, faults.__setitem__, deadline))
        result = {"entries": len(entries)}
    if faults:
        wrong = any(isinstance(error, ParityError) for error in faults.values())
        raise (ParityError if wrong else AssertionError)("\n".join(faults))
    return result


def _is_tuned(definition: Suite, workload: Workload, meter: Meter) -> bool:
    """Return whether tuning has changed any config that a workload uses."""
    arguments = workload.make(meter.device)
    sites = tuner.sites(lambda: definition.op(*arguments, backend=meter.backend))
    return any(site.tunable(*site.key) != site.tunable.untuned(site.key) for site in sites)


@functools.cache
def _meter(rehearsal: bool) -> Meter:
    return Rehearsal() if rehearsal else Meter(torch.device("cuda"))
