"""Choose each kernel's config by timing the whole op that launches it."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tokensieve.autotune import store
from tokensieve.autotune._lookup import DEFAULT, TRACES, Config, Key, Tunable

LEAST_GAIN = 0.01
"""The least noise that a time is taken to have, as a share of it."""

_TIMING = threading.Lock()  # A pinned config is seen by all threads, so they take turns.


class Site(NamedTuple):
    """One lookup that an op makes."""

    tunable: Tunable
    key: Key

    def candidates(self, around: str = DEFAULT) -> dict[str, Config]:
        return self.tunable.candidates(self.key, around)


def sites(run: Callable[[], object]) -> list[Site]:
    """Call `run`, and list its lookups. Those of other threads are left out."""
    trace: dict[tuple[Tunable, Key], None] = {}
    TRACES[threading.get_ident()] = trace
    try:
        run()
    finally:
        del TRACES[threading.get_ident()]
    return [Site(*lookup) for lookup in trace]


def tune(
    run: Callable[[], object],
    verify: Callable[[], object],
    measure: Callable[[], float],
    rejected: Callable[[str, Exception], object],
    deadline: float = math.inf,
    workload: str = "",
) -> Iterator[store.Entry]:
    """Tune each lookup of `run` that has a choice and no entry yet, saving each as it is done.

    Every time is saved too, so a search that is cut short goes on where it stopped.

    Args:
        run: Calls the op once.
        verify: Raises if the op's result is wrong. A config that makes it raise is never chosen.
        measure: The op's time in microseconds.
        rejected: Told the name and the error of each candidate that raises.
        deadline: On `time.monotonic`. Past it, TimeoutError is raised after the next trial.
        workload: Names what `run` does, since the times of two workloads do not compare.
    """

    def time_of(site: Site, variant: str, check: bool) -> float:
        place = site.tunable.place(site.key)
        name = f"{workload}: {variant}{', checked' * check}"
        if name in (times := store.trials(place)):
            return times[name]
        with site.tunable.pinned(site.key, site.candidates(variant)[variant]):
            try:
                if check:
                    verify()
                times[name] = measure()
            except Exception as error:
                if variant == DEFAULT:
                    raise
                rejected(f"{site.tunable.name}, {variant}", error)
                return math.inf
        store.save_trials(place, times)
        if time.monotonic() > deadline:
            raise TimeoutError(f"the time ran out while tuning {site.tunable.name}")
        return times[name]

    for site in sites(run):
        place = site.tunable.place(site.key)
        entry = store.find(place)
        if len(site.candidates()) > 1 and not (entry and site.tunable.allows(site.key, entry)):
            with _TIMING:
                variant, default_us, tuned_us = _climb(site, time_of)
            config = site.candidates(variant)[variant]
            entry = store.Entry(place, variant, dict(config), default_us, tuned_us)
            store.save(entry)
            site.tunable.remember(site.key, config)
            yield entry


def _climb(site: Site, time_of: Callable[[Site, str, bool], float]) -> tuple[str, float, float]:
    """Move to the fastest neighbour that is right, for as long as it twice gains more than noise.

    The noise is the gap between the leader's own two times. Returns the last leader, with the
    default's time and its own.
    """
    leader, seen = DEFAULT, [site.candidates()[DEFAULT]]
    low, high = sorted(time_of(site, DEFAULT, check) for check in (False, True))
    default_us = low
    while True:
        times = {}
        for variant, config in site.candidates(leader).items():
            if config not in seen:
                seen.append(config)
                times[variant] = time_of(site, variant, False)
        bar = low - max(high - low, LEAST_GAIN * low)
        for variant in sorted(times, key=times.__getitem__):
            if times[variant] < bar and (again := time_of(site, variant, True)) < bar:
                leader, (low, high) = variant, sorted((times[variant], again))
                break
        else:
            return leader, default_us, low
