import re
from itertools import product

import numpy as np
import pytest

pytest.importorskip("av")

import av
from PIL import Image

from tests.cli.media import (
    BARS,
    bars,
    break_frames,
    hdr_signal,
    remux,
    write_audio,
    write_bars,
    write_video,
)
from tokensieve._console import CommandError
from tokensieve.evaluation.media import _colour
from tokensieve.evaluation.media import video as _video
from tokensieve.perf import data

BUNNY = data.FOLDER / "bunny.mp4"


def numbers(clip):
    """Which frames of `write_video` these are."""
    centres = (frame.getpixel((frame.width // 2, frame.height // 2))[1] for frame in clip.frames)
    return [round((level - 10) / 8) for level in centres]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("naïve: clip 100%.mov", "libx264"),
        ("a.mkv", "libx264"),
        ("a.ts", "libx264"),
        ("a.h264", "libx264"),
        ("a.avi", "libx264"),
        ("a.avi", "mpeg4"),
        ("a.webm", "libvpx-vp9"),
    ],
)
def test_frames_are_evenly_spaced(tmp_path, capfd, name, codec):
    clip = _video.read(write_video(tmp_path / name, frames=22, codec=codec), 4)
    assert numbers(clip) == [0, 7, 14, 21]
    assert clip.times == pytest.approx([0, 0.7, 1.4, 2.1])
    assert clip.seconds == pytest.approx(2.2)
    assert "Warning" not in capfd.readouterr().err


@pytest.mark.parametrize(("length", "asked"), [(3, 8), (1, 8), (5, 1)])
def test_short_clips_and_single_frames(tmp_path, length, asked):
    clip = _video.read(write_video(tmp_path / "a.mp4", frames=length), asked)
    assert numbers(clip) == list(range(min(length, asked)))
    assert clip.seconds == pytest.approx(length / 10)


def test_odd_sizes(tmp_path):
    assert _video.read(write_video(tmp_path / "a.mp4", size=(51, 37)), 2).frames[1].size == (51, 37)


def test_anamorphic_pixels(tmp_path):
    assert _video.read(write_video(tmp_path / "a.mp4", aspect=2), 2).frames[0].size == (128, 48)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.flv"])
def test_a_variable_frame_rate_is_spaced_by_time(tmp_path, name):
    path = write_video(tmp_path / name, frames=[*range(12), 100, 200, 300])
    clip = _video.read(path, 4)
    assert (numbers(clip), clip.times) == ([0, 12, 13, 14], pytest.approx([0, 10, 20, 30]))
    assert len(set(numbers(_video.read(path, 9)))) == 9


def test_the_frame_limit_applies_to_the_frames_there_are(monkeypatch, tmp_path):
    monkeypatch.setattr(_video, "MOST_FRAMES", 3)
    assert len(_video.preview(write_video(tmp_path / "a.mp4", frames=3), 1000).frames) == 3
    with pytest.raises(CommandError, match="at most 3 frames"):
        _video.preview(BUNNY, 4)


@pytest.mark.parametrize(
    ("anticlockwise", "mirror", "size", "white"),
    [
        (90, False, (48, 64), (2, 61)),
        (-90, False, (48, 64), (45, 2)),
        (180, False, (64, 48), (61, 45)),
        (0, True, (64, 48), (61, 2)),
        (90, True, (48, 64), (45, 61)),
        (-90, True, (48, 64), (2, 2)),
        (180, True, (64, 48), (2, 45)),
    ],
)
def test_phone_video_comes_out_upright(tmp_path, anticlockwise, mirror, size, white):
    path = write_video(tmp_path / "a.mp4", rotation=anticlockwise, mirror=mirror)
    frame = _video.read(path, 2).frames[0]
    assert frame.size == size
    assert min(frame.getpixel(white)) > 200


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize(
    ("clip", "seconds"),
    [
        ({"frames": 2, "held": 10}, 10.1),
        ({"frames": [0, 30, 31, 32], "held": 10, "bf": "0"}, 13.2),
        ({"frames": [0, 1, 2, 3, 100, 200, 300]}, 30.1),
    ],
)
def test_the_length_runs_to_the_end_of_the_last_frame(tmp_path, capsys, name, clip, seconds):
    assert _video.read(write_video(tmp_path / name, **clip), 2).seconds == pytest.approx(seconds)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "clip", "length"),
    [
        ("a.mp4", {"frames": [0, 30, 31, 32, 33, 34, 35], "held": 10, "g": "250"}, 7),
        ("a.mkv", {"frames": 2, "sound": "wavpack"}, 2),
        ("a.mp4", {"frames": 2, "sound": "aac"}, 2),
    ],
)
def test_a_whole_file_gets_no_warning(tmp_path, capsys, name, clip, length):
    assert numbers(_video.read(write_video(tmp_path / name, **clip), 8)) == list(range(length))
    assert capsys.readouterr().err == ""


@pytest.mark.long
@pytest.mark.parametrize(("curve", "tag"), [("HLG", 18), ("PQ", 16)])
def test_hdr_comes_out_in_about_a_players_colours(tmp_path, curve, tag):
    path = write_bars(tmp_path / "a.mov", hdr_signal(BARS, curve), 9, tag)
    error = np.abs(bars(_video.read(path, 1).frames[0]) - BARS).mean()
    assert error < 20  # This leaves room for a choice of tone curve.


@pytest.mark.parametrize(("primaries", "curve"), [(1, 1), (2, 2), (6, 6), (9, 14), (12, 13)])
def test_sdr_keeps_its_levels(tmp_path, primaries, curve):
    path = write_bars(tmp_path / "a.mov", np.array(BARS) / 255, primaries, curve, "libx264")
    np.testing.assert_allclose(bars(_video.read(path, 1).frames[0]), BARS, atol=4)


@pytest.mark.parametrize("lost", [[0], [7], [10], [21], [6, 7, 8], range(13, 22)], ids=str)
def test_neighbours_stand_in_for_broken_frames(tmp_path, capsys, lost):
    path = break_frames(write_video(tmp_path / "a.mp4", frames=22, g="1"), lost)
    whole = [number for number in range(22) if number not in lost]
    for count in (2, 3, 4, 7, 22):
        clip = _video.read(path, count)
        shown, even = numbers(clip), np.linspace(whole[0], whole[-1], min(count, len(whole)))
        assert shown == sorted(set(shown) & set(whole))
        np.testing.assert_allclose(shown, even, atol=2)
        assert clip.times == pytest.approx([(number - whole[0]) / 10 for number in shown])
    assert re.search(r"a.mp4 has broken frames.*\(Invalid data", capsys.readouterr().err)


@pytest.mark.parametrize("b_frames", ["0", "2"])
@pytest.mark.parametrize("lost", [7, 10, 29])
def test_a_broken_frame_that_others_depend_on(tmp_path, b_frames, lost):
    path = break_frames(write_video(tmp_path / "a.mp4", frames=30, bf=b_frames), [lost])
    for count in range(2, 17):
        times = _video.read(path, count).times
        np.testing.assert_allclose(times, np.linspace(0, 2.9, count), atol=0.4)


@pytest.fixture
def decoded(monkeypatch):
    """The numbers of the frames that the decoder has given."""
    decode, seen = _video._decode, []
    monkeypatch.setattr(_video, "_decode", lambda *a: (seen.append(x[0]) or x for x in decode(*a)))
    return seen


def test_a_broken_frame_does_not_cost_a_pass_over_the_video(tmp_path, decoded):
    path = write_frames(tmp_path / "a.mp4", "libx264", "yuv420p", stripes(301), {"g": "1"})
    clip = _video.read(break_frames(path, [100, 300]), 4)
    assert clip.times == pytest.approx([0, 10, 20, 30], abs=0.11)
    assert len(decoded) < 40


def test_a_preview_has_the_times_and_decodes_one_frame(tmp_path, decoded):
    path = write_video(tmp_path / "a.mp4", frames=22, rotation=90)
    preview = _video.preview(path, 4)
    assert decoded == [0]
    clip = _video.read(path, 4)
    assert preview == clip._replace(frames=[clip.frames[0]] * 4)


@pytest.mark.parametrize(
    ("span", "shown"),
    [((3, 6), [3, 4, 5, 6]), ((3.5, 4.5), [3, 4]), ((0.3, 0.3), [0.3]), ((50, 60), [11])],
)
def test_a_span_has_the_frames_that_are_on_the_screen_during_it(tmp_path, span, shown):
    times = [*range(12), *range(20, 120, 10)]
    clip = _video.read(write_video(tmp_path / "a.mp4", times), 4, span)
    assert clip.times == pytest.approx(shown) == [times[number] / 10 for number in numbers(clip)]


def test_a_trimmed_clip_starts_where_a_player_starts(tmp_path, capsys):
    whole = write_video(tmp_path / "whole.mp4", frames=30, g="30")
    clip = _video.read(remux(whole, tmp_path / "cut.mp4", start=2), 4)
    assert (numbers(clip), clip.seconds) == ([20, 23, 26, 29], pytest.approx(1))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.h264"])
@pytest.mark.parametrize("keyframes", ["open-gop=0", "open-gop=1", "intra-refresh=1"])
def test_every_frame_is_the_one_of_its_time_however_it_was_encoded(tmp_path, name, keyframes):
    options = {"x264-params": f"{keyframes}:keyint=8:scenecut=0:b-adapt=0:bframes=2:ref=1"}
    path = write_video(tmp_path / name, frames=30, **options)
    for count in (2, 3, 5, 7, 12, 30):
        clip = _video.read(path, count)
        assert numbers(clip) == [round(10 * time) for time in clip.times]
        np.testing.assert_allclose(numbers(clip), np.linspace(0, 29, count), atol=0.51)


def test_a_large_frame_keeps_its_size(tmp_path):
    path = write_video(tmp_path / "a.mp4", frames=1, size=(4096, 16))
    assert _video.read(path, 1).frames[0].size == (4096, 16)


def test_nothing_but_broken_frames_gets_the_decoders_reason(tmp_path, capsys):
    path = break_frames(write_video(tmp_path / "a.mp4"), range(12))
    with pytest.raises(CommandError, match=r"a.mp4: no frame can be decoded \(Invalid data"):
        _video.read(path, 4)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "codec", "options", "has_length"),
    [
        ("a.mp4", "libx264", {"movflags": "faststart"}, True),
        ("a.mkv", "libx264", {}, True),
        ("a.webm", "libvpx-vp9", {}, True),
        ("a.flv", "flv", {}, True),
        ("a.mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}, False),
        ("a.ts", "libx264", {}, False),
        ("a.avi", "mpeg4", {}, False),
        ("a.wmv", "wmv2", {}, False),
    ],
)
def test_a_clip_opens_wherever_it_was_cut(tmp_path, capsys, name, codec, options, has_length):
    source = write_video(tmp_path / f"whole-{name}", frames=30, size=(320, 240), codec=codec)
    path = remux(source, tmp_path / name, **options) if options else source
    with av.open(str(path)) as container:
        packets = [(packet.pos, packet.size) for packet in container.demux() if packet.size]
    whole = path.read_bytes()
    for number in (10, 17, 24):
        start, size = packets[number]
        first_lost = [position for position, _ in packets].index(start)  # WMV packs several in one.
        for end in (start, start + 1, start + size // 2):
            path.write_bytes(whole[:end])
            clip = _video.read(path, 3)
            intact = 2 if name == "a.wmv" else 3  # Its demuxer passes half a frame off as whole.
            assert numbers(clip)[:intact] == [round(10 * time) for time in clip.times[:intact]]
            assert (len(clip.times), clip.times[0]) == (3, 0)
            assert clip.times[-1] == pytest.approx(first_lost / 10, abs=0.45)
            assert f"{name} seems to be cut short" in capsys.readouterr().err or not has_length


@pytest.mark.parametrize("name", ["a.png", "a.avif"])
def test_an_animation_that_was_cut_in_its_second_frame(tmp_path, capsys, name):
    first, *rest = (
        Image.open(data.FOLDER / "astronaut.jpg").reduce(8).rotate(90 * i) for i in range(3)
    )
    first.save(path := tmp_path / name, save_all=True, append_images=rest, duration=500)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert _video.read(path, 8).times == [0]
    assert "cut short" in capsys.readouterr().err


def test_a_stream_that_was_joined_late(tmp_path):
    path = write_video(tmp_path / "a.ts", frames=22, bf="0", sc_threshold="0")
    with av.open(str(path)) as container:
        start = [packet.pos for packet in container.demux()][2]
    path.write_bytes(path.read_bytes()[start + 50 :])
    assert numbers(_video.read(path, 3)) == [5, 13, 21]


def test_an_mp4_that_lost_its_index_gets_the_reason(tmp_path):
    path = write_video(tmp_path / "a.mp4")
    path.write_bytes(path.read_bytes().partition(b"moov")[0][:-100])
    with pytest.raises(CommandError, match=r"a.mp4: truncated, .* \(Invalid data"):
        _video.read(path, 2)


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.avif", "a.webp"])
def test_an_animation_is_read_whole(tmp_path, capsys, name, mode):
    first, *rest = pictures = [Image.new(mode, (64, 48), f"#{x * 3}") for x in ("0a", "12", "1a")]
    for picture in pictures if mode == "RGBA" else []:
        picture.putpixel((0, 0), (0, 0, 0, 0))
    first.save(tmp_path / name, save_all=True, append_images=rest, duration=[100, 200, 900])
    clip = _video.read(tmp_path / name, 8)
    assert (numbers(clip), capsys.readouterr().err) == ([0, 1, 2], "")
    assert [*clip.times, clip.seconds] == pytest.approx([0, 0.1, 0.3, 1.2])


@pytest.mark.parametrize("cover", [False, True])
def test_audio_is_refused(tmp_path, cover):
    with pytest.raises(CommandError, match="has no video stream"):
        _video.read(write_audio(tmp_path / "a.flac", cover), 2)


def stripes(count):
    """Frame i has row i % 32 in white."""
    rows = np.eye(32, dtype=np.uint8)[:, :, None, None].repeat(32, 2).repeat(3, 3) * 255
    return (av.VideoFrame.from_ndarray(rows[index % 32], "rgb24") for index in range(count))


def write_frames(path, codec, pixel_format, frames, options=None, **tags):
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 10, options, pix_fmt=pixel_format, width=32, height=32)
        for index, frame in enumerate(frames):
            frame.pts = index
            for each, (tag, value) in product((frame, stream.codec_context), tags.items()):
                setattr(each, tag, value)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "keyframes", "most"),
    [
        ("a.gif", "gif", "rgb8", 999, 96),
        ("a.apng", "apng", "rgb24", 999, 96),
        ("a.mp4", "libx264", "yuv420p", 999, 96),
        ("a.mkv", "libx264", "yuv420p", 40, 96),
        ("a.mp4", "libx264", "yuv420p", 1, 20),
    ],
)
def test_no_frame_is_decoded_twice(tmp_path, decoded, name, codec, pixel_format, keyframes, most):
    options = {"g": str(keyframes), "sc_threshold": "0"}
    path = write_frames(tmp_path / name, codec, pixel_format, stripes(96), options)
    shown = [np.asarray(frame)[:, 0, 1].argmax() for frame in _video.read(path, 20).frames]
    assert shown == [index % 32 for index in range(0, 96, 5)]
    assert len(decoded) <= most


def ink(index):
    """Black ink on a transparent black page, with one corner half transparent."""
    picture = Image.new("RGBA", (32, 32))
    picture.paste((0, 0, 0, 255), (0, 0, 8 + index, 8))
    picture.paste((0, 0, 0, 128), (0, 24, 8, 32))
    return picture


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.png", None, "RGBA"),
        ("a.png", None, "LA"),
        ("a.webp", None, "RGBA"),
        ("a.avif", None, "RGBA"),
        ("a.mov", "prores_ks", "yuva444p10le"),
        ("a.mov", "qtrle", "argb"),
        ("a.webm", "libvpx-vp9", "yuva420p"),
    ],
)
def test_what_is_transparent_comes_out_white_as_in_a_photo(tmp_path, name, codec, pixel_format):
    path, pictures = tmp_path / name, [ink(index) for index in range(3)]
    if codec:
        frames = (av.VideoFrame.from_ndarray(np.array(each), "rgba") for each in pictures)
        write_frames(path, codec, pixel_format, frames)
    else:
        first, *rest = (each.convert(pixel_format) for each in pictures)
        first.save(path, save_all=True, append_images=rest)
    levels = [np.asarray(x)[[3, 28, 28], [3, 3, 28], 1] for x in _video.read(path, 3).frames]
    np.testing.assert_allclose(levels, [[0, 127, 255]] * 3, atol=6)


def grey_video(path, codec, matrix):
    grey = (av.VideoFrame.from_ndarray(np.full((48, 32), 128, np.uint8), "yuv420p") for _ in "ab")
    return write_frames(path, codec, "yuv420p", grey, colorspace=matrix)


def test_a_reserved_colour_tag_is_no_damage(tmp_path):
    pixels = np.stack(_video.read(grey_video(tmp_path / "a.webm", "libvpx-vp9", 3), 2)[0])
    assert np.ptp(pixels) < 4
    assert abs(pixels.mean() - 130) < 3


@pytest.mark.parametrize("matrix", [8, 10, 11, 12, 13, 14])
def test_colours_that_would_come_out_wrong_are_refused(tmp_path, matrix):
    with pytest.raises(CommandError, match=f"matrix has the H.273 code {matrix}"):
        _video.read(grey_video(tmp_path / "a.mp4", "libx264", matrix), 2)


def test_a_palette_can_be_transparent():
    palette = np.uint8([[255, 0, 0, 0], [0, 0, 0, 0]]).repeat(128, 0)  # ARGB
    frame = av.VideoFrame.from_ndarray((np.uint8([[0, 255]] * 2), palette), "pal8")
    assert np.asarray(_colour.frame_to_srgb(frame))[0].tolist() == [[0] * 3, [255] * 3]


def test_hdr_with_reserved_primaries_is_taken_for_bt2020():
    def shown(primaries):
        frame = av.VideoFrame.from_ndarray(np.full((48, 32), 100, np.uint8), "yuv420p")
        frame.color_trc, frame.color_primaries = 16, primaries
        return _colour.frame_to_srgb(frame)

    assert shown(3) == shown(9)


@pytest.mark.parametrize("keyframes", ["1", "5"])
@pytest.mark.parametrize("second_start", [0, 7, 600, 108_000])
def test_a_recording_whose_clock_jumps_is_sampled_evenly(tmp_path, capsys, keyframes, second_start):
    """The second part's clock starts again, steps back, or leaps a minute or three hours."""
    parts = (range(11), range(second_start, second_start + 11))
    paths = [write_video(tmp_path / f"{i}.ts", x, g=keyframes, bf="0") for i, x in enumerate(parts)]
    (path := tmp_path / "a.ts").write_bytes(b"".join(each.read_bytes() for each in paths))
    clip = _video.read(path, 4)
    assert (numbers(clip), clip.seconds) == ([0, 7, 3, 10], pytest.approx(2.2))
    (warning,) = capsys.readouterr().err.splitlines()
    assert "a.ts jumps" in warning


@pytest.mark.parametrize("name", ["a.mkv", "a.flv"])
def test_a_gap_of_hours_is_a_jump_in_any_container(tmp_path, capsys, name):
    path = write_video(tmp_path / name, [*range(11), *range(108_000, 108_011)], bf="0")
    assert numbers(_video.read(path, 4)) == [0, 7, 14, 21]
    assert "jumps" in capsys.readouterr().err
