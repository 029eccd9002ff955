"""The rule for a right reply."""

from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokensieve.evaluation.quality import scoring
from tokensieve.evaluation.quality.questions import Question

MINUS = "\N{MINUS SIGN}"


@pytest.mark.parametrize(
    ("answers", "wrong", "reply", "expected"),
    [
        (["VIOLIN"], [], "The word is 'Violin'.", True),
        (["cat"], [], "A caterpillar.", False),
        (["113"], [], "$113.", True),
        (["113"], [], "1130", False),
        (["3"], [], "3.5", False),
        (["5"], [], "It is -5 degrees.", False),
        (["5"], [], "Room B-5", True),
        (["two", "2"], [], "There are 2.", True),
        (["New York"], [], "new  york", True),
        (["Zu\u0308rich"], [], "ZÜRICH", True),
        (["猫"], [], "这是一只猫。", True),
        (["काम"], [], "कीमा", False),
        (["red"], ["blue"], "Blue, and then red.", False),
        (["red"], ["blue"], "Red, and then blue.", True),
        (["red"], ["red wine"], "Red wine.", False),
        (["แมว"], [], "ในภาพมีแมวหนึ่งตัว", True),
        (["ข้าว"], [], "นี่คือข่าว", False),
        (["ดำ"], [], "แมวสีดำตัวหนึ่ง", True),
        (["มว"], [], "แมว", False),
        (["ແມວ"], [], "ນີ້ແມ່ນແມວ", True),
        (["고양이"], [], "이것은 고양이입니다.", True),
        (["개"], [], "무지개입니다.", False),
        (["개"], ["개구리"], "개구리입니다.", False),
        (["BMW"], [], "BMW입니다.", True),
        (["red"], ["blue"], "<think>Blue? No.</think>\n\nRed.", True),
        (["red"], ["blue"], "Red? No.</think>\n\nBlue.", False),
        (["red"], [], "<think>It may be red, or", False),
        (["red"], [], "", False),
        ([], [], "Anything.", None),
    ],
)
def test_which_replies_are_right(answers, wrong, reply, expected):
    assert Question(Path(), "?", tuple(answers), tuple(wrong)).is_right(reply) is expected


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("The total is 7,260.", "7260", "260"),
        ("7260", "7,260.00", "726"),
        ("1,07,260", "107260", "107"),
        ("7.260,50 €", "7260.5", "7.26"),
        ("7\N{NARROW NO-BREAK SPACE}260", "7260", "260"),
        ("CHF 7'260", "7260", "7"),
        ("41.5", "41.50", "41"),
        ("41,5", "41.5", "415"),
        ("0,260", "0.26", "260"),
        ("100", "100.0", "1"),
        ("It is .5", "0.5", "5"),
        ("No.5", "5", "0.5"),
        ("Well...5", "5", "0.5"),
        (f"{MINUS}5", "-5", "5"),
        ("It is \N{EN DASH}.5", "-0.5", "0.5"),
        ("-$5", "-5", "5"),
        ("温度是-5度", "-5", "5"),
        ("3\N{EN DASH}5", "5", "-5"),
        ("3%-5%", "5", "-5"),
        ("1,2,3", "2", "123"),
        ("12.03.2024", "12.03.2024", "12.03"),
        ("007", "007", "7"),
        ("5½", "5", "51"),
        ("มี๔๒ตัว", "42", "4"),
    ],
)
def test_a_number_is_read_by_its_value(reply, right, wrong):
    assert scoring.is_right(reply, [right], [])
    assert not scoring.is_right(reply, [wrong], [])


@given(st.lists(st.decimals(-(10**9), 10**9, places=2).filter(bool), min_size=2, max_size=2))
def test_a_number_matches_itself_in_every_notation_and_no_other_number(numbers):
    said, other = numbers
    english = f"{said:,.2f}"
    german = english.translate(str.maketrans(",.", ".,"))
    for text in (english, german, f"{said:.4f}".replace("-", MINUS)):
        for answer in (said, other, -said, said * 10, said + Decimal("0.001")):
            found = scoring.is_right(f"It is {text}.", [f"{answer.normalize():f}"], [])
            assert found == (answer == said)


@given(st.text(), st.text().filter(lambda x: scoring.words(x).strip() and "think>" not in x))
def test_an_answer_is_right_after_any_reasoning_and_never_within_it(reasoning, answer):
    assert scoring.is_right(f"<think>{reasoning}</think>{answer}", [answer], [])
    assert not scoring.is_right(f"<think>{reasoning} {answer}</think>", [answer], [])
