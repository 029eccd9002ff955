"""List the configs that the tuner tries first, and check that each compiles and is correct."""

import importlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple

import torch

from tokensieve.autotune import TUNABLES, Gpu, tuner
from tokensieve.perf.harness import static, suite, tune
from tokensieve.testing.targets import TARGETS, Target


class Candidate(NamedTuple):
    algorithm: str
    workload: str
    kernel: str
    variant: str
    dtype: torch.dtype
    config: tuple[tuple[str, int], ...]

    def in_force(self) -> AbstractContextManager[None]:
        importlib.import_module(f"tokensieve.kernels.{self.algorithm}")
        return TUNABLES[self.kernel].override(**dict(self.config))


def sites(
    definition: suite.Suite, workload: suite.Workload, gpu: Gpu = TARGETS[static.TARGET].gpu
) -> list[tuner.Site]:
    """Return the config lookups that a workload makes on `gpu`. Nothing is compiled or run."""
    from tokensieve.testing.recorder import without_launches

    with without_launches(gpu):
        return tuner.sites(static.uninitialised_call(definition, workload))


def listed(algorithm: str) -> list[Candidate]:
    """Return an algorithm's distinct candidates for sm_90, each with a workload that has it."""
    definition, found = suite.load(algorithm), dict[object, Candidate]()
    for workload in tune.workloads(definition):
        for site in sites(definition, workload):
            for variant, config in site.candidates().items():
                facts = site.tunable.name, variant, site.key[1], tuple(config.items())
                found.setdefault(facts, Candidate(algorithm, workload.name, *facts))
    return list(found.values())


def compile_for(candidate: Candidate, target: str = static.TARGET) -> list[str]:
    """Compile a candidate's workload and return the kernels' names, or raise as a GPU would."""
    from tokensieve.testing.recorder import recording

    definition = suite.load(candidate.algorithm)
    call = static.uninitialised_call(definition, definition.named(candidate.workload))
    with recording(target) as record, candidate.in_force():
        call()
    return [launch.kernel for launch in record.launches]


def verify(candidate: Candidate, device: torch.device) -> str:
    """Check parity with a candidate in force, on the first small workload that looks it up."""
    definition = suite.load(candidate.algorithm)
    narrow = candidate.dtype in (torch.float16, torch.bfloat16)
    for workload in definition.small(candidate.dtype if narrow else torch.float32):
        if any(site.tunable.name == candidate.kernel for site in sites(definition, workload)):
            with candidate.in_force():
                return definition.verify(*workload.make(device), backend="triton")
    raise LookupError(f"no small workload of {candidate.algorithm} uses {candidate.kernel}")


def precompile(
    definition: suite.Suite, workload: suite.Workload, target: Target, share: slice | None
) -> int:
    """Put a workload's kernels in Triton's disk cache, with no use of the GPU.

    They have the configs that lookups give, or with `share` that share of the tuner's first
    candidates. Returns how many configs compiled.
    """
    from triton import OutOfResources

    from tokensieve.testing.recorder import idle_driver

    call = static.uninitialised_call(definition, workload)
    pins: Sequence[AbstractContextManager[None]] = [nullcontext()]
    if share:
        pins = [
            site.tunable.pinned(site.key, config)
            for site in sites(definition, workload, target.gpu)
            for config in site.candidates().values()
            if config != site.tunable(*site.key)
        ][share]
    compiled = 0
    for pin in pins:
        with idle_driver(target), pin, suppress(OutOfResources):
            call()
            compiled += 1
    return compiled
