import re
import sys

import pytest
import torch

pytest.importorskip("av")
pytest.importorskip("transformers")

import transformers
from PIL import Image

from tests.cli.media import write_audio, write_video
from tests.helpers import python
from tokensieve import vidcom2
from tokensieve.cli import _picture, _video, main
from tokensieve.cli._common import CommandError
from tokensieve.cli._smolvlm import SmolVLM
from tokensieve.cli.prune import DEFAULT_MODEL
from tokensieve.perf import data

BUNNY = data.FOLDER / "bunny.mp4"


@pytest.mark.model
def test_the_bundled_clip_through_the_kernels(tmp_path):
    options = ["--frames", 4, "--backend", "triton", "--picture", tmp_path / "out.png"]
    result = python("-m", "tokensieve", "prune", BUNNY, "--ask", "What animal is this?", *options)
    assert result.returncode == 0, result.stderr
    assert "Pruning with the Triton kernels" in result.stderr
    assert re.search(r"Video tokens: +256 -> 64\n", result.stdout)
    assert re.search(r"Prefill: +[\d,]+ ms -> [\d,]+ ms", result.stdout)
    assert re.search(r"Answer: .*(rabbit|bunny)", result.stdout)
    assert Image.open(tmp_path / "out.png").width > 4 * _picture.CELL


@pytest.mark.model
def test_a_short_rotated_clip_of_odd_size(tmp_path, capsys):
    clip = write_video(tmp_path / "a.mp4", frames=2, size=(51, 3), rotation=-90)
    picture = tmp_path / "out.JPG"
    assert main(["prune", str(clip), "--ask", "Dark or light?", "--picture", str(picture)]) == 0
    assert re.search(r"Video tokens: +128 -> 32\n", capsys.readouterr().out)
    assert Image.open(picture).format == "JPEG"


@pytest.mark.model
@torch.inference_mode()
def test_pruning_equals_hiding_tokens_behind_the_attention_mask():
    vlm, clip = SmolVLM(DEFAULT_MODEL, torch.device("cpu")), _video.read(BUNNY, 2)
    whole, tokens = vlm.encode(clip, "What animal is this?")
    mask = vidcom2.select(tokens, 0.75).mask
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    pruned = vlm.model.generate(**whole.keep(mask).model_inputs(), **options)

    plain = vlm._process(clip, "What animal is this?")
    plain["attention_mask"][0, whole.is_video] = mask.flatten().long()
    hidden = vlm.model.generate(**plain, position_ids=whole.positions[None], **options)
    torch.testing.assert_close(pruned.logits, hidden.logits, rtol=0, atol=1e-3)

    with pytest.raises(CommandError, match="must not contain <image>"):
        vlm.encode(clip, "What is <image>?")
    with pytest.raises(CommandError, match="lower --frames"):
        vlm.encode(clip, "Why? " * 9000)


def test_the_picture_dims_exactly_the_pruned_patches():
    clip = _video.Clip([Image.new("RGB", (40, 20), "white")], [0.0], 1.0)
    sheet = _picture.draw(clip, torch.tensor([[False, True, False, False]]))
    top = _picture.GAP + _picture.CAPTION
    corners = [(_picture.GAP + x, top + y) for y in (0, 191) for x in (0, 383)]
    assert [sheet.getpixel(corner)[0] for corner in corners] == [56, 255, 56, 56]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.mp4"], "gone.mp4: no such file"),
        (["."], "not a file"),
        (["empty.mp4"], "empty.mp4: truncated, damaged or not a video"),
        (["half.mp4"], "half.mp4: truncated"),
        (["song.flac"], "song.flac: has no video stream"),
        (["notes.txt"], "notes.txt: has no video stream"),
        (["a.mp4", "--ask", "caf\udce9"], "--ask is not valid UTF-8"),
        (["a.mp4", "-q", "75"], "-q must be a fraction in [0, 1), got 75"),
        (["a.mp4", "--frames", "0"], "--frames must be at least 1"),
        (["a.mp4", "--ask", " "], "--ask must not be empty"),
        (["a.mp4", "--picture", "a.mp4"], "would overwrite the video"),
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
    capfd.readouterr()

    assert main(["prune", "--ask", "What?", *arguments]) == 2
    output, errors = capfd.readouterr()
    (line,) = errors.splitlines()
    assert message in line
    assert output == ""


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
