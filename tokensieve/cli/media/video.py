"""Frames from a video file, evenly spaced in time, as a player would show them."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from tokensieve.cli._common import CommandError
from tokensieve.cli.media._container import frame_period, open_video, scan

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


class Clip(NamedTuple):
    frames: list[Image.Image]
    """RGB, all of one size."""
    times: list[float]
    """Each frame's seconds from the first."""
    seconds: float


def read(path: Path, count: int) -> Clip:
    """`count` frames from the first to the last, or every frame of a shorter clip."""
    try:
        clip = _by_seeking(path, scan(path), count) or _by_decoding_all(path, count)
    except av.FFmpegError as error:
        problem = "truncated, damaged or not a video or photo"
        raise CommandError(f"{path}: {problem} ({error.strerror})") from error
    return clip._replace(frames=[frame.resize(clip.frames[0].size) for frame in clip.frames])


def _by_seeking(path: Path, stamps: list[int], count: int) -> Clip | None:
    """Quick on a long video. None if the container cannot seek to the very frames."""
    with open_video(path) as (container, video):
        if not stamps or not video.time_base:
            return None
        times = [float((stamp - stamps[0]) * video.time_base) for stamp in stamps]
        wanted, frames = _spread(times, count), []
        for index in wanted:
            try:
                container.seek(stamps[index], stream=video)
                decoded = container.decode(video)
                frame = next((f for f in decoded if f.pts is None or f.pts >= stamps[index]), None)
            except av.FFmpegError:
                return None
            if frame is None or frame.pts != stamps[index]:
                return None
            frames.append(_as_shown(frame, video))
        return Clip(frames, [times[index] for index in wanted], times[-1] + frame_period(video))


def _by_decoding_all(path: Path, count: int) -> Clip:
    with open_video(path) as (container, video):
        times, period = [frame.time for frame in container.decode(video)], frame_period(video)
    if not times:
        raise CommandError(f"{path}: no frame can be decoded")
    if None not in times and all(earlier < later for earlier, later in pairwise(times)):
        times = [time - times[0] for time in times]
    else:  # The timestamps are missing or made up.
        times = [index * period for index in range(len(times))]

    wanted = _spread(times, count)
    with open_video(path) as (container, video):
        frames = [_as_shown(f, video) for i, f in enumerate(container.decode(video)) if i in wanted]
    return Clip(frames, [times[index] for index in wanted], times[-1] + period)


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
    image: Image.Image = frame.to_image()
    width = max(1, round(image.width * (video.sample_aspect_ratio or 1)))
    image = image.resize((width, image.height))
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))

    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return image
    a, b, _, c, d = np.sign(np.frombuffer(bytes(matrix), np.int32)[:5]).tolist()
    return image.transpose(ORIENTATIONS[a, b, c, d]) if (a, b, c, d) in ORIENTATIONS else image
