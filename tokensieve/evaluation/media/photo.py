"""Read a photo as a viewer would show it."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import av
import pillow_heif
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from tokensieve._console import CommandError
from tokensieve.evaluation.media import _colour

pillow_heif.register_heif_opener()

MOST_PIXELS = 250_000_000  # Phones go up to 200 million, which is over Pillow's own limit.
Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # Pillow warns at this, and raises at twice as many.

FORMATS = ("AVIF", "BMP", "GIF", "HEIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
# In the other formats, further pictures are pages, previews or depth maps.
ANIMATED = ("AVIF", "GIF", "PNG", "WEBP")
STREAMS = (".heics", ".mjpeg", ".mjpg")  # Pillow would take these videos for their first picture.


def read(path: Path) -> Image.Image | None:
    """Return it upright, in sRGB and at its full size, or None if it is no photo."""
    if not os.path.isfile(path):
        raise CommandError(f"{path}: {'not a file' if os.path.exists(path) else 'no such file'}")
    if path.suffix.lower() in STREAMS:
        return None
    try:
        with _quiet_decoders(), Image.open(path, formats=FORMATS) as image:
            moves = image.format in ANIMATED and getattr(image, "is_animated", False)
            return None if moves else _as_shown(image, path)
    except UnidentifiedImageError as error:
        with path.open("rb") as file:
            if file.read(4) in TiffImagePlugin.PREFIXES:
                problem = "is damaged, or has a bit depth that Pillow cannot read: save it as PNG"
                raise CommandError(f"{path}: this TIFF {problem}") from error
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
    across, down = map(float, image.info.get("dpi") or image.info.get("resolution") or (0, 0))
    if image.format == "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) > 4:
        across, down = down, across  # Its decoder turns the image itself, and then drops the tag.
    shown = _colour.to_srgb(image)
    if 0 < max(across, down) < 5 * min(across, down):  # A fax's pixels are not square.
        width, height = shown.width * max(down / across, 1), shown.height * max(across / down, 1)
        shown = shown.resize((round(width), round(height)))
    # Pillow fails on any bad tag, so it gets only this one. Viewers ignore EXIF that is unreadable.
    shown.info = {}
    with suppress(Exception):
        shown.getexif()[ExifTags.Base.Orientation] = image.getexif()[ExifTags.Base.Orientation]
    ImageOps.exif_transpose(shown, in_place=True)
    return shown
