"""Markdown from the results of `tokensieve quality`: the tables, and then the verdicts."""

import statistics
from collections.abc import Iterator

from tokensieve.evaluation.quality import summary, version1
from tokensieve.evaluation.quality.settings import UNPRUNED
from tokensieve.evaluation.quality.summary import Json, Row, escaped
from tokensieve.perf.harness import results_file
from tokensieve.perf.output.report import table

HEADERS = ["Setting", "Right", "Against unpruned, in points", "First token", "Tokens", "KL", "Same"]


def render(results: Json) -> str:
    if results["version"] == 1:
        return version1.render(results)
    groups = summary.by_group(results)
    chosen = ", with chosen settings" if results["run"].get("settings") else ""
    title = f"## On {results['environment']['gpu'] or 'a CPU'}{chosen}"
    parts = [title, provenance(results)]
    for group, rows in groups.items():
        cells = [_cells(row, rows[UNPRUNED]) for row in rows.values()]
        parts += [
            f"### {escaped(group.capitalize() if group.islower() else group)}",
            table(HEADERS, cells),
        ]
    known = [pair for pair in results["pairs"] if pair["right_answers"]]
    if kinds := summary.grouped(known, "kind"):
        parts += ["### Right answers by kind of question", _by_kind(kinds)]
    if groups:
        parts += ["### Verdict", verdicts(groups)]
    return "\n\n".join(parts)


def verdicts(groups: dict[str, dict[str, Row]]) -> str:
    return "\n".join(f"- **{escaped(x)}:** {summary.verdict(rows)}" for x, rows in groups.items())


def difference(row: Row) -> str:
    """Return a row's share of right answers less the unpruned model's, with its interval."""
    if not row.marks or row.name == UNPRUNED:
        return ""
    return "{:+.0f} ({:+.0f} to {:+.0f})".format(*(100 * x for x in (row.mean_gain, *row.gain)))


def provenance(results: Json) -> str:
    return " ".join(_provenance(results))


def _provenance(results: Json) -> Iterator[str]:
    run, pairs, times = results["run"], results["pairs"], results["times"]
    yield f"The model is `{results['model']}` in {run['dtype']},"
    yield f"on transformers {results['transformers']}."
    if any(pair["is_video"] for pair in pairs):
        yield f"Videos have up to {run['frames']} frames."
    rows = {variant["method"] for pair in pairs for variant in pair["variants"]}
    if any(name.startswith("reuse") for name in rows):
        # A file that names no tolerance is from a release in which no change spread.
        tolerance = run.get("reuse_tolerance", "inf")
        yield f"Patch reuse has a threshold of {run['reuse']:g} and a tolerance of {tolerance}."
    if any(name.startswith("merge") for name in rows):
        yield f"Patch merging has a share of {run['merge']:g}."
    if any(name.startswith("PixelPrune") for name in rows):
        yield f"PixelPrune has a threshold of {run['threshold']:g}."
    for verb, records in (("answered", pairs), ("timed", times)):
        places = dict.fromkeys(results_file.describe(record["environment"]) for record in records)
        yield f"Questions {verb}: {len(records)}" + "".join(f" ({x})" for x in places) + "."
    if rounds := sorted({record["rounds"] for record in times if "rounds" in record}):
        yield f"Rounds of timing on each: {' or '.join(map(str, rounds))}."


def _cells(row: Row, unpruned: Row) -> list[str]:
    time = ""
    if row.seconds and unpruned.seconds:
        ratio = f"{unpruned.seconds / row.seconds:.1f}×"
        if row.speedup:
            ratio = "{:.2f}×, {:.2f} to {:.2f}".format(*row.speedup)
        time = f"{1e3 * row.seconds:,.0f} ms ({ratio})"
    same = statistics.fmean(
        ours["answer"] == theirs["answer"]
        for ours, theirs in zip(row.variants, row.unpruned, strict=True)
    )
    return [
        escaped(row.name),
        row.score if row.marks else "not known",
        difference(row) + (", worse" if row.is_clearly_worse else ""),
        time or "not measured",
        f"{row.mean('kept'):,.0f}",
        f"{row.mean('kl'):.3f}",
        f"{same:.0%}",
    ]


def _by_kind(kinds: dict[str, list[Json]]) -> str:
    columns = [summary.rows(pairs) for pairs in kinds.values()]
    names = dict.fromkeys(name for rows in columns for name in rows)
    cells = [[escaped(x), *(rows[x].score if x in rows else "" for rows in columns)] for x in names]
    return table(["Setting", *map(escaped, kinds)], cells)
