"""`tokensieve quality`, on tiny models with random weights."""

import json
import os
from pathlib import Path

import pytest
from PIL import Image

from tests.cli.media import write_video
from tests.evaluation.models import save
from tests.integrations import vlms
from tokensieve.cli import main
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
    assert "unfinished run that differs in its dtype" in capsys.readouterr().err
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
    assert main(command) == 0
    assert answered[2:] == ["B", "A", "A"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"question": "What?"}, '"media" must be text'),
        (PHOTO | {"media": "gone.png"}, "gone.png: no such file"),
        (PHOTO | {"media": "mine.py"}, "mine.py: "),
        (CLIP | {"group": "images"}, "has both images and videos"),
        (CLIP, "model takes no video"),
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


def test_a_prompt_that_is_too_long_is_named_and_the_earlier_answers_stay(capsys):
    save("llava")
    ask(PHOTO, PHOTO | {"question": "?" * 3000})
    assert main([*ON_MY_DATA, "--json", "out.json"]) == 2
    assert "line 2: the prompt needs 3,016 tokens" in capsys.readouterr().err
    assert len(load()["pairs"]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--pairs 0", "--pairs must be at least 1"),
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
