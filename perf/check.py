"""Run an algorithm's parity cases on the Triton backend."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple

import torch

from tokensieve.perf import suite
from tokensieve.perf.suite import Case


class Outcome(NamedTuple):
    algorithm: str
    case: str
    status: Literal["pass", "FAIL", "skip"]
    detail: str
    seconds: float = 0.0


def run(algorithm: str, device: torch.device) -> Iterator[Outcome]:
    """One outcome per case, as it finishes. A failure does not stop the rest."""
    for case in suite.load(algorithm).cases:
        if device.type != "cuda" and (case.needs_gpu or case.slow):
            reason = "needs a GPU" if case.needs_gpu else "too slow without a GPU"
            yield Outcome(algorithm, case.name, "skip", reason)
        else:
            yield _run_case(algorithm, case, device)


def kernels_on(device: torch.device) -> AbstractContextManager[object]:
    """Within this, the Triton backend runs on `device`: on a CPU, in the checked interpreter."""
    if device.type == "cuda":
        return nullcontext()
    from tokensieve.perf.proof.interpreter import checked

    return checked()


def _run_case(algorithm: str, case: Case, device: torch.device) -> Outcome:
    start = time.perf_counter()
    status: Literal["pass", "FAIL"]
    try:
        with kernels_on(device):
            status, detail = "pass", case.run(device, "triton")
    except Exception as error:
        status, detail = "FAIL", f"{type(error).__name__}: {error}"
    return Outcome(algorithm, case.name, status, detail, round(time.perf_counter() - start, 3))
