"""Run an algorithm's parity cases on the Triton backend."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

import torch

from tokensieve.perf.harness import suite
from tokensieve.perf.harness.suite import Case, Workload

Status = Literal["pass", "FAIL", "skip"]


class Outcome(NamedTuple):
    algorithm: str
    case: str
    status: Status
    detail: str
    seconds: float = 0.0


def run(
    algorithm: str, device: torch.device, workloads: Sequence[Workload] | None = None
) -> Iterator[Outcome]:
    """Yield an outcome for each of the suite's cases, or of `workloads`, even after a failure."""
    definition = suite.load(algorithm)
    cases = map(definition.case_of, workloads) if workloads else definition.checks()
    return (run_case(algorithm, case, device) for case in cases)


def summary(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Return the outcomes in the form that a results file holds."""
    passed = all(outcome.status != "FAIL" for outcome in outcomes)
    return {"passed": passed, "cases": [outcome._asdict() for outcome in outcomes]}


def kernels_on(device: torch.device) -> AbstractContextManager[object]:
    """Within this, the Triton backend runs on `device`: on a CPU, in the checked interpreter."""
    if device.type == "cuda":
        return nullcontext()
    from tokensieve.testing.interpreter import checked

    return checked()


def run_case(algorithm: str, case: Case, device: torch.device) -> Outcome:
    """Run one case. A large one is skipped on a CPU, and on a GPU that has no room for it."""
    if device.type != "cuda" and (case.needs_gpu or case.slow):
        reason = "needs a GPU" if case.needs_gpu else "too slow without a GPU"
        return Outcome(algorithm, case.name, "skip", reason)
    start = time.perf_counter()
    status: Status
    try:
        with kernels_on(device):
            status, detail = "pass", str(case.run(device, "triton") or "")
    except Exception as error:
        status, detail = "FAIL", f"{type(error).__name__}: {error}"
        # If even a small case finds no room, the GPU is unusable, and the run must not pass.
        if isinstance(error, torch.OutOfMemoryError) and (case.needs_gpu or case.slow):
            status, detail = "skip", f"the GPU has too little free memory: {error}"
    return Outcome(algorithm, case.name, status, detail, round(time.perf_counter() - start, 3))
