import struct

import numpy as np
import pytest

pytest.importorskip("av")
pytest.importorskip("pillow_heif")

import pillow_heif
from PIL import ExifTags, Image

from tests.cli.media import (
    BARS,
    COLOURS,
    bars,
    encoded,
    grey_ink_profile,
    grey_tiff,
    hdr_signal,
    png,
    quarters,
    write_video,
)
from tokensieve._console import CommandError
from tokensieve.evaluation.media import photo as _photo
from tokensieve.evaluation.media import video as _video
from tokensieve.perf import data

WHITE = (255, 255, 255)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "the suffix misleads.mp4"


@pytest.fixture
def read(path):
    def read(content):
        path.write_bytes(content)
        return _photo.read(path)

    return read


def assert_quarters(photo, colours=COLOURS, size=(64, 48)):
    assert (photo.mode, photo.size) == ("RGB", size)
    centres = [(size[0] * x // 4, size[1] * y // 4) for y in (1, 3) for x in (1, 3)]
    np.testing.assert_allclose([photo.getpixel(centre) for centre in centres], colours, atol=8)


def pixels(photo):
    return [tuple(pixel) for pixel in np.asarray(photo)[0].tolist()]


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags.tobytes()


@pytest.mark.parametrize("kind", _photo.FORMATS)
def test_every_format_is_known_by_its_content(read, kind):
    assert_quarters(read(encoded(quarters(), kind)))


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
def test_the_signature_that_avif_and_heic_share(read, kind):
    content = encoded(quarters(), kind)
    assert_quarters(read(content[:8] + b"mif1" + content[12:]))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize(
    ("orientation", "order"),
    list(enumerate(["0123", "1032", "3210", "2301", "0213", "2031", "3120", "1302"], start=1)),
)
def test_a_photo_comes_out_upright(read, kind, orientation, order):
    photo = read(encoded(quarters(), kind, exif=exif(orientation)))
    size = (48, 64) if orientation > 4 else (64, 48)
    assert_quarters(photo, [COLOURS[int(quarter)] for quarter in order], size)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("tags", [b"Exif\0\0not a TIFF header", exif(6)[:18], exif(0), exif(9)])
def test_unusable_exif_is_ignored(read, capfd, recwarn, kind, tags):
    assert_quarters(read(encoded(quarters(), kind, exif=tags)))
    assert (capfd.readouterr().err, recwarn.list) == ("", [])


def test_the_orientation_holds_beside_a_damaged_tag(read):
    turned = struct.pack(">HHIH2x", ExifTags.Base.Orientation, 3, 1, 3)
    text_for_a_number = struct.pack(">HHI4s", ExifTags.Base.XResolution, 2, 4, b"abc")
    tags = b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + turned + text_for_a_number + bytes(4)
    assert_quarters(read(encoded(quarters(), "JPEG", exif=tags)), COLOURS[::-1])


@pytest.mark.parametrize(
    ("kind", "dtype", "samples", "levels"),
    [
        ("PNG", bool, [0, 1], [0, 255]),
        ("TIFF", bool, [0, 1], [0, 255]),
        ("PNG", "u1", [0, 100, 255], [0, 100, 255]),
        ("PNG", "<u2", [200, 25700, 65535], [1, 100, 255]),
        ("PPM", "<u2", [200, 25700, 65535], [1, 100, 255]),
        ("TIFF", ">u2", [200, 25700, 51400], [1, 100, 200]),
        ("TIFF", "f4", [-1, np.nan, 0.4], [0, 0, 102]),
    ],
)
def test_greyscale_keeps_its_tones(read, kind, dtype, samples, levels):
    photo = read(encoded(Image.fromarray(np.array([samples], dtype)), kind))
    assert pixels(photo) == [(level,) * 3 for level in levels]


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("PNG", "RGBA"), ("PNG", "LA"), ("PNG", "P"), ("TIFF", "RGBA"), ("WEBP", "RGBA")],
)
def test_alpha_goes_over_white(read, kind, mode):
    black = Image.fromarray(np.uint8([[[0, 0, 0, alpha] for alpha in (0, 128, 255)]]))
    photo = read(encoded(black.convert(mode), kind, lossless=True))
    assert pixels(photo) == [WHITE, (127, 127, 127), (0, 0, 0)]


@pytest.mark.parametrize("kind", ["GIF", "PNG"])
def test_a_transparent_palette_entry_is_white(read, kind):
    image = quarters().quantize(4)
    photo = read(encoded(image, kind, transparency=image.getpixel((0, 0))))
    assert_quarters(photo, [WHITE, *COLOURS[1:]])


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key", "other"),
    [
        (1, 0, "40", [0], WHITE),
        (2, 0, "60", [1], (170, 170, 170)),
        (4, 0, "12", [1], (34, 34, 34)),
        (8, 0, "0709", [7], (9, 9, 9)),
        (16, 0, "6464 6465", [0x6464], (100, 100, 100)),
        (8, 2, "010203 010204", [1, 2, 3], (1, 2, 4)),
        (16, 2, "010902090309 090009000900", [0x109, 0x209, 0x309], (9, 9, 9)),
    ],
)
def test_a_colour_key_is_white(read, depth, colour_type, row, key, other):
    photo = read(png((2, 1), depth, colour_type, [bytes.fromhex(row)], key))
    assert pixels(photo) == [WHITE, other]


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
@pytest.mark.parametrize(
    ("profile", "colour"),
    [(None, (0, 255, 255)), (b"damaged", (0, 255, 255)), (grey_ink_profile(), (119, 119, 119))],
    ids=["none", "damaged", "whole"],
)
def test_cmyk_follows_its_profile(read, kind, profile, colour):
    cyan = Image.new("CMYK", (64, 48), (255, 0, 0, 0))
    assert_quarters(read(encoded(cyan, kind, icc_profile=profile)), [colour] * 4)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_profile_for_another_colour_space_is_ignored(read, mode):
    image = quarters().quantize(4).convert(mode)
    assert_quarters(read(encoded(image, "PNG", icc_profile=grey_ink_profile())))


@pytest.mark.parametrize("kind", ["MPO", "TIFF", "HEIF"])
def test_further_pictures_in_a_photo_are_left_out(read, kind):
    others = [Image.new("RGB", (64, 48))]
    assert_quarters(read(encoded(quarters(), kind, save_all=True, append_images=others)))


def test_what_phones_append_to_a_jpeg_is_left_out(read, tmp_path):
    motion = write_video(tmp_path / "motion.mp4").read_bytes()
    depth, preview = Image.new("L", (64, 48)), Image.new("RGB", (32, 24))
    for trailer in (motion, encoded(depth, "JPEG"), encoded(preview, "JPEG", exif=exif(1))):
        assert_quarters(read(encoded(quarters(), "JPEG", exif=exif(1)) + trailer))


def test_a_tiled_heic_is_read_whole(read, monkeypatch):
    monkeypatch.setattr(pillow_heif.options, "GRID_TILE_SIZE", 64)
    content = encoded(quarters((256, 128)), "HEIF")
    assert b"grid" in content
    assert_quarters(read(content), size=(256, 128))


def tagged(image, kind, primaries, curve):
    """With a `colr` box of the type `nclx`, and no ICC profile."""
    if kind == "HEIF":
        tags = {"color_primaries": primaries, "transfer_characteristics": curve}
        return encoded(image, kind, quality=-1, chroma=444, matrix_coefficients=6, **tags)
    codes = {"color-primaries": str(primaries), "transfer-characteristics": str(curve)}
    content = encoded(image, kind, quality=100, subsampling="4:4:4", advanced=codes)
    before, box, after = content.partition(b"colrnclx")
    return before + box + struct.pack(">HH", primaries, curve) + after[4:]


@pytest.mark.parametrize("kind", ["HEIF", "AVIF"])
@pytest.mark.parametrize(
    ("primaries", "shown"), [(12, (215, 93, 31)), (1, (200, 100, 50)), (2, (200, 100, 50))]
)
def test_display_p3_that_is_only_tagged_is_converted(read, kind, primaries, shown):
    photo = read(tagged(Image.new("RGB", (64, 48), (200, 100, 50)), kind, primaries, 13))
    assert photo.getpixel((32, 24)) == pytest.approx(shown, abs=4)


@pytest.mark.long
def test_an_hdr_photo_comes_out_in_about_a_viewers_colours(read):
    signal = Image.fromarray(np.uint8(255 * hdr_signal(BARS, "HLG")[None] + 0.5))
    for kind in ("HEIF", "AVIF"):
        photo = read(tagged(signal.resize((192, 64), Image.NEAREST), kind, 9, 18))
        assert np.abs(bars(photo) - BARS).mean() < 20


def test_a_camera_raw_is_not_taken_for_its_preview(read):
    with pytest.raises(CommandError, match="only its preview"):
        read(encoded(quarters(), "TIFF", tiffinfo={ExifTags.Base.NewSubfileType: 1}))


@pytest.mark.parametrize("kind", _photo.ANIMATED)
def test_an_animation_is_a_video(read, path, kind):
    others = [Image.new("RGB", (64, 48), colour) for colour in COLOURS]
    options = {"save_all": True, "append_images": others, "duration": 100}
    assert read(encoded(quarters(), kind, **options)) is None
    assert len(_video.read(path, 8).frames) == 5


@pytest.mark.parametrize("name", ["a.mjpeg", "a.MJPG"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "PPM"])
def test_a_stream_of_pictures_is_a_video(tmp_path, name, kind):
    (tmp_path / name).write_bytes(encoded(quarters(), kind) * 3)
    assert _photo.read(tmp_path / name) is None
    assert _video.read(tmp_path / name, 8).times == pytest.approx([0, 0.04, 0.08])


@pytest.mark.parametrize(("name", "codec"), [("a.m2v", "mpeg2video"), ("a.mp4", "libx264")])
def test_a_video_named_as_a_photo_is_a_video(tmp_path, name, codec):
    path = write_video(tmp_path / name, codec=codec).rename(tmp_path / "a.png")
    assert _photo.read(path) is None
    assert len(_video.read(path, 4).frames) == 4


@pytest.mark.parametrize("size", [(1, 1), (4500, 2100), (1, 9000)])
def test_the_size_is_left_to_the_processor(read, size):
    assert read(encoded(Image.new("L", size), "JPEG")).size == size


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "JPEG"])
@pytest.mark.parametrize(
    ("dpi", "orientation", "size"),
    [
        ((204, 98), 1, (64, 100)),
        ((98, 204), 1, (133, 48)),
        ((204, 98), 6, (100, 64)),
        ((300, 300), 1, (64, 48)),
        ((300, 1), 1, (64, 48)),
    ],
)
def test_a_fax_has_the_shape_of_its_page(read, kind, dpi, orientation, size):
    assert read(encoded(quarters(), kind, dpi=dpi, exif=exif(orientation))).size == size


@pytest.mark.parametrize(
    ("bits", "tags", "samples"),
    [
        (12, {}, [0, 1606, 3212, 0]),
        (16, {281: 4095}, [0, 1606, 3212, 0]),  # This tag is the largest value of a sample.
        (16, {262: 0}, [65535, 39835, 14135, 65535]),  # This one says that zero is white.
        (8, {262: 0}, [255, 155, 55, 255]),
    ],
)
def test_a_scan_keeps_its_tones(read, bits, tags, samples):
    assert pixels(read(grey_tiff(samples, bits, tags))) == [(x,) * 3 for x in (0, 100, 200, 0)]


@pytest.mark.parametrize(("bits", "tags"), [(10, {}), (14, {}), (12, {262: 0})])
def test_a_scan_that_pillow_cannot_read_is_refused_with_the_cause(read, bits, tags):
    with pytest.raises(CommandError, match="has a bit depth that Pillow cannot read"):
        read(grey_tiff([0, 1, 2, 3], bits, tags))


def test_an_absurd_size_is_refused_before_decoding(read):
    with pytest.raises(CommandError, match="too large: over 250,000,000 pixels"):
        read(png((16_000, 16_000), 8, 2, []))


@pytest.mark.parametrize("kind", _photo.FORMATS)
def test_a_truncated_photo_is_refused_with_its_name_and_a_reason(read, path, kind):
    whole = encoded(Image.open(data.FOLDER / "astronaut.jpg").reduce(4), kind)
    for length in (20, len(whole) // 2, len(whole) * 95 // 100):
        with pytest.raises(CommandError, match=r"misleads.mp4: \w.*\Z"):
            read(whole[:length]) or _video.read(path, 8)


@pytest.mark.parametrize(("kind", "options"), [("PNG", {}), ("TIFF", {"compression": "tiff_lzw"})])
def test_damaged_pixels_are_refused_with_no_other_output(read, capfd, kind, options):
    content = bytearray(encoded(Image.open(data.FOLDER / "astronaut.jpg"), kind, **options))
    content[5000:5020] = b"\xff" * 20
    with pytest.raises(CommandError, match=r"cannot be read as a photo: \w"):
        read(content)
    assert capfd.readouterr() == ("", "")
