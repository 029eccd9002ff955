"""Keep a report's folder: record which units are done, and write the result files from them."""

import hashlib
import importlib
import json
import re
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokensieve import _files
from tokensieve.autotune import store
from tokensieve.perf.gpu_report import units
from tokensieve.perf.gpu_report.units import AHEAD, CHECKS, TIMED, Json, Unit
from tokensieve.perf.harness import bench, check, results_file, suite, tune
from tokensieve.perf.harness.suite import OURS, Workload
from tokensieve.perf.output import junit, report

REHEARSAL = "tokensieve.rehearsal"
"""The format of every file that a rehearsal writes. Nothing that reads results accepts it."""
PUBLISH_SECONDS = 30
"""Within a stage, the other files are rewritten from `units.json` at this interval."""


class Ledger:
    """The record of one report.

    A run resumes it only with the same GPU model, versions and code, but on any machine. Any other
    run gets another folder under `root`. `root` may also be the report's folder itself.
    """

    def __init__(
        self, root: Path, environment: Json, rehearsal: bool, algorithms: Sequence[str] = ()
    ) -> None:
        self._environment, self.rehearsal = environment, rehearsal
        name = "rehearsal" if rehearsal else slug(environment["gpu"])
        self._name = f"{name}-{_fingerprint(environment, algorithms)}"
        self.folder = root if (root / "units.json").exists() else root / self._name
        self.cache = root / f"{name}-cache"
        """The autotune cache is kept across edits, as each entry records its kernel's source."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = threading.RLock()
        self._published, self._changed = time.monotonic(), False
        self.done: dict[Unit, Json] = {}
        self.cut_short: dict[Unit, float] = {}
        """For each unit that the deadline interrupted, the seconds that it had run."""
        if (self.folder / "units.json").exists():
            self._resume()

    def _resume(self) -> None:
        path, form = self.folder / "units.json", self._envelope("units")["format"]
        if (name := results_file.load(path, form).get("report")) != self._name:
            raise ValueError(
                "it is a report on another GPU model, or on other code or versions "
                f"({name or 'an earlier release'}, and this is {self._name})"
            )
        if (table := self.folder / "table.json").exists():  # A copy comes without the cache.
            with results_file.opened(table, self._envelope("autotune")["format"]) as saved:
                known = {entry.place for entry in store.cached(self.cache)}
                for entry in store.decode(saved):
                    if entry.place not in known:
                        store.save(entry, self.cache)
        with results_file.opened(path, form) as saved:
            # This may be another machine, whose compilers' caches are empty.
            done = done_in(saved).items()
            self.done = {
                u: result for u, result in done if u.stage not in AHEAD or "error" in result
            }
            self.cut_short = {Unit(*u): float(s) for u, s in saved.get("cut_short", ())}
            self._write_reports()  # They are out of date if the last run was killed.

    def record(self, unit: Unit, result: Json) -> None:
        with self._lock:
            self.done[unit], self._changed = result, True
            self.cut_short.pop(unit, None)
            if unit.stage == "tune":  # It may have changed any of its algorithm's configs.
                self.done = {u: r for u, r in self.done.items() if u[:2] != ("retime", unit[1])}
                self._write_table()  # A copy of the folder must have the configs of its units.
            if time.monotonic() > self._published + PUBLISH_SECONDS:
                self.publish()
            elif unit.stage not in AHEAD:  # A later run repeats those anyway.
                self._write_units()

    def record_cut(self, unit: Unit, seconds: float) -> None:
        with self._lock:
            self.cut_short[unit] = max(round(seconds, 1), self.cut_short.get(unit, 0))
            self._write_units()

    def publish(self) -> None:
        """Bring every file up to date."""
        with self._lock:
            if self._changed:
                self._write_units()
                self._write_reports()
            self._published, self._changed = time.monotonic(), False

    def failures(self) -> dict[Unit, str]:
        """Return the error of each unit that failed.

        Failures to compile ahead of time are left out, as the stage that needs the code reports
        them.
        """
        failed = {unit: result["error"] for unit, result in self.done.items() if "error" in result}
        return {unit: error for unit, error in failed.items() if unit.stage not in AHEAD}

    def _write_units(self) -> None:
        rows = [{"unit": unit, "result": result} for unit, result in self.done.items()]
        content = {"report": self._name, "units": rows, "cut_short": list(self.cut_short.items())}
        self._write("units.json", {**self._envelope("units"), **content})

    def _write_reports(self) -> None:
        title = "# A rehearsal: nothing here is measured" if self.rehearsal else "# GPU report"
        parts = [title, results_file.describe(self._environment)]
        if failures := self.failures():
            rows = [(str(unit), error.partition("\n")[0]) for unit, error in failures.items()]
            parts += ["## Failures", report.table(["Unit", "Error"], rows)]
        if outcomes := self._outcomes():
            passed = not any(unit.stage in CHECKS for unit in failures)  # A skip is among them.
            summary = check.summary(outcomes) | {"passed": passed}
            self._write("check.json", {**self._envelope("check"), **summary})
            _files.write(self.folder / "check.xml", junit.render(outcomes, self._environment))
            parts += ["## Checks", report.outcomes(outcomes)]
        if entries := self._write_table():
            parts += ["## Tuning", report.table(tune.HEADERS, list(map(tune.describe, entries)))]
        names = sorted({unit.algorithm for unit in self.done})
        if algorithms := {name: timed for name in names if (timed := self._benchmark(name))}:
            results = {**self._envelope("bench"), "algorithms": algorithms}
            self._write("bench.json", results)
            parts.append(report.render(results))
        _files.write(self.folder / "report.md", ("\n\n".join(parts) + "\n").encode())

    def _write_table(self) -> list[store.Entry]:
        """Write and return the tuned configs that belong to the code as it is."""
        if entries := list(filter(tune.is_current, store.cached(self.cache))):
            table = store.encode(entries, **self._envelope("autotune"))
            _files.write(self.folder / "table.json", table)
        return entries

    def _outcomes(self) -> list[check.Outcome]:
        outcomes = [
            check.Outcome(**result["outcome"])
            if "outcome" in result
            else check.Outcome(unit.algorithm, unit.name, "FAIL", result["error"])
            for unit, result in self.done.items()
            if unit.stage in CHECKS
        ]
        return sorted(outcomes, key=lambda outcome: outcome.algorithm)

    def _benchmark(self, algorithm: str) -> Json | None:
        """Return an algorithm's results, or None if none of its workloads has been timed.

        Untimed workloads are listed too, so that every target appears in the report.
        """
        headings = {u: result["heading"] for u, result in self.done.items() if "heading" in result}
        own = [heading for unit, heading in headings.items() if unit.algorithm == algorithm]
        if not own:
            return None
        bandwidth = max(heading["copy_bandwidth"] for heading in headings.values())
        workloads = units.load(algorithm, self.rehearsal).with_sweep()
        entries = [self._entry(algorithm, workload, bandwidth) for workload in workloads]
        result = {**own[0], "copy_bandwidth": bandwidth, "workloads": entries}
        requests = [x for unit, x in self.done.items() if unit[:2] == ("requests", algorithm)]
        timed = [each["request"] for each in requests if "request" in each]
        return result | {"requests": timed} if timed else result

    def _entry(self, algorithm: str, workload: Workload, bandwidth: float) -> Json:
        """Merge a workload's times from all stages, with a later stage replacing an earlier one.

        Our own times are included only if our result has passed its parity check.
        """
        timings: Json = {}
        errors = {}
        for stage, names in TIMED.items():
            result = self.done.get(Unit(stage, algorithm, workload.name), {})
            if "error" in result and OURS in names:
                errors = {"error": result["error"]}
            elif "error" in result:
                lost = units.contenders(stage, units.load(algorithm, self.rehearsal), workload)
                timings |= {name: {"error": result["error"].partition("\n")[0]} for name in lost}
            for name, modes in result.get("timings", {}).items():
                timings[name] = timings.get(name, {}) | modes
        if errors or "peak_bytes" not in timings.get(OURS, {}):
            timings.pop(OURS, None)
        return bench.entry(workload, self._environment["gpu"], timings, bandwidth) | errors

    def _envelope(self, kind: str) -> Json:
        form = REHEARSAL if self.rehearsal else f"tokensieve.{kind}"
        return {"format": form, "version": 1, "environment": self._environment}

    def _write(self, name: str, content: Any) -> None:
        _files.write(self.folder / name, results_file.encode(content))


def done_in(saved: Json) -> dict[Unit, Json]:
    """Return each finished unit's result, from the parsed content of a `units.json`."""
    done = {Unit(*row["unit"]): dict(row["result"]) for row in saved["units"]}
    for result in done.values():
        if "error" in result and "wrong" not in result:  # Older files hold only the error's text.
            result["wrong"] = "ParityError" in result["error"]
    return done


def slug(gpu: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", gpu.lower()).strip("-")


def _fingerprint(environment: Json, algorithms: Sequence[str]) -> str:
    """Hash the versions, our source, and the source of each package whose suite is reported on."""
    digest = hashlib.sha256(json.dumps([environment[key] for key in ("torch", "triton")]).encode())
    ours = [f"tokensieve{part}" for part in ("", ".autotune", ".kernels", ".perf", ".reference")]
    theirs = {re.split("[.:]", name)[0] for name in algorithms if suite.is_external(name)}
    for package in map(importlib.import_module, [*ours, *sorted(theirs)]):
        folders = map(Path, getattr(package, "__path__", ()))
        files = sorted(file for folder in folders for file in folder.rglob("*.py"))
        for file in files or [Path(str(package.__file__))]:
            digest.update(file.read_bytes())
    return digest.hexdigest()[:8]
