import argparse
import re
import sys

import pytest
import torch

pytest.importorskip("av")
pytest.importorskip("transformers")

import transformers
from PIL import ExifTags, Image

from tests.cli.media import COLOURS, encoded, quarters, write_audio, write_video
from tests.helpers import python
from tests.integrations import vlms
from tokensieve.cli import _picture, main, prune
from tokensieve.cli._common import CommandError
from tokensieve.cli._smolvlm import SmolVLM
from tokensieve.cli.media import video as _video
from tokensieve.cli.prune import DEFAULT_MODEL
from tokensieve.integrations.transformers import prune_inputs
from tokensieve.perf import data

BUNNY = data.FOLDER / "bunny.mp4"
ASTRONAUT = data.FOLDER / "astronaut.jpg"


@pytest.fixture(scope="module")
def vlm():
    return SmolVLM(DEFAULT_MODEL, torch.device("cpu"))


@pytest.mark.model
@pytest.mark.long
def test_the_bundled_clip_through_the_kernels(tmp_path):
    options = ["--frames", 4, "--backend", "triton", "--picture", tmp_path / "out.png"]
    result = python("-m", "tokensieve", "prune", BUNNY, "--ask", "What animal is this?", *options)
    assert result.returncode == 0, result.stderr
    assert "Pruning with the Triton kernels" in result.stderr
    assert re.search(r"Video tokens: +256 -> 64\n", result.stdout)
    assert re.search(r"Prefill: +[\d,]+ ms -> [\d,]+ ms", result.stdout)
    assert re.search(r"Answering: +[\d,]+ ms for \d+ tokens -> [\d,]+ ms for \d+", result.stdout)
    assert re.search(r"Unpruned: .*(rabbit|bunny)", result.stdout)
    assert re.search(r"Answer: .*(rabbit|bunny)", result.stdout)
    assert Image.open(tmp_path / "out.png").width > 4 * _picture.CELL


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
    assert Image.open(picture).height > 2 * _picture.CELL


@pytest.mark.model
def test_evs_and_an_exact_budget(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tokensieve.cli._smolvlm.MAX_NEW_TOKENS", 3)
    for part in vlms.load("smolvlm"):
        part.save_pretrained(tmp_path)
    command = ["prune", str(BUNNY), "--ask", "What?", "--model", str(tmp_path), "--method", "evs"]
    assert main([*command, "--frames", "3", "--keep", "21"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"Video tokens:  48 -> 21\nKept by frame: 16 \d \d\n", output)
    unpruned, answer = re.search(r"Unpruned: +(.*)\nAnswer: +(.*)", output, re.S).groups()
    assert unpruned != answer.strip()
    assert main([*command, "--frames", "3", "--keep", "15"]) == 2
    assert "keep must be at least 16" in capsys.readouterr().err.splitlines()[-1]


def assert_pruning_equals_hiding(vlm, media, words, method):
    question = vlm.ask(media, words)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    inputs = prune_inputs(vlm.model, question.inputs, method=method, q=0.75)
    pruned = vlm.model.generate(**inputs, **options)

    plain = {**vlm._process(media, words), "attention_mask": inputs.kept.long()}
    positions = torch.arange(inputs.kept.numel())[None]
    hidden = vlm.model.generate(**plain, position_ids=positions, **options)
    torch.testing.assert_close(pruned.logits, hidden.logits, rtol=0, atol=1e-3)
    return question


@pytest.mark.model
@pytest.mark.long
def test_pruning_a_photo_equals_hiding_tokens_behind_the_attention_mask(vlm):
    photo = Image.open(ASTRONAUT).crop((0, 80, 512, 180))
    question = assert_pruning_equals_hiding(vlm, photo, "Is <row_1_col_5> here?", "cdpruner")
    assert (question.tokens.shape[:2], question.columns) == ((5, 64), 4)
    with pytest.raises(CommandError, match=r"the model takes [\d,]+: shorten --ask$"):
        vlm.ask(photo, "Why? " * 9000)


@pytest.mark.model
def test_the_processor_tiles_a_photo_as_the_picture_assumes(vlm):
    assert vlm._process(Image.open(ASTRONAUT), "Who?")["pixel_values"].shape[1] == 17
    photo = quarters((300, 130))  # Two rows of four tiles, which it fills only when stretched.
    tiles = vlm._process(photo, "What?")["pixel_values"][0]
    colours = (tiles[:-1].mean((2, 3)) + 1) * 127.5
    expected = torch.tensor(COLOURS)[[0, 0, 1, 1, 2, 2, 3, 3]].float()
    torch.testing.assert_close(colours, expected, rtol=0, atol=3)


@pytest.mark.model
def test_the_processor_takes_a_clip_with_its_times(vlm):
    ids = vlm._process(_video.read(BUNNY, 3), "What?")["input_ids"][0]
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
        vlm.ask(clip, "What is <image>?")
    with pytest.raises(CommandError, match="lower --frames"):
        vlm.ask(clip, "Why? " * 9000)


def test_the_picture_dims_exactly_the_pruned_patches():
    clip = _video.Clip([Image.new("RGB", (40, 20), "white")], [0.0], 1.0)
    sheet = _picture.draw_clip(clip, torch.tensor([[False, True, False, False]]))
    top = _picture.GAP + _picture.CAPTION
    corners = [(_picture.GAP + x, top + y) for y in (0, 191) for x in (0, 383)]
    assert [sheet.getpixel(corner)[0] for corner in corners] == [56, 255, 56, 56]


@pytest.mark.parametrize(
    ("size", "rows", "columns", "shown"),
    [
        ((2048, 1536), 3, 4, (768, 576)),
        ((30, 90), 4, 2, (256, 768)),
        ((1, 1), 4, 4, (768, 768)),
        ((2048, 1), 1, 4, (768, 64)),
    ],
)
def test_the_picture_puts_a_photos_tiles_back_together(size, rows, columns, shown):
    mask = torch.zeros(rows * columns + 1, 64, dtype=torch.bool)
    mask[(rows - 1) * columns + 1, 2 * 8 + 5] = True  # The last row's second tile.
    sheet = _picture.draw_photo(Image.new("RGB", size, "white"), mask, columns)
    top = _picture.GAP + _picture.CAPTION

    def bright(sheet):
        box = _picture.GAP, top, sheet.width, sheet.height
        return sheet.crop(box).point(lambda value: value == 255).getbbox()

    width, height = shown[0] // (8 * columns), shown[1] // (8 * rows)
    x, y = (8 + 5) * width, (8 * (rows - 1) + 2) * height
    assert bright(sheet) == (x, y, x + width, y + height)

    mask[:-1], mask[-1, 0] = False, True
    sheet = _picture.draw_photo(Image.new("RGB", size, "white"), mask, columns)
    assert bright(sheet)[:2] == (shown[0] + _picture.GAP, 0)


def test_a_photo_that_is_not_split_has_only_its_global_view():
    sheet = _picture.draw_photo(quarters(), torch.ones(1, 64, dtype=torch.bool), 0)
    assert sheet.width == _picture.CELL + 2 * _picture.GAP


def test_the_defaults_and_the_short_form_of_model():
    parser = argparse.ArgumentParser()
    prune.add_arguments(parser)
    plain = parser.parse_args(["a", "--ask", "?"])
    assert (plain.method, plain.model) == ("vidcom2", DEFAULT_MODEL)
    assert parser.parse_args(["a", "--ask", "?", "--m", "other"]).model == "other"
    assert "--m " not in parser.format_help()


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
    monkeypatch.setitem(sys.modules, "num2words", None)
    assert main(["prune", str(BUNNY), "--ask", "What?"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert 'needs num2words: run pip install ".[prune]"' in line


@pytest.mark.model
def test_half_copied_weights_get_one_line(tmp_path):
    transformers.AutoConfig.from_pretrained(DEFAULT_MODEL).save_pretrained(tmp_path)
    transformers.AutoProcessor.from_pretrained(DEFAULT_MODEL).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"\x40" + bytes(20))
    with pytest.raises(CommandError, match=r"cannot load .*header"):
        SmolVLM(str(tmp_path), torch.device("cpu"))


def test_other_models_are_refused(tmp_path):
    with pytest.raises(CommandError, match="no such folder"):
        SmolVLM(str(tmp_path / "gone"), torch.device("cpu"))
    with pytest.raises(CommandError, match="cannot load"):
        SmolVLM(str(tmp_path), torch.device("cpu"))
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(CommandError, match=r"must be a SmolVLM2 model.* is gpt2"):
        SmolVLM(str(tmp_path), torch.device("cpu"))
