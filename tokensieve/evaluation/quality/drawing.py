"""Draw clips and forms whose content is known, and save them as a camera or a scanner would.

A seed decides the content, so `cards`, `edit` and `fields` can tell it without drawing anything.
The backgrounds are the bundled clip and photos that come with scikit-image, which
`docs/quality.md` credits.
"""

import importlib.resources
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import NamedTuple

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from tokensieve.perf import data

FRAME = (640, 480)
PAGE = (1536, 768)
FEWEST_FRAMES = 3
SENSOR_NOISE, SCANNER_NOISE = 4, 2  # Standard deviations, in grey levels.
PRINT_SIZES = (20, 28, 40, 56)  # The heights of an edited text, in pixels.

BACKGROUNDS = ("rocket.jpg", "coffee.png", "astronaut.png", "coins.png")
WORDS = (
    "apple bridge candle castle cloud dragon engine forest garden hammer island jacket lemon "
    "market monkey ocean pencil piano planet river silver summer tiger violin window winter"
)
FIELDS = {
    "name": "Alice Bruno Carla David Elena Frank Grace Henry Irene Jonas Karen Lucas",
    "city": "Berlin Boston Dublin Geneva Lisbon Madrid Oslo Prague Sydney Tokyo Vienna",
    "job": "Baker Dentist Driver Farmer Lawyer Nurse Painter Pilot Plumber Teacher",
    "month": "January February March April June July August October November December",
    "country": "Brazil Canada Egypt France India Japan Kenya Mexico Norway Peru Spain",
    "language": "Arabic Danish Dutch German Greek Hindi Italian Korean Polish Turkish",
    "room number": " ".join(map(str, range(100, 1000))),
    "invoice number": " ".join(map(str, range(10_000, 100_000, 97))),
}


class Card(NamedTuple):
    """A text that one frame of a clip shows."""

    frame: int
    text: str


class Edit(NamedTuple):
    """A text that is on a panel from the start, and the text that the panel shows in the end."""

    old: str
    new: str
    size: int
    in_place: bool
    """Whether the new text overwrites the old. If not, the old one vanishes from another line."""


Scene = Callable[[Random, int], Iterator[Image.Image]]


def still_camera(random: Random, frames: int) -> Iterator[Image.Image]:
    """A ball rolls across a photo, and every frame has its own sensor noise."""
    background, height = photo(random.choice(BACKGROUNDS), FRAME), random.randrange(300, 440)
    for across in np.linspace(40, FRAME[0] - 40, frames):
        frame = background.copy()
        ImageDraw.Draw(frame).circle((float(across), height), 24, fill="orange")
        yield with_noise(frame, SENSOR_NOISE, random)


def moving_camera(random: Random, frames: int) -> Iterator[Image.Image]:
    """The camera pans across the bundled clip, so that every patch changes."""
    with av.open(str(data.FOLDER / "bunny.mp4")) as clip:
        start = random.randrange(25)
        shots = cycle(islice(clip.decode(video=0), start, None, max(1, 100 // frames)))
        first, last = random.sample([0, 240], 2)
        for left, shot in zip(np.linspace(first, last, frames), shots, strict=False):
            view = shot.to_image().resize(FRAME, box=(left, 30, left + 400, 330))
            yield with_noise(view, SENSOR_NOISE, random)


def screen_recording(random: Random, frames: int) -> Iterator[Image.Image]:
    """A chart in a window gains a bar in each frame, and the pointer moves."""
    desktop = Image.new("RGB", FRAME, random.choice(["steelblue", "teal", "slategray"]))
    draw = ImageDraw.Draw(desktop)
    draw.rectangle((30, 20, 610, 440), fill="whitesmoke")
    draw.rectangle((30, 20, 610, 46), fill="silver")
    draw.rectangle((0, 456, *FRAME), fill="black")
    for left in np.linspace(60, 540, frames):
        draw.rectangle((left, random.randrange(80, 380), left + 40, 420), fill="cornflowerblue")
        frame, x, y = desktop.copy(), random.randrange(60, 580), random.randrange(60, 420)
        ImageDraw.Draw(frame).polygon([(x, y), (x, y + 18), (x + 12, y + 13)], fill="black")
        yield frame


def cards(seed: int, frames: int) -> tuple[Card, Card]:
    """Return a clip's card with a word and its card with a number.

    One is in each half of the clip, with a frame between them. The word comes first for an even
    seed, so a model that always names one of the two is right about the order half of the time.
    """
    random = Random(f"cards {seed}")
    early = random.randrange(frames // 2)
    late = random.randrange(max(frames // 2, early + 2), frames)
    word, number = (late, early) if seed % 2 else (early, late)
    text = random.choice(WORDS.split()).upper()
    return Card(word, text), Card(number, str(random.randrange(100, 1000)))


def clip(path: Path, scene: Scene, seed: int = 0, frames: int = 8) -> None:
    """Write an H.264 clip of `scene` at one frame a second, with the seed's `cards` on it."""
    random, texts = Random(f"clip {seed}"), dict(cards(seed, frames))

    def with_cards() -> Iterator[Image.Image]:
        for index, frame in enumerate(scene(random, frames)):
            if index in texts:
                _draw_card(frame, texts[index], random)
            yield frame

    _write_clip(path, with_cards())


def edit(seed: int) -> Edit:
    """Return a clip's edit. Any eight seeds in a row give both kinds at every size of print."""
    random, in_place = Random(f"edit {seed}"), seed % 2 == 0
    texts = FIELDS["room number"] if in_place else WORDS.upper()
    old, new = random.sample(texts.split(), 2)
    return Edit(old, new, PRINT_SIZES[seed // 2 % len(PRINT_SIZES)], in_place)


def edited_clip(path: Path, is_filmed: bool, seed: int = 0, frames: int = 8) -> None:
    """Write a clip in which nothing moves but the seed's `edit`, which happens after a third of it.

    The panel is a window on a screen, or a sign before a camera with sensor noise.
    """
    random, (old, new, size, in_place) = Random(f"edited {seed}"), edit(seed)
    panel, font = photo(random.choice(BACKGROUNDS), FRAME), ImageFont.load_default(size)
    left, top = random.randrange(20, 160), random.randrange(20, 140)
    draw = ImageDraw.Draw(panel)
    draw.rectangle((left, top, left + 460, top + 320), fill="white")
    draw.rectangle((left, top, left + 460, top + 28), fill="navy")
    x, lines = left + random.randrange(20, 200), random.sample(range(top + 50, top + 250, 64), 2)

    def showing(text: str, y: int) -> Image.Image:
        frame = panel.copy()
        ImageDraw.Draw(frame).text((x, y), text, fill="black", font=font)
        return with_noise(frame, SENSOR_NOISE, random) if is_filmed else frame

    before, after = (old, lines[0]), (new, lines[0] if in_place else lines[1])
    _write_clip(path, (showing(*(before if n < frames // 3 else after)) for n in range(frames)))


def fields(seed: int) -> dict[str, str]:
    """Return the name and value of each field of a form, in the order of the page."""
    random = Random(f"fields {seed}")
    names = random.sample([*FIELDS], len(FIELDS))
    return {name: random.choice(FIELDS[name].split()) for name in names}


def form(path: Path, seed: int = 0) -> None:
    """Write a noisy scan of a form with the seed's `fields`, in the format of the path's suffix."""
    random, page = Random(f"form {seed}"), Image.new("RGB", PAGE, "whitesmoke")
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(random.randrange(14, 25))
    draw.text((60, 40), "Registration form", fill="black", font=ImageFont.load_default(36))
    for index, (name, value) in enumerate(fields(seed).items()):
        row, column = divmod(index, 2)
        left = 60 + 740 * column + random.randrange(300)
        top = 140 + 150 * row + random.randrange(70)
        draw.text((left, top), f"{name.capitalize()}: {value}", fill="black", font=font)
        draw.line((left, top + 32, left + 280, top + 32), fill="gray")
    with_noise(page, SCANNER_NOISE, random).save(path)


def photo(name: str, size: tuple[int, int], centre: float = 0.5) -> Image.Image:
    """Return one of scikit-image's photos, cropped at a share `centre` of its height."""
    with Image.open(str(importlib.resources.files("skimage") / "data" / name)) as file:
        return ImageOps.fit(file.convert("RGB"), size, centering=(0.5, centre))


def _write_clip(path: Path, frames: Iterable[Image.Image]) -> None:
    with av.open(str(path), "w") as file:
        # The encoder's output depends on its number of threads.
        stream = file.add_stream("libx264", rate=1, options={"crf": "23", "threads": "1"})
        stream.width, stream.height = FRAME
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_image(frame)))
        file.mux(stream.encode())


def with_noise(picture: Image.Image, deviation: float, random: Random) -> Image.Image:
    pixels = np.asarray(picture)
    noise = np.random.default_rng(random.getrandbits(64)).normal(0, deviation, pixels.shape)
    return Image.fromarray((pixels + noise).round().clip(0, 255).astype(np.uint8))


def _draw_card(frame: Image.Image, text: str, random: Random) -> None:
    width, height = 260, 100
    left, top = random.randrange(FRAME[0] - width), random.randrange(FRAME[1] - height)
    draw = ImageDraw.Draw(frame)
    draw.rectangle((left, top, left + width, top + height), "white", outline="black", width=3)
    middle = (left + width / 2, top + height / 2)
    draw.text(middle, text, fill="black", font=ImageFont.load_default(52), anchor="mm")
