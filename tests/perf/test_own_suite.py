"""A suite in another package: its few fields, its rivals, and the errors that name it."""

import pytest
import torch
import triton
import triton.language as tl

from tokensieve.autotune import store
from tokensieve.cli import main
from tokensieve.perf import ParityError, Suite, Workload, require_equal, require_smallest
from tokensieve.perf.harness import bench, static
from tokensieve.perf.harness.meter import Rehearsal

HERE = f"{__name__}:SUITE"


@triton.autotune([triton.Config({"BLOCK": n}) for n in (128, 64)], ["n"])
@triton.jit
def square(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n)
    tl.store(out + at, values * values, at < n)


def op(x, backend="auto"):
    """It uses neither `tunable` nor the device guard."""
    out = torch.empty_like(x)
    square[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x))
    return out


def verify(x, backend):
    require_equal("squares", op(x, backend), x * x)


def workload(n):
    return Workload(f"{n} values", lambda d: (torch.arange(n, device=d) / 4,), 4 * n, 8 * n)


FIELDS = {"op": op, "reference": torch.square, "verify": verify}
SUITE = Suite(**FIELDS, workloads=[workload(100), workload(10**6)])
RACE = Suite(**FIELDS, workloads=[workload(100)], rivals={"variant": op, "broken": torch.dot})


@pytest.mark.interpreter
def test_four_fields_are_enough_to_check_any_kernel(capsys):
    assert main(["check", HERE]) == 0
    assert "1 passed, 0 failed, 1 skipped" in capsys.readouterr().out


@pytest.mark.interpreter
def test_an_autotuned_kernel_counts_as_one_launch(compiler):
    (launch,) = static.count_bytes(HERE)[0]["launches"]
    assert (launch["read"]["x"], launch["written"]["out"]) == (400, 400)
    compiled = compiler(static.compile_workloads, HERE, "sm_90")
    assert [[x["grid"] for x in each["launches"]] for each in compiled] == [[(1,)], [(7813,)]]


@pytest.mark.interpreter
def test_rivals_race_and_one_that_fails_costs_only_itself(device):
    (timed,) = bench.run(f"{__name__}:RACE", Rehearsal(), print)["workloads"]
    timings = timed["timings"]
    assert list(timings) == [
        "tokensieve",
        "variant",
        "broken",
        "reference",
        "torch.compile",
        "floor",
    ]
    assert set(timings["variant"]) == {"eager", "graph", "peak_bytes"}
    assert timings["broken"]["error"].startswith("TypeError")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "nowhere:SUITE"], "cannot load nowhere:SUITE: ModuleNotFoundError"),
        (["check", f"{__name__}:SWEET"], "has no attribute 'SWEET'"),
        (["tune", f"{__name__}:op"], "it must be a Suite, got function"),
        (["gpu-report", "a/b.py:SUITE"], "cannot load a/b.py:SUITE: ValueError"),
        (["tune", HERE, "--shape", "4"], "--shape needs a suite with `shaped`"),
        (["check", HERE, "--input", "a.pt"], "--input needs a suite with `given`"),
        (["vendor", HERE, "mine"], "unknown algorithm"),
    ],
)
def test_what_a_command_cannot_take_is_named(capsys, arguments, message):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"op": lambda x: x}, "`op` must take the keyword `backend`"),
        ({"workloads": []}, "at least one workload"),
        ({"workloads": [workload(1)] * 2}, "two workloads have the name '1 values'"),
        ({"rivals": {"floor": op}}, "cannot be called 'floor'"),
        ({"shaped": lambda shape, dtype: []}, "needs `dimensions`"),
    ],
)
def test_a_suite_that_cannot_work_is_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Suite(**{**FIELDS, "workloads": [workload(1)], **change})


def test_the_cache_lists_another_packages_kernels(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TOKENSIEVE_CACHE_DIR", str(tmp_path))
    place = store.Place("a GPU", "theirs.kernel", "float32", (8,), "3", "")
    store.save(store.Entry(place, "default", {}, 1, 1))
    assert main(["tune", "--show"]) == 0
    assert "of another package" in capsys.readouterr().out


def test_the_rule_for_selections_takes_infinite_scores():
    scores = torch.tensor([1, torch.inf, 2, torch.inf])
    require_smallest("picks", torch.tensor([0, 2]), scores, 2, rtol=0)
    with pytest.raises(ParityError, match="took a score of inf and left 2"):
        require_smallest("picks", torch.tensor([0, 1]), scores, 2, rtol=0)
