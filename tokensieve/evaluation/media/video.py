"""Read frames from a video file, evenly spaced in time, as a player would show them."""

import itertools
import math
from bisect import bisect
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition
from PIL import Image, ImageOps, ImageSequence

from tokensieve._console import CommandError, say
from tokensieve.evaluation.media import _colour

MOST_FRAMES = 256  # Frames are held at their full size, and a model may take any number.

# A longer gap between two frames, in seconds, is a jump of the clock and not a frame that is held.
# The first limit is FFmpeg's own, for formats such as MPEG-TS whose clocks are known to jump.
LONGEST_GAP_IN_A_STREAM, LONGEST_GAP = 10, 600
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop a WebM's transparency.

Span = tuple[float, float]
WHOLE = (0, math.inf)


class Clip(NamedTuple):
    frames: list[Image.Image]
    """RGB images, all of one size."""
    times: list[float]
    """The time of each frame, in seconds after the first."""
    seconds: float


class _Index(NamedTuple):
    """What the packets say before any is decoded. Frames are numbered in the order of showing."""

    times: list[float]
    """When each frame starts, and then when the last one ends."""
    numbers: list[int]
    """The frame that each packet holds, or -1 if it is only there for others to refer to."""
    keyframes: dict[int, int]
    """For each frame at which decoding can start, the place of its packet."""
    is_counted: bool
    """Whether the order is unknown, so that frames must be counted as the decoder gives them."""


def read(path: Path, count: int, span: Span = WHOLE) -> Clip:
    """Return `count` frames from the first to the last of `span`, or all if there are fewer."""
    clip, warnings = _read(path, count, span, count)
    for warning in warnings:
        say(f"Warning: {warning}")
    return clip


def preview(path: Path, count: int) -> Clip:
    """Return the times that `read` would, with the first frame in the place of every frame."""
    clip, _ = _read(path, count, WHOLE, 1)
    if len(clip.times) > MOST_FRAMES:
        raise CommandError(f"at most {MOST_FRAMES} frames can be read: lower --frames")
    return clip._replace(frames=clip.frames * len(clip.times))


def _read(path: Path, count: int, span: Span, most: int) -> tuple[Clip, list[str]]:
    """Choose `count` frames, and decode the first `most` of them."""
    warnings: list[str] = []
    try:
        with _open(path) as (container, video):
            # FFmpeg decodes no animated WebP, and leaves an AVIF's transparency in a second stream.
            animations = sum(stream.frames > 1 for stream in container.streams.video)
            is_avif = container.metadata.get("major_brand") == "avis"
            if container.format.name == "webp_pipe" or (is_avif and animations > 1):
                return _by_pillow(path, count, span, most), warnings
            index = _scan(path, container, video, warnings)
        return _by_pyav(path, index, count, span, most, warnings), warnings
    except (av.FFmpegError, OSError) as error:
        problem = "truncated, damaged or not a video or photo"
        raise CommandError(f"{path}: {problem} ({error.strerror or error})") from error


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


def _packets(container: InputContainer, *streams: av.VideoStream) -> Iterator[Any]:
    with suppress(av.FFmpegError):  # A file that was cut can end in an error.
        yield from (packet for packet in container.demux(*streams) if packet.size)


def _scan(path: Path, container: InputContainer, video: Any, warnings: list[str]) -> _Index:
    packets, clock, reached, partial, previous = [], [], 0.0, False, dict[int, int]()
    for packet in _packets(container):
        stream, partial = packet.stream.index, packet.is_corrupt
        if stream == video.index:
            packets.append((packet.pts, packet.duration, packet.is_keyframe, packet.is_discard))
            clock += [] if packet.dts is None else [packet.dts * packet.time_base]
        if (start := packet.dts if packet.pts is None else packet.pts) is not None:
            end = start + (packet.duration or start - previous.get(stream, start))
            reached, previous[stream] = max(reached, float(end * packet.time_base)), start
    period = 1 / float(video.guessed_rate or video.average_rate or 25)
    is_stream = Flags.ts_discont in Flags(container.format.flags)
    longest = max(LONGEST_GAP_IN_A_STREAM if is_stream else LONGEST_GAP, 2 * period)
    if jumps := any(
        not 0 <= later - earlier <= longest for earlier, later in itertools.pairwise(clock)
    ):
        warnings.append(f"the clock of {path} jumps, so its frames are taken to be evenly spaced")
    early = reached < (container.duration or 0) / av.time_base - max(0.25, 2 * period)
    if partial or (early and not jumps and len(packets) != video.frames):
        warnings.append(f"{path} seems to be cut short: its data ends at {reached:.1f} s")
    if partial and stream == video.index:
        del packets[-1]  # Given half a frame, a decoder makes up the rest.

    stamps = {place: stamp for place, (stamp, *_, hidden) in enumerate(packets) if not hidden}
    places, times = [*stamps], [number * period for number in range(len(stamps) + 1)]
    if is_timed := bool(stamps and not jumps and None not in stamps.values()):
        places.sort(key=stamps.__getitem__)
        last, held, *_ = packets[places[-1]]
        if video.duration:  # MP4 can give a reordered frame the length of another.
            held = min(held or 0, (video.start_time or 0) + video.duration - last)
        times = [float((stamps[place] - stamps[places[0]]) * video.time_base) for place in places]
        times.append(times[-1] + max(float((held or 0) * video.time_base), period))
    numbers = {place: number for number, place in enumerate(places)}
    # An AVI has no times of showing, and for H.264 FFmpeg makes them up in the order of the file.
    is_made_up = container.format.name == "avi" and places == [*stamps]
    is_counted = video.codec_context.has_b_frames and (is_made_up or not is_timed)
    keyframes = {numbers[x]: x for x in places if packets[x][2] and not is_counted}
    return _Index(times, [numbers.get(x, -1) for x in range(len(packets))], keyframes, is_counted)


def _decode(
    container: InputContainer, video: Any, index: _Index, wanted: set[int], errors: list[str]
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield the frames from a keyframe to each wanted one. Other packets are not decoded."""
    decoder, goals, counted = video.codec_context, deque(sorted(wanted)), itertools.count()
    if decoder.name in ALPHA_DECODERS and "alpha_mode" in map(str.lower, video.metadata):
        decoder = av.CodecContext.create(ALPHA_DECODERS[decoder.name], "r")
    keyframes, starts = [*index.keyframes], [0, *index.keyframes.values()]
    packets = (packet for _, packet in zip(index.numbers, _packets(container, video), strict=False))
    for place, packet in enumerate(itertools.chain(packets, [None])):  # None drains the decoder.
        if not goals:
            return
        if place < starts[bisect(keyframes, goals[0])]:
            decoder.flush_buffers()
            continue
        if packet:
            packet.pts = index.numbers[place]  # The decoder hands this on to the frame.
        try:
            for frame in decoder.decode(packet):
                number = next(counted) if index.is_counted else frame.pts
                while goals and goals[0] <= number:
                    goals.popleft()
                if 0 <= number < len(index.times) - 1:
                    yield number, frame
        except av.FFmpegError as error:
            errors.append(str(error.strerror))


def _by_pyav(
    path: Path, index: _Index, count: int, span: Span, most: int, warnings: list[str]
) -> Clip:
    """Decode the chosen frames. If one does not come out, choose again from the others."""
    whole, frames = set(range(len(index.times) - 1)), dict[int, Image.Image]()
    errors, margin = list[str](), 0
    while numbers := sorted(whole):
        times = [time - index.times[numbers[0]] for time in index.times]
        chosen = [numbers[x] for x in _spread([times[x] for x in numbers], count, span)]
        if not (missing := set(chosen[:most]) - frames.keys()):
            if errors:
                warnings.append(f"{path} has broken frames, so neighbours stand in ({min(errors)})")
            size = frames[chosen[0]].size
            shown = [frames.pop(number).resize(size) for number in chosen[:most]]
            return Clip(shown, [times[number] for number in chosen], times[numbers[-1] + 1])
        # Damage comes in stretches, so each further round tries more of the neighbours.
        tried = whole & {near for x in missing for near in range(x - margin, x + margin + 1)}
        whole, margin = whole - tried, 4 * margin + 4
        with _open(path) as (container, video):
            for number, frame in _decode(container, video, index, tried, errors):
                whole.add(number)
                if number in missing:
                    frames[number] = _as_shown(frame, video)
    reason = min(errors, default="its video stream has no whole frame")
    raise CommandError(f"{path}: no frame can be decoded ({reason})")


def _by_pillow(path: Path, count: int, span: Span, most: int) -> Clip:
    with Image.open(path) as image:
        times = [0.0]
        for frame in ImageSequence.Iterator(image):
            frame.load()
            times.append(times[-1] + (frame.info["duration"] or 100) / 1000)  # As browsers do.
        chosen = _spread(times[:-1], count, span)
        frames = [_colour.to_srgb(ImageSequence.Iterator(image)[x]) for x in chosen[:most]]
    return Clip(frames, [times[number] for number in chosen], times[-1])


def _spread(times: Sequence[float], count: int, span: Span) -> list[int]:
    """Choose distinct frames, each as near to an evenly spaced time as its neighbours allow."""
    # These are the frames that are on the screen as the span starts and as it ends.
    first, last = (max(bisect(times, time + 1e-6) - 1, 0) for time in (span[0], max(span)))
    even = np.linspace(times[first], times[last], min(count, last - first + 1))
    chosen = [first - 1]
    for nearest in np.interp(even, times, np.arange(len(times))).round():
        chosen.append(min(max(int(nearest), chosen[-1] + 1), last - len(even) + len(chosen)))
    return chosen[1:]


def _as_shown(frame: av.VideoFrame, video: av.VideoStream) -> Image.Image:
    """Cameras store the sensor's pixels, with a shape and an orientation to show them in."""
    if video.codec_context.color_trc in _colour.HDR and not hasattr(frame, "color_trc"):
        raise CommandError(f"{video.container.name}: HDR needs PyAV 18: convert it to BT.709")
    image = _colour.frame_to_srgb(frame)
    width = max(1, round(image.width * (video.sample_aspect_ratio or 1)))
    image = image.resize((width, image.height))
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    image = ImageOps.flip(image) if a * d < b * c else image
    return image.rotate(math.degrees(math.atan2(-b, a)), expand=True)
