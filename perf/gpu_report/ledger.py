"""A report's folder: what is done so far, and the files made from that."""

import hashlib
import json
import re
import threading
from pathlib import Path
from typing import Any

import tokensieve
from tokensieve import _files
from tokensieve.autotune import store
from tokensieve.perf.gpu_report import units
from tokensieve.perf.gpu_report.units import CHECKS, Json, Unit
from tokensieve.perf.harness import bench, check, results_file, suite, tune
from tokensieve.perf.output import junit, report

REHEARSAL = "tokensieve.rehearsal"
"""The format of every file of a rehearsal, which nothing that reads results accepts."""


class Ledger:
    """Results resume only for the same GPU, versions and code: others get another folder."""

    def __init__(self, root: Path, environment: Json, rehearsal: bool) -> None:
        self._environment, self._rehearsal = environment, rehearsal
        name = "rehearsal" if rehearsal else _slug(environment["gpu"])
        self.folder = root / f"{name}-{_fingerprint(environment)}"
        self.cache = root / f"{name}-cache"
        """It outlives edits, since an entry knows the source of its own kernel."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = threading.Lock()
        self.done: dict[Unit, Json] = {}
        if (self.folder / "units.json").exists():
            self.done = _read(self.folder, self._envelope("units")["format"])[1]

    def record(self, unit: Unit, result: Json) -> None:
        with self._lock:
            self.done[unit] = result
            rows = [{"unit": unit, "result": result} for unit, result in self.done.items()]
            self._write("units.json", {**self._envelope("units"), "units": rows})
            if unit.stage != "compile":
                self._publish()

    def failures(self) -> dict[Unit, str]:
        """A compile that fails ahead of time is not one: the stage that needs it will say."""
        failed = {unit: result["error"] for unit, result in self.done.items() if "error" in result}
        return {unit: error for unit, error in failed.items() if unit.stage != "compile"}

    def _publish(self) -> None:
        title = "# A rehearsal: nothing here is measured" if self._rehearsal else "# GPU report"
        parts = [title, results_file.describe(self._environment)]
        if failures := self.failures():
            rows = [(str(unit), error.splitlines()[0]) for unit, error in failures.items()]
            parts += ["## Failures", report.table(["Unit", "Error"], rows)]
        if outcomes := self._outcomes():
            self._write("check.json", {**self._envelope("check"), **check.summary(outcomes)})
            _files.write(self.folder / "check.xml", junit.render(outcomes))
            parts += ["## Checks", report.outcomes(outcomes)]
        if entries := list(filter(tune.is_current, store.cached())):
            table = store.encode(entries, **self._envelope("autotune"))
            _files.write(self.folder / "table.json", table)
            parts += ["## Tuning", report.table(tune.HEADERS, list(map(tune.describe, entries)))]
        if algorithms := self._benchmarks():
            results = {**self._envelope("bench"), "algorithms": algorithms}
            self._write("bench.json", results)
            parts.append(report.render(results))
        _files.write(self.folder / "report.md", ("\n\n".join(parts) + "\n").encode())

    def _outcomes(self) -> list[check.Outcome]:
        outcomes = [
            check.Outcome(**result["outcome"])
            if "outcome" in result
            else check.Outcome(unit.algorithm, unit.name, "FAIL", result["error"])
            for unit, result in self.done.items()
            if unit.stage in CHECKS
        ]
        return sorted(outcomes, key=lambda outcome: outcome.algorithm)

    def _benchmarks(self) -> Json:
        """Every workload of an algorithm that has any timed, so that no goal goes unlisted."""
        timed = {
            (unit.algorithm, unit.name): result
            for unit, result in self.done.items()
            if unit.stage in ("bench", "sweep")
        }
        algorithms: Json = {}
        for algorithm in suite.algorithms():
            heading, workloads = None, []
            for workload in units.load(algorithm, self._rehearsal).with_sweep():
                result = timed.get((algorithm, workload.name), {})
                heading = result.get("heading", heading)
                workloads.append(
                    result.get("workload", {**bench.entry(workload, {}, ""), **result})
                )
            if heading:
                algorithms[algorithm] = {**heading, "workloads": workloads}
        return algorithms

    def _envelope(self, kind: str) -> Json:
        form = REHEARSAL if self._rehearsal else f"tokensieve.{kind}"
        return {"format": form, "version": 1, "environment": self._environment}

    def _write(self, name: str, content: Any) -> None:
        _files.write(self.folder / name, results_file.encode(content))


def save(folder: Path, results: Path, tables: Path) -> list[Path]:
    """Copy a report's times and tuned table to where the package and its docs read them.

    It needs no GPU. Each algorithm that the report touches must have passed all of its checks.
    """
    environment, done = _read(folder, "tokensieve.units")
    algorithms = sorted({unit.algorithm for unit in done})
    for unit in (u for stage in CHECKS for u in units.plan(stage, algorithms, rehearsal=False)):
        if "outcome" not in done.get(unit, {}):
            raise ValueError(f"nothing is saved until every check has passed, and {unit} has not")
    for unit, result in done.items():
        if result.get("wrong"):
            raise ValueError(f"nothing is saved while a result is wrong, as in {unit}")
    copies = []
    for source, target in (("bench.json", results), ("table.json", tables)):
        if (folder / source).exists():
            target.mkdir(exist_ok=True)
            copies.append(target / f"{_slug(environment['gpu'])}.json")
            _files.write(copies[-1], (folder / source).read_bytes())
    return copies


def _read(folder: Path, form: str) -> tuple[Json, dict[Unit, Json]]:
    saved = results_file.load(folder / "units.json", form)
    done = {Unit(*row["unit"]): row["result"] for row in saved["units"]}
    for result in done.values():
        if "error" in result and "wrong" not in result:  # Such files hold only the error's text.
            result["wrong"] = "ParityError" in result["error"]
    return saved["environment"], done


def _slug(gpu: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", gpu.lower()).strip("-")


def _fingerprint(environment: Json) -> str:
    digest = hashlib.sha256(json.dumps([environment[key] for key in ("torch", "triton")]).encode())
    package = Path(tokensieve.__file__).parent
    for folder in (
        package,
        *(package / name for name in ("autotune", "kernels", "perf", "reference")),
    ):
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:8]
