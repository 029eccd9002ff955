"""The real lmms-eval command on a small local task, with SmolVLM2. See `make test-lmms-eval`."""

import copy
import json
import os

import pytest
import torch

pytest.importorskip("lmms_eval")

from PIL import Image

from tests.cli.media import remux, write_video
from tests.evaluation.models import save
from tests.helpers import ROOT, python
from tests.integrations import vlms
from tokensieve._console import CommandError
from tokensieve.cli.prune import DEFAULT_MODEL
from tokensieve.integrations.transformers._options import Settings
from tokensieve.perf import data

pytestmark = pytest.mark.model

DOCUMENTS = [
    {"video": "bunny.mp4", "question": "What animal is this?", "answer": "rabbit"},
    {"video": "bunny.mp4", "question": "What colour is the grass?", "answer": "green"},
    {"image": "astronaut.jpg", "question": "What colour is her suit?", "answer": "orange"},
]
TASK = """
task: local
dataset_path: json
dataset_kwargs: {{data_files: {{test: {file}}}}}
test_split: test
output_type: generate_until
doc_to_text: question
doc_to_target: answer
doc_to_messages: !function functions.messages
process_results: !function functions.score
generation_kwargs: {{max_new_tokens: 16, temperature: 0, until: ["."], image_aspect_ratio: pad}}
metric_list: [{{metric: right, aggregation: mean, higher_is_better: true}}]
"""
FUNCTIONS = f"""
import torch
from PIL import Image

def messages(document, **_):
    folder = {str(data.FOLDER)!r}
    if document["video"]:
        medium = {{"type": "video", "url": f"{{folder}}/{{document['video']}}"}}
    else:
        strip = Image.open(f"{{folder}}/{{document['image']}}").crop((0, 300, 512, 420))
        medium = {{"type": "image", "url": strip}}
    question = {{"type": "text", "text": document["question"]}}
    return [{{"role": "user", "content": [medium, question]}}]

def score(document, results):
    return {{"right": float(document["answer"] in results[0].lower())}}

def nothing(tokens):
    return torch.zeros(tokens.shape[:2], dtype=torch.bool)
"""


@pytest.fixture
def evaluate(tmp_path):
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    (tmp_path / "local.yaml").write_text(TASK.format(file=tmp_path / "questions.jsonl"))
    (tmp_path / "functions.py").write_text(FUNCTIONS)

    def run(options, *flags):
        arguments = f"pretrained={DEFAULT_MODEL},dtype=float32,num_frames=2,{options}"
        command = ["--model", "tokensieve", "--model_args", arguments, "--tasks", "local", *flags]
        command += ["--include_path", tmp_path, "--output_path", tmp_path / "out", "--log_samples"]
        result = python(
            "-m",
            "lmms_eval",
            *command,
            PYTHONPATH=os.pathsep.join(map(str, (ROOT, tmp_path))),
            HF_DATASETS_CACHE=str(tmp_path),
        )
        files = sorted((tmp_path / "out").rglob("*samples_local.jsonl"))
        lines = files[-1].read_text().splitlines() if files else []
        return [json.loads(line) for line in lines], result.stdout + result.stderr

    return run


def test_a_pruned_model_answers_rightly(evaluate):
    samples, log = evaluate("method=vidcom2,q=0.5,keep_last=true,reuse=0.08")
    assert [sample["right"] for sample in samples] == [1, 1, 1], log
    assert not any("." in str(sample["filtered_resps"]) for sample in samples)


def test_a_method_of_ones_own_that_keeps_nothing_loses_the_answer_in_a_batch(evaluate):
    samples, log = evaluate(
        "method=functions:nothing", "--batch_size", "2", "--limit", "2", "--device", "cpu"
    )
    assert len(samples) == 2, log
    assert all(sample["filtered_resps"] for sample in samples)
    assert samples[0]["right"] == 0


def test_a_bad_option_is_named_before_any_weights_load():
    from lmms_eval.models import get_model

    with pytest.raises(ValueError, match=r"q must be a fraction in \[0, 1\), got 75"):
        get_model("tokensieve").create_from_arg_string("pretrained=./gone,method=vidcom2,q=75")


def test_a_blank_line_does_not_stop_an_answer_and_a_qwens_pictures_can_be_limited(tmp_path):
    from lmms_eval.models import get_model

    tiny, processor = copy.deepcopy(vlms.load("qwen2_5_vl"))
    processor.chat_template = "<|vision_start|><|image_pad|><|vision_end|>?"
    for part in (tiny, processor):
        part.save_pretrained(tmp_path)
    model = get_model("tokensieve").create_from_arg_string(f"pretrained={tmp_path},max_pixels=1024")
    answer = processor.tokenizer(["Think.\n\nIt is B. Q: more"], return_tensors="pt").input_ids

    def generate(input_ids, pixel_values, **_):
        assert len(pixel_values) == 1024 // 8**2
        return torch.cat([input_ids, answer.to(input_ids)], 1)

    model.model.generate = generate
    chat = [{"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (256, 256))}]}]
    (result,) = model._answers([chat], {"until": ["\n\n", " Q:"]})
    assert result.text == "Think.\n\nIt is B."


@pytest.fixture
def shown(tmp_path):
    """Return the frames of a file that a Qwen's processor gets, and their times."""
    from lmms_eval.models import get_model

    model = get_model("tokensieve").create_from_arg_string(
        f"pretrained={save('qwen3_vl', tmp_path)},num_frames=4,device=cpu"
    )

    def ask(path, **span):
        part = {"type": "video", "video": str(path), **span}
        metadata = model._decode(dict(part))
        model._answers([[{"role": "user", "content": [part]}]], {"max_new_tokens": 1})
        return part["video"], metadata.timestamps

    return ask


def numbers(frames):
    return ((frames[:, 24, 24, 1] - 10.0) / 8).round().tolist()


def test_videos_are_read_as_the_commands_read_them(shown, tmp_path):
    portrait, _ = shown(write_video(tmp_path / "phone.mp4", size=(64, 32), rotation=-90))
    assert portrait.shape == (4, 64, 32, 3)
    assert portrait[0, 2, -2].min() > 200

    varying = write_video(tmp_path / "screen.mkv", [*range(12), *range(20, 120, 10)])
    frames, times = shown(varying, video_start=3, video_end=6)
    assert (numbers(frames), times) == ([13, 14, 15, 16], [3, 4, 5, 6])
    assert numbers(shown(varying, video_start=3, video_end=3.5)[0]) == [13, 13]

    whole = write_video(tmp_path / "whole.mp4", frames=30, g="30")
    assert numbers(shown(remux(whole, tmp_path / "cut.mp4", start=2))[0]) == [20, 23, 26, 29]


def test_hdr_is_refused_where_pyav_cannot_convert_it(shown, tmp_path):
    path = write_video(tmp_path / "a.mp4", **{"x264-params": "transfer=smpte2084"})
    with pytest.raises(CommandError, match=r"a.mp4: HDR needs PyAV 18"):
        shown(path)


@pytest.mark.parametrize(
    ("options", "skipping"),
    [("", (None, None)), (",method=none", (None, None)), (",merge=0.5", (None, 0.5)),
     (",reuse=0.1", (0.1, None))],
)  # fmt: skip
def test_nothing_is_skipped_unless_it_is_asked_for(tmp_path, monkeypatch, options, skipping):
    from lmms_eval.models import get_model

    seen, encode = [], Settings.encode
    monkeypatch.setattr(Settings, "encode", lambda *x: seen.append(x[0].skipping) or encode(*x))
    folder = save("qwen2_vl", tmp_path)
    model = get_model("tokensieve").create_from_arg_string(f"pretrained={folder}{options}")
    part = {"type": "video", "video": str(write_video(tmp_path / "a.mp4", size=(64, 64)))}
    model._answers([[{"role": "user", "content": [part]}]], {"max_new_tokens": 1})
    assert [(x.reuse, x.merge) for x in seen] == [skipping]
