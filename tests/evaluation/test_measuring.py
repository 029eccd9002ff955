"""Answers and distances are those of `prune_inputs`, and the scoring can fail."""

import math
from functools import partial
from itertools import islice
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

from tests.integrations import vlms
from tokensieve import patch_attention
from tokensieve.cli.prune import DEFAULT_MODEL
from tokensieve.evaluation import request
from tokensieve.evaluation.media import video
from tokensieve.evaluation.quality import drawing, generated, measuring, settings, summary
from tokensieve.evaluation.quality.questions import Question
from tokensieve.evaluation.quality.settings import Setting
from tokensieve.evaluation.vlm import VisionLanguageModel
from tokensieve.integrations.transformers import prune_inputs
from tokensieve.integrations.transformers._encoder import run as encoder_run


def test_kl_is_from_the_truth_and_both_measures_are_means_over_tokens():
    truth, found = torch.tensor([[[0.9, 0.1], [0.3, 0.7]], [[0.4, 0.6], [0.3, 0.7]]]).log()
    kl = 0.9 * math.log(0.9 / 0.4) + 0.1 * math.log(0.1 / 0.6)
    assert measuring.compare(truth, found) == pytest.approx({"kl": kl / 2, "agreement": 0.5})


@pytest.mark.long
@pytest.mark.model
def test_a_method_that_drops_the_events_frame_loses_that_question(vlm, tmp_path):
    def without(frame, tokens):
        return (torch.arange(len(tokens)) != frame)[:, None].expand(tokens.shape[:2])

    asked = generated.questions(tmp_path, seed=0, frames=3)
    about_the_word, about_the_number = next(asked), next(asked)
    about_the_word.draw()
    clip = video.read(about_the_word.media, 3)
    droppers = [Setting(x.text, {"method": partial(without, x.frame)}) for x in drawing.cards(0, 3)]
    examiner = measuring.Examiner(
        vlm.model, vlm.decode, lambda text, _: vlm.process(clip, text), [Setting("all"), *droppers]
    )
    word, number = (examiner.answer(x, 6)["variants"] for x in (about_the_word, about_the_number))
    assert [variant["right"] for variant in word] == [True, False, True]
    assert [variant["right"] for variant in number] == [True, True, False]


@pytest.fixture(scope="module")
def vlm():
    return VisionLanguageModel(DEFAULT_MODEL, torch.device("cpu"), torch.float32)


@pytest.mark.long
@pytest.mark.model
@pytest.mark.parametrize("kind", [generated.CHANGED, generated.VANISHED])
@pytest.mark.parametrize("group", generated.EDITED)
def test_reuse_reads_an_edit_and_an_infinite_tolerance_names_the_old_text(
    vlm, tmp_path, group, kind
):
    asked = (x for x in generated.questions(tmp_path, 0, 3) if (x.group, x.kind) == (group, kind))
    question = next(islice(asked, 2, None))
    question.draw()
    clip = video.read(question.media, 3)
    listed = [Setting("", {"reuse": 0.08, **x}) for x in ({}, {"reuse_tolerance": math.inf})]
    examiner = measuring.Examiner(vlm.model, vlm.decode, lambda x, _: vlm.process(clip, x), listed)
    ours, stale = examiner.answer(question, 6)["variants"]
    assert (ours["right"], stale["right"]) == (True, False)
    assert question.wrong[0] in stale["answer"].upper()


@pytest.mark.long
@pytest.mark.model
@torch.inference_mode()
def test_each_of_24_edits_in_a_row_is_read_as_the_plain_model_reads_it(vlm):
    words, frames = Random(0).sample(drawing.WORDS.upper().split(), 25), []
    for word in words:
        frames.append(Image.new("RGB", (512, 512), "white"))
        ImageDraw.Draw(frames[-1]).text((150, 230), word, "black", ImageFont.load_default(24))
    inputs = vlm.process(video.Clip(frames, list(range(25)), 25), "What is it?")
    video_tokens = []
    pruned = prune_inputs(vlm.model, inputs, method=partial(noting, video_tokens), reuse=0.08)
    assert pruned.computed < 0.25
    one = vlm.process(frames[0], "What word is written? Answer with one word.", 1 / 4)
    embeds = vlm.model.get_input_embeddings()(one["input_ids"])

    def read(tokens):
        embeds[one["input_ids"] == vlm.config.image_token_id] = tokens
        (reply,) = vlm.model.generate(inputs_embeds=embeds, max_new_tokens=5, do_sample=False)
        return vlm.decode(reply.tolist()).upper()

    for number in range(1, 25):
        if words[number] not in (reply := read(video_tokens[number])):
            pixels = inputs["pixel_values"][:, number, None]  # The plain model may misspell it too.
            assert reply == read(vlm.model.get_image_features(pixels).pooler_output[0])


def noting(found, tokens):
    found += tokens
    return torch.ones(tokens.shape[:2], dtype=torch.bool)


@pytest.fixture
def encoder_runs(monkeypatch):
    runs, run = [], encoder_run._run_encoders
    monkeypatch.setattr(encoder_run, "_run_encoders", lambda *x: runs.append(x) or run(*x))
    return runs


def examiner_of(kind, medium):
    """The thresholds are so high that they skip patches even of noise."""
    listed = (
        settings.for_images([0.75], 4, 0.5, {})
        if medium == "image"
        else settings.for_videos([0.5], {"reuse": 4}, 0.5, {})
    )
    return measuring.Examiner(
        vlms.load(kind)[0],
        str,
        lambda text, _: vlms.process(kind, f"{medium} {text}"),
        [x for x in listed if x.share == 1 and x.options.get("method") != "random"],
    )


@pytest.mark.parametrize("medium", ["image", "video4"])
@pytest.mark.parametrize("kind", vlms.kinds(["smolvlm", "qwen3_vl"], quick=["smolvlm"]))
@torch.no_grad()
def test_a_later_question_scores_as_prune_inputs_does_with_no_encoder(kind, medium, encoder_runs):
    examiner = examiner_of(kind, medium)
    examiner.answer(Question(Path(), "First"), 1)
    assert len(encoder_runs) == (4 if medium == "image" else 3)
    encoder_runs.clear()
    variants = examiner.answer(Question(Path(), "And another"), 3)["variants"]
    assert not encoder_runs

    def generated_from(inputs, **options):
        output = examiner.model.generate(
            **inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True, **options
        )
        return output.sequences[0, -3:].tolist(), torch.cat(output.logits).log_softmax(1)

    inputs = examiner.process("And another", 1)
    answer, truth = generated_from(inputs)
    for setting, variant in zip(examiner.settings, variants, strict=True):
        pruned = prune_inputs(examiner.model, inputs, **setting.options)
        assert variant["answer"] == str(generated_from(pruned)[0])
        assert variant["kept"] == pruned.masks[0].sum()
        tokens = iter(answer)
        _, forced = generated_from(pruned, prefix_allowed_tokens_fn=lambda *_, x=tokens: [next(x)])
        assert variant["kl"] == pytest.approx(measuring.compare(truth, forced)["kl"], abs=1e-4)
    assert min(variant["kl"] for variant in variants[1:]) > 1e-3


def timed_by_counting(monkeypatch, examiner, events):
    """Return how many entries `events` gains during the request that each setting's time is of."""
    answer = request.answer

    def counted(model, inputs, pruning, tokens, lender=None):
        events.clear()
        answered = answer(model, inputs, pruning, tokens, lender)
        encoding = len(events) + (answered.encoding if lender else 0)
        return answered._replace(encoding=encoding, choosing=0, prefill=0)

    monkeypatch.setattr(request, "answer", counted)
    return [time["seconds"] for time in examiner.time(Question(Path(), "What"), 1)["variants"]]


@pytest.mark.parametrize(("count", "first_round"), [(2, 0), (3, 1), (6, 2)])
def test_each_setting_is_timed_next_to_the_unpruned_model_on_either_side_in_turn(
    monkeypatch, count, first_round
):
    """The machine slows by 1% with each request, and setting n takes 1 / (n + 1) of the time."""
    examiner, shares = examiner_of("qwen2_vl", "video4"), []
    examiner.settings = [Setting(str(n), share=1 / (n + 1)) for n in range(count)]
    examiner.process = lambda _, share: share

    def answer(model, share, *_):
        shares.append(share)
        return SimpleNamespace(first_token=share * 1.01 ** len(shares))

    monkeypatch.setattr(request, "warm_up", lambda *_: None)
    monkeypatch.setattr(request, "answer", answer)
    variants = examiner.time(Question(Path(), "What"), 4, first_round)["variants"]
    assert shares.count(1) == 4 * (count // 2)
    for gain, variant in enumerate(variants[1:], 2):
        drift = [round(math.log(plain / own / gain, 1.01), 2) for plain, own in variant["pairs"]]
        assert drift == [(-1) ** (gain + first_round + number) for number in range(4)]
        assert summary.speedup(variant["pairs"], count).mean == pytest.approx(gain, rel=1e-4)


def test_each_time_counts_one_run_of_the_encoder(monkeypatch):
    examiner, calls = examiner_of("qwen2_vl", "video4"), []
    examiner.answer(Question(Path(), "What"), 1)
    with examiner.model.model.visual.merger.register_forward_hook(lambda *_: calls.append(1)):
        assert timed_by_counting(monkeypatch, examiner, calls) == [1] * len(examiner.settings)


def test_only_a_setting_that_leaves_the_encoder_alone_shares_its_time(monkeypatch, encoder_runs):
    """Each run of the encoder takes a time of its own here, and nothing else takes any."""
    examiner = examiner_of("qwen2_vl", "video4")
    monkeypatch.setattr(request._Clock, "now", lambda _: 2.0 ** len(encoder_runs))
    variants = examiner.time(Question(Path(), "What"), 2)["variants"][1:]
    is_shared = {x["method"]: {plain == own for plain, own in x["pairs"]} for x in variants}
    shorter = {"reuse", "merge", "reuse and VidCom2"}
    assert is_shared == {name: {name not in shorter} for name in is_shared}
    assert len(is_shared) > len(shorter)
    # After the warm-up, a round has those three, with the unpruned model beside each two.
    assert len(encoder_runs) == 1 + 2 * (3 + 2)
    assert all(x["pairs"][0] != x["pairs"][1] for x in variants)


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen2_5_vl"])
def test_the_warm_up_has_other_pixels_and_windows_are_batched_on_both_sides(monkeypatch, kind):
    examiner, pixels, blocks = examiner_of(kind, "video4"), [], []
    examiner.settings = examiner.settings[:2]
    tower, attend = examiner.model.model.visual, patch_attention.attend
    monkeypatch.setattr(
        patch_attention, "attend", lambda *x, **y: blocks.append(1) or attend(*x, **y)
    )
    with tower.patch_embed.register_forward_pre_hook(lambda _, x: pixels.append(x[0])):
        unpruned, reuse = timed_by_counting(monkeypatch, examiner, blocks)
    assert (unpruned, reuse) == (2 * (kind == "qwen2_5_vl"), 2)
    assert [x.equal(pixels[-1]) for x in pixels] == [False, True, True]
    assert pixels[0].shape == pixels[-1].shape
