"""Small media files, as cameras and editors write them."""

import io
import struct
import zlib
from fractions import Fraction

import av
import numpy as np
from PIL import Image

COLOURS = [(220, 30, 30), (30, 200, 30), (30, 30, 220), (230, 230, 40)]
BARS = [(200, 40, 40), (40, 170, 60), (50, 70, 200), (225, 170, 140), (128,) * 3, (255,) * 3]


def write_video(
    path, frames=12, size=(64, 48), codec="libx264", rotation=0, mirror=False, aspect=1,
    held=None, sound=None, **options,
):  # fmt: skip
    """Frame i is grey of level 10 + 8·i, with a white top-left corner.

    `frames` is a count, or the frames' times in tenths of a second. The last is shown for `held`
    seconds. `sound` is the codec of 2 s of silence.
    """
    width, height = size
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=10, options={"g": "5", **options})
        stream.width, stream.height = size
        stream.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        audio = sound and container.add_stream(sound, rate=44_100, layout="mono")
        packets = []
        for index, time in enumerate(range(frames) if isinstance(frames, int) else frames):
            pixels = np.full((height, width, 3), 10 + 8 * index, np.uint8)
            pixels[: height // 4, : width // 4] = 255
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 10)
            packets += stream.encode(frame)
        packets += stream.encode()
        if held:
            last = max(packets, key=lambda packet: packet.pts)
            last.duration = int(held / last.time_base)
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 88_200), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 44_100, 0
            packets += [*audio.encode(silence), *audio.encode()]
        container.mux(packets)
    if rotation or mirror:  # PyAV 15, which lmms-eval needs, cannot write an MP4's display matrix.
        cos, sin = (round(65536 * f(np.radians(rotation))) for f in (np.cos, np.sin))
        content, flip = bytearray(path.read_bytes()), -1 if mirror else 1
        matrix = flip * cos, -sin, 0, flip * sin, cos
        struct.pack_into(">5i", content, content.index(b"tkhd") + 44, *matrix)
        path.write_bytes(content)
    return path


def break_frames(path, numbers):
    """Zero the bytes of these frames of an MP4, counted in the file's order."""
    with av.open(str(path)) as container:
        places = [(packet.pos, packet.size) for packet in container.demux(video=0)]
    content = bytearray(path.read_bytes())
    for start, size in (places[number] for number in numbers):
        content[start : start + size] = bytes(size)
    path.write_bytes(content)
    return path


def hdr_signal(colours, curve):
    """sRGB as BT.2100's "PQ" or "HLG" signal in [0, 1], with white at BT.2408's 203 cd/m²."""
    srgb = np.array(colours) / 255
    linear = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    to_2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    nits = 203 * linear @ np.transpose(to_2020)
    if curve == "PQ":
        y = (nits / 10_000) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * y) / (1 + 2392 / 128 * y)) ** (2523 / 32)
    scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000)[:, None] ** (-1 / 6)
    upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


def write_bars(path, signal, primaries, curve, codec="libx265"):
    """A frame in 10-bit BT.2020 YUV, with a bar 32 pixels wide for each RGB row of `signal`."""
    y = signal @ [0.2627, 0.678, 0.0593]
    u, v = (signal[:, 2] - y) / 1.8814, (signal[:, 0] - y) / 1.4746
    frame = av.VideoFrame(32 * len(signal), 64, "yuv420p10le")
    for plane, codes in zip(
        frame.planes, (64 + 876 * y, 512 + 896 * u, 512 + 896 * v), strict=True
    ):
        rows = np.zeros((plane.height, plane.line_size // 2), "<u2")
        rows[:, : plane.width] = codes.round().repeat(plane.width // len(signal))
        plane.update(rows.tobytes())
    # With B-frames, x265 takes the decoding times of a clip this short from uninitialised memory.
    options = {"crf": "1", "x265-params": "log-level=none:bframes=0"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 10, options)
        stream.width, stream.height, stream.pix_fmt = frame.width, frame.height, frame.format.name
        for each in (frame, stream.codec_context):
            each.colorspace, each.color_range = 9, 1
            each.color_primaries, each.color_trc = primaries, curve
        frame.pts = 0
        (packet,) = *stream.encode(frame), *stream.encode()
        assert packet.dts == 0
        container.mux(packet)
    return path


def bars(image):
    return np.asarray(image)[32, 16::32].astype(int)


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


def remux(source, path, start=0, **options):
    """An MP4 keeps the packets from before the second `start`, behind an edit list."""
    with av.open(str(source)) as old, av.open(str(path), "w", options=options) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in old.demux(video=0):
            if packet.size:
                shift = round(start / packet.time_base)
                packet.pts, packet.dts, packet.stream = (
                    packet.pts - shift,
                    packet.dts - shift,
                    stream,
                )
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


def grey_tiff(samples, bits, tags=()):
    """One row of unsigned samples. `tags` adds or replaces tags, by their numbers."""
    if bits == 16:
        data = np.array(samples, "<u2").tobytes()
    else:
        data = np.packbits([int(bit) for x in samples for bit in f"{x:0{bits}b}"]).tobytes()
    usual = {256: len(samples), 257: 1, 258: bits, 259: 1, 262: 1, 273: 8, 278: 1, 279: len(data)}
    entries = [
        struct.pack("<HHII", tag, 4, 1, x) for tag, x in sorted((usual | dict(tags)).items())
    ]
    start = b"II*\0" + struct.pack("<I", 8 + len(data))
    return start + data + struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)


def grey_ink_profile():
    """An ICC profile for a press on which each ink prints a mid grey, and all four print black."""
    ramp, identity = bytes(range(256)), struct.pack(">9i", *np.eye(3, dtype=int).flatten() << 16)
    corners = bytes([255, 128, 128]) + bytes([128, 128, 128]) * 14 + bytes([0, 128, 128])
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
