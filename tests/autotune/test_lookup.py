import shutil
import time
import timeit
import warnings

import pytest
import torch
import triton

from tests.autotune import toy
from tests.autotune.toy import GPU
from tests.helpers import ROOT
from tokensieve.autotune import Gpu, Tunable, bucket, store, tunable
from tokensieve.autotune._lookup import source_digest

LARGE = Gpu("large", 132, 232_448)


def test_buckets():
    assert [bucket(n) for n in (0, 1, 2, 3, 128, 129)] == [1, 1, 2, 4, 128, 256]


def test_the_heuristic_runs_once_per_gpu_dtype_and_bucket():
    seen = []

    def heuristic(gpu, dtype, size):
        seen.append((gpu.name, dtype, size))
        return {"BLOCK": size}

    config = Tunable("toy.kernel", heuristic, (), {})
    assert {config(GPU, torch.half, n)["BLOCK"] for n in range(100, 201)} == {128, 256}
    config(LARGE, torch.half, 100)
    config(GPU, torch.float, 100)
    assert seen == [
        ("toy", torch.half, 128),
        ("toy", torch.half, 256),
        ("large", torch.half, 128),
        ("toy", torch.float, 128),
    ]


def test_a_launcher_cannot_change_a_config_and_an_override_ends():
    config = toy.fresh()
    with pytest.raises(TypeError):
        config(GPU, torch.half, 8)["BLOCK"] = 1
    with config.override(BLOCK=2):
        assert config(GPU, torch.half, 8) == {"BLOCK": 2, "STAGES": 1, "num_warps": 4}
    assert config(GPU, torch.half, 8)["BLOCK"] == 8


def test_candidates_stay_within_their_ranges():
    candidates = toy.fresh(knobs=["BLOCK num_warps", "STAGES"]).candidates((GPU, torch.half, 16))
    assert {variant: list(config.values()) for variant, config in candidates.items()} == {
        "default": [16, 1, 4],
        "BLOCK num_warps up": [32, 1, 8],
        "STAGES up": [16, 2, 4],
    }


def test_a_lookup_never_benchmarks_or_writes(monkeypatch, cache):
    with monkeypatch.context() as patches:
        for name in ("perf_counter", "monotonic"):
            patches.delattr(time, name)
        patches.delattr(torch.cuda, "Event")
        assert toy.look_up()["BLOCK"] == 64
    assert not cache.exists()


def test_a_warm_lookup_takes_under_5_microseconds_and_reads_nothing(monkeypatch):
    list(toy.tune(toy.fresh()))
    config = toy.fresh()
    assert config(GPU, torch.half, 50)["BLOCK"] == 128
    monkeypatch.delattr(store, "find")
    assert (
        min(timeit.repeat(lambda: config(GPU, torch.half, 60), number=200, repeat=50)) < 200 * 5e-6
    )


def test_an_entry_serves_only_its_own_key():
    list(toy.tune(toy.fresh()))
    assert toy.look_up()["BLOCK"] == 128
    others = {"gpu": LARGE}, {"dtype": torch.float}, {"name": "toy.other"}, {"size": 32}
    assert [toy.look_up(**other)["BLOCK"] for other in others] == [64, 64, 64, 32]


@pytest.mark.parametrize(
    ("value", "block"), [("1", 64), ("true", 64), *((off, 128) for off in ("0", "", "off", "No"))]
)
def test_the_switch_that_ignores_the_cache(monkeypatch, value, block):
    list(toy.tune(toy.fresh()))
    monkeypatch.setenv("TOKENSIEVE_IGNORE_CACHE", value)
    assert toy.look_up()["BLOCK"] == block


@pytest.mark.parametrize(
    "change", [(triton, "__version__", "9.0"), (Tunable, "source", lambda _: "new")]
)
def test_a_changed_triton_or_kernel_drops_its_entries_quietly(monkeypatch, change):
    list(toy.tune(toy.fresh()))
    with monkeypatch.context() as patches, warnings.catch_warnings(action="error"):
        patches.setattr(*change)
        assert toy.look_up()["BLOCK"] == 64
        list(toy.tune(toy.fresh(), cost=lambda config: max(config["BLOCK"], 32)))
        assert toy.look_up()["BLOCK"] == 32
    assert toy.look_up()["BLOCK"] == 128  # Two installs share the folder.


@pytest.mark.parametrize(
    ("kernel", "edited", "changes"),
    [
        *(("unmask/_predict", name, True) for name in ("unmask/_predict", "unmask/_noise")),
        ("unmask/_predict", "_primitives", True),
        ("unmask/_predict", "_rounds", False),
        ("unmask/_predict", "ref2va/_rows", False),
        ("cdpruner/_greedy", "_rounds", True),
    ],
)
def test_a_kernels_source_includes_what_it_imports(tmp_path, kernel, edited, changes):
    copy = shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    with (copy / f"{edited}.py").open("a") as file:
        file.write("#")
    before, after = (source_digest(x / f"{kernel}.py") for x in (ROOT / "kernels", copy))
    assert (before != after) == changes


@pytest.mark.parametrize(
    "statement",
    [
        "import tokensieve.kernels.toy.helper as h",
        "from tokensieve.kernels.toy import (\n    other,\n    helper,\n)",
        "from . import helper",
        "from ..toy.helper import f",
        "def f():\n    from .helper import g",
    ],
)
def test_any_form_of_import_counts(tmp_path, statement):
    digests = set()
    for version in ("1", "2"):
        folder = tmp_path / version / "kernels" / "toy"
        folder.mkdir(parents=True)
        (folder / "kernel.py").write_text(statement)
        (folder / "helper.py").write_text(version)
        digests.add(source_digest(folder / "kernel.py"))
    assert len(digests) == 2


def test_a_tunable_must_carry_its_algorithms_name():
    def heuristic(gpu, dtype):
        return {}

    heuristic.__module__ = "tokensieve.kernels.norms._rows"
    with pytest.raises(ValueError, match=r"must be named 'norms\.KERNEL'.* got 'rows'"):
        tunable("rows")(heuristic)


def ship(*choices):
    """A table from another Triton and another version of the kernel."""
    entries = [
        store.Entry(
            store.Place("toy", "toy.kernel", "float16", (size,), "0.1", "old"),
            variant, {"BLOCK": block, "STAGES": 1, "num_warps": 4}, 2.0, 1.0,
        )
        for size, variant, block in choices
    ]  # fmt: skip
    store.TABLES.mkdir()
    (store.TABLES / "toy.json").write_bytes(store.encode(entries))


def test_a_table_gives_the_nearest_entry_that_is_still_a_candidate():
    ship((32, "BLOCK up", 64), (256, "BLOCK down", 128), (64, "BLOCK down", 48))
    blocks = {size: toy.look_up(size)["BLOCK"] for size in (16, 32, 64, 128, 256, 8192)}
    assert blocks == {16: 32, 32: 64, 64: 128, 128: 64, 256: 128, 8192: 8192}
    assert toy.look_up(32, LARGE)["BLOCK"] == toy.look_up(32, knobs=["STAGES"])["BLOCK"] == 32


def test_a_table_lends_other_sizes_only_its_first_move():
    ship((64, "BLOCK up + BLOCK up", 256))
    assert [toy.look_up(size)["BLOCK"] for size in (64, 32)] == [256, 64]


@pytest.mark.parametrize(
    ("variant", "values"),
    [
        ("BLOCK up + BLOCK up", {"BLOCK": 128}),
        ("BLOCK up + num_warps up", {"BLOCK": 128, "num_warps": 8}),
        (" + ".join(["BLOCK down"] * 3), {"BLOCK": 8}),
        (" + ".join(["STAGES up"] * 7), {"STAGES": 8}),
        ("", {}),
    ],
)
def test_a_cached_config_must_follow_from_moves_that_the_kernel_allows(variant, values):
    key, default = (GPU, torch.half, 64), toy.look_up()
    store.save(store.Entry(toy.fresh().place(key), variant, {**default, **values}, 2, 1))
    with pytest.warns(UserWarning, match="not one of its candidates"):
        assert toy.look_up() == default


def test_the_users_cache_comes_before_a_table(monkeypatch):
    ship((64, "BLOCK down", 32))
    list(toy.tune(toy.fresh()))
    assert toy.look_up()["BLOCK"] == 128
    monkeypatch.setenv("TOKENSIEVE_IGNORE_CACHE", "1")
    assert toy.look_up()["BLOCK"] == 32
