import re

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
from tokensieve.cli._common import CommandError
from tokensieve.cli.media import video as _video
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
    assert len(_video.read(write_video(tmp_path / "a.mp4", frames=3), 1000).frames) == 3
    with pytest.raises(CommandError, match="at most 3 frames"):
        _video.read(BUNNY, 4)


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


def test_a_broken_frame_does_not_cost_a_pass_over_the_video(tmp_path, monkeypatch):
    monkeypatch.delattr(_video, "_by_decoding_all")
    path = break_frames(write_video(tmp_path / "a.mp4", frames=22, bf="0"), [7, 21])
    assert _video.read(path, 4).times == pytest.approx([0, 0.6, 1.3, 2], abs=0.11)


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
