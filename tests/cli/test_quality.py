"""`tokensieve quality`, on tiny models with random weights."""

import json
import os
import re
from pathlib import Path

import pytest
from PIL import Image

from tests.cli.media import write_video
from tests.evaluation.models import save
from tests.integrations import vlms
from tokensieve.cli import main
from tokensieve.evaluation.media import video
from tokensieve.evaluation.quality import tables
from tokensieve.evaluation.quality.measuring import Examiner
from tokensieve.perf.harness import results_file

OWN = """
from tokensieve import vidcom2

def like_vidcom2(tokens, keep):
    return vidcom2.select(tokens, keep=keep).mask

def with_no_budget(tokens):
    return tokens[..., 0] > 0
"""
PHOTO = {"media": "photo.png", "question": "What is it?", "answer": "noise"}
CLIP = {"media": "clip.mp4", "question": "What happens?"}
QUICKLY = ["--model", "model", "--answer-tokens", "1"]
ON_MY_DATA = ["quality", "--data", "mine.jsonl", *QUICKLY]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(OWN, "utf-8")
    Image.fromarray(vlms.media("image", 2)).resize((128, 64)).save("photo.png")
    write_video("clip.mp4", size=(64, 64))


def ask(*lines):
    Path("mine.jsonl").write_text("\n".join(json.dumps(x) if x else "" for x in lines), "utf-8")


def load():
    return results_file.load(Path("out.json"), "tokensieve.quality")


def column(record, key):
    return {variant["method"]: variant[key] for variant in record["variants"]}


@pytest.mark.model
def test_the_generated_questions_with_a_method_of_ones_own_and_a_plot(capsys):
    save("smolvlm")
    options = [
        "--model",
        "model",
        "--method",
        "mine.py:like_vidcom2",
        "--json",
        "out.json",
        "--clip",
    ]
    more = ["--answer-tokens", "2", "--plot", "out.png"]
    assert main(["quality", "--pairs", "1", *options, *more]) == 0
    results, printed = load(), capsys.readouterr().out
    assert printed == tables.render(results) + "\n"
    assert "too few questions to tell" in printed.splitlines()[-1]
    (pair,), (time,) = results["pairs"], results["times"]
    assert (pair["group"], pair["tokens"], results["finished"]) == ("moving camera", 8 * 16, True)
    kl, kept = column(pair, "kl"), column(pair, "kept")
    assert kl["mine.py:like_vidcom2"] == kl["VidCom2"] != kl["EVS"]
    assert [*kept.values()][:6] == [128, 0, 64, 32, 128, 128]
    assert {*[*kept.values()][6:]} == {32}
    assert column(time, "seconds").keys() == kl.keys()
    with Image.open("out.png") as picture:
        assert picture.format == "PNG"
    assert main(["quality", "--show", "out.json"]) == 0
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize("kind", vlms.kinds(quick=["qwen2_vl"]))
def test_every_family_answers_a_users_questions(kind, capsys):
    save(kind)
    if kind.startswith("llava_"):  # The wide photo already takes their smallest grid of tiles.
        Image.fromarray(vlms.media("image", 2)).resize((128, 128)).save("photo.png")
    has_video = kind not in vlms.NO_VIDEO
    ask(PHOTO, has_video and CLIP, PHOTO | {"question": "And now?"})
    assert main([*ON_MY_DATA, "--json", "out.json", "--timed", "1"]) == 0
    pairs, (printed, said) = load()["pairs"], capsys.readouterr()
    assert [pair["group"] for pair in pairs] == ["images", *["videos"] * has_video, "images"]
    assert ("| PixelPrune" in printed) != ("Leaving out PixelPrune" in said)
    assert ("| reuse" in printed) == ("| not known" in printed) == has_video
    for pair in pairs:
        kept, kl = column(pair, "kept"), column(pair, "kl")
        assert kept["no picture"] == kl["unpruned"] == 0 < kl["VidCom2"]
        assert 0 < kept["random"] < kept["unpruned"]
        fewer = kept["1/4 of the frames" if pair["is_video"] else "1/4 of the resolution"]
        assert (fewer < kept["unpruned"]) != (kind in ("llava", "gemma3"))  # These have one size.


def test_a_run_of_chosen_groups_and_settings(capsys):
    save("qwen2_vl")
    command = ["quality", *QUICKLY, "--frames", "4", "--pairs", "1", "--json", "out.json"]
    assert main([*command, "--group", "edited sign", "--setting", "reuse", "--timed", "0"]) == 0
    (pair,) = load()["pairs"]
    assert (pair["group"], pair["kind"]) == ("edited sign", "changed value")
    assert [*column(pair, "kl")] == ["unpruned", "no picture", "reuse"]
    assert "a threshold of 0.08 and a tolerance of 0.4." in capsys.readouterr().out
    for option in ("--group", "--setting"):
        assert main([*command, option, "typo"]) == 2
        assert f"{option} must be among '" in capsys.readouterr().err


def test_a_quarter_of_four_frames_is_one_frame():
    save("smolvlm")
    ask(CLIP)
    rows = ["--setting", "1/2 of the frames", "1/4 of the frames"]
    assert main([*ON_MY_DATA, *rows, "--frames", "4", "--timed", "0", "--json", "out.json"]) == 0
    assert [*column(load()["pairs"][0], "kept").values()] == [64, 0, 32, 16]


def test_the_sides_of_a_pair_alternate_between_the_questions_of_a_group(monkeypatch):
    save("qwen2_vl")
    for name in "ab":
        Image.new("RGB", (64, 64)).save(f"{name}.png")
    ask(PHOTO, CLIP, PHOTO | {"media": "a.png"}, PHOTO | {"media": "b.png"})
    rounds, time = [], Examiner.time
    monkeypatch.setattr(Examiner, "time", lambda *x: rounds.append(x[3]) or time(*x))
    assert main([*ON_MY_DATA, "--setting", "uniform", "--rounds", "1"]) == 0
    assert rounds == [0, 0, 1, 2]


@pytest.fixture
def answered(monkeypatch):
    """The questions that were answered. The user interrupts the second."""
    texts, answer = [], Examiner.answer

    def interrupted(examiner, question, most_tokens):
        texts.append(question.text)
        if len(texts) == 2:
            raise KeyboardInterrupt
        return answer(examiner, question, most_tokens)

    monkeypatch.setattr(Examiner, "answer", interrupted)
    save("qwen2_vl")
    ask(*(PHOTO | {"question": text} for text in "AB"))
    return texts


@pytest.mark.parametrize("file", [["--json", "out.json"], []])
def test_an_interrupted_run_goes_on_where_it_stopped(answered, capsys, file):
    command = [*ON_MY_DATA, "--timed", "0"]
    assert [main([*command, *file]) for _ in range(2)] == [130, 0]
    assert answered == ["A", "B", "B"]
    resumed = capsys.readouterr().out
    assert not list(Path(os.environ["TOKENSIEVE_CACHE_DIR"]).glob("quality/*"))
    assert main([*command, "--json", "fresh.json"]) == 0
    assert capsys.readouterr().out == resumed


def test_only_what_changed_is_measured_again_and_nothing_is_lost(answered, capsys):
    command = [*ON_MY_DATA, "--json", "out.json", "--method", "mine.py:like_vidcom2"]
    assert main(command) == 130
    before = load()
    assert main([*command, "--dtype", "bfloat16"]) == 2
    assert 'differs in its dtype, "float32" against "bfloat16"' in capsys.readouterr().err
    assert load() == before

    assert main([*command, "--only", "answers"]) == 0
    assert (len(load()["pairs"]), load()["times"], load()["finished"]) == (2, [], False)
    assert main([*command, "--only", "times", "--pairs", "1"]) == 0
    assert (len(load()["pairs"]), len(load()["times"])) == (1, 1)
    answered[:] = [None] * 2
    assert main(command) == 0
    assert (len(load()["pairs"]), answered[2:]) == (2, [])

    ask(PHOTO | {"question": "A"}, PHOTO | {"question": "B", "answer": "another"})
    assert main(command) == 0
    command += ["--pairs", "1", "--timed", "0"]
    Image.new("RGB", (64, 64)).save("photo.png")
    assert main(command) == 0
    Path("mine.py").write_text(OWN + "# Edited.", "utf-8")
    assert main(command) == 2
    assert main([*command, "--overwrite"]) == 0
    assert answered[2:] == ["B", "A", "A"]
    assert load()["spare"] == {"pairs": [], "times": []}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text.replace('"frames": 8', '"frames": 9'), "differs in its frames"),
        (lambda text: text.replace('"version": 2,', '"version": 2,,'), "is not JSON"),
        (lambda text: text.replace('"version": 2', '"version": 1'), "is of version 1"),
        (lambda text: text.replace('"version": 2', '"version": 9'), "must have the format"),
        (lambda text: text.replace('"kl"', '"lk"'), "is damaged"),
        (lambda text: '{"my": "notes"}', "must have the format"),
    ],
)
def test_a_file_that_cannot_go_on_is_replaced_only_on_request(capsys, spoil, message):
    save("qwen2_vl")
    ask(PHOTO)
    command = [*ON_MY_DATA, "--json", "out.json", "--setting", "random", "--timed", "0"]
    (file := Path("out.json")).touch()  # An empty file has nothing to lose.
    assert main(command) == 0
    file.write_text(spoiled := spoil(file.read_text("utf-8")), "utf-8")
    assert main(command) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert main([*command, "--overwrite", "--data", "gone"]) == 2
    assert file.read_text("utf-8") == spoiled
    assert main([*command, "--overwrite"]) == 0
    assert load()["finished"]


def test_no_output_replaces_an_input(capsys):
    save("qwen2_vl")
    Path("later.png").write_bytes(Path("photo.png").read_bytes())
    ask(PHOTO, PHOTO | {"media": "later.png"})
    command = [*ON_MY_DATA, "--pairs", "1", "--setting", "random", "--overwrite"]
    assert main([*command, "--json", "out.json"]) == 0
    before = {file: file.read_bytes() for file in Path().glob("*.*")}
    for arguments in (
        [*command, "--plot", "photo.png"],
        [*command, "--plot", "model/../later.png"],
        [*command, "--json", "photo.png"],
        [*command, "--json", "mine.py", "--method", "mine.py:like_vidcom2"],
        ["quality", "--show", "out.json", "--plot", "photo.png"],
    ):
        assert main(arguments) == 2
        assert "would overwrite" in capsys.readouterr().err.splitlines()[-1]
    assert before == {file: file.read_bytes() for file in Path().glob("*.*")}


def test_more_rounds_time_a_question_again_and_keep_the_earlier_times():
    save("qwen2_vl")
    ask(PHOTO)
    command = [*ON_MY_DATA, "--json", "out.json", "--setting", "random"]
    assert main(command) == 0
    (first,) = load()["times"]
    assert [len(x["pairs"]) for x in first["variants"][1:]] == [2, 2]
    assert main([*command, "--rounds", "1"]) == 0
    assert load()["times"] == [first]
    assert main([*command, "--rounds", "3"]) == 0
    assert ([x["rounds"] for x in load()["times"]], load()["spare"]["times"]) == ([3], [first])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"question": "What?"}, '"media" must be text'),
        (PHOTO | {"media": "gone.png"}, "gone.png: no such file"),
        (PHOTO | {"media": "mine.py"}, "mine.py: "),
        (CLIP | {"group": "images"}, "has both images and videos"),
        (CLIP, "model takes no video"),
        (PHOTO | {"question": "?" * 3000}, "the prompt needs 3,016 tokens"),
        (PHOTO | {"question": "<image> What?"}, "must not contain <image>"),
    ],
)
def test_a_bad_line_is_named_before_the_model_loads(capsys, line, message):
    save("llava")
    Path("model/model.safetensors").unlink()
    ask(PHOTO, None, line)
    capsys.readouterr()
    assert main([*ON_MY_DATA, "--json", "out.json"]) == 2
    (said,) = capsys.readouterr().err.splitlines()
    assert said.startswith("tokensieve: mine.jsonl: line 3: ")
    assert message in said
    assert not Path("out.json").exists()


def test_a_clip_that_is_too_long_is_refused_before_its_frames_are_decoded(monkeypatch, capsys):
    save("qwen2_vl")
    Path("model/model.safetensors").unlink()
    monkeypatch.delattr(video, "read")
    ask(PHOTO, CLIP)
    room = json.loads(Path("model/config.json").read_text())["text_config"][
        "max_position_embeddings"
    ]
    options = ["--model", "model", "--frames", "12", "--answer-tokens", str(room - 90)]
    for source, name in [(["--data", "mine.jsonl"], "line 2"), (["--clip"], "camera 1.mp4")]:
        assert main(["quality", *source, *options]) == 2
        (said,) = capsys.readouterr().err.splitlines()[-1:]
        assert re.search(rf"{name}: the prompt needs [\d,]+ tokens and the model takes 90:", said)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--pairs 0", "--pairs must be at least 1"),
        ("--rounds 0", "--rounds must be at least 1"),
        ("--timed -1", "--timed must be at least 0"),
        ("-q 0.5 75", "-q must be a fraction in [0, 1), got 75"),
        ("--reuse 10", "--reuse must be at most 4"),
        ("--reuse-tolerance -1", "--reuse-tolerance must be"),
        ("--reuse nan", "--reuse must be"),
        ("--threshold -1", "--threshold must be"),
        ("--json no/a.json", "cannot write"),
        ("--plot a.gif", "--plot must end in"),
        ("--data a --json a", "--data and --json are the same file"),
        ("--data gone.jsonl", "cannot read gone.jsonl"),
        ("--show gone.json", "cannot read gone.json"),
        ("--show mine.py", "mine.py is not JSON"),
        ("--model ./gone", "no such folder"),
        ("--method evs", "--method must be FILE:FUNCTION"),
        ("--method mine.py:gone", "mine.py has no function 'gone'"),
        ("--method mine.py:with_no_budget", "must take the tokens and keep"),
    ],
)
def test_bad_input_gets_one_line(capsys, arguments, message):
    assert main(["quality", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
