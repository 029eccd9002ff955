import dataclasses
import time

import pytest
import torch

from tests.helpers import astronaut, bunny
from tokensieve.perf import data
from tokensieve.perf.harness import bench, goals, results_file, timing
from tokensieve.perf.harness.meter import Meter
from tokensieve.perf.harness.suite import FLOOR, ORIGINAL, OURS, Goal
from tokensieve.perf.output import report
from tokensieve.perf.suites import cdpruner, unmask, vidcom2
from tokensieve.perf.suites.vidcom2.original import eager_mask

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def test_the_rival_is_the_original_algorithm():
    for case in data.load("golden/vidcom2.pt"):
        tokens = bunny(case["frames"], case["tokens"], case["channels"])
        assert torch.equal(eager_mask(tokens, case["q"]), case["mask"].flatten())


@pytest.mark.parametrize(
    ("goal", "machine", "verdict"),
    [
        (Goal("Hopper", "eager", ORIGINAL, 10), "NVIDIA H100 80GB HBM3", "met"),
        (Goal("Hopper", "eager", ORIGINAL, 10), "NVIDIA H200 NVL", "met"),
        (Goal("Hopper", "eager", ORIGINAL, 10), "NVIDIA GH200 480GB", "met"),
        (Goal("Hopper", "eager", ORIGINAL, 10), "NVIDIA H20-3e", "met"),
        (Goal("Hopper", "eager", ORIGINAL, 10), "NVIDIA B200", "not measured"),
        (Goal("CPU", "eager", ORIGINAL, 10), None, "met"),
        (Goal("Hopper", "eager", ORIGINAL, 13), "NVIDIA H100 80GB HBM3", "missed"),
        (Goal("Hopper", "graph", FLOOR, 1 / 1.5), "NVIDIA H100 80GB HBM3", "missed"),
        (Goal("Hopper", "graph", ORIGINAL, 2), "NVIDIA H100 80GB HBM3", "not measured"),
        (Goal("Hopper", "eager", ORIGINAL, 10), "NVIDIA L4", "not measured"),
        (Goal("Hopper", "eager", ORIGINAL, 10), None, "not measured"),
        (Goal("CPU", "eager", ORIGINAL, 1), "NVIDIA H100 80GB HBM3", "not measured"),
    ],
)
def test_a_goal_is_judged_only_on_its_device(goal, machine, verdict):
    timings = {
        OURS: {"eager": {"median_us": 10}, "graph": {"median_us": 8}},
        ORIGINAL: {"eager": {"median_us": 120}},
        FLOOR: {"graph": {"median_us": 5}},
    }
    assert goals.judge(vars(goal), timings, machine)["verdict"] == verdict


def test_the_clock_times_each_contender_over_rotated_inputs(monkeypatch):
    monkeypatch.setattr(timing, "SECONDS", 0.05)
    source, seen = torch.zeros(2**22), []
    inputs = timing.rotation((source, 0.5), source.nbytes, CPU)
    calls = {
        "slow": lambda x, q: time.sleep(0.003),
        "quick": lambda x, q: seen.append(x.data_ptr()),
    }
    times = timing.eager(calls, inputs, CPU)
    assert times["quick"]["median_us"] < 3000 <= times["slow"]["p10_us"] <= times["slow"]["p90_us"]
    assert len(set(seen)) > 1


def rehearse(monkeypatch, module, workload, graph):
    """The GPU's flow on CPU tensors, with stand-ins for the GPU's clocks."""
    only = dataclasses.replace(module.SUITE, workloads=[workload], scaled=lambda _: workload)
    monkeypatch.setattr(module, "SUITE", only)
    monkeypatch.setattr(torch, "compile", lambda call, **_: lambda *arguments: call(*arguments))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H100 rehearsal")
    for name, stand_in in {
        "SECONDS": 0.01,
        "graph": graph,
        "synchronize": lambda _: None,
        "host_op_us": lambda _: 16.0,
        "peak_bytes": lambda *_: 2000,
        "rotation": lambda arguments, *_: [arguments],
    }.items():
        monkeypatch.setattr(timing, name, stand_in)
    monkeypatch.setattr(Meter, "bandwidth", 1e12)
    return bench.run(module.__name__.rpartition(".")[2], Meter(GPU), print)


def test_the_gpu_flow_survives_a_rival_that_fails(monkeypatch):
    def graph(call, inputs, reset, seconds):
        if call is vidcom2.SUITE.reference:
            raise torch.OutOfMemoryError("no room\nfor the graph")
        return {"median_us": 1.0 if call is vidcom2.SUITE.op else 3.0}

    workload = dataclasses.replace(
        vidcom2.SUITE.workloads[1], make=lambda _: (bunny(2, 8, 16), 0.5)
    )
    result = rehearse(monkeypatch, vidcom2, workload, graph)
    (measured,) = result["workloads"]
    assert set(measured["timings"]["reference"]) == {"eager", "peak_bytes", "error"}
    assert set(measured["timings"][ORIGINAL]) == {"eager", "peak_bytes"}
    assert (measured["goals"][1]["measured"], measured["goals"][1]["verdict"]) == (3, "met")
    text = report.render({**results_file.new("bench", GPU), "algorithms": {"vidcom2": result}})
    assert all(part in text for part in ("Graph replay", "2.00 kB", "no room", "3.00×"))
    assert "One small torch op takes the host 16.0 µs" in text


def test_an_original_with_no_sync_is_a_rival_in_a_graph(monkeypatch):
    def graph(call, inputs, reset, seconds):
        return {"median_us": 1.0 if call is cdpruner.SUITE.op else 5.0}

    tokens, text = astronaut(20, 16)
    large = next(workload for workload in cdpruner.SUITE.workloads if len(workload.goals) == 3)
    workload = dataclasses.replace(large, make=lambda _: (tokens[None], text, 4, {}))
    (measured,) = rehearse(monkeypatch, cdpruner, workload, graph)["workloads"]
    timed = {name: {"eager", "graph"} & set(modes) for name, modes in measured["timings"].items()}
    both = {"eager", "graph"}  # torch.compile would unroll 1,024 steps.
    assert timed == {OURS: both, ORIGINAL: both, "reference": {"graph"}, FLOOR: {"graph"}}
    assert (measured["goals"][1]["measured"], measured["goals"][1]["verdict"]) == (5, "missed")


@pytest.mark.parametrize("kind", ["greedy", "sampled", "mixed"])
def test_an_op_that_works_in_place_is_timed_on_a_masked_canvas(monkeypatch, kind):
    def graph(call, inputs, reset, seconds):
        reset(*inputs[0])
        call(*inputs[0])
        assert (inputs[0][0] != 49).sum((1, 2)).tolist() == [unmask.REVEALS] * 2
        return {"median_us": 1.0}

    arguments = unmask._workload(2, (8, 9, 50), torch.bfloat16, kind).make(CPU)
    workload = dataclasses.replace(unmask.SUITE.workloads[4], make=lambda _: arguments)
    (measured,) = rehearse(monkeypatch, unmask, workload, graph)["workloads"]
    assert all("graph" in modes for modes in measured["timings"].values())
    assert [goal["verdict"] != "not measured" for goal in measured["goals"]] == [True] * 3
    assert (arguments[0] != 49).sum() == 2 * unmask.REVEALS  # Only the last call shows.
