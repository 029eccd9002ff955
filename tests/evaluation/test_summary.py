"""The intervals, the verdict, the tables and the plot, on results that are made up."""

from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tokensieve._console import one_line
from tokensieve.evaluation.quality import plot, summary, tables
from tokensieve.perf.harness import results_file


def results(count, unpruned=0, no_picture=None, **settings):
    """Each setting is its number of wrong answers, which come first, and its seconds."""
    blind = count if no_picture is None else no_picture
    settings = {"unpruned": (unpruned, 8), "no picture": (blind, 0.1), **settings}
    record = {"group": "clips", "kind": "events", "is_video": True, "right_answers": ["True"]}
    made = results_file.new("quality", torch.device("cpu"))
    record["environment"] = made["environment"]

    def variant(name, right):
        return {"method": name, "q": 0, "right": right, "answer": str(right), "kept": 9, "kl": 0.5}

    pairs = [
        record | {"variants": [variant(name, n >= wrong) for name, (wrong, _) in settings.items()]}
        for n in range(count)
    ]

    def timed(name, seconds, slowness):
        pairs = {} if name == "unpruned" else {"pairs": [[8 * slowness, seconds * slowness]] * 2}
        return {"method": name, "q": 0, "seconds": seconds * slowness, **pairs}

    times = [
        record | {"rounds": 2, "variants": [timed(x, s, k) for x, (_, s) in settings.items()]}
        for k in (0.5, 1, 100)
    ]
    run = {"dtype": "float32", "frames": 8, "reuse": 0.08}
    return made | {"model": "m", "transformers": "5", "run": run, "pairs": pairs, "times": times}


def verdict(*arguments, **settings):
    return summary.verdict(summary.by_group(results(*arguments, **settings))["clips"])


@pytest.mark.parametrize(
    ("right", "count", "expected"),
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_wilsons_interval(right, count, expected):
    marks = [n < right for n in range(count)]
    assert summary.interval(marks) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("won", "lost"), [(0.05, 0.05), (0, 0.1), (0.1, 0.4)])
def test_the_paired_interval_covers_the_true_difference(won, lost):
    outcomes = np.random.default_rng(0).choice(3, (1000, 36), p=[won, lost, 1 - won - lost])
    intervals = [summary.paired_interval((x != 1).tolist(), (x != 0).tolist()) for x in outcomes]
    assert 0.93 < np.mean([low <= won - lost <= high for low, high in intervals]) < 0.995


def test_the_verdict_names_the_fastest_that_is_not_clearly_worse():
    text = verdict(100, fast=(20, 1), good=(1, 2), slow=(0, 4))
    assert "is **good**. Its first token comes 4.0× as soon (4.0 to 4.0)" in text
    assert text.endswith("it answers 99 of 100 rightly, against 100.")


def test_the_verdict_says_when_a_large_loss_is_not_ruled_out():
    text = verdict(36, doubtful=(3, 2), safe=(0, 4))
    assert "is **doubtful**" in text
    assert "lose up to 19 answers in 100: there are too few questions to tell" in text
    assert text.endswith("is **safe**, at 2.0×.")


def test_the_fewest_questions_for_a_verdict_are_those_that_can_rule_out_the_margin():
    fewest = summary.FEWEST_QUESTIONS
    assert verdict(fewest - 1, good=(0, 2)).startswith("There are too few questions to tell")
    assert "too few" not in verdict(fewest, good=(0, 2))
    assert summary.paired_interval(*[[True] * (fewest - 1)] * 2)[0] < -summary.MARGIN


def test_there_is_no_recommendation_from_noise():
    assert verdict(50, bad=(20, 1), level=(0, 7.9)).startswith("Stay with the unpruned model")
    assert verdict(50, 24, 26, good=(24, 1)).startswith("These questions cannot tell")


@pytest.mark.parametrize(
    ("freedom", "coverage", "t"),
    [
        (1, 0.95, 12.706),
        (1, 0.999, 636.62),
        (5, 0.99, 4.032),
        (30, 0.95, 2.042),
        (5000, 0.95, 1.96),
    ],
)
def test_students_t(freedom, coverage, t):
    assert summary.student(freedom, coverage) == pytest.approx(t, rel=1e-3)


def noisy_verdicts(gain, noise, pairs, trials):
    """Twelve settings are always right, and only the first is faster, by `gain`."""
    made = results(30, **{f"setting {n}": (0, 8) for n in range(12)})
    random, variants = np.random.default_rng(0), made["times"][0]["variants"][2:]
    del made["times"][1:]
    for _ in range(trials):
        for number, variant in enumerate(variants):
            seconds = np.exp(noise * random.standard_t(4, (pairs, 2)))
            variant["pairs"] = (seconds / [1, 1 if number else gain]).tolist()
        yield summary.verdict(summary.by_group(made)["clips"])


@pytest.mark.parametrize(("noise", "pairs"), [(0.1, 2), (0.1, 6), (0.5, 6)])
def test_the_best_of_many_noisy_times_is_not_named_as_a_gain(noise, pairs):
    named = [text for text in noisy_verdicts(1, noise, pairs, 100) if "**" in text]
    assert len(named) <= 2


def test_a_real_gain_is_named_through_the_noise():
    assert all("is **setting 0**" in text for text in noisy_verdicts(3, 0.1, 6, 20))


def test_the_verdict_says_when_more_rounds_could_show_a_gain():
    assert "more rounds" in next(noisy_verdicts(1.1, 0.2, 4, 1))
    assert "more rounds" not in verdict(50, level=(0, 7.9))


def test_times_that_were_not_taken_in_pairs_are_shown_and_give_no_verdict():
    made = results(40, fast=(0, 2))
    for variant in (x for record in made["times"] for x in record["variants"]):
        variant.pop("pairs", None)
    text = tables.render(made)
    assert "2,000 ms (4.0×)" in text
    assert text.endswith("until each setting is timed in two pairs or more.")


def test_the_tables():
    made = results(40, 4, **{"a|b": (14, 2)})
    text = " ".join(tables.render(made).split())
    time = "2,000 ms (4.00×, 4.00 to 4.00)"
    assert rf"| a\|b | 26 of 40 | -25 (-38 to -9), worse | {time} | 9 | 0.500 | 75% |" in text
    assert r"| unpruned | 36 of 40 | | no picture | 0 of 40 | | a\|b | 26 of 40 |" in text
    made["times"] = []
    assert tables.render(made).endswith("No setting has been timed yet.")


def test_the_plot_has_each_setting_at_its_time_and_score(monkeypatch):
    figures = []
    monkeypatch.setattr(plot.Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    plot.render(results(20, mine=(5, 2)), "png")
    ((panel,),) = (figure.axes for figure in figures)
    bar, point = (line.get_xydata().tolist() for line in panel.lines[-2:])
    assert point == [[2, 75]]
    assert bar == [pytest.approx([2, 53.13], abs=0.01), pytest.approx([2, 88.81], abs=0.01)]


def test_a_name_is_not_read_as_a_formula():
    assert plot.render(results(2, **{r"$\nothing$": (0, 1)}), "png").startswith(b"\x89PNG")


def labelled(label):
    made = results(2, **{label: (0, 1)})
    for part in ("pairs", "times"):
        made[part] = [record | {"group": label, "kind": label} for record in made[part]]
    return made


@given(st.text("aB1 |\\*_`[]()<>&;#~$!\n\x1b\u202e", max_size=12).map("X{}x".format))
def test_a_label_stays_text_in_the_tables(label):
    text = tables.render(labelled(label))
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(text)
    shown = ["".join(part.content for part in x.children) for x in tokens if x.children]
    assert shown.count(one_line(label)) == 4  # The heading, a column, and a row in each table.
    assert shown[-1].startswith(f"{one_line(label)}: ")
    assert text.replace("\n", "").isprintable()


@pytest.mark.filterwarnings("ignore:Glyph")
def test_a_label_stays_text_in_an_svg():
    svg = ElementTree.fromstring(plot.render(labelled("<a\x0b$b$> 猫"), "svg"))
    assert {"<a $b$> 猫", "<a $b$> 猫, 2 questions"} <= {*svg.itertext()}
