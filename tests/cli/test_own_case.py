"""`check` and `bench` on a user's own tensors and shapes."""

import dataclasses
import json
import math
from collections import UserDict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.helpers import bunny, randn
from tokensieve import divprune
from tokensieve.cli import main
from tokensieve.perf.harness import profile, suite, timing
from tokensieve.perf.output import plot, report
from tokensieve.perf.suites import vidcom2

TOKENS = bunny(2, 6, 16).half().contiguous()


@pytest.fixture(autouse=True)
def quick(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "SECONDS", 0.001)
    monkeypatch.setattr(timing, "MAX_COPIES", 2)
    monkeypatch.setattr(timing, "cpu_bandwidth", lambda: 1e15)


def write(name, content):
    if name.endswith(".npy"):
        np.save(name, content)
    elif name.endswith(".safetensors"):
        save_file(content, name)
    else:
        torch.save(content, name)
    return name


def saved(*command):
    assert main([*command, "--json", "out.json"]) == 0
    with open("out.json", "rb") as file:
        return json.load(file)


def timed(*command):
    (result,) = saved("bench", *command)["algorithms"].values()
    return {each["name"]: list(each["timings"]) for each in result["workloads"]}


@pytest.mark.parametrize(
    ("name", "content", "options", "dtype", "q"),
    [
        ("a.pt", TOKENS.float().requires_grad_(), [], torch.float32, 0.75),
        ("a.pt", {"tokens": TOKENS, "q": 0.25}, [], TOKENS.dtype, 0.25),
        ("a.pt", {"tokens": TOKENS, "q": 0.25}, ["--set", "q=.5"], TOKENS.dtype, 0.5),
        ("a.safetensors", {"hidden_states": TOKENS}, [], TOKENS.dtype, 0.75),
        ("a.safetensors", {"tokens": TOKENS, "q": torch.tensor(0.5)}, [], TOKENS.dtype, 0.5),
        ("a.npy", TOKENS.double().numpy(), ["--dtype", "float32"], torch.float32, 0.75),
    ],
)
def test_each_format_reaches_the_op(monkeypatch, name, content, options, dtype, q):
    seen = []
    spy = dataclasses.replace(vidcom2.SUITE, verify=lambda *a, backend: seen.append(a) or backend)
    monkeypatch.setattr(vidcom2, "SUITE", spy)
    (case,) = saved("check", "vidcom2", "--input", write(name, content), *options)["cases"]
    assert (case["case"].startswith(name), case["detail"]) == (True, "triton")
    ((tokens, given),) = seen
    assert (tokens.dtype, given, tokens.tolist()) == (dtype, q, TOKENS.tolist())


def test_the_kernels_are_checked_on_it_and_can_fail(monkeypatch, capsys):
    file = write("photo.pt", {"tokens": TOKENS[0], "text": TOKENS[1]})
    command = ["check", "cdpruner", "--input", file, "--set", "keep=3", "--set", "negate=true"]
    (case,) = saved(*command)["cases"]
    assert case["case"].startswith("photo.pt, keep=3, negate=true: 6→3, D=16")
    assert case["detail"].startswith("3 picks, each within")
    monkeypatch.setattr("tokensieve.perf.suites.cdpruner.parity.SHORTFALL", -1)
    assert main(command) == 1


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.pt", TOKENS[0], [], "vidcom2 cannot take a.pt: tokens must have shape [T, P, D]"),
        ("a.pt", TOKENS[:0], [], "it is empty"),
        ("a.pt", TOKENS.long(), [], "got torch.int64"),
        ("a.npy", TOKENS.double().numpy(), [], "got torch.float64; --dtype converts it"),
        (
            "a.pt",
            {"x": TOKENS, "y": TOKENS},
            [],
            "needs tokens and takes tokens, q, keep, got x, y",
        ),
        ("a.pt", TOKENS, ["--set", "ratio=3"], "takes tokens, q, keep, got tokens, ratio"),
        ("a.pt", TOKENS, ["--set", "keep=1"], "keep must be from 2 to 12, got 1"),
        ("a.pt", TOKENS, ["--set", "keep=3", "--set", "q=.5"], "got both"),
        ("a.pt", TOKENS, ["--set", "q=.1", "--set", "q=.5"], "--set gives q two values"),
        ("a.pt", TOKENS, ["--set", "q=75"], "q must be a fraction"),
        ("a.pt", TOKENS, ["--set", "q"], "--set takes NAME=VALUE"),
        ("a.pt", torch.nn.Identity(), [], "loading torch.nn.modules.linear.Identity could run"),
        ("a.pt", TOKENS.numpy(), [], "numpy.ndarray could run code. Save one tensor"),
        ("a.pt", UserDict(tokens=TOKENS), [], "collections.UserDict could run code"),
        ("a.npy", np.array([{}]), [], "cannot read a.npy"),
        ("a.csv", TOKENS, [], "must end in .pt, .safetensors or .npy"),
        ("a.pt", TOKENS, ["--json", "./a.pt"], "--input and --json are the same file"),
        ("a.pt", TOKENS, ["--input", "b.pt", "--json", "a.pt"], "are the same file"),
        ("a.pt", TOKENS, ["--input", "b.safetensors"], "cannot read b.safetensors"),
    ],
)
@pytest.mark.parametrize("command", ["check", "bench"])
def test_a_bad_input_gets_its_cause(capsys, command, name, content, options, message):
    assert main([command, "vidcom2", "--input", write(name, content), *options]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--input", "a.pt"], "--input needs exactly one algorithm"),
        (["vidcom2", "--shape", "1x2x3", "--input", "a.pt"], "do not go together"),
        (["vidcom2", "--set", "q=0.5"], "--set needs --input"),
        (["vidcom2", "--shape", "1x2x3", "--static"], "--static times nothing"),
        (["vidcom2", "--shape", "1x2x3", "--without", "me"], "--without takes original, "),
        (["cdpruner", "--shape", "1x4x8x5"], "cannot take that shape: keep must be from 0 to 4"),
        (["vidcom2", "--workload", "huge"], "vidcom2: 8×64×576 float32"),
        (["--json", "a", "--trace", "a"], "--json and --trace are the same file"),
    ],
)
def test_options_that_cannot_work_are_refused(capsys, arguments, message):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("content", [b"", b"1, 2, 3", b"PK\x03\x04 and no more"])
@pytest.mark.parametrize("name", ["a.pt", "a.npy", "a.safetensors"])
def test_a_damaged_file_is_named_with_what_to_do(capsys, name, content):
    Path(name).write_bytes(content)
    assert main(["check", "evs", "--input", name]) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert f"cannot read {name}: " in message
    assert message.endswith("with torch.save")


def test_every_input_is_checked(capsys):
    files = ["--input", write("a.pt", TOKENS), "--input", write("b.pt", TOKENS[:1])]
    names = [case["case"] for case in saved("check", "evs", *files)["cases"]]
    assert names == ["a.pt: 2×6×16 float16", "b.pt: 1×6×16 float16"]
    write("a.pt", TOKENS[0])
    assert main(["check", "evs", *files]) == 2
    assert "cannot take a.pt" in capsys.readouterr().err


@pytest.mark.parametrize(("algorithm", "least"), [("evs", 7), ("vidcom2", 3)])
def test_a_video_method_takes_any_budget_as_keep(algorithm, least):
    definition, tokens = suite.load(algorithm), bunny(3, 7, 8)
    for keep in range(least, 22):
        (workload,) = definition.given(tokens, keep=keep)
        assert len(definition.op(*workload.make("cpu")).indices) == keep
    with pytest.raises(ValueError, match=f"keep must be from {least} to 21"):
        definition.given(tokens, keep=least - 1)


def test_dtype_also_narrows_a_float64_vector():
    file = write("a.pt", {"tokens": TOKENS[0].double(), "relevance": torch.rand(6).double()})
    assert saved("check", "cdpruner", "--input", file, "--dtype", "float16")["passed"]


def with_value(value, *shape):
    return randn(*shape).flatten().index_fill(0, torch.tensor(9), value).view(shape)


@pytest.mark.parametrize(
    ("algorithm", "content", "code", "cause"),
    [
        ("step_cache", with_value(math.nan, 5, 8), 2, "NaNs"),
        ("step_cache", with_value(math.inf, 5, 8), 0, "infinities"),
        ("step_cache", torch.zeros(5, 8), 0, "rows of zeros"),
        ("step_cache", randn(5, 8) * 1e-25, 0, "values that may underflow"),
        ("ref2va", with_value(math.nan, 2, 4, 5), 2, "NaNs"),
        ("ref2va", with_value(-math.inf, 1, 8, 1, 2, 2), 2, "infinities"),
        ("vidcom2", randn(3, 5, 8) * 1e25, 2, "values that may overflow"),
    ],
)
def test_the_kernels_are_not_blamed_for_values_with_no_right_answer(
    capsys, algorithm, content, code, cause
):
    assert main(["check", algorithm, "--input", write("a.pt", content)]) == code
    assert f"it holds {cause}" in capsys.readouterr().err


def test_a_nan_does_not_excuse_a_wrong_kernel(monkeypatch):
    command = ["check", "divprune", "--input", write("a.pt", with_value(math.nan, 9, 8))]
    assert main(command) == 0
    right = divprune.select
    monkeypatch.setattr(
        divprune, "select", lambda *a, backend: right(*a, backend=backend) + (backend == "triton")
    )
    assert main(command) == 1


@pytest.mark.interpreter
def test_bench_times_only_what_is_asked_for():
    everyone, alone = ["tokensieve", "eager original", "floor"], ["tokensieve", "floor"]
    assert timed("vidcom2", "--shape", "2x5x8", "--dtype", "float16") == {"2×5×8 float16": everyone}
    file = write("a.pt", TOKENS.float())
    assert timed("vidcom2", "--input", file, "--without", "rivals") == {
        "a.pt: 2×6×16 float32": alone
    }
    assert timed("vidcom2", "--workload", "8X64x576 float32") == {"8×64×576 float32": everyone}
    assert list(timed("ref2va", "--shape", "1x2x2", "--workload", "pix")) == [
        "pixels 1×32×32 uint8"
    ]


def test_the_plot_joins_a_users_sizes_for_each_kind_of_workload():
    shapes = "--shape", "1x1x4x9", "--shape", "1x1x2x9"
    results = saved("bench", "unmask", *shapes, "--without", "rivals", "--plot", "a.svg")
    assert [[each["name"] for each in panel] for panel in plot.panels(results).values()] == [
        [f"1×1×{frames}×9 bfloat16, {kind}" for frames in (2, 4)] for kind in ("greedy", "sampled")
    ]
    assert "tokensieve, eager" in Path("a.svg").read_text("utf-8")


@pytest.mark.parametrize("algorithm", suite.algorithms())
def test_every_suite_takes_a_shape(algorithm):
    shape = "x".join(map(str, suite.load(algorithm).small_shape))
    assert all(timed(algorithm, "--shape", shape, "--without", "rivals").values())


def test_a_profile_lists_each_kernel_and_writes_a_trace(tmp_path, capsys):
    results = saved("bench", "ref2va", "--shape", "1x2x2", "--workload", "pix", "--trace", "t.json")
    (workload,) = results["algorithms"]["ref2va"]["workloads"]
    (kernel,) = workload["profile"]["kernels"]
    assert (kernel["launches"], kernel["tensor_bytes"]) == (1, workload["floor_bytes"])
    for time in (kernel["device_us"], workload["profile"]["host_us"]):
        assert (time is not None) == torch.cuda.is_available()
    assert f"`{kernel['kernel']}`" in capsys.readouterr().out
    events = json.loads((tmp_path / "t.json").read_bytes())["traceEvents"]
    assert any(event["name"] == workload["name"] and event["ph"] == "X" for event in events)


def test_a_kernels_time_and_share_come_from_the_devices_events():
    events = [
        *({"cat": "kernel", "name": "twice", "dur": us} for us in (1, 3, 1, 3)),
        {"cat": "kernel", "name": "a reset", "dur": 50},
        {"cat": "cuda_runtime", "name": "twice", "dur": 50},
        {"name": "process_name"},
    ]
    kernels = profile.kernels([("twice", 10**6), ("twice", 3 * 10**6)], events)
    table = report._profiles([{"name": "w", "profile": {"host_us": 9, "kernels": kernels}}], 4e12)
    assert [[x.strip() for x in row.split("|")[2:-1]] for row in table.splitlines()[2:]] == [
        ["`twice`", "2", "4.0 µs", "4.00 MB", "25%"],
        ["the host", "", "9.0 µs", "", ""],
    ]
