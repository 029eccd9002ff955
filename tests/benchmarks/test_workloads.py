"""The workloads of `tokensieve bench` under pytest-benchmark: `make benchmark`.

It times eager calls. The floor, peak memory and the time in a graph are in `extra_info`.
"""

import functools
import itertools

import pytest
import torch

from tokensieve.perf.harness import bench, suite, timing
from tokensieve.perf.harness.meter import Meter

METER = Meter(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
RUNS = [
    pytest.param(algorithm, workload, name, id=f"{algorithm}: {workload.name}, {name}")
    for algorithm in suite.algorithms()
    for workload in suite.load(algorithm).with_sweep()
    if METER.on_gpu or workload.on_cpu
    for name in bench.contender_names(suite.load(algorithm), workload, METER.on_gpu)
    if bench.is_timed_eagerly(workload, name)
]


@functools.lru_cache(maxsize=1)
def checked_inputs(algorithm, name):
    definition = suite.load(algorithm)
    workload = definition.named(name)
    arguments = workload.make(METER.device)
    definition.verify(*arguments, backend="auto")
    return METER.rotation(arguments, workload.input_bytes)


@pytest.mark.parametrize(("algorithm", "workload", "contender"), RUNS)
def test_workload(benchmark, algorithm, workload, contender):
    definition, inputs = suite.load(algorithm), checked_inputs(algorithm, workload.name)
    call, turns = bench.contender(contender, definition, METER), itertools.cycle(inputs)

    def setup():
        arguments = next(turns)
        if workload.reset:
            workload.reset(*arguments)
        timing.synchronize(METER.device)
        return arguments, {}

    def run(*arguments):
        call(*arguments)
        timing.synchronize(METER.device)

    benchmark.group = f"{algorithm}: {workload.name}"
    benchmark.pedantic(run, setup=setup, rounds=timing.MIN_SAMPLES, warmup_rounds=2)
    benchmark.extra_info["floor_us"] = workload.floor_bytes / METER.bandwidth * 1e6
    if METER.on_gpu:
        benchmark.extra_info["peak_bytes"] = METER.peak_bytes(call, setup()[0])
        if definition.can_capture(workload, contender):
            benchmark.extra_info["graph"] = METER.graph(call, inputs, workload.reset)
