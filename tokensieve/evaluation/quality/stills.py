"""Draw photos, pages and charts with small details whose content is known.

They are the inputs that a shorter vision encoder is most likely to get wrong. As in `drawing`, a
seed decides the content, which can be told without drawing anything.
"""

from pathlib import Path
from random import Random
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from tokensieve.evaluation.quality import drawing
from tokensieve.evaluation.quality.drawing import PAGE, WORDS

# For each photo, two questions with the answers that count. They are model-labelled.
SUBJECTS = {
    "chelsea.png": {
        "What animal is this?": "cat kitten",
        "What colour are its eyes?": "green yellow",
    },
    "motorcycle_left.png": {
        "What vehicle is this?": "motorcycle motorbike bike",
        "What colour is the vehicle?": "red",
    },
    "astronaut.png": {
        "What is this person's job?": "astronaut",
        "What colour is this person's suit?": "orange",
    },
    "coffee.png": {"What drink is this?": "coffee espresso", "What lies beside the cup?": "spoon"},
    "rocket.jpg": {
        "What stands between the towers?": "rocket",
        "What colour is the sky?": "blue",
    },
    "coins.png": {
        "What are the grey objects?": "coins",
        "What shape are they?": "round circle circular",
    },
}
COLOURS = ("yellow", "green", "blue", "red", "purple")
COUNTS = ("two", "three", "four", "five")
COLUMNS, BARS = 3, 6


class Details(NamedTuple):
    """The photo of a seed, and the small things that are drawn on it."""

    background: str
    word: str
    number: str
    colour: str
    """That of the one triangle."""
    stars: int


def details(seed: int) -> Details:
    random = Random(f"details {seed}")
    word, number = random.choice(WORDS.upper().split()), str(random.randrange(100, 1000))
    stars = random.randrange(2, 2 + len(COUNTS))
    return Details([*SUBJECTS][seed % len(SUBJECTS)], word, number, random.choice(COLOURS), stars)


def busy_photo(path: Path, seed: int = 0) -> None:
    """Write a photo with the seed's `details`: two small labels, a triangle and a few stars."""
    random, (background, word, number, colour, stars) = Random(f"photo {seed}"), details(seed)
    picture = drawing.photo(background, PAGE, random.uniform(0.2, 0.5))
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(random.randrange(16, 29))
    cells = [(x, y) for x in range(96, PAGE[0], 192) for y in range(64, PAGE[1], 128)]
    places = [(x + random.randint(-20, 20), y + random.randint(-20, 20)) for x, y in cells]
    random.shuffle(places)
    for text in (word, number):
        left, top, right, bottom = draw.textbbox(at := places.pop(), text, font, anchor="mm")
        draw.rectangle((left - 8, top - 8, right + 8, bottom + 8), "white")
        draw.text(at, text, "black", font, anchor="mm")
    draw.regular_polygon((*places.pop(), 30), 3, fill=colour, outline="black")
    for x, y in places[:stars]:
        for turn in (0, 60):
            draw.regular_polygon((x, y, 36), 3, turn, fill="white")
    drawing.with_noise(picture, drawing.SCANNER_NOISE, random).save(path)


def dense_page(path: Path, seed: int = 0) -> None:
    """Write a scan of columns that are full of words, with the seed's `fields` among the lines."""
    random, page = Random(f"page {seed}"), Image.new("RGB", PAGE, "whitesmoke")
    size, width = random.randrange(14, 23), PAGE[0] // COLUMNS
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(size)
    tops = range(20, PAGE[1] - 2 * size, round(1.5 * size))
    lines = [(left, top) for left in range(20, PAGE[0], width) for top in tops]
    fields = [f"{name.capitalize()}: {value}" for name, value in drawing.fields(seed).items()]
    texts = dict(zip(random.sample(lines, len(fields)), fields, strict=True))
    for line in lines:
        filler = random.sample(WORDS.split(), 16)
        while font.getlength(" ".join(filler)) > width - 40:
            filler.pop()
        draw.text(line, texts.get(line, " ".join(filler)), "black", font)
    drawing.with_noise(page, drawing.SCANNER_NOISE, random).save(path)


def bars(seed: int) -> dict[str, int]:
    """Return the label and value of each bar of a chart, from left to right."""
    random = Random(f"bars {seed}")
    values = [10 + 14 * step + random.randrange(8) for step in random.sample(range(BARS), BARS)]
    return dict(zip(random.sample(drawing.FIELDS["country"].split(), BARS), values, strict=True))


def chart(path: Path, seed: int = 0) -> None:
    """Write a bar chart of the seed's `bars`, each with its value above it."""
    random, page = Random(f"chart {seed}"), Image.new("RGB", PAGE, "white")
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(random.randrange(16, 27))
    draw.text((768, 40), "Sales by country", "black", ImageFont.load_default(32), anchor="mm")
    for value in range(0, 100, 20):
        draw.line((100, 700 - 6.5 * value, 1480, 700 - 6.5 * value), "lightgray")
        draw.text((90, 700 - 6.5 * value), str(value), "gray", font, anchor="rm")
    for number, (label, value) in enumerate(bars(seed).items()):
        middle, top = 220 + 228 * number, 700 - 6.5 * value
        draw.rectangle((middle - 70, top, middle + 70, 700), "steelblue")
        draw.text((middle, top - 6), str(value), "black", font, anchor="mb")
        draw.text((middle, 712), label, "black", font, anchor="mt")
    page.save(path)
