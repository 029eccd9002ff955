"""Copy a report's times and tuned configs to where the package and its docs read them."""

from collections.abc import Callable
from pathlib import Path

from tokensieve import _files
from tokensieve.autotune import store
from tokensieve.perf.gpu_report import ledger, units
from tokensieve.perf.gpu_report.units import CHECKS, Json, Unit
from tokensieve.perf.harness import results_file, suite
from tokensieve.perf.output import report, summary

BENCH = "tokensieve.bench"


def save(
    folder: Path, results: Path, tables: Path, tell: Callable[[str], None], drop_ratios: bool
) -> list[Path]:
    """Save the algorithms whose checks have all passed, and return the files that were written.

    Every other algorithm keeps its earlier results, and `tell` receives the reason why it was left
    out. So does one whose new times lack a published ratio, unless `drop_ratios` is set. This needs
    no GPU.
    """
    with results_file.opened(folder / "units.json", "tokensieve.units") as saved:
        name, done = f"{ledger.slug(saved['environment']['gpu'])}.json", ledger.done_in(saved)
    objections = {a: _objection(a, done) for a in sorted({unit.algorithm for unit in done})}
    passed = {algorithm for algorithm, objection in objections.items() if not objection}
    if not passed:
        reasons = "; ".join(filter(None, objections.values())) or "it has no unit"
        raise ValueError(f"no algorithm has passed all of its checks: {reasons}")

    contents = {  # Both are read before either is written.
        results / name: _times(folder / "bench.json", results / name, passed, tell, drop_ratios),
        tables / name: _table(folder / "table.json", tables / name, passed),
    }
    for algorithm in sorted(objections.keys() - passed):
        tell(f"{algorithm} is left out: {objections[algorithm]}")
    for path, content in contents.items():
        if content:
            path.parent.mkdir(exist_ok=True)
            _files.write(path, content)
    return [path for path, content in contents.items() if content]


def _objection(algorithm: str, done: dict[Unit, Json]) -> str | None:
    if algorithm not in suite.algorithms():
        return f"{algorithm!r} has no suite here"
    for unit in units.plan([algorithm], rehearsal=False, stages=CHECKS):
        status = done.get(unit, {}).get("outcome", {}).get("status")
        if status != "pass":
            return f"{unit} {'was skipped' if status == 'skip' else 'has not passed'}"
    wrong = (u for u, result in done.items() if u.algorithm == algorithm and result.get("wrong"))
    return next((f"{unit} gave a wrong result" for unit in wrong), None)


def _times(
    source: Path, target: Path, passed: set[str], tell: Callable[[str], None], drop_ratios: bool
) -> bytes | None:
    if not source.exists():
        return None
    with results_file.opened(source, BENCH) as new:
        report.render(new)  # This raises if the file is damaged.
        fresh = {name: each for name, each in new["algorithms"].items() if name in passed}
    kept = {}
    if target.exists():
        with results_file.opened(target, BENCH) as old:
            for name, result in old["algorithms"].items():
                kept[name] = {**result, "environment": results_file.environment_of(old, name)}
                lost = sorted(_ratios(result) - _ratios(fresh.get(name, result)))
                listed = "".join(f"\n  {ratio}" for ratio in lost)
                if lost and drop_ratios:
                    tell(f"{name} loses these published ratios:{listed}")
                elif lost:
                    del fresh[name]
                    tell(
                        f"{name} keeps its earlier times, as the report lacks these published "
                        f"ratios. Resume the report, or pass --drop-ratios.{listed}"
                    )
    algorithms = dict(sorted((kept | fresh).items()))
    return results_file.encode({**new, "algorithms": algorithms}) if fresh else None


def _ratios(result: Json) -> set[str]:
    """Name each ratio between a rival's time and ours that an algorithm's results give."""
    return {
        f"{each['name']}: {rival}, {mode}"
        for each in [*result["workloads"], *result.get("requests", ())]
        for rival in each["timings"].keys() - {suite.OURS, suite.FLOOR}
        for mode in ("eager", "graph")
        if suite.OURS in each["timings"] and summary.median(each, rival, mode)
    }


def _table(source: Path, target: Path, passed: set[str]) -> bytes | None:
    """Merge two tables. A new entry replaces an old one with the same kernel, dtype and sizes."""
    if not source.exists():
        return None
    with results_file.opened(source, store.FORMAT) as new:
        entries = [e for e in store.decode(new) if e.place.kernel.partition(".")[0] in passed]
        environment = new["environment"]
    if not entries:
        return None
    if target.exists():
        with results_file.opened(target, store.FORMAT) as old:
            entries = [*store.decode(old), *entries]
    latest = {entry.place._replace(triton="", source=""): entry for entry in entries}
    return store.encode((latest[place] for place in sorted(latest)), environment=environment)
