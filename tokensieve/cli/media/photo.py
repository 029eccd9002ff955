"""Tell a photo from a video by its content, and read it as a viewer would show it."""

import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image, UnidentifiedImageError

from tokensieve.cli._common import CommandError
from tokensieve.cli.media import _colour
from tokensieve.cli.media._container import first_bytes, second_packet
from tokensieve.cli.media.video import LONGEST_SIDE

MOST_PIXELS = 250_000_000  # Phones go up to 200 million, which is over Pillow's own limit.
Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # Pillow warns at this, and raises at twice as many.

# A file that starts so is never left to FFmpeg for being unreadable: FFmpeg would show the top half
# of a truncated JPEG, or one tile of a HEIC, with no complaint.
SIGNATURES = {
    "AVIF": rb"....ftypavif",
    "BMP": rb"BM",
    "GIF": rb"GIF8[79]a",
    "HEIF": rb"....ftyp(hei[cmsx]|mif[12])",
    "JPEG": rb"\xff\xd8\xff",
    "JPEG2000": rb"\0\0\0\x0cjP  ",
    "PNG": rb"\x89PNG",
    "PPM": rb"P[1-6]\s",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WEBP": rb"RIFF....WEBP",
}
# In the other formats, further pictures are pages, previews or depth maps.
ANIMATED = ("AVIF", "GIF", "PNG", "WEBP")

# By EXIF's orientation tag.
ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read(path: Path) -> Image.Image | None:
    """Upright, in sRGB, and no larger than the model takes. None if the file is not a photo."""
    kind = _kind(path)
    if kind is None:
        return None
    if kind == "HEIF":
        _register_heif(path)
    formats = ["AVIF", kind]  # An AVIF file may have HEIF's signature.
    try:
        with _quiet_decoders(), Image.open(path, formats=formats) as image:
            return None if _moves(image, path) else _as_shown(image, path)
    except CommandError:
        raise
    except Image.DecompressionBombError as error:
        raise CommandError(f"{path}: too large: over {MOST_PIXELS:,} pixels") from error
    except MemoryError as error:
        raise CommandError(f"{path}: too large for the memory that is free") from error
    except Exception as error:  # Pillow's decoders raise a dozen types on bad data.
        detail = "" if isinstance(error, UnidentifiedImageError) else " ".join(str(error).split())
        message = f"{path}: truncated, damaged or unsupported {kind} image"
        raise CommandError(f"{message} ({detail})" if detail else message) from error


def _kind(path: Path) -> str | None:
    start = first_bytes(path, 16)
    return next((k for k, pattern in SIGNATURES.items() if re.match(pattern, start, re.S)), None)


def _register_heif(path: Path) -> None:
    try:
        import pillow_heif
    except ImportError as error:
        raise CommandError(f"{path}: a HEIC photo needs pip install pillow-heif") from error
    pillow_heif.register_heif_opener()


@contextmanager
def _quiet_decoders() -> Iterator[None]:
    """Pillow warns of metadata that we can do without, and libtiff prints its errors itself."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere, warnings.catch_warnings(action="ignore"):
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _moves(image: Image.Image, path: Path) -> bool:
    """Whether this is the first frame of an animation, or of a raw stream such as MJPEG."""
    if image.format in ANIMATED and getattr(image, "is_animated", False):
        return True
    if "mp" in image.info:  # It lists what follows as its own: a gain map, or the other eye's view.
        return False
    try:
        following = Image.open(io.BytesIO(second_packet(path)))
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    # Frames are alike. What a phone appends to a photo is smaller, or has no EXIF of its own.
    return following.size == image.size and ("exif" in following.info) == ("exif" in image.info)


def _as_shown(image: Image.Image, path: Path) -> Image.Image:
    if image.format == "PNG":
        with Image.open(path) as copy:
            copy.verify()  # Decoding ignores the checksums of the pixels.
    if image.format == "TIFF" and image.getexif().get(ExifTags.Base.NewSubfileType) == 1:
        raise CommandError(f"{path}: only its preview can be read: export a camera raw as JPEG")
    image.draft(None, (LONGEST_SIDE, LONGEST_SIDE))  # A large JPEG decodes at a fraction.
    shown = _colour.to_srgb(image)
    shown.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    # After decoding, because the TIFF decoder turns the image itself and then drops the tag.
    turn = _orientation(image)
    return shown if turn is None else shown.transpose(turn)


def _orientation(image: Image.Image) -> Image.Transpose | None:
    """Not `ImageOps.exif_transpose`, which also rewrites the other tags and fails on bad ones."""
    try:
        return ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a photo with unreadable EXIF as it is stored.
        return None
