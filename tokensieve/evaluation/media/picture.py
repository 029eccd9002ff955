"""Save a picture in the format that its file's name asks for."""

import io
from pathlib import Path

from PIL import Image

from tokensieve._console import CommandError, write_file

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


def image_format(path: Path) -> str:
    if path.suffix.lower() not in FORMATS:
        raise CommandError(f"--picture must end in one of {', '.join(FORMATS)}, got {path}")
    return FORMATS[path.suffix.lower()]


def save(image: Image.Image, path: Path) -> None:
    content = io.BytesIO()
    image.save(content, image_format(path))
    write_file(path, content.getvalue())
