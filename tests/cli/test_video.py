import pytest

pytest.importorskip("av")

from tests.cli.media import remux, write_audio, write_video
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
def test_frames_are_evenly_spaced(tmp_path, name, codec):
    clip = _video.read(write_video(tmp_path / name, frames=22, codec=codec), 4)
    assert numbers(clip) == [0, 7, 14, 21]
    assert clip.times == pytest.approx([0, 0.7, 1.4, 2.1])
    assert clip.seconds == pytest.approx(2.2)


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


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})]
)
@pytest.mark.parametrize("share", [0.001, 0.6, 0.95])
def test_a_truncated_file_is_refused(tmp_path, name, options, share):
    path = remux(BUNNY, tmp_path / name, **options)
    assert len(_video.read(path, 2).frames) == 2
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(CommandError, match="truncated"):
        _video.read(path, 2)


@pytest.mark.parametrize("cover", [False, True])
def test_audio_is_refused(tmp_path, cover):
    with pytest.raises(CommandError, match="has no video stream"):
        _video.read(write_audio(tmp_path / "a.flac", cover), 2)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.avi", "mpeg4"), ("a.wmv", "wmv2"), ("a.flv", "flv")]
)
def test_a_file_shorter_than_its_header_says_is_refused(tmp_path, name, codec):
    path = write_video(tmp_path / name, frames=25, size=(320, 240), codec=codec)
    whole = path.read_bytes()
    assert len(_video.read(path, 2).frames) == 2
    for tenths in range(5, 10):
        path.write_bytes(whole[: len(whole) * tenths // 10])
        with pytest.raises(CommandError, match="truncated"):
            _video.read(path, 2)
