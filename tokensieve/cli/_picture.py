"""A contact sheet of a clip or a photo, with the pruned patches dimmed."""

import io
import math
from itertools import accumulate
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from tokensieve.cli._common import CommandError, write_file
from tokensieve.cli.media.video import Clip

CELL, GAP, CAPTION = 384, 8, 24
CLIP_CAPTION_WIDTH, PHOTO_CAPTION_WIDTH = 160, 200
THINNEST_PHOTO = 64  # A thinner one is stretched, so that each of its patches shows.
BRIGHTNESS_OF_PRUNED = 0.22
FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


def draw_clip(clip: Clip, mask: Tensor) -> Image.Image:
    """`mask` is `[T, P]`."""
    size = _fit(clip.frames[0], CELL, 1)
    step_x, step_y = max(size[0], CLIP_CAPTION_WIDTH) + GAP, size[1] + CAPTION + GAP
    count = len(clip.frames)
    columns = min(count, max(4, math.isqrt(count)))
    sheet = Image.new("RGB", (GAP + columns * step_x, GAP + math.ceil(count / columns) * step_y))
    for index, (frame, time, kept) in enumerate(zip(clip.frames, clip.times, mask, strict=True)):
        corner = GAP + index % columns * step_x, GAP + index // columns * step_y
        _paste(sheet, corner, frame.resize(size), _patches(kept[None], 1), f"{time:.1f} s")
    return sheet


def draw_photo(photo: Image.Image, mask: Tensor, columns: int) -> Image.Image:
    """`mask` is `[T, P]`: the tiles row by row, `columns` to a row, and then the global view.

    The processor stretches the photo to fill its tiles, so they cover it evenly with no padding.
    """
    views = [("Tiles", _patches(mask[:-1], columns), 2 * CELL)] if columns else []
    views.append(("Global view", _patches(mask[-1:], 1), CELL))
    sizes = [_fit(photo, longest, THINNEST_PHOTO) for _, _, longest in views]
    steps = (max(width, PHOTO_CAPTION_WIDTH) + GAP for width, _ in sizes)
    *lefts, right = accumulate(steps, initial=GAP)
    sheet = Image.new("RGB", (right, sizes[0][1] + CAPTION + 2 * GAP))
    for (label, kept, _), size, left in zip(views, sizes, lefts, strict=True):
        _paste(sheet, (left, GAP), photo.resize(size), kept, label)
    return sheet


def _fit(image: Image.Image, longest: int, shortest: int) -> tuple[int, int]:
    width, height = (max(shortest, round(side * longest / max(image.size))) for side in image.size)
    return width, height


def _patches(mask: Tensor, columns: int) -> Tensor:
    """Tiles' masks, laid out as their patches lie. A tile's tokens are a square, row by row."""
    side = math.isqrt(mask.shape[1])
    return mask.reshape(-1, columns, side, side).transpose(1, 2).reshape(-1, columns * side)


def _paste(
    sheet: Image.Image, corner: tuple[int, int], bright: Image.Image, kept: Tensor, label: str
) -> None:
    x, y = corner
    dim = bright.point(lambda value: round(value * BRIGHTNESS_OF_PRUNED))
    patches = Image.fromarray(kept.cpu().numpy()).resize(bright.size, Image.Resampling.NEAREST)
    sheet.paste(Image.composite(bright, dim, patches), (x, y + CAPTION))
    caption = f"{label}, kept {int(kept.sum()):,} of {kept.numel():,}"
    ImageDraw.Draw(sheet).text((x, y + 2), caption, "white", ImageFont.load_default(15))


def image_format(path: Path) -> str:
    if path.suffix.lower() not in FORMATS:
        raise CommandError(f"--picture must end in one of {', '.join(FORMATS)}, got {path}")
    return FORMATS[path.suffix.lower()]


def save(image: Image.Image, path: Path) -> None:
    content = io.BytesIO()
    image.save(content, image_format(path))
    write_file(path, content.getvalue())
