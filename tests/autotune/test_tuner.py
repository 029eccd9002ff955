import itertools
import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.autotune import toy
from tokensieve.autotune import store, tuner
from tokensieve.autotune._lookup import MOST_MOVES


def test_the_fastest_is_used_at_once_and_by_later_processes():
    kernel = toy.fresh()
    (entry,) = toy.tune(kernel, cost=lambda config: 10 - min(config["STAGES"], 2))
    assert (entry.variant, entry.default_us, entry.tuned_us) == ("STAGES up", 9, 8)
    assert kernel(toy.GPU, torch.half, 64) == toy.look_up() == entry.config
    assert (store.cached(), list(toy.tune(kernel, cost=pytest.fail))) == ([entry], [])


def test_a_config_that_is_wrong_or_cannot_run_is_never_chosen():
    def cost(config):
        return {32: 1, 64: 9 - min(config["STAGES"], 2)}[config["BLOCK"]]  # 128 raises.

    def check(config):
        assert config["BLOCK"] != 32

    told = []
    (entry,) = toy.tune(
        toy.fresh(), cost=cost, check=check, rejected=lambda name, _: told.append(name)
    )
    moves = ["BLOCK up", "BLOCK down", "STAGES up + BLOCK up", "STAGES up + BLOCK down"]
    assert (entry.variant, told) == ("STAGES up", [f"toy.kernel, {move}" for move in moves])


def test_another_threads_lookups_are_not_tuned():
    with ThreadPoolExecutor(1) as other:
        sites = tuner.sites(lambda: (toy.look_up(32), other.submit(toy.look_up, 64).result()))
    assert [site.key[2] for site in sites] == [32]


def test_a_wrong_default_is_reported_and_nothing_is_saved():
    kernel = toy.fresh()
    with pytest.raises(ZeroDivisionError):
        list(toy.tune(kernel, check=lambda _: 1 / 0))
    assert (store.cached(), kernel(toy.GPU, torch.half, 64)["BLOCK"]) == ([], 64)


def test_a_win_within_the_noise_or_not_repeated_does_not_count():
    lucky = itertools.chain([1], itertools.repeat(100))
    (entry,) = toy.tune(
        toy.fresh(), cost=lambda c: next(lucky) if c["BLOCK"] == 32 else 100.5 - c["STAGES"] / 2
    )
    assert entry.variant == "default"


@pytest.mark.parametrize("stop", [KeyboardInterrupt, TimeoutError])
def test_an_interrupted_run_keeps_what_it_finished(monkeypatch, stop):
    first, second = toy.fresh("toy.first"), toy.fresh("toy.second")

    def run():
        return [kernel(toy.GPU, torch.half, 64)["BLOCK"] for kernel in (first, second)]

    def measure():
        if run()[1] == 128 and stop is KeyboardInterrupt:
            raise stop
        if run()[1] == 128:
            monkeypatch.setattr(time, "monotonic", lambda: 1e20)
        return 1e4 / sum(min(block, 128) for block in run())

    with pytest.raises(stop):
        list(tuner.tune(run, run, measure, print, deadline=1e19))
    assert run() == [128, 64]
    resumed = tuner.tune(run, run, lambda: 1e4 / sum(run()), print)
    assert [entry.place.kernel for entry in resumed] == ["toy.second"]


def bowl(config):
    """Lowest three moves from the default."""
    return 10 + abs(math.log2(config["BLOCK"] / 256)) * 2 + abs(config["STAGES"] - 2)


def test_it_climbs_from_each_winner_and_checks_every_one():
    checked = []
    (entry,) = toy.tune(toy.fresh(), cost=bowl, check=checked.append)
    assert entry[1:] == ("BLOCK up + BLOCK up + STAGES up", checked[-1], 15, 10)
    assert [(c["BLOCK"], c["STAGES"]) for c in checked] == [(64, 1), (128, 1), (256, 1), (256, 2)]
    assert toy.look_up() == entry.config


@pytest.mark.parametrize(("knob", "most"), [("BLOCK", 1024), ("STAGES", 1 + MOST_MOVES)])
def test_a_climb_ends_at_the_kernels_range_or_the_last_move(knob, most):
    list(toy.tune(toy.fresh(), cost=lambda config: 1e4 / config[knob]))
    assert toy.look_up()[knob] == most


def test_a_gain_below_the_leaders_own_spread_ends_the_climb():
    times = {64: [100, 100], 128: [80, 90], 256: [75, 75], 32: [200]}
    (entry,) = toy.tune(toy.fresh(knobs=["BLOCK"]), cost=lambda c: times[c["BLOCK"]].pop())
    assert entry.variant == "BLOCK up"


def test_a_search_cut_short_after_every_trial_repeats_none(cache):
    whole, pieces = [], []
    (expected,) = toy.tune(toy.fresh("toy.whole"), cost=lambda c: whole.append(c) or bowl(c))
    options = {"cost": lambda c: pieces.append(c) or bowl(c), "deadline": 0}
    for _ in whole:
        with pytest.raises(TimeoutError):
            list(toy.tune(toy.fresh(), **options))
    (entry,) = toy.tune(toy.fresh(), **options)
    assert (entry[1:], pieces) == (expected[1:], whole)
    assert [path.suffix for path in cache.iterdir()] == [".json"] * 2


@pytest.mark.parametrize("upset", ["another workload", "damage", "clear"])
def test_times_that_may_not_compare_are_taken_again(cache, upset):
    with pytest.raises(TimeoutError):
        list(toy.tune(toy.fresh(), cost=lambda _: 1e-3, deadline=0))
    if upset == "damage":
        next(cache.iterdir()).write_text("{")
    if upset == "clear":
        store.clear("toy.*")
    (entry,) = toy.tune(toy.fresh(), cost=bowl, workload=upset * (upset == "another workload"))
    assert (entry.default_us, entry.tuned_us) == (15, 10)
