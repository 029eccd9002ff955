"""`tokensieve tune` on real kernels in the interpreter, with times that the tests decide."""

import pytest
import torch
import triton

from tokensieve.autotune import TUNABLES, store
from tokensieve.cli import main
from tokensieve.kernels import _device
from tokensieve.kernels.ref2va import _pixels
from tokensieve.perf.harness.meter import Rehearsal

SHAPE = ["tune", "ref2va", "--shape", "1x2x2", "--dtype", "float32"]


class BiggerIsFaster(Rehearsal):
    """It goes by the pixel kernel's block, up to 2,048, and then by its warps, up to 8."""

    def graph(self, call, inputs, reset, seconds=None):
        config = pixels_config()
        return {"median_us": 1e6 / min(config["BLOCK"], 2048) / min(config["num_warps"], 8)}


def pixels_config():
    return _pixels.pixels_config(_device.INTERPRETER, torch.uint8, 32 * 32 * 3)


@pytest.fixture(autouse=True)
def new_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENSIEVE_CACHE_DIR", str(tmp_path))
    for kernel in TUNABLES.values():
        monkeypatch.setattr(kernel, "_configs", {})


@pytest.fixture
def gpu(device, monkeypatch):
    monkeypatch.setattr("tokensieve.cli.tune._meter", BiggerIsFaster)


@pytest.mark.interpreter
def test_tune_show_and_clear(gpu, capsys, monkeypatch):
    assert main(SHAPE) == 0
    output = capsys.readouterr()
    assert "[2/3] ref2va: pixels 1×32×32" in output.err
    assert "BLOCK num_warps up" in output.out
    assert pixels_config() == {"BLOCK": 2048, "num_warps": 8}
    assert (main(SHAPE), capsys.readouterr().out) == (0, "Nothing new was tuned.\n")

    assert (main(["tune", "--show"]), capsys.readouterr().out.count("current")) == (0, 3)
    monkeypatch.setattr(triton, "__version__", "9.0")
    assert (main(["tune", "--show"]), capsys.readouterr().out.count("outdated")) == (0, 3)
    assert main(["tune", "unmask", "--clear"]) == main(["tune", "--clear"]) == 0
    assert [line[:9] for line in capsys.readouterr().out.splitlines()] == ["Removed 0", "Removed 3"]


@pytest.mark.interpreter
@pytest.mark.filterwarnings("ignore:tokensieve")
@pytest.mark.parametrize("state", ["current", "rejected", "renamed", "ignored", "for another GPU"])
def test_show_calls_current_only_what_a_lookup_gives(device, capsys, monkeypatch, state):
    place = _pixels.pixels_config.place((_device.INTERPRETER, torch.uint8, 4096))
    place = place._replace(gpu="other") if state == "for another GPU" else place
    config = {"BLOCK": 3 if state == "rejected" else 2048, "num_warps": 4}
    store.save(store.Entry(place, "BLOCK up", config, 2, 1))
    if state == "renamed":
        next(store.folder().iterdir()).rename(store.folder() / "mine.json")
    monkeypatch.setenv("TOKENSIEVE_IGNORE_CACHE", "1" if state == "ignored" else "off")
    assert main(["tune", "--show"]) == 0
    shown = capsys.readouterr().out.split("|")[-2].strip()
    assert (shown, pixels_config() == config) == (
        state.replace("renamed", "rejected"),
        state == "current",
    )


@pytest.mark.interpreter
def test_a_config_that_gives_wrong_results_is_never_chosen(gpu, monkeypatch, capsys):
    right = _pixels.write_planes

    def faulty(*arguments):
        return right(*arguments) + (1e-6 if pixels_config()["num_warps"] == 8 else 0)

    monkeypatch.setattr("tokensieve.kernels.ref2va.write_planes", faulty)
    assert main(SHAPE) == 1
    assert "FAILED: ref2va.pixels, BLOCK num_warps up: ParityError" in capsys.readouterr().err
    assert pixels_config() == {"BLOCK": 2048, "num_warps": 4}


@pytest.mark.interpreter
@pytest.mark.parametrize(("refused", "code"), [((2048, 4), 1), ((4096, 8), 0)])
def test_a_config_that_cannot_launch_is_a_fault_only_near_the_default(
    gpu, monkeypatch, refused, code
):
    graph = BiggerIsFaster.graph

    def picky(*arguments):
        if tuple(pixels_config().values()) == refused:
            raise triton.CompilationError(None, None, "no such tile")
        return graph(*arguments)

    monkeypatch.setattr(BiggerIsFaster, "graph", picky)
    assert (main(SHAPE), pixels_config()) == (code, {"BLOCK": 2048, "num_warps": 8})


@pytest.mark.interpreter
def test_a_spent_budget_is_no_failure_and_a_failed_workload_spares_the_rest(
    gpu, capsys, monkeypatch
):
    assert main([*SHAPE, "--minutes", "1e-9"]) == 0
    assert ("The time is up" in capsys.readouterr().err, store.cached()) == (True, [])
    assert main([*SHAPE[:3], "1x2x3"]) == 1  # The patch does not divide it.
    assert "FAILED: ValueError: the patch" in capsys.readouterr().err
    assert len(store.cached()) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        pytest.param([], "PyTorch finds no GPU", marks=pytest.mark.interpreter),
        (["--shape", "1x2x3"], "needs exactly one algorithm"),
        (["vidcom2", "--shape", "8x64"], "is FRAMESxTOKENSxCHANNELS, got '8x64'"),
        (["vidcom2", "--shape", "8x0x64"], "got '8x0x64'"),
        (["--dtype", "float16"], "--dtype needs --shape"),
    ],
)
def test_bad_arguments_get_one_line(capsys, arguments, message):
    assert main(["tune", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_cache_that_cannot_be_written_is_refused_before_the_work(gpu, capsys):
    store.folder().write_text("a file")
    assert main(SHAPE) == 2
    assert "set TOKENSIEVE_CACHE_DIR" in capsys.readouterr().err
