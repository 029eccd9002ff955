"""The tables of the quality page, which put all the groups of a run side by side.

`tokensieve quality --show` prints a whole table for each group. These condense them, so that a
reader can follow one setting across the groups.
"""

from collections.abc import Iterator

from tokensieve.evaluation.quality import summary, tables
from tokensieve.evaluation.quality.settings import UNPRUNED
from tokensieve.evaluation.quality.summary import Json, Row
from tokensieve.perf.output.report import table

# Each headline has the reader's input, its group, the option to give, and that option's row.
HEADLINES = [
    ("A screen on which a text is edited", "edited screen", "No option", "reuse"),
    ("A still camera", "still camera", "No option", "reuse"),
    ("A moving camera", "moving camera", "`merge=0.875`", "merge"),
    ("A scanned form", "forms", "`merge=0.875`", "merge"),
    ("A photo", "photos", "`merge=0.875`", "merge"),
]


def headlines(results: Json) -> str:
    """Return the README's table, with what a user would get by halving the input instead."""
    groups, lines = summary.by_group(results), []
    for label, group, option, setting in HEADLINES:
        rows = groups[group]
        halved = next(row for name, row in rows.items() if name.startswith("1/2 of the"))
        unpruned = f"{rows[UNPRUNED].seconds:.0f} s, {rows[UNPRUNED].score} right"
        lines.append([label, option, unpruned, f"**{_gain(rows[setting])}**", _gain(halved)])
    rival = "Half the frames or resolution"
    return table(["Input", "Option", "Unpruned", "With tokensieve", rival], lines)


def render(results: Json) -> str:
    gpu, groups = results["environment"]["gpu"], summary.by_group(results)
    parts = [f"## Results on {f'one {gpu}' if gpu else 'a CPU'}", tables.provenance(results)]
    for is_video, pairs in summary.grouped(results["pairs"], "is_video").items():
        own = {name: groups[name] for name in summary.grouped(pairs, "group")}
        parts += _section("videos" if is_video else "images", own, summary.rows(pairs))
    return "\n\n".join([*parts, "### Verdicts", tables.verdicts(groups)])


def _section(media: str, groups: dict[str, dict[str, Row]], whole: dict[str, Row]) -> Iterator[str]:
    names = [name.capitalize() for name in groups]
    asked = [len(rows[UNPRUNED].marks) for rows in groups.values()]
    counted = [f"{name}, of {count}" for name, count in zip(names, asked, strict=True)]
    yield f"### Right answers about {media}"
    yield table(
        ["Setting", *counted, f"All {sum(asked)}", "Against unpruned, in points", "Tokens", "KL"],
        [
            [name, *(_right(rows[name]) for rows in (*groups.values(), whole)), *_overall(row)]
            for name, row in whole.items()
        ],
    )
    yield f"### The first token on {media}"
    yield table(
        ["Setting", *names],
        [[name, *(_speed(rows[name]) for rows in groups.values())] for name in whole],
    )


def _gain(row: Row) -> str:
    assert row.speedup, f"{row.name} has no paired times"
    return f"{row.speedup.mean:.1f}×, {sum(row.marks)} right"


def _right(row: Row) -> str:
    return f"{sum(row.marks)}{' ▼' if row.is_clearly_worse else ''}"


def _overall(row: Row) -> list[str]:
    return [tables.difference(row), f"{row.mean('kept'):,.0f}", f"{row.mean('kl'):.3f}"]


def _speed(row: Row) -> str:
    if row.speedup:
        return "{:.2f}× ({:.2f} to {:.2f})".format(*row.speedup)
    return f"{1e3 * row.seconds:,.0f} ms" if row.seconds else "not measured"
