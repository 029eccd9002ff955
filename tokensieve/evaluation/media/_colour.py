"""Convert pixels of any depth, colour space and transparency to the model's 8-bit sRGB."""

import io
from contextlib import suppress

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import ExifTags, Image, ImageCms
from PIL.PngImagePlugin import PngImageFile

from tokensieve._console import CommandError

# These are the codes of H.273. PyAV 15, which lmms-eval needs, has no names for them.
BT709, RESERVED, BT2020, SRGB = 1, 3, 9, 13
HDR = (16, 18)  # PQ and HLG.
WIDE_GAMUTS = (BT2020, 11, 12)  # The other two are P3.
MATRICES = (0, 1, 2, 4, 5, 6, 7, 9)  # PyAV converts only these.
_REFORMATTER = VideoReformatter()  # Shared, as its colour table takes seconds to build.


def frame_to_srgb(frame: av.VideoFrame) -> Image.Image:
    """What is transparent comes out white. This may correct the colour tags of `frame`."""
    if frame.colorspace == RESERVED:
        frame.colorspace = BT709
    elif frame.colorspace not in MATRICES:
        raise CommandError(
            f"PyAV cannot convert colours whose matrix has the H.273 code {frame.colorspace}, "
            "as YCgCo and ICtCp do: convert the file to BT.709"
        )
    colours = _narrowed(frame) if getattr(frame, "color_trc", None) in HDR else frame
    image: Image.Image = colours.to_image(src_color_range=colours.color_range)
    if frame.format.has_palette or any(part.is_alpha for part in frame.format.components):
        return _over_white(image, Image.fromarray(frame.to_ndarray(format="rgba")[..., 3]))
    return image


def to_srgb(image: Image.Image) -> Image.Image:
    """What is transparent comes out white. `image` must be freshly opened, not yet decoded."""
    profile = image.info.get("icc_profile")
    _rescale_colour_key(image)
    image.load()
    if image.mode.startswith(("I", "F")):
        image = _grey_in_8_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    colours = _without_alpha(image, profile)
    return colours if alpha is None else _over_white(colours, alpha)


def _over_white(colours: Image.Image, alpha: Image.Image) -> Image.Image:
    return Image.composite(colours, Image.new("RGB", colours.size, "white"), alpha)


def _rescale_colour_key(image: Image.Image) -> None:
    """Pillow brings these PNG samples to 8 bits, and leaves the transparent colour as it was."""
    if not isinstance(image, PngImageFile) or "transparency" not in image.info:
        return
    key, stored_as = image.info["transparency"], image.tile[0].args
    if stored_as == "RGB;16B":
        image.info["transparency"] = tuple(sample >> 8 for sample in key)
    elif stored_as in ("L;2", "L;4"):
        image.info["transparency"] = key * 255 // (3 if stored_as == "L;2" else 15)


def _grey_in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns nearly all of a 16-bit photo white."""
    samples, tags = np.asarray(image), getattr(image, "tag_v2", {})
    bits = min(tags.get(ExifTags.Base.BitsPerSample, [16])[0], 16)
    (white, *_) = tags.get(ExifTags.Base.MaxSampleValue, [2**bits - 1])
    levels = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0)
    levels *= 255 / max(1 if image.mode == "F" else white, levels.max(), 1)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # Zero is white.
        levels = 255 - levels.clip(0)
    grey = Image.fromarray(levels.clip(0, out=levels).round(out=levels).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(samples != image.info["transparency"]))
    return grey


def _without_alpha(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        space = "CMYK" if image.mode == "CMYK" else Image.getmodebase(image.mode)
        source = image.convert("RGB" if space == "P" else space)
        # Viewers ignore a profile that is damaged, or is for another colour space.
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            if shown := ImageCms.profileToProfile(
                source, io.BytesIO(profile), srgb, outputMode="RGB"
            ):
                return shown
    tags = image.info.get("nclx_profile", {})  # HEIC and AVIF can name their colours as video does.
    primaries, curve = tags.get("color_primaries"), tags.get("transfer_characteristics")
    if primaries not in WIDE_GAMUTS and curve not in HDR:
        return image.convert("RGB")
    frame = av.VideoFrame.from_image(image)
    frame.color_primaries, frame.color_trc = primaries, curve if curve in HDR else SRGB
    return frame_to_srgb(_narrowed(frame))


def _narrowed(frame: av.VideoFrame) -> av.VideoFrame:
    """PyAV converts the pixels too, though its docstring says that it only sets their tags."""
    if frame.color_primaries not in (BT709, *WIDE_GAMUTS):  # PyAV refuses a reserved code.
        frame.color_primaries = BT2020
    curve = BT709 if frame.color_trc in HDR else frame.color_trc
    return _REFORMATTER.reformat(
        frame, format="rgb24", dst_color_trc=curve, dst_color_primaries=BT709
    )
