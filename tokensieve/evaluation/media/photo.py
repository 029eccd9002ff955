"""Read a photo as a viewer would show it."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import av
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from tokensieve._console import CommandError
from tokensieve.evaluation.media import _colour
from tokensieve.evaluation.media.video import LONGEST_SIDE

pillow_heif.register_heif_opener()

MOST_PIXELS = 250_000_000  # Phones go up to 200 million, which is over Pillow's own limit.
Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # Pillow warns at this, and raises at twice as many.

FORMATS = ("AVIF", "BMP", "GIF", "HEIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
# In the other formats, further pictures are pages, previews or depth maps.
ANIMATED = ("AVIF", "GIF", "PNG", "WEBP")
STREAMS = (".heics", ".mjpeg", ".mjpg")  # Pillow would take these videos for their first picture.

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
    """Return it upright, in sRGB and no larger than the model takes, or None if it is no photo."""
    if not os.path.isfile(path):
        raise CommandError(f"{path}: {'not a file' if os.path.exists(path) else 'no such file'}")
    if path.suffix.lower() in STREAMS:
        return None
    try:
        with _quiet_decoders(), Image.open(path, formats=FORMATS) as image:
            moves = image.format in ANIMATED and getattr(image, "is_animated", False)
            return None if moves else _as_shown(image, path)
    except UnidentifiedImageError:
        return None
    except Image.DecompressionBombError as error:
        raise CommandError(f"{path}: too large: over {MOST_PIXELS:,} pixels") from error
    except MemoryError as error:
        raise CommandError(f"{path}: too large for the memory that is free") from error
    except Exception as error:  # Pillow's decoders raise a dozen types on bad data.
        reason = " ".join(str(error).split())
        raise CommandError(f"{path}: cannot be read as a photo: {reason}") from error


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


def _as_shown(image: Image.Image, path: Path) -> Image.Image:
    if image.format == "PNG":
        with Image.open(path) as copy:
            copy.verify()  # Decoding ignores the checksums of the pixels.
    if image.format == "TIFF" and image.getexif().get(ExifTags.Base.NewSubfileType) == 1:
        raise ValueError("only its preview can be decoded: export a camera raw as JPEG")
    if image.format == "AVIF":  # Pillow does not report its colour tags, and PyAV does.
        with suppress(av.FFmpegError, IndexError), av.open(str(path.resolve())) as container:
            codec = container.streams.video[0].codec_context
            image.info["nclx_profile"] = {
                "color_primaries": codec.color_primaries,
                "transfer_characteristics": codec.color_trc,
            }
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
