"""The cache on disk: under many writers, and when it is damaged."""

import errno
import json
import tempfile
import warnings

import pytest

from tests.autotune import toy
from tests.helpers import assert_same, bunny, python
from tokensieve import vidcom2
from tokensieve.autotune import TUNABLES, store, tuner
from tokensieve.kernels import _plans

VERSION_1 = """{"format": "tokensieve.autotune", "version": 1, "entries": [{"gpu": "toy",
"kernel": "toy.kernel", "dtype": "float16", "sizes": [64], "triton": "3.6.0", "source": "0f",
"variant": "BLOCK up", "config": {"BLOCK": 128}, "default_us": 2, "tuned_us": 1.5}]}"""

CROWD = """
import multiprocessing, threading, warnings
import triton
from tests.autotune import toy
warnings.simplefilter("error")
context = multiprocessing.get_context("fork")
start = context.Barrier(10)

def work(number):
    start.wait()
    for size in (16, 32, 64, 128, 256):
        for name in (f"toy.own{number}", "toy.shared"):
            list(toy.tune(toy.fresh(name), size))

crowd = [context.Process(target=work, args=(n,)) for n in range(8)]
crowd += [threading.Thread(target=work, args=(n,)) for n in (8, 9)]
[each.start() for each in crowd], [each.join() for each in crowd]
"""

KILLED = """
import os, pathlib, signal
from tests.autotune import toy
list(toy.tune(toy.fresh(), 32))

def write_half(path, content):
    with open(path, "wb") as file:
        file.write(content[:40])
    os.kill(os.getpid(), signal.SIGKILL)

pathlib.Path.write_bytes = write_half
list(toy.tune(toy.fresh(), 64))
"""


@pytest.mark.long
def test_eight_processes_and_two_threads_lose_no_entry(cache):
    result = python("-c", CROWD)
    assert (result.returncode, result.stderr) == (0, "")
    for name in ["toy.shared", *(f"toy.own{number}" for number in range(10))]:
        assert [toy.look_up(2**n, name=name)["BLOCK"] for n in range(4, 9)] == [
            32,
            64,
            128,
            256,
            512,
        ]
    assert len(list(cache.iterdir())) == 55


def test_a_process_killed_while_writing_leaves_the_rest_whole(cache):
    assert python("-c", KILLED).returncode == -9
    with warnings.catch_warnings(action="error"):
        assert [toy.look_up(size)["BLOCK"] for size in (32, 64)] == [64, 64]
    assert len(list(cache.iterdir())) == 2
    (cache / "notes.json").write_text("the user's")
    assert (store.clear("other.*"), store.clear()) == (0, 1)
    assert [path.name for path in cache.iterdir()] == ["notes.json"]


def test_version_1_is_read(cache):
    cache.mkdir()
    (cache / "entry.json").write_text(VERSION_1)
    place = store.Place("toy", "toy.kernel", "float16", (64,), "3.6.0", "0f")
    assert store.cached() == [store.Entry(place, "BLOCK up", {"BLOCK": 128}, 2, 1.5)]
    assert json.loads(store.encode(store.cached())) == json.loads(VERSION_1)


def test_version_1_of_the_trials_is_found_and_read(cache):
    cache.mkdir()
    trials = '{"format": "tokensieve.trials", "version": 1, "times": {"BLOCK up": 1.5}}'
    (cache / "toy.kernel-749c6b7c6a729b32.trials").write_text(trials)
    place = store.Place("toy", "toy.kernel", "float16", (64,), "3.6.0", "0f")
    assert store.trials(place) == {"BLOCK up": 1.5}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:50],
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace('"sizes": [', '"sizes": [Infinity,'),
        lambda text: "\0\xff" * 9,
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace('"config"', '"settings"'),
        lambda text: text.replace('"num_warps": 4', '"num_warps": 3'),
    ],
)
def test_damaged_files_give_one_warning_and_the_defaults_until_tuned_again(cache, damage):
    for size in (32, 64):
        list(toy.tune(toy.fresh(), size))
    for path in cache.iterdir():
        path.write_text(damage(path.read_text()), "latin-1")
    with pytest.warns(UserWarning, match="Default configs stand in") as caught:
        assert [toy.look_up(size)["BLOCK"] for size in (32, 64, 32)] == [32, 64, 32]
    assert len(caught) == 1
    list(toy.tune(toy.fresh()))
    assert toy.look_up()["BLOCK"] == 128


def read_only(cache, monkeypatch):
    """Permissions would not stop root."""

    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tempfile, "mkdtemp", refuse)


def test_a_read_only_folder_gives_one_warning_and_is_still_read(cache, monkeypatch):
    list(toy.tune(toy.fresh(), 32))
    read_only(cache, monkeypatch)
    with pytest.warns(UserWarning, match="cannot write .* Read-only") as caught:
        [list(toy.tune(toy.fresh(), size)) for size in (64, 128)]
    assert len(caught) == 1
    assert [toy.look_up(size)["BLOCK"] for size in (32, 64)] == [64, 64]


@pytest.mark.filterwarnings("ignore:tokensieve. cannot")
@pytest.mark.parametrize("fault", ["corrupt", "read-only", "not a folder"])
def test_an_op_works_whatever_has_happened_to_the_cache(device, cache, monkeypatch, fault):
    tokens = bunny(2, 6, 16).to(device)
    sites = tuner.sites(lambda: vidcom2.select(tokens, 0.5, backend="triton"))
    for site in sites if fault != "not a folder" else ():
        store.save(store.Entry(site.tunable.place(site.key), "default", {}, 1, 1))
    if fault == "read-only":
        read_only(cache, monkeypatch)
        store.clear()
    for path in [cache] if fault == "not a folder" else cache.iterdir():
        path.write_text("{")
    for kernel in TUNABLES.values():
        monkeypatch.setattr(kernel, "_configs", {})
    _plans.forget()  # On a GPU, an earlier test's plan would launch with no lookup.
    assert_same(
        vidcom2.select(tokens, 0.5, backend="triton"), vidcom2.select(tokens.double().cpu(), 0.5)
    )
    assert store._warned == (fault != "read-only")
