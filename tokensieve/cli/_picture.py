"""A contact sheet of a clip, with the pruned patches dimmed."""

import io
import math
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from tokensieve.cli._common import CommandError, write_file
from tokensieve.cli._video import Clip

CELL, GAP, CAPTION = 384, 8, 24
BRIGHTNESS_OF_PRUNED = 0.22
FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


def draw(clip: Clip, mask: Tensor) -> Image.Image:
    """`mask` is `[T, P]`. A frame's tokens cover it as a square grid, row by row."""
    width, height = clip.frames[0].size
    size = tuple(max(1, round(side * CELL / max(width, height))) for side in (width, height))
    step_x, step_y = max(size[0], 160) + GAP, size[1] + CAPTION + GAP  # 160 fits a caption.
    count = len(clip.frames)
    columns = min(count, max(4, math.isqrt(count)))
    sheet = Image.new("RGB", (GAP + columns * step_x, GAP + math.ceil(count / columns) * step_y))
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)

    side = math.isqrt(mask.shape[1])
    for index, (frame, time, kept) in enumerate(zip(clip.frames, clip.times, mask, strict=True)):
        bright = frame.resize((size[0], size[1]))
        dim = bright.point(lambda value: round(value * BRIGHTNESS_OF_PRUNED))
        patches = Image.fromarray(kept.view(side, side).cpu().numpy())
        patches = patches.resize(bright.size, Image.Resampling.NEAREST)
        x, y = GAP + index % columns * step_x, GAP + index // columns * step_y
        sheet.paste(Image.composite(bright, dim, patches), (x, y + CAPTION))
        pen.text((x, y + 2), f"{time:.1f} s, kept {int(kept.sum())} of {len(kept)}", "white", font)
    return sheet


def image_format(path: Path) -> str:
    if path.suffix.lower() not in FORMATS:
        raise CommandError(f"--picture must end in one of {', '.join(FORMATS)}, got {path}")
    return FORMATS[path.suffix.lower()]


def save(image: Image.Image, path: Path) -> None:
    content = io.BytesIO()
    image.save(content, image_format(path))
    write_file(path, content.getvalue())
