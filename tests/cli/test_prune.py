import argparse
import functools
import re
import sys

import pytest
import torch

pytest.importorskip("av")
pytest.importorskip("transformers")

import transformers
from PIL import ExifTags, Image

from tests.cli.media import COLOURS, encoded, quarters, write_audio, write_video
from tests.evaluation.models import save
from tests.helpers import python
from tests.integrations import vlms
from tokensieve._console import CommandError
from tokensieve.cli import main, prune
from tokensieve.cli.prune import DEFAULT_MODEL
from tokensieve.evaluation import comparison, request
from tokensieve.evaluation.media import video as _video
from tokensieve.evaluation.vlm import VisionLanguageModel
from tokensieve.integrations.transformers import prune_inputs
from tokensieve.integrations.transformers._result import drawing
from tokensieve.perf import data

BUNNY = data.FOLDER / "bunny.mp4"
ASTRONAUT = data.FOLDER / "astronaut.jpg"


def load(name):
    return VisionLanguageModel(str(name), torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module")
def vlm():
    return load(DEFAULT_MODEL)


@pytest.mark.model
@pytest.mark.long
def test_the_bundled_clip_through_the_kernels(tmp_path):
    options = ["--frames", 4, "--reuse", "--backend", "triton", "--picture", tmp_path / "out.png"]
    result = python("-m", "tokensieve", "prune", BUNNY, "--ask", "What animal is this?", *options)
    assert result.returncode == 0, result.stderr
    assert "Pruning with the Triton kernels" in result.stderr
    assert re.search(r"Video tokens: +256 -> 64\n", result.stdout)
    assert re.search(r"Encoder: .* \([6-9]\d% of the patches computed", result.stdout)
    assert re.search(r"First token: +[\d,]+ ms -> [\d,]+ ms", result.stdout)
    assert re.search(r"Prefill: +[\d,]+ ms -> [\d,]+ ms", result.stdout)
    assert re.search(r"Answering: +[\d,]+ ms for \d+ tokens -> [\d,]+ ms for \d+", result.stdout)
    assert re.search(r"Unpruned: .*(rabbit|bunny)", result.stdout)
    assert re.search(r"Answer: .*(rabbit|bunny)", result.stdout)
    assert Image.open(tmp_path / "out.png").width > 4 * drawing.CELL


@pytest.mark.model
@pytest.mark.long
def test_a_short_rotated_clip_of_odd_size(tmp_path, capsys):
    clip = write_video(tmp_path / "a.mp4", frames=2, size=(51, 3), rotation=-90)
    picture = tmp_path / "out.JPG"
    assert main(["prune", str(clip), "--ask", "Dark or light?", "--picture", str(picture)]) == 0
    assert re.search(r"Video tokens: +128 -> 32\n", capsys.readouterr().out)
    assert Image.open(picture).format == "JPEG"


@pytest.mark.model
@pytest.mark.long
def test_a_rotated_photo_with_cdpruner(tmp_path, capsys):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo, picture = tmp_path / "photo", tmp_path / "out.png"
    photo.write_bytes(encoded(quarters((300, 3)), "JPEG", exif=exif))
    options = ["--method", "cdpruner", "--picture", str(picture)]
    assert main(["prune", str(photo), "--ask", "Is it red? Say yes or no.", *options]) == 0
    output = capsys.readouterr().out
    assert "Image tokens:  320 -> 80\n" in output
    counts = re.search(r"Kept by tile:  ([\d ]+) \(global view last\)\n", output)[1].split()
    assert (len(counts), sum(map(int, counts))) == (5, 80)
    assert Image.open(picture).height > 2 * drawing.CELL


@pytest.mark.model
def test_evs_and_an_exact_budget(tiny, monkeypatch, capsys):
    monkeypatch.setattr(comparison, "MAX_NEW_TOKENS", 3)
    command = ["prune", str(BUNNY), "--ask", "What?", "--model", tiny("smolvlm"), "--method", "evs"]
    assert main([*command, "--frames", "3", "--keep", "21"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"Video tokens:  48 -> 21\nKept by frame: 16 \d \d\n", output)
    unpruned, answer = re.search(r"Unpruned: +(.*)\nAnswer: +(.*)", output, re.S).groups()
    assert unpruned != answer.strip()
    assert main([*command, "--frames", "3", "--keep", "15"]) == 2
    assert "keep must be at least 16" in capsys.readouterr().err.splitlines()[-1]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Return the folder of a tiny model of a family, with a chat template."""
    return functools.cache(lambda kind: save(kind, tmp_path_factory.mktemp(kind)))


@pytest.mark.parametrize("kind", vlms.kinds(["smolvlm", "qwen2_5_vl"]))
def test_reuse_alone_and_pixelprune(tiny, kind, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(comparison, "MAX_NEW_TOKENS", 2)
    picture, frame = tmp_path / "out.png", Image.new("RGB", (64, 64), "gray")
    frame.save(tmp_path / "page.png")
    options = ["--ask", "What?", "--model", tiny(kind), "--picture", str(picture)]

    assert main(["prune", str(BUNNY), *options, "--method", "none", "--reuse", "4"]) == 0
    output, progress = capsys.readouterr()
    assert re.search(r"Video tokens:  ([\d,]+) -> \1\n", output)
    assert (
        f"({12 if kind == 'smolvlm' else 25}% of the patches computed, over all blocks)" in output
    )
    assert ("windows in one call" in progress) == (kind == "qwen2_5_vl")
    assert "tuned for CPUs" in progress or torch.cuda.is_available()
    times = {
        name: [
            int(x.replace(",", ""))
            for x in re.search(rf"{name}: +(\S+) ms -> (\S+) ms", output).groups()
        ]
        for name in ("Encoder", "Prefill", "First token")
    }
    assert all(
        whole + 2 >= encoder + prefill
        for encoder, prefill, whole in zip(*times.values(), strict=True)
    )
    red, _, blue = Image.open(picture).getpixel((600, 200))
    assert blue > red + 50

    assert main(["prune", str(tmp_path / "page.png"), *options, "--method", "pixelprune"]) == 0
    expected = "80 -> 5" if kind == "smolvlm" else "16 -> 1"
    assert f"Image tokens:  {expected}\n" in capsys.readouterr().out


def test_nothing_is_timed_on_pixels_that_the_warm_up_saw(tiny, monkeypatch):
    seen, answer = [], request.answer

    def watched(model, inputs, settings, most_tokens, *others):
        seen.append((inputs["pixel_values_videos"], most_tokens == comparison.MAX_NEW_TOKENS))
        return answer(model, inputs, settings, 1, *others)

    monkeypatch.setattr(request, "answer", watched)
    assert main(["prune", str(BUNNY), "--ask", "A", "--model", tiny("qwen2_vl"), "--reuse"]) == 0
    (first, is_timed), (last, _) = seen[0], seen[-1]
    assert not is_timed
    assert first.shape == last.shape
    assert all(pixels.equal(last) == is_timed for pixels, is_timed in seen)


def assert_pruning_equals_hiding(vlm, media, words, method):
    plain = vlm.process(media, words)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    inputs = prune_inputs(vlm.model, plain, method=method, q=0.75)
    pruned = vlm.model.generate(**inputs, **options)

    plain["attention_mask"] = inputs.kept.long()
    positions = torch.arange(inputs.kept.numel())[None]
    hidden = vlm.model.generate(**plain, position_ids=positions, **options)
    torch.testing.assert_close(pruned.logits, hidden.logits, rtol=0, atol=1e-3)
    return inputs


@pytest.mark.model
@pytest.mark.long
def test_pruning_a_photo_equals_hiding_tokens_behind_the_attention_mask(vlm):
    photo = Image.open(ASTRONAUT).crop((0, 80, 512, 180))
    pruned = assert_pruning_equals_hiding(vlm, photo, "Is <row_1_col_5> here?", "cdpruner")
    assert (pruned.masks[0].shape, pruned._media[0].layout.tile_columns) == ((5, 64), 4)
    with pytest.raises(CommandError, match=r"the model takes [\d,]+: shorten the question"):
        vlm.require_askable(photo, "Why? " * 9000, 128)


@pytest.mark.model
def test_the_processor_tiles_a_photo_as_the_picture_assumes(vlm):
    assert vlm.process(Image.open(ASTRONAUT), "Who?")["pixel_values"].shape[1] == 17
    photo = quarters((300, 130))  # Two rows of four tiles, which it fills only when stretched.
    tiles = vlm.process(photo, "What?")["pixel_values"][0]
    colours = (tiles[:-1].mean((2, 3)) + 1) * 127.5
    expected = torch.tensor(COLOURS)[[0, 0, 1, 1, 2, 2, 3, 3]].float()
    torch.testing.assert_close(colours, expected, rtol=0, atol=3)


@pytest.mark.model
def test_the_processor_takes_a_clip_with_its_times(vlm):
    ids = vlm.process(_video.read(BUNNY, 3), "What?")["input_ids"][0]
    assert int((ids == vlm.model.config.image_token_id).sum()) == 3 * 64
    assert len(set(re.findall(r"Frame from ([\d:]+)", vlm.processor.decode(ids)))) == 3


@pytest.mark.model
@pytest.mark.long
def test_pruning_a_video_equals_hiding_tokens_behind_the_attention_mask(vlm):
    assert_pruning_equals_hiding(vlm, _video.read(BUNNY, 2), "What animal is this?", "vidcom2")


@pytest.mark.model
def test_questions_that_the_model_cannot_take(vlm):
    clip = _video.read(BUNNY, 2)
    with pytest.raises(CommandError, match="must not contain <image>"):
        vlm.require_askable(clip, "What is <image>?", 128)
    with pytest.raises(CommandError, match="lower --frames"):
        vlm.require_askable(clip, "Why? " * 9000, 128)


@pytest.mark.model
def test_too_many_frames_are_refused_before_they_are_decoded(monkeypatch, capsys):
    monkeypatch.delattr(_video, "read")
    monkeypatch.delattr(VisionLanguageModel, "process")
    assert main(["prune", str(BUNNY), "--ask", "What?", "--frames", "256"]) == 2
    assert capsys.readouterr().err.endswith("the model takes 8,064: lower --frames\n")


def test_a_qwen_gets_all_of_a_long_screenshot_and_a_single_frame(
    tiny, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(comparison, "MAX_NEW_TOKENS", 1)
    Image.new("RGB", (16, 3072)).save(page := tmp_path / "page.png")
    options = ["--ask", "What?", "--model", tiny("qwen2_vl"), "--picture", str(tmp_path / "a.png")]
    for medium, tokens in [(page, 192), (write_video(tmp_path / "a.mp4", 1, (64, 64)), 16)]:
        assert main(["prune", str(medium), *options]) == 0
        assert f" tokens:  {tokens} -> " in capsys.readouterr().out


def test_the_defaults():
    parser = argparse.ArgumentParser()
    prune.add_arguments(parser)
    plain = parser.parse_args(["a", "--ask", "?"])
    assert (plain.method, plain.model) == ("vidcom2", DEFAULT_MODEL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.mp4"], "gone.mp4: no such file"),
        (["."], "not a file"),
        (["empty.mp4"], "empty.mp4: truncated, damaged or not a video"),
        (["half.mp4"], "half.mp4: truncated"),
        (["half.jpg", "--picture", "out.png"], "half.jpg: cannot be read as a photo: image file"),
        (["song.flac"], "song.flac: has no video stream"),
        (["notes.txt"], "notes.txt: has no video stream"),
        (["a.mp4", "--ask", "caf\udce9"], "--ask is not valid UTF-8"),
        (["a.mp4", "-q", "75"], "-q must be a fraction in [0, 1), got 75"),
        (["a.mp4", "--keep", "0"], "--keep must be at least 1, got 0"),
        ([str(ASTRONAUT), "--method", "evs"], "astronaut.jpg is a photo"),
        ([str(ASTRONAUT), "--method", "none", "--reuse"], "--reuse compares a video's frames"),
        (["a.mp4", "--method", "pixelprune"], "a.mp4 is a video: try --reuse"),
        (["a.mp4", "--method", "pixelprune", "-q", "0.5"], "takes no -q or --keep"),
        (["a.mp4", "--method", "pixelprune", "--threshold", "nan"], "--threshold must be from 0"),
        (["a.mp4", "--method", "none"], "--method none needs --reuse"),
        (["a.mp4", "--reuse", "10"], "--reuse must be at most 4"),
        (["a.mp4", "--reuse-tolerance", "0.3"], "--reuse-tolerance needs --reuse"),
        (["a.mp4", "--reuse", "--reuse-tolerance", "-1"], "--reuse-tolerance must be from 0"),
        (["a.mp4", "--reuse", "-1"], "--reuse must be from 0"),
        (["a.mp4", "--threshold", "0.1"], "--threshold is for --method pixelprune"),
        (["a.mp4", "--frames", "0"], "--frames must be at least 1"),
        (["a.mp4", "--ask", " "], "--ask must not be empty"),
        (["a.mp4", "--picture", "a.mp4"], "would overwrite the input"),
        (["a.mp4", "--picture", "out.doc"], "--picture must end in"),
        (["a.mp4", "--picture", "no/out.png"], "cannot write no/out.png"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capfd, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "a.mp4")
    write_audio(tmp_path / "song.flac")
    (tmp_path / "notes.txt").write_text("Not a video.\n" * 500)
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "half.mp4").write_bytes(BUNNY.read_bytes()[:90_000])
    (tmp_path / "half.jpg").write_bytes(ASTRONAUT.read_bytes()[:40_000])
    capfd.readouterr()

    assert main(["prune", "--ask", "What?", *arguments]) == 2
    output, errors = capfd.readouterr()
    (line,) = errors.splitlines()
    assert message in line
    assert output == ""
    assert not (tmp_path / "out.png").exists()


def test_a_missing_extra_gets_one_line(monkeypatch, capsys):
    for module in ("num2words", "PIL"):
        monkeypatch.setitem(sys.modules, module, None)
    assert main(["prune", str(BUNNY), "--ask", "What?"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("prune needs more packages: pip install num2words pillow")


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_a_lack_of_memory_gets_one_line(tiny, monkeypatch, capsys, allocate):
    monkeypatch.setattr(VisionLanguageModel, "process", lambda *_: allocate(2**60))
    assert main(["prune", str(BUNNY), "--ask", "What?", "--model", tiny("qwen2_vl")]) == 2
    assert capsys.readouterr().err.splitlines()[-1].startswith("tokensieve: out of memory")


def test_another_runtime_error_is_not_taken_for_a_lack_of_memory(tiny, monkeypatch):
    monkeypatch.setattr(VisionLanguageModel, "process", lambda *_: torch.empty(-1))
    with pytest.raises(RuntimeError, match="negative dimension"):
        main(["prune", str(BUNNY), "--ask", "What?", "--model", tiny("qwen2_vl")])


@pytest.mark.model
def test_half_copied_weights_get_one_line(tmp_path):
    transformers.AutoConfig.from_pretrained(DEFAULT_MODEL).save_pretrained(tmp_path)
    transformers.AutoProcessor.from_pretrained(DEFAULT_MODEL).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"\x40" + bytes(20))
    with pytest.raises(CommandError, match=r"cannot load .*header"):
        _ = load(tmp_path).model


def test_other_models_are_refused(tmp_path):
    with pytest.raises(CommandError, match="no such folder"):
        load(tmp_path / "gone")
    with pytest.raises(CommandError, match="cannot load"):
        load(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(CommandError, match=r"must be of a family .* is gpt2"):
        load(tmp_path)
