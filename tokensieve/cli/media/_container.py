"""Open a video file, list its frames, and refuse one that ends early."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import av
import av.container
import av.stream

from tokensieve.cli._common import CommandError

ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
JPEG_START = b"\xff\xd8\xff"


def first_bytes(path: Path, count: int) -> bytes:
    if not os.path.isfile(path):
        raise CommandError(f"{path}: {'not a file' if os.path.exists(path) else 'no such file'}")
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error


@contextmanager
def open_video(path: Path) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
    # FFmpeg would take an MJPEG stream that is named .jpg for one picture.
    demuxer = "jpeg_pipe" if first_bytes(path, 3) == JPEG_START else None
    # An absolute path, so that FFmpeg takes no part of the name for a protocol.
    with av.open(str(path.resolve()), format=demuxer, metadata_errors="replace") as container:
        cover = av.stream.Disposition.attached_pic
        streams = [stream for stream in container.streams.video if not stream.disposition & cover]
        if not streams or container.format.name == "tty":  # FFmpeg would film a text file.
            raise CommandError(f"{path}: has no video stream")
        if streams[0].codec_context is None:
            raise CommandError(f"{path}: PyAV has no decoder for this video")
        yield container, streams[0]


def second_packet(path: Path) -> bytes:
    """In a raw stream of pictures, the second. Empty if FFmpeg finds no such stream."""
    with suppress(av.FFmpegError, CommandError), open_video(path) as (container, video):
        if container.format.name.endswith("_pipe"):
            return b"".join(map(bytes, islice(container.demux(video), 1, 2)))
    return b""


def frame_period(video: av.VideoStream) -> float:
    return 1 / float(video.guessed_rate or video.average_rate or 25)


def scan(path: Path) -> list[int]:
    """The frames' timestamps in order, without decoding. Empty if any is missing."""
    with open_video(path) as (container, video):
        stamps: list[int | None] = []
        reached, cut_short = 0.0, False
        for packet in container.demux():
            if packet.size:
                cut_short = packet.is_corrupt
                if packet.stream.index == video.index and not packet.is_discard:
                    stamps.append(packet.pts)
                stamp = packet.dts if packet.pts is None else packet.pts
                if stamp is not None and packet.time_base:
                    end = float((stamp + (packet.duration or 0)) * packet.time_base)
                    reached = max(reached, end)

        kind = container.format.name.partition(",")[0]
        if kind in ("mov", "matroska"):  # Elsewhere the duration can be FFmpeg's guess.
            promised = (container.duration or 0) / av.time_base
            cut_short |= reached < promised - max(0.25, 2 * frame_period(video))
        if cut_short or path.stat().st_size < _declared_bytes(path, kind):
            raise CommandError(f"{path}: truncated: its data ends at {reached:.1f} s")
    known = sorted(stamp for stamp in stamps if stamp is not None)
    return known if len(known) == len(stamps) else []


def _declared_bytes(path: Path, kind: str) -> float:
    """The file size in the header of a format whose duration cannot be trusted; otherwise 0."""
    header = first_bytes(path, 4096)
    if kind == "avi" and header[4:8] != b"\xff" * 4:  # All ones stands for an unknown size.
        return int.from_bytes(header[4:8], "little") + 8
    if kind == "asf" and (at := header.find(ASF_FILE_PROPERTIES)) >= 0:
        return int.from_bytes(header[at + 40 : at + 48], "little")
    if kind == "flv" and (at := header.find(b"\x00\x08filesize\x00")) >= 0:
        return float(struct.unpack_from(">d", header + bytes(8), at + 11)[0])
    return 0
