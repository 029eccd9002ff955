"""Small media files, as cameras and editors write them."""

import io
import struct
import zlib
from fractions import Fraction

import av
import numpy as np
from PIL import Image

COLOURS = [(220, 30, 30), (30, 200, 30), (30, 30, 220), (230, 230, 40)]


def write_video(
    path, frames=12, size=(64, 48), codec="libx264", rotation=0, mirror=False, aspect=1
):
    """Frame i is grey of level 10 + 8·i, with a white top-left corner.

    `frames` is a count, or the frames' times in tenths of a second.
    """
    width, height = size
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=10, options={"g": "5"})
        stream.width, stream.height = size
        stream.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        if rotation or mirror:
            stream.set_display_rotation(rotation, hflip=mirror)
        for index, time in enumerate(range(frames) if isinstance(frames, int) else frames):
            pixels = np.full((height, width, 3), 10 + 8 * index, np.uint8)
            pixels[: height // 4, : width // 4] = 255
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_audio(path, cover=False):
    with av.open(str(path), "w") as container:
        sound = container.add_stream("flac", rate=8000, layout="mono")
        if cover:
            art = container.add_stream("png", width=16, height=16, pix_fmt="rgb24")
            art.disposition = av.stream.Disposition.attached_pic.value
            picture = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")
            container.mux([*art.encode(picture), *art.encode()])
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), "s16", "mono")
        frame.sample_rate = 8000
        container.mux([*sound.encode(frame), *sound.encode()])
    return path


def remux(source, path, **options):
    with av.open(str(source)) as old, av.open(str(path), "w", options=options) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in old.demux(video=0):
            if packet.size:
                packet.stream = stream
                new.mux(packet)
    return path


def quarters(size=(64, 48)):
    """A picture with `COLOURS` in its quarters, row by row."""
    return Image.fromarray(np.uint8(COLOURS).reshape(2, 2, 3)).resize(size, Image.NEAREST)


def encoded(image, kind, **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def png(size, depth, colour_type, rows, key=None):
    """For what Pillow cannot write: any depth with a transparent colour, or a false size."""
    chunks = {
        b"IHDR": struct.pack(">IIBB3x", *size, depth, colour_type),
        b"tRNS": key and struct.pack(f">{len(key)}H", *key),
        b"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        for name, body in chunks.items()
        if body is not None
    )


def grey_ink_profile():
    """An ICC profile for a press on which each ink prints a mid grey, and all four print black."""
    ramp, identity = bytes(range(256)), struct.pack(">9i", *np.eye(3, dtype=int).flatten() << 16)
    corners = bytes([255, 128, 128]) + bytes([128, 128, 128]) * 14 + bytes([0, 128, 128])
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
