"""The rule that decides whether a model's reply is right."""

import re
import unicodedata
from collections.abc import Sequence

THINK, END_OF_THINKING = "<think>", "</think>"

# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words, so each of their
# letters counts as a word, together with the vowels that are written around it.
_UNSPACED = r"\u0e01-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_VOWELS_BEFORE, _VOWELS_AFTER = r"\u0e40-\u0e44\u0ec0-\u0ec4", r"\u0e30\u0e32\u0eb0\u0eb2"
_HANGUL = r"\uac00-\ud7a3"

# A dash or a point belongs to the next number, unless it follows something: "B-5", "No.5", "5%-9%".
_APART = rf"(?<![^\W{_UNSPACED}])(?<![-.%)\]])"
_NUMBER = rf"(?:{_APART}(?:-[$€£¥₹]?)?\.?)?\d+(?:[.,]\d+)*"
_SIGNS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{HYPHEN}\N{FIGURE DASH}\N{EN DASH}", "-")
    | {"\N{ARABIC DECIMAL SEPARATOR}": "."}
)
# Apostrophes, no-break spaces and thin spaces between thousands can mean nothing else.
_BETWEEN_THOUSANDS = re.compile(r"(?<=\d)['\u2019\u066c\xa0\u2009\u202f](?=\d{3}(?!\d))")
_NOTATIONS = (
    r"(\d*)(?:\.(\d+))?",  # 7260.5
    r"([1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+)(?:\.(\d+))?",  # 7,260.5, and India's 1,07,260.5
    r"(\d+|[1-9]\d{0,2}(?:\.\d{3})+)(?:,(\d+))?",  # 7.260,5
)


def is_right(reply: str, answers: Sequence[str], wrong: Sequence[str]) -> bool:
    """Whether `reply`, after its reasoning, names one of `answers` before any of `wrong`."""
    said = words(reply.rpartition(END_OF_THINKING)[2].partition(THINK)[0])
    # At one place the longer phrase wins, so that "New York" is not taken for "New".
    found = [
        (said.index(phrase), -len(phrase), text in answers)
        for text in (*answers, *wrong)
        # Korean joins its particles to the end of a word, so the word may go on.
        if (phrase := re.sub(f"(?<=[{_HANGUL}]) $", "", words(text))) in said
    ]
    return bool(found) and min(found)[2]


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def words(text: str) -> str:
    """Return the words and numbers of `text` in one spelling, each between two spaces."""
    text = _BETWEEN_THOUSANDS.sub("", text)
    # Folding would otherwise join "10²" into 102, and "5½" into 51/2.
    text = "".join(f" {x} " if unicodedata.category(x) == "No" else x for x in text)
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), folded(text).translate(_SIGNS))
    # Many scripts write their vowels as combining marks, which `\w` does not match.
    marks = "".join(x for x in set(text) if unicodedata.category(x).startswith("M"))
    unspaced = rf"[{_VOWELS_BEFORE}]?(?=\w)[{_UNSPACED}][{_VOWELS_AFTER}{marks}]*"
    spaced = rf"(?:[^\W\d_{_UNSPACED}{_HANGUL}]{marks and f'[{marks}]*'})+"
    found = re.findall(f"({_NUMBER})|({unspaced}|[{_HANGUL}]+|{spaced})", text)
    return f" {' '.join(word or _value(number) for number, word in found)} "


def _value(number: str) -> str:
    """Spell a number with no separators of thousands, and with no zeros at the end of a fraction.

    Zeros at the start stay, since they tell one code from another.
    """
    sign, digits = "-" * number.startswith("-"), number.lstrip("-$€£¥₹")
    for notation in _NOTATIONS:
        if parts := re.fullmatch(notation, digits):
            whole, fraction = re.sub("[.,]", "", parts[1]) or "0", (parts[2] or "").rstrip("0")
            return f"{sign}{whole}.{fraction}".rstrip(".")
    return sign + digits.replace(",", " ")  # It is a list, a date or a version.
