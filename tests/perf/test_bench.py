import time

import pytest
import torch

from tests.helpers import bunny
from tokensieve.perf import bench, data, timing
from tokensieve.perf._vidcom2_original import eager_mask
from tokensieve.perf.suite import FLOOR, ORIGINAL, OURS, Goal

CPU = torch.device("cpu")


def test_the_rival_is_the_original_algorithm():
    for case in data.load("golden/vidcom2.pt"):
        tokens = bunny(case["frames"], case["tokens"], case["channels"])
        assert torch.equal(eager_mask(tokens, case["q"]), case["mask"].flatten())


@pytest.mark.parametrize(
    ("goal", "machine", "verdict"),
    [
        (Goal("H100", "eager", ORIGINAL, 10), "NVIDIA H100 80GB HBM3", "met"),
        (Goal("H100", "eager", ORIGINAL, 13), "NVIDIA H100 80GB HBM3", "missed"),
        (Goal("H100", "graph", FLOOR, 1 / 1.5), "NVIDIA H100 80GB HBM3", "missed"),
        (Goal("H100", "graph", ORIGINAL, 2), "NVIDIA H100 80GB HBM3", "not measured"),
        (Goal("H100", "eager", ORIGINAL, 10), "NVIDIA L4", "not measured"),
        (Goal("H100", "eager", ORIGINAL, 10), "CPU", "not measured"),
        (Goal("CPU", "eager", ORIGINAL, 1), "NVIDIA H100 80GB HBM3", "not measured"),
    ],
)
def test_a_goal_is_judged_only_on_its_device(goal, machine, verdict):
    timings = {
        OURS: {"eager": {"median_us": 10}, "graph": {"median_us": 8}},
        ORIGINAL: {"eager": {"median_us": 120}},
        FLOOR: {"graph": {"median_us": 5}},
    }
    assert bench.judge(goal, timings, machine)["verdict"] == verdict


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
