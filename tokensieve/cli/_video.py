"""Evenly spaced, upright frames from a video file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import av
import av.container
import av.stream
from PIL import Image

from tokensieve.cli._common import CommandError

LONGEST_SIDE = 2048  # The model's processor goes no larger.


class Clip(NamedTuple):
    frames: list[Image.Image]
    """RGB, all of one size."""
    times: list[float]
    """Each frame's seconds from the first."""
    seconds: float


def read(path: Path, count: int) -> Clip:
    """`count` frames from the first to the last, or every frame of a shorter clip."""
    if not os.path.isfile(path):
        raise CommandError(f"{path}: {'not a file' if os.path.exists(path) else 'no such file'}")
    try:
        stamps, period = _scan(path)
        frames, total = _by_seeking(path, stamps, count), len(stamps)
        times = [frame.time - frames[0].time for frame in frames]
        if not frames:  # Its timestamps are missing or made up, so go by the frame rate.
            frames, total = _by_decoding_all(path, count)
            times = [index * period for index in _spread(total, count)]
        if not frames:
            raise CommandError(f"{path}: no frame can be decoded")
        images = [_upright(frame) for frame in frames]
    except av.FFmpegError as error:
        raise CommandError(
            f"{path}: truncated, damaged or not a video ({error.strerror})"
        ) from error

    seconds = times[-1] + period if len(frames) > 1 else total * period
    return Clip([image.resize(images[0].size) for image in images], times, seconds)


@contextmanager
def _open(path: Path) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
    # An absolute path, so that FFmpeg takes no part of the name for a protocol.
    with av.open(str(path.resolve()), metadata_errors="replace") as container:
        for stream in container.streams.video:
            if not stream.disposition & av.stream.Disposition.attached_pic:  # Not an album's cover.
                if stream.codec_context is None:
                    raise CommandError(f"{path}: PyAV has no decoder for this video")
                yield container, stream
                return
        raise CommandError(f"{path}: has no video stream")


def _scan(path: Path) -> tuple[list[int], float]:
    """The frames' timestamps and period, without decoding. Refuses a file that ends early."""
    with _open(path) as (container, video):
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
        period = 1 / float(video.guessed_rate or video.average_rate or 25)
        promised = (container.duration or 0) / av.time_base
    if cut_short or (reached and reached < promised - max(0.25, 2 * period)):
        raise CommandError(f"{path}: truncated: its data ends at {reached:.1f} s")
    known = sorted(stamp for stamp in stamps if stamp is not None)
    return known if len(known) == len(stamps) else [], period


def _by_seeking(path: Path, stamps: list[int], count: int) -> list[av.VideoFrame]:
    """Quick on a long video. Empty if the container cannot seek to the very frames."""
    frames = []
    with _open(path) as (container, video):
        for index in _spread(len(stamps), count):
            try:
                container.seek(stamps[index], stream=video)
                decoded = container.decode(video)
                frame = next((f for f in decoded if f.pts is None or f.pts >= stamps[index]), None)
            except av.FFmpegError:
                return []
            if frame is None or frame.pts != stamps[index]:
                return []
            frames.append(frame)
    return frames


def _by_decoding_all(path: Path, count: int) -> tuple[list[av.VideoFrame], int]:
    with _open(path) as (container, video):
        total = sum(1 for _ in container.decode(video))
    wanted = set(_spread(total, count))
    with _open(path) as (container, video):
        return [f for index, f in enumerate(container.decode(video)) if index in wanted], total


def _spread(total: int, count: int) -> list[int]:
    count = min(count, total)
    return [round(i * (total - 1) / max(count - 1, 1)) for i in range(count)]


def _upright(frame: av.VideoFrame) -> Image.Image:
    """Phones store the sensor's pixels, with an angle to show them at."""
    image: Image.Image = frame.to_image()
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return image.rotate(frame.rotation, expand=True)
