"""Frames from a video file, evenly spaced in time, as a player would show them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, dropwhile, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from PIL import Image, ImageSequence

from tokensieve.cli._common import CommandError, say
from tokensieve.cli.media import _colour

LONGEST_SIDE = 2048  # The model's processor goes no larger.
MOST_FRAMES = 256  # Bounds the memory spent before the model can say how many it takes.

# By the signs of the display matrix's upper-left 2×2 block.
ORIENTATIONS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}

Broken = dict[int | None, str]
"""By a frame's timestamp, why the decoder refused it."""


class Clip(NamedTuple):
    frames: list[Image.Image]
    """RGB, all of one size."""
    times: list[float]
    """Each frame's seconds from the first."""
    seconds: float


def read(path: Path, count: int) -> Clip:
    """`count` frames from the first to the last, or every frame of a shorter clip."""
    broken: Broken = {}
    try:
        with _open(path) as (container, video):
            if container.format.name == "webp_pipe":  # Only Pillow decodes its animations.
                return _by_pillow(path, count)
            stamps, held, cut_at = _scan(container, video)
        clip = _by_seeking(path, stamps, count, broken) or _by_decoding_all(path, count, broken)
    except (av.FFmpegError, OSError) as error:
        problem = "truncated, damaged or not a video or photo"
        raise CommandError(f"{path}: {problem} ({error.strerror or error})") from error
    if cut_at:
        say(f"Warning: {path} seems to be cut short: its data ends at {cut_at:.1f} s")
    if broken:
        say(f"Warning: {path} has broken frames, so neighbours stand in ({min(broken.values())})")
    frames = [frame.resize(clip.frames[0].size) for frame in clip.frames]
    return Clip(frames, clip.times, clip.seconds + held)  # Both stop at the last frame's start.


@contextmanager
def _open(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    # An absolute path, so that FFmpeg takes no part of the name for a protocol.
    with av.open(str(path.resolve()), metadata_errors="replace") as file:
        streams = [s for s in file.streams.video if not s.disposition & Disposition.attached_pic]
        if not streams or file.format.name == "tty":  # FFmpeg would film a text file.
            raise CommandError(f"{path}: has no video stream")
        video = min(streams, key=lambda stream: stream.frames == 1)  # An AVIF lists a still first.
        if video.codec_context is None:
            raise CommandError(f"{path}: PyAV has no decoder for this video")
        yield file, video


def _period(video: av.VideoStream) -> float:
    return 1 / float(video.guessed_rate or video.average_rate or 25)


def _packets(container: InputContainer, *streams: av.VideoStream) -> Iterator[Any]:
    with suppress(av.FFmpegError):  # A file that was cut can end in an error.
        yield from (packet for packet in container.demux(*streams) if packet.size)


def _decode(video: av.VideoStream, packets: Iterator[Any], broken: Broken) -> Iterator[Any]:
    for packet, following in pairwise(chain(packets, [None, None])):  # None drains the decoder.
        if packet and packet.is_corrupt and not following:
            continue  # Given half a frame, a decoder makes up the rest, or loses those before it.
        try:
            yield from video.decode(packet)
        except av.FFmpegError as error:
            broken[packet.pts if packet else None] = str(error.strerror)


def _scan(container: InputContainer, video: av.VideoStream) -> tuple[list[int], float, float]:
    """The frames' timestamps, the last frame's seconds, and where the data ends if early, or 0."""
    frames, reached, partial = [], 0.0, False
    previous: dict[int, int] = {}
    for packet in _packets(container):
        stream, partial = packet.stream.index, packet.is_corrupt
        if stream == video.index and not packet.is_discard:
            frames.append((packet.pts, packet.duration or 0))
        if (start := packet.dts if packet.pts is None else packet.pts) is not None:
            end = start + (packet.duration or start - previous.get(stream, start))
            reached, previous[stream] = max(reached, float(end * packet.time_base)), start
    early = reached < (container.duration or 0) / av.time_base - max(0.25, 2 * _period(video))
    cut_at = reached if partial or (early and len(frames) != video.frames) else 0
    if partial and stream == video.index:
        del frames[-1:]
    if not frames or not video.time_base or any(stamp is None for stamp, _ in frames):
        return [], _period(video), cut_at
    last, held = max(frames)
    if video.duration:  # MP4 can give a reordered frame the length of another.
        held = min(held, (video.start_time or 0) + video.duration - last)
    return sorted(s for s, _ in frames), max(float(held * video.time_base), _period(video)), cut_at


def _by_seeking(path: Path, stamps: list[int], count: int, broken: Broken) -> Clip | None:
    """Quick on a long video. None if the container cannot seek to the very frames."""
    with _open(path) as (container, video), suppress(av.FFmpegError):
        while video.time_base and (stamps := [s for s in stamps if s not in broken]):
            times = [float((stamp - stamps[0]) * video.time_base) for stamp in stamps]
            wanted, frames = _spread(times, count), []
            for stamp in (stamps[index] for index in wanted):
                container.seek(stamp, stream=video)
                # Whole frames would pass for broken if decoding did not start at a keyframe.
                packets = dropwhile(lambda p: not p.is_keyframe, _packets(container, video))
                decoded = _decode(video, packets, broken)
                frame = next((f for f in decoded if f.pts is None or f.pts >= stamp), None)
                if stamp in broken:
                    break  # Choose again from the others.
                if frame is None or frame.pts != stamp:
                    return None
                frames.append(_as_shown(frame, video))
            else:
                return Clip(frames, [times[index] for index in wanted], times[-1])
    return None


def _by_decoding_all(path: Path, count: int, broken: Broken) -> Clip:
    with _open(path) as (container, video):
        stamps = [frame.pts for frame in _decode(video, _packets(container, video), broken)]
        if not stamps:
            reason = min(broken.values(), default="its video stream has no whole frame")
            raise CommandError(f"{path}: no frame can be decoded ({reason})")
        if None not in stamps and all(earlier < later for earlier, later in pairwise(stamps)):
            seconds = [float(stamp * video.time_base) for stamp in stamps]
            times = [time - seconds[0] for time in seconds]
        else:  # The timestamps are missing or made up.
            times = [index * _period(video) for index in range(len(stamps))]

    wanted = _spread(times, count)
    with _open(path) as (container, video):
        decoded = enumerate(_decode(video, _packets(container, video), broken))
        frames = [_as_shown(frame, video) for index, frame in decoded if index in wanted]
    return Clip(frames, [times[index] for index in wanted], times[-1])


def _by_pillow(path: Path, count: int) -> Clip:
    with Image.open(path) as image:
        times = [0.0]
        for frame in ImageSequence.Iterator(image):
            frame.load()
            times.append(times[-1] + (frame.info["duration"] or 100) / 1000)  # As browsers do.
        wanted = _spread(times[:-1], count)
        frames = [_colour.to_srgb(ImageSequence.Iterator(image)[index]) for index in wanted]
    for frame in frames:
        frame.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return Clip(frames, [times[index] for index in wanted], times[-1])


def _spread(times: Sequence[float], count: int) -> list[int]:
    """Distinct frames, each as near to an evenly spaced time as those around it allow."""
    count = min(count, len(times))
    if count > MOST_FRAMES:
        raise CommandError(f"at most {MOST_FRAMES} frames can be read: lower --frames")
    nearest = np.interp(np.linspace(0, times[-1], count), times, np.arange(len(times))).round()
    chosen = [-1]
    for remaining, index in zip(range(count, 0, -1), nearest, strict=True):
        chosen.append(min(max(int(index), chosen[-1] + 1), len(times) - remaining))
    return chosen[1:]


def _as_shown(frame: av.VideoFrame, video: av.VideoStream) -> Image.Image:
    """Cameras store the sensor's pixels, with a shape and an orientation to show them in."""
    image = _colour.frame_to_srgb(frame)
    width = max(1, round(image.width * (video.sample_aspect_ratio or 1)))
    image = image.resize((width, image.height))
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))

    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return image
    a, b, _, c, d = np.sign(np.frombuffer(bytes(matrix), np.int32)[:5]).tolist()
    return image.transpose(ORIENTATIONS[a, b, c, d]) if (a, b, c, d) in ORIENTATIONS else image
