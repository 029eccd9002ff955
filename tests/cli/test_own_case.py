"""`check` and `bench` on a user's own tensors and shapes."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.helpers import bunny
from tokensieve.cli import main
from tokensieve.perf.harness import profile, suite, timing
from tokensieve.perf.output import report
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
        ("a.pt", {"x": TOKENS, "y": TOKENS}, [], "needs tokens and takes tokens, q, got x, y"),
        ("a.pt", TOKENS, ["--set", "keep=3"], "takes tokens, q, got tokens, keep"),
        ("a.pt", TOKENS, ["--set", "q=75"], "q must be a fraction"),
        ("a.pt", TOKENS, ["--set", "q"], "--set takes NAME=VALUE"),
        ("a.pt", torch.nn.Identity(), [], "a.pt: it is damaged, or holds more than tensors"),
        ("a.npy", np.array([{}]), [], "cannot read a.npy"),
        ("a.csv", TOKENS, [], "must end in .pt, .safetensors or .npy"),
        ("a.pt", TOKENS, ["--json", "./a.pt"], "--input and --json are the same file"),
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
        (["vidcom2", "--shape", "1x2x3", "--plot", "a.png"], "--plot draws the sweep"),
        (["cdpruner", "--shape", "1x4x8x5"], "cannot take that shape: keep must be from 0 to 4"),
        (["vidcom2", "--workload", "huge"], "vidcom2: 8×64×576 float32"),
        (["--json", "a", "--trace", "a"], "--json and --trace are the same file"),
    ],
)
def test_options_that_cannot_work_are_refused(capsys, arguments, message):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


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
