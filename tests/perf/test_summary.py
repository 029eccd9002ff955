"""What the pages say of a GPU's results, on a fixed copy of one run on an H200."""

import copy
import importlib
from pathlib import Path

import torch

from docs.generator import headline, measured
from tokensieve.autotune import TUNABLES, Gpu, store
from tokensieve.perf.harness import results_file, suite
from tokensieve.perf.output import report

H200 = results_file.load(Path(__file__).with_name("h200-v1.json"), "tokensieve.bench")


def test_the_summary_gives_each_time_its_gpu_and_commit_and_invents_none():
    text = headline.render(H200)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    device = next(i for i, row in enumerate(rows) if row and "vidcom2" in row[0])
    assert rows[device][2:] == ["**80.6 µs**", "not measured", "488.0 µs (6.1×)"]
    assert rows[device + 1][2:] == ["**1.5 ms**", "4.2 ms (2.9×)", "2.7 ms (1.8×)"]
    assert "NVIDIA H200; torch 2.11.0+cu130, Triton 3.6.0, commit 3e5e977" in text


def test_a_file_whose_goals_name_the_h100_gets_verdicts_on_an_h200():
    old = copy.deepcopy(H200)
    timed = next(each for each in old["algorithms"]["vidcom2"]["workloads"] if each["scale"] == 1)
    for goal in timed["goals"]:
        goal.update(device="H100", measured=None, verdict="not measured")
    rows = [[x.strip() for x in row.split("|")[1:-1]] for row in report.render(old).splitlines()]
    assert ["Hopper, eager", timed["name"], "≥ 10× eager original", "2.90×", "missed"] in rows
    assert ["Hopper, graph", timed["name"], "≥ 2× torch.compile", "6.05×", "met"] in rows


def test_a_bandwidth_that_we_beat_gives_no_floor():
    text = report.render(H200)
    assert "| floor" not in text
    assert text.count("is a fault of the measurement") == len(H200["algorithms"])

    sound = copy.deepcopy(H200)
    for result in sound["algorithms"].values():
        for workload in result["workloads"]:
            for floor in workload["timings"].get("floor", {}).values():
                floor["median_us"] /= 2
    assert report.render(sound).count("| floor") == 9
    assert "fault" not in report.render(sound)


def test_the_page_shows_what_was_measured_and_names_the_faulty_bandwidth_once():
    text = measured.render(H200)
    rows = [[x.strip() for x in row.split("|")[1:-1]] for row in text.splitlines()]
    ours, rivals = "91.9 µs (91.8 to 92.0)", ["1.8 ms (19.8×)", "3.7 ms (40.2×)"]
    target = "≥ 8× eager original: met"
    assert ["576→64, D=4096 bfloat16", "device time", ours, *rivals, target] in rows
    assert ["", "peak memory", "1.49 MB", "14.16 MB", "12.13 MB", ""] in rows
    assert text.count("is a fault of the measurement") == 1
    assert "not measured" not in text
    assert "Floor" not in text


def test_the_page_lists_each_target_once_with_a_verdict_or_as_missing():
    on_a_cpu = copy.deepcopy(H200)
    on_a_cpu["environment"]["gpu"] = None
    missing = measured.missing([H200, on_a_cpu])
    untimed = missing.partition("No GPU has timed")[2].partition("\n")[0]
    for name in suite.algorithms():
        assert (f"`{name}`" in untimed) == (name not in H200["algorithms"])

    workloads = [each for result in H200["algorithms"].values() for each in result["workloads"]]
    listed = (measured.render(H200) + measured.render(on_a_cpu) + missing).count("≥")
    assert listed == sum(len(each["goals"]) for each in workloads)


def test_every_shipped_config_is_still_a_candidate():
    for algorithm in suite.algorithms():
        importlib.import_module(f"tokensieve.kernels.{algorithm}")
    assert store.shipped()
    for place, variant, config, *_ in store.shipped():
        key = (Gpu(place.gpu, 132, 232_448), getattr(torch, place.dtype), *place.sizes)
        assert TUNABLES[place.kernel].config(key, variant) == config
