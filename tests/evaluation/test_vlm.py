"""What a model's processor is given, and what is refused before it gets anything."""

import pytest
import torch
from PIL import Image

from tests.evaluation.models import save
from tests.integrations import vlms
from tokensieve.evaluation.media.video import Clip
from tokensieve.evaluation.quality import scoring
from tokensieve.evaluation.vlm import VisionLanguageModel

WITH_VIDEO = [kind for kind in vlms.KINDS if kind not in vlms.NO_VIDEO]


def load(*arguments):
    return VisionLanguageModel(save(*arguments), torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("kind", vlms.kinds(WITH_VIDEO, quick=["qwen3_vl", "llava_next_video"]))
def test_a_clip_of_any_length_has_the_tokens_that_are_counted_without_its_pixels(kind, tmp_path):
    vlm = load(kind, tmp_path)
    for count, size in [(1, (64, 64)), (2, (130, 90)), (7, (48, 200))]:
        clip = Clip([Image.new("RGB", size)] * count, [4.0 * x for x in range(count)], 4 * count)
        assert vlm.count_tokens(clip, "What?") == vlm.process(clip, "What?")["input_ids"].shape[1]


@pytest.mark.parametrize("kind", vlms.kinds(["qwen2_vl", "qwen3_vl", "glm4v"], quick=["qwen3_vl"]))
def test_half_the_resolution_is_half_of_what_the_processor_would_take(kind, tmp_path):
    vlm, photo = load(kind, tmp_path), Image.new("RGB", (1024, 1024))
    vlm.processor.image_processor.size["longest_edge"] = 256**2
    whole, half = (len(vlm.process(photo, "?", scale)["pixel_values"]) for scale in (1, 1 / 2))
    assert whole / half == pytest.approx(4, abs=1)  # Each side is rounded to whole tokens.


def test_reasoning_that_the_template_opens_is_not_an_answer(tmp_path):
    vlm = load("qwen2_vl", tmp_path, "<think>\n")
    for reply, is_right in [("Is it red, or", False), ("Hm.</think> Red.", True)]:
        text = vlm.decode(vlm.processor.tokenizer.encode(reply))
        assert scoring.is_right(text, ["red"], []) == is_right
