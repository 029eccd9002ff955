"""From the answers and times in a results file to a row for each setting, and to a verdict."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tokensieve._console import one_line
from tokensieve.evaluation.quality.settings import NO_PICTURE, UNPRUNED

Json = dict[str, Any]

Z = statistics.NormalDist().inv_cdf(0.975)  # All intervals are at 95%.
MARGIN = 0.1  # A loss of this share of the answers is one that a verdict should rule out.
# With fewer questions, even a setting that never differs from the unpruned model has an interval
# wider than the margin.
FEWEST_QUESTIONS = math.ceil(Z * math.sqrt(2) / MARGIN) - 2


@dataclass(frozen=True)
class Row:
    """One setting's results on some questions."""

    name: str
    variants: list[Json]
    """Its record of each question."""
    unpruned: list[Json]
    """The unpruned model's records of the same questions."""
    seconds: float | None
    """The median time to the first token, if it was timed."""

    @property
    def marks(self) -> list[bool]:
        """Whether it was right, for each question whose answer is known."""
        return _marks(self.variants)

    @property
    def score(self) -> str:
        return f"{sum(self.marks)} of {len(self.marks)}"

    @property
    def gain(self) -> tuple[float, float]:
        """The interval for its share of right answers less the unpruned model's."""
        return paired_interval(self.marks, _marks(self.unpruned))

    @property
    def is_clearly_worse(self) -> bool:
        return self.gain[1] < 0

    def mean(self, key: str) -> float:
        return statistics.fmean(variant[key] for variant in self.variants)


def interval(marks: Sequence[bool]) -> tuple[float, float]:
    """Return Wilson's interval for the share of `marks` that are true."""
    count, right = len(marks), sum(marks)
    middle = (right + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(right * (count - right) / count + Z**2 / 4) / (count + Z**2)
    return max(middle - half, 0), min(middle + half, 1)


def paired_interval(marks: Sequence[bool], others: Sequence[bool]) -> tuple[float, float]:
    """Return Bonett and Price's interval for the difference of two shares on the same questions.

    It adds one question won and one lost, so it does not shrink to a point when the two agree.
    """
    pairs, count = list(zip(marks, others, strict=True)), len(marks) + 2
    won, lost = ((pairs.count(pair) + 1) / count for pair in ((True, False), (False, True)))
    half = Z * math.sqrt((won + lost - (won - lost) ** 2) / count)
    return max(won - lost - half, -1), min(won - lost + half, 1)


def by_group(results: Json) -> dict[str, dict[str, Row]]:
    """Return each group's rows by name."""
    timed = grouped(results["times"], "group")
    return {
        group: rows(pairs, timed.get(group, []))
        for group, pairs in grouped(results["pairs"], "group").items()
    }


def grouped(records: Iterable[Json], key: str) -> dict[str, list[Json]]:
    groups = defaultdict(list)
    for record in records:
        if record[key] is not None:
            groups[record[key]].append(record)
    return dict(groups)


def rows(pairs: Sequence[Json], times: Sequence[Json] = ()) -> dict[str, Row]:
    """Return a row for each setting that answered all of these questions."""
    answered, timed = _by_setting(pairs), _by_setting(times)
    seconds = {name: statistics.median(x["seconds"] for x in timed[name]) for name in timed}
    return {
        name: Row(name, variants, answered[UNPRUNED], seconds.get(name))
        for name, variants in answered.items()
    }


def escaped(label: str) -> str:
    """Return Markdown that shows a user's label as it was written."""
    return re.sub(r"[\\`*\[\]<&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(label))


def verdict(rows: dict[str, Row]) -> str:
    """Name the fastest setting that is not clearly worse, and say how sure that is."""
    unpruned, count = rows[UNPRUNED], len(rows[UNPRUNED].marks)
    if count < FEWEST_QUESTIONS:
        return (
            "There are too few questions to tell. A verdict needs at least "
            f"{FEWEST_QUESTIONS} with a known answer, and there are {count}."
        )
    if not rows[NO_PICTURE].is_clearly_worse:
        return (
            f"These questions cannot tell. The unpruned model answers {unpruned.score} rightly, "
            f"which is not clearly more than the {sum(rows[NO_PICTURE].marks)} with no picture."
        )
    if (plain := unpruned.seconds) is None:
        return "No setting has been timed yet."
    return " ".join(_recommendation(rows, plain))


def _recommendation(rows: dict[str, Row], plain: float) -> Iterator[str]:
    # Two runs of the same work differ by a few percent, which must not pass for a gain.
    speedups = {name: plain / row.seconds for name, row in rows.items() if row.seconds}
    faster = sorted((x for x in speedups if speedups[x] >= 1.05), key=lambda x: -speedups[x])
    good = [rows[name] for name in faster if not rows[name].is_clearly_worse]
    if not good:
        yield "Stay with the unpruned model: every setting that is 5% faster is clearly worse."
        return
    best = good[0]
    yield (
        f"The fastest setting that is not clearly worse than the unpruned model is "
        f"**{escaped(best.name)}**. Its first token comes {speedups[best.name]:.1f}× as soon, and "
        f"it answers {best.score} rightly, against {sum(rows[UNPRUNED].marks)}."
    )
    if best.gain[0] < -MARGIN:
        yield (
            f"It may still lose up to {-100 * best.gain[0]:.0f} answers in 100: there are too few "
            "questions to tell."
        )
        if safe := next((row for row in good if row.gain[0] >= -MARGIN), None):
            yield (
                f"The fastest that clearly loses fewer than {100 * MARGIN:.0f} is "
                f"**{escaped(safe.name)}**, at {speedups[safe.name]:.1f}×."
            )


def _by_setting(records: Sequence[Json]) -> dict[str, list[Json]]:
    """Gather the variants of the settings that all the records have."""
    found = defaultdict(list)
    for variant in (variant for record in records for variant in record["variants"]):
        found[variant["method"] + (f", q={variant['q']:g}" if variant["q"] else "")].append(variant)
    return {name: variants for name, variants in found.items() if len(variants) == len(records)}


def _marks(variants: Sequence[Json]) -> list[bool]:
    return [variant["right"] for variant in variants if variant["right"] is not None]
