"""The stage of `gpu-report` that times whole requests."""

import json

import pytest
import torch
import transformers

from tests.helpers import python
from tokensieve.perf.gpu_report import random_models, units, whole_requests
from tokensieve.perf.gpu_report.random_models import MODELS
from tokensieve.perf.harness import suite, timing
from tokensieve.perf.harness.meter import Meter

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "parameters"), [("Qwen2.5-VL-7B", 8_292_166_656), ("SmolVLM2-256M", 256_484_928)]
)
def test_a_model_has_the_size_of_the_published_one(name, parameters):
    assert MODELS[name].build(torch.device("meta")).num_parameters() == parameters


def test_qwens_patches_are_laid_out_as_its_processor_does_it():
    kind, clip = MODELS["Qwen2.5-VL-7B"], random_models.video(4, 112, 0, CPU)
    ours = kind.prompt(transformers.Qwen2_5_VLConfig(), clip)
    options = {
        "do_resize": False,
        "do_rescale": False,
        "image_mean": [0.45] * 3,
        "image_std": [0.27] * 3,
    }
    theirs = transformers.Qwen2VLVideoProcessor(**options)(videos=[clip], return_tensors="pt")
    for name in ("pixel_values_videos", "video_grid_thw"):
        torch.testing.assert_close(ours[name], theirs[name])


@pytest.mark.parametrize("model", MODELS)
def test_only_new_videos_are_timed_and_the_shares_are_those_of_the_option(model, monkeypatch):
    seen, real = [], timing.eager_seconds

    def eager_seconds(call, arguments, device):
        real(call, arguments, device)
        (pixels,) = (x for name, x in arguments[1].items() if name.startswith("pixel_values"))
        seen.append(float(pixels.sum()))
        return seen.count(seen[-1]) * (1 if len(set(seen)) > 1 else 1000)

    monkeypatch.setattr(timing, "eager_seconds", eager_seconds)
    result = whole_requests.measure(f"{model}, reuse=0.08", Meter(CPU), miniature=True)
    assert {name: x["eager"]["p90_us"] for name, x in result["timings"].items()} == {
        "tokensieve": 1e6, "unpruned": 2e6, "plain transformers": 3e6,
    }  # fmt: skip
    assert (len(set(seen)), result["tokens"], 0 < result["patches"] < 1) == (3, 1, True)


@pytest.mark.long
def test_every_option_runs_with_nothing_but_transformers(tmp_path):
    hidden = dict.fromkeys(["PIL", "accelerate", "av", "diffusers", "num2words", "torchvision"])
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update({hidden})")
    command = "-m", "tokensieve", "gpu-report", "--rehearse", "--stage", "requests"
    result = python(*command, "--out", tmp_path, PYTHONPATH=str(tmp_path), HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stdout + result.stderr
    results = json.loads(next(tmp_path.glob("*/bench.json")).read_bytes())["algorithms"]
    requests = {x["name"]: x for result in results.values() for x in result["requests"]}
    assert set(requests) == {x.name for x in units.plan(suite.algorithms(), True, ["requests"])}
    for name, request in requests.items():
        assert request["tokens"] == pytest.approx(0.25 if "q=0.75" in name else 1, abs=0.02), name
        assert (request["patches"] < 1) == ("reuse" in name or "merge" in name), name
