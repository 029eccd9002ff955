"""Read frames from a video file, evenly spaced in time, as a player would show them."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, dropwhile, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition
from PIL import Image, ImageSequence

from tokensieve._console import CommandError, say
from tokensieve.evaluation.media import _colour

LONGEST_SIDE = 2048  # The model's processor goes no larger.
MOST_FRAMES = 256  # Bounds the memory spent before the model can say how many it takes.

# A longer gap between two frames, in seconds, is a jump of the clock and not a frame that is held.
# The first limit is FFmpeg's own, for formats such as MPEG-TS whose clocks are known to jump.
LONGEST_GAP_IN_A_STREAM, LONGEST_GAP = 10, 600
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop a WebM's transparency.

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
"""The decoder's reason for each frame that it refused, by the frame's timestamp."""


class Clip(NamedTuple):
    frames: list[Image.Image]
    """RGB images, all of one size."""
    times: list[float]
    """The time of each frame, in seconds after the first."""
    seconds: float


class _Scan(NamedTuple):
    """What the packets say before any of them is decoded."""

    stamps: list[int]
    """The frames' timestamps in ascending order, or none if they cannot be trusted."""
    keyframes: list[int]
    held: float
    """How many seconds the last frame is shown for."""
    cut_at: float
    """The second at which the data ends if that is too early, and otherwise 0."""
    jumps: bool


def read(path: Path, count: int) -> Clip:
    """Return `count` frames from the first to the last, or every frame of a shorter clip."""
    broken: Broken = {}
    try:
        with _open(path) as (container, video):
            if _needs_pillow(container):
                return _by_pillow(path, count)
            scan = _scan(container, video)
        clip = _by_seeking(path, scan, count, broken) or _by_decoding_all(path, scan, count, broken)
    except (av.FFmpegError, OSError) as error:
        problem = "truncated, damaged or not a video or photo"
        raise CommandError(f"{path}: {problem} ({error.strerror or error})") from error
    if scan.cut_at:
        say(f"Warning: {path} seems to be cut short: its data ends at {scan.cut_at:.1f} s")
    if scan.jumps:
        say(f"Warning: the clock of {path} jumps, so its frames are taken to be evenly spaced")
    if broken:
        say(f"Warning: {path} has broken frames, so neighbours stand in ({min(broken.values())})")
    frames = [frame.resize(clip.frames[0].size) for frame in clip.frames]
    return Clip(frames, clip.times, clip.seconds + scan.held)  # Both stop as the last frame starts.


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


def _needs_pillow(container: InputContainer) -> bool:
    """FFmpeg decodes no animated WebP, and leaves an AVIF's transparency in a second stream."""
    animations = sum(stream.frames > 1 for stream in container.streams.video)
    is_avif = container.metadata.get("major_brand") == "avis"
    return container.format.name == "webp_pipe" or (is_avif and animations > 1)


def _period(video: av.VideoStream) -> float:
    return 1 / float(video.guessed_rate or video.average_rate or 25)


def _packets(container: InputContainer, *streams: av.VideoStream) -> Iterator[Any]:
    with suppress(av.FFmpegError):  # A file that was cut can end in an error.
        yield from (packet for packet in container.demux(*streams) if packet.size)


def _decode(video: av.VideoStream, packets: Iterator[Any], broken: Broken) -> Iterator[Any]:
    decoder: Any = video
    if video.codec_context.name in ALPHA_DECODERS and "alpha_mode" in map(
        str.lower, video.metadata
    ):
        decoder = av.CodecContext.create(ALPHA_DECODERS[video.codec_context.name], "r")
    for packet, following in pairwise(chain(packets, [None, None])):  # None drains the decoder.
        if packet and packet.is_corrupt and not following:
            continue  # Given half a frame, a decoder makes up the rest, or loses those before it.
        try:
            yield from decoder.decode(packet)
        except av.FFmpegError as error:
            broken[packet.pts if packet else None] = str(error.strerror)


def _scan(container: InputContainer, video: av.VideoStream) -> _Scan:
    frames, clock, reached, partial = [], [], 0.0, False
    previous: dict[int, int] = {}
    for packet in _packets(container):
        stream, partial = packet.stream.index, packet.is_corrupt
        if stream == video.index and not packet.is_discard:
            frames.append((packet.pts, packet.duration or 0, packet.is_keyframe))
            clock += [] if packet.dts is None else [packet.dts * packet.time_base]
        if (start := packet.dts if packet.pts is None else packet.pts) is not None:
            end = start + (packet.duration or start - previous.get(stream, start))
            reached, previous[stream] = max(reached, float(end * packet.time_base)), start
    is_stream = Flags.ts_discont in Flags(container.format.flags)
    longest = max(LONGEST_GAP_IN_A_STREAM if is_stream else LONGEST_GAP, 2 * _period(video))
    jumps = any(not 0 <= later - earlier <= longest for earlier, later in pairwise(clock))
    early = reached < (container.duration or 0) / av.time_base - max(0.25, 2 * _period(video))
    cut_at = reached if partial or (early and not jumps and len(frames) != video.frames) else 0
    if partial and stream == video.index:
        del frames[-1:]
    if jumps or not frames or not video.time_base or any(frame[0] is None for frame in frames):
        return _Scan([], [], _period(video), cut_at, jumps)
    frames.sort()
    last, held, _ = frames[-1]
    if video.duration:  # MP4 can give a reordered frame the length of another.
        held = min(held, (video.start_time or 0) + video.duration - last)
    stamps, keyframes = [s for s, _, _ in frames], [s for s, _, is_key in frames if is_key]
    return _Scan(
        stamps, keyframes, max(float(held * video.time_base), _period(video)), cut_at, False
    )


def _by_seeking(path: Path, scan: _Scan, count: int, broken: Broken) -> Clip | None:
    """This is quick on a long video. It returns None if it cannot reach the exact frames."""
    with _open(path) as (container, video), suppress(av.FFmpegError):
        while video.time_base and (stamps := [s for s in scan.stamps if s not in broken]):
            times = [float((stamp - stamps[0]) * video.time_base) for stamp in stamps]
            wanted, frames, group = _spread(times, count), [], -1
            for stamp in (stamps[index] for index in wanted):
                # Unless a keyframe has come since the last wanted frame, decoding just goes on.
                earlier, group = group, bisect(scan.keyframes, stamp)
                if group != earlier:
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


def _by_decoding_all(path: Path, scan: _Scan, count: int, broken: Broken) -> Clip:
    with _open(path) as (container, video):
        stamps = [frame.pts for frame in _decode(video, _packets(container, video), broken)]
        if not stamps:
            reason = min(broken.values(), default="its video stream has no whole frame")
            raise CommandError(f"{path}: no frame can be decoded ({reason})")
        if not scan.jumps and None not in stamps and all(a < b for a, b in pairwise(stamps)):
            seconds = [float(stamp * video.time_base) for stamp in stamps]
            times = [time - seconds[0] for time in seconds]
        else:  # The timestamps are missing, are made up, or jump.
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
    """Choose distinct frames, each as near to an evenly spaced time as its neighbours allow."""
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
