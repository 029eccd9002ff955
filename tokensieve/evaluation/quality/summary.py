"""From the answers and times in a results file to a row for each setting, and to a verdict."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tokensieve._console import one_line
from tokensieve.evaluation.quality.settings import NO_PICTURE, UNPRUNED

Json = dict[str, Any]

Z = statistics.NormalDist().inv_cdf(0.975)  # All intervals are at 95%.
MARGIN = 0.1  # A loss of this share of the answers is one that a verdict should rule out.
# With fewer questions, even a setting that never differs from the unpruned model has an interval
# wider than the margin.
FEWEST_QUESTIONS = math.ceil(Z * math.sqrt(2) / MARGIN) - 2
LEAST_GAIN = 1.05  # A smaller speed-up is not worth a change of the answers.


class Speedup(NamedTuple):
    """The geometric mean of the unpruned model's time over a setting's, and its interval."""

    mean: float
    low: float
    high: float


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
    speedup: Speedup | None
    """It is known if the setting was timed in at least two pairs with the unpruned model."""

    @property
    def marks(self) -> list[bool]:
        """Whether it was right, for each question whose answer is known."""
        return _marks(self.variants)

    @property
    def score(self) -> str:
        return f"{sum(self.marks)} of {len(self.marks)}"

    @property
    def mean_gain(self) -> float:
        """Its share of right answers less the unpruned model's."""
        return statistics.fmean(self.marks) - statistics.fmean(_marks(self.unpruned))

    @property
    def gain(self) -> tuple[float, float]:
        """The interval for `mean_gain`."""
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


def speedup(pairs: Sequence[Sequence[float]], settings: int) -> Speedup | None:
    """Return Student's interval on the logarithms of the ratios within the pairs of times.

    The best of many settings would often look faster by chance. So, after Bonferroni, the intervals
    are wide enough to hold for all of the `settings` at once.
    """
    if len(logs := [math.log(plain / own) for plain, own in pairs]) < 2:
        return None
    mean, error = statistics.fmean(logs), statistics.stdev(logs) / math.sqrt(len(logs))
    half = student(len(logs) - 1, 1 - 0.05 / settings) * error
    # With very few pairs, the upper end is too large to mean anything.
    high = math.exp(mean + half) if half < math.log(1000) else math.inf
    return Speedup(math.exp(mean), math.exp(mean - half), high)


def student(freedom: int, coverage: float) -> float:
    """Return the t for which Student's distribution has `coverage` between -t and t."""
    # With t = √freedom · tan(angle), the angle's density is a power of its cosine.
    angles = np.linspace(0, np.pi / 2, 10_001)
    mass = np.append(0, np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (freedom - 1)))
    return math.sqrt(freedom) * math.tan(np.interp(coverage, mass / mass[-1], angles))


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
    speedups = {
        name: speedup([pair for x in variants for pair in x.get("pairs", ())], len(timed))
        for name, variants in timed.items()
    }
    return {
        name: Row(name, variants, answered[UNPRUNED], seconds.get(name), speedups.get(name))
        for name, variants in answered.items()
    }


def escaped(label: str) -> str:
    """Return Markdown that shows a user's label as it was written."""
    return re.sub(r"[\\`*\[\]<&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(label))


def verdict(rows: dict[str, Row]) -> str:
    """Name the fastest setting that is clearly faster and not clearly worse, and its risk."""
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
    if unpruned.seconds is None:
        return "No setting has been timed yet."
    if not any(row.speedup for row in rows.values()):
        return "A gain cannot be told from noise until each setting is timed in two pairs or more."
    return " ".join(_recommendation(rows))


def _recommendation(rows: dict[str, Row]) -> Iterator[str]:
    speedups = {
        x: row.speedup for x, row in rows.items() if row.speedup and not row.is_clearly_worse
    }
    ranked = sorted(speedups, key=lambda name: -speedups[name].mean)
    good = [rows[name] for name in ranked if speedups[name].low >= LEAST_GAIN]
    if not good:
        yield (
            f"Stay with the unpruned model: no setting is clearly {LEAST_GAIN - 1:.0%} faster "
            "without being clearly worse."
        )
        if any(x.high >= LEAST_GAIN for x in speedups.values()):
            yield "The times leave room for such a gain, and more rounds would narrow them."
        return
    best, gain = good[0], speedups[good[0].name]
    yield (
        "The fastest setting that is clearly faster than the unpruned model, and not clearly worse,"
        f" is **{escaped(best.name)}**. Its first token comes {gain.mean:.1f}× as soon "
        f"({gain.low:.1f} to {gain.high:.1f}), and it answers {best.score} rightly, against "
        f"{sum(rows[UNPRUNED].marks)}."
    )
    if best.gain[0] < -MARGIN:
        yield (
            f"It may still lose up to {-100 * best.gain[0]:.0f} answers in 100: there are too few "
            "questions to tell."
        )
        if safe := next((row for row in good if row.gain[0] >= -MARGIN), None):
            yield (
                f"The fastest that clearly loses fewer than {100 * MARGIN:.0f} is "
                f"**{escaped(safe.name)}**, at {speedups[safe.name].mean:.1f}×."
            )


def _by_setting(records: Sequence[Json]) -> dict[str, list[Json]]:
    """Gather the variants of the settings that all the records have."""
    found = defaultdict(list)
    for variant in (variant for record in records for variant in record["variants"]):
        found[variant["method"] + (f", q={variant['q']:g}" if variant["q"] else "")].append(variant)
    return {name: variants for name, variants in found.items() if len(variants) == len(records)}


def _marks(variants: Sequence[Json]) -> list[bool]:
    return [variant["right"] for variant in variants if variant["right"] is not None]
