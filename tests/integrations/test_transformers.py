"""`prune_inputs` against the plain model, with the pruned tokens hidden by the attention mask."""

import copy
import math

import accelerate
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.integrations import vlms
from tokensieve import cdpruner, vidcom2
from tokensieve.integrations.transformers import _methods, prune_inputs

TOO_OLD_FOR_QWEN3 = transformers.__version__.startswith("5.17.")
METHODS = ["vidcom2", "cdpruner"]
MIXED = "See video4 then image and say"
BATCH = [MIXED, "Just words", "A image image or", "Two video6 video6 of them, which is longer"]
TOLERANCE = 1e-4  # The logits are of order 1, and a wrong position moves them by over 1e-2.


@pytest.fixture(params=[pytest.param("smolvlm", marks=pytest.mark.model), *vlms.QWENS])
def kind(request):
    if TOO_OLD_FOR_QWEN3 and request.param.startswith("qwen3"):
        pytest.skip("refused on this transformers")
    return request.param


@pytest.fixture
def model(kind):
    return vlms.load(kind)[0]


def generate(model, inputs, **options):
    """The new tokens and their logits."""
    options = {"max_new_tokens": 4, "output_logits": True, "do_sample": False, **options}
    output = model.generate(**inputs, return_dict_in_generate=True, **options)
    return output.sequences[:, inputs["input_ids"].shape[1] :], torch.stack(output.logits, 1)


def hiding(model, inputs, kept):
    """The oracle's inputs, with the positions that `generate` gives the unpruned prompt."""
    positions = model._prepare_position_ids_for_generation(inputs["input_ids"], dict(inputs))
    return {**inputs, "attention_mask": kept.long(), "position_ids": positions}


def assert_generate_alike(actual, expected):
    assert torch.equal(actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=TOLERANCE)


def is_visual(model, ids):
    return (ids == model.config.image_token_id) | (
        ids == getattr(model.config, "video_token_id", -1)
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("prompts", [[MIXED], BATCH], ids=["alone", "batch"])
def test_keeping_everything_gives_the_plain_models_bits(kind, model, method, prompts):
    inputs = vlms.process(kind, *prompts, pad_to_multiple_of=8 if len(prompts) > 1 else None)
    pruned = prune_inputs(model, inputs, method=method, q=0)
    assert torch.equal(pruned["input_ids"], inputs["input_ids"])
    for actual, expected in zip(generate(model, pruned), generate(model, inputs), strict=True):
        assert torch.equal(actual, expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "prompts",
    [["An image here"], ["A video4 here"], [MIXED], BATCH, ["A video2 b", "Longer: video6 c"]],
    ids=["image", "video", "mixed", "batch", "videos"],
)
def test_pruning_equals_hiding(kind, model, method, prompts):
    inputs = vlms.process(kind, *prompts)
    pruned = prune_inputs(model, inputs, method=method, q=0.75)
    before, after = (is_visual(model, x["input_ids"]).sum(1) for x in (inputs, pruned))
    assert torch.equal(after, before // 4)
    assert pruned["input_ids"].shape[1] < inputs["input_ids"].shape[1]
    expected = generate(model, hiding(model, inputs, pruned.kept))
    assert_generate_alike(generate(model, pruned), expected)


def test_the_oracle_sees_renumbered_positions_and_lost_deepstack_features(kind, model):
    inputs = vlms.process(kind, MIXED)
    pruned = prune_inputs(model, inputs, method="vidcom2", q=0.75)
    expected = generate(model, hiding(model, inputs, pruned.kept))[1][:, 0]
    wrong = [{name: value for name, value in pruned.items() if name != "position_ids"}]
    if kind.startswith("qwen3"):
        wrong.append(copy.deepcopy(dict(pruned)))
        levels = wrong[-1]["mm_encoder_outputs"]["video"].deepstack_features
        levels[0] = [part.flip(0) for part in levels[0]]
    for inputs in wrong:
        assert (generate(model, inputs)[1][:, 0] - expected).abs().max() > 100 * TOLERANCE


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_each_row_of_a_batch_is_as_if_alone(kind, model, method, side):
    # SmolVLM2's older processors introduce every video with the frame count of the longest.
    prompts = [text.replace("video6", "video4") for text in BATCH] if kind == "smolvlm" else BATCH
    inputs = vlms.process(kind, *prompts, padding_side=side)
    together = generate(model, prune_inputs(model, inputs, method=method, q=0.6))
    for row, (prompt, seed) in enumerate(zip(prompts, [0, 2, 2, 4], strict=True)):
        inputs = vlms.process(kind, prompt, first_seed=seed)
        alone = generate(model, prune_inputs(model, inputs, method=method, q=0.6))
        assert_generate_alike([part[row : row + 1] for part in together], alone)


@pytest.mark.parametrize("options", [{"use_cache": False}, {"cache_implementation": "static"}])
def test_other_caches(kind, model, options):
    pruned = prune_inputs(model, vlms.process(kind, MIXED), method="vidcom2", q=0.75)
    assert_generate_alike(generate(model, pruned, **options), generate(model, pruned))


def test_a_plain_forward_pass(kind, model):
    pruned = prune_inputs(model, vlms.process(kind, *BATCH), method="vidcom2", q=0.75)
    expected = generate(model, pruned)[1][:, 0]
    if "inputs_embeds" in pruned:
        del pruned["input_ids"]
    torch.testing.assert_close(model(**pruned).logits[:, -1], expected, rtol=0, atol=TOLERANCE)


@pytest.mark.skipif(
    transformers.__version__.startswith("5.18."), reason="its beams reorder the oracle's images"
)
def test_beams_leave_the_result_fit_for_reuse(kind, model):
    inputs = vlms.process(kind, "A image image b", "Just words", "And image c")
    pruned = prune_inputs(model, inputs, method="cdpruner", q=0.5)
    oracle = hiding(model, inputs, pruned.kept)
    for beams in (2, 2, 1):
        assert_generate_alike(*(generate(model, x, num_beams=beams) for x in (pruned, oracle)))


def test_each_sample_of_a_prompt_sees_that_prompts_media(kind, model):
    pruned = prune_inputs(model, vlms.process(kind, *BATCH), method="vidcom2", q=0.5)
    expected = [part.repeat_interleave(2, 0) for part in generate(model, pruned)]
    samples = generate(model, pruned, do_sample=True, top_k=1, num_return_sequences=2)
    assert_generate_alike(samples, expected)


def test_going_on_from_the_cache_with_the_positions_extended(kind, model):
    pruned = prune_inputs(model, vlms.process(kind, MIXED), method="vidcom2", q=0.75)
    first = model.generate(**pruned, max_new_tokens=2, return_dict_in_generate=True)
    positions, name = pruned["position_ids"], "cache" if "cache" in first else "past_key_values"
    inputs = {
        "input_ids": first.sequences,
        "attention_mask": torch.nn.functional.pad(pruned["attention_mask"], (0, 2), value=1),
        "position_ids": torch.cat([positions, positions[..., -1:] + torch.arange(1, 3)], -1),
        name: first[name],
    }
    expected = [part[:, 2:] for part in generate(model, pruned, max_new_tokens=6)]
    assert_generate_alike(generate(model, inputs), expected)


@pytest.mark.filterwarnings("ignore:You are calling .generate")
def test_an_offloaded_model(kind, model):
    inputs, offloaded = vlms.process(kind, MIXED), accelerate.cpu_offload(copy.deepcopy(model))
    pairs = ((x, prune_inputs(x, inputs, method="cdpruner", q=0.5)) for x in (offloaded, model))
    assert_generate_alike(*(generate(*pair) for pair in pairs))


@torch.no_grad()
def frames_of(kind, word, seed):
    """`[T, P, D]` from the model's own encoder, given this one item."""
    model, inputs = vlms.load(kind)[0], vlms.process(kind, f"A {word} b", first_seed=seed)
    names = [name for name in inputs if name.startswith("pixel") or name.endswith("_thw")]
    is_video = "video_grid_thw" in inputs
    encode = model.get_video_features if is_video else model.get_image_features
    rows = torch.cat(list(encode(**{name: inputs[name] for name in names}).pooler_output))
    if kind == "smolvlm":
        return rows.view(-1, 16, 32)
    return rows.view(int(inputs["video_grid_thw"][0, 0]) if is_video else 1, -1, 32)


def test_vidcom2_takes_each_video_and_image_by_itself(kind, model):
    words = ["video4", "video4", "image", "image", "video4"]
    inputs = vlms.process(kind, f"A {' '.join(words)} b")
    kept = prune_inputs(model, inputs, method="vidcom2", q=0.7).kept
    masks = [vidcom2.select(frames_of(kind, w, seed), 0.7).mask for seed, w in enumerate(words)]
    expected = torch.cat([mask.flatten() for mask in masks])
    assert torch.equal(kept[is_visual(model, inputs["input_ids"])], expected)


@pytest.mark.parametrize("options", [{}, {"relevance_weight": 1.0, "negate": True, "split": True}])
def test_cdpruner_takes_images_whole_and_videos_by_frame_with_their_own_text(kind, model, options):
    captions = {
        "smolvlm": "You are provided the following series of two frames from a 0:00:04 [H:MM:SS] "
        "video.\n\nFrame from 00:00:\nFrame from 00:02:\n\n",
        "qwen3_vl": "<1.0 seconds>",
    }.get(kind.removesuffix("_moe"), "")
    inputs = vlms.process(kind, "image Who?", "video2 When?")
    kept = prune_inputs(model, inputs, method="cdpruner", q=0.75, **options).kept
    for row, (word, words) in enumerate([("image", "Who?"), ("video2", f"{captions}When?")]):
        ids = vlms.load(kind)[1].tokenizer(words, return_tensors="pt")["input_ids"][0]
        tokens = frames_of(kind, word, row)
        problems = tokens.flatten(0, 1)[None] if word == "image" else tokens
        text, keep = model.get_input_embeddings()(ids), problems.shape[1] // 4
        found = kept[row, is_visual(model, inputs["input_ids"][row])].view(problems.shape[:2])
        expected = cdpruner.select(problems, text, keep, **options)
        assert torch.equal(found.nonzero()[:, 1].view(-1, keep), expected)


@pytest.mark.model
def test_smolvlms_unsplit_images_are_not_taken_for_frames():
    model, _ = vlms.load("smolvlm")
    inputs = vlms.process("smolvlm", "A image image b", do_image_splitting=False)
    video = vlms.process("smolvlm", "A video2 b")
    # Each image keeps int(16 · 0.3) = 4 tokens, where a video of two frames keeps 9 of its 32.
    pruned = (prune_inputs(model, x, method="vidcom2", q=0.7) for x in (inputs, video))
    assert [int(is_visual(model, x["input_ids"]).sum()) for x in pruned] == [8, 9]


@settings(max_examples=6)
@given(
    rows=st.lists(
        st.lists(st.sampled_from(["image", "video2", "so"]), max_size=3), min_size=1, max_size=3
    ),
    method=st.sampled_from(METHODS),
    q=st.floats(0, 1, exclude_max=True),
)
def test_any_mix_of_media(kind, model, rows, method, q):
    inputs = vlms.process(kind, *(" ".join([*row, "end"]) for row in rows))
    pruned = prune_inputs(model, inputs, method=method, q=q)
    assert_generate_alike(
        generate(model, pruned), generate(model, hiding(model, inputs, pruned.kept))
    )


@pytest.mark.parametrize("method", METHODS)
def test_the_kernels_in_bfloat16(device, method):
    model = copy.deepcopy(vlms.load("qwen2_5_vl")[0]).to(device, torch.bfloat16)
    inputs = vlms.process("qwen2_5_vl", MIXED)
    pruned, expected = (
        prune_inputs(model, inputs, method=method, q=0.5, backend=backend)
        for backend in ("triton", "reference")
    )
    assert torch.equal(pruned.kept, expected.kept)
    assert generate(model, pruned)[1].isfinite().all()


def test_nothing_is_changed_and_encoder_outputs_may_replace_the_pixels(kind, model):
    inputs = vlms.process(kind, "An image here")
    original, plain = copy.deepcopy(inputs), generate(model, inputs)
    expected = prune_inputs(model, inputs, method="cdpruner", q=0.5)
    torch.testing.assert_close(inputs, original, rtol=0, atol=0)
    torch.testing.assert_close(generate(model, inputs), plain, rtol=0, atol=0)

    extra = inputs.get("image_grid_thw", inputs.get("pixel_attention_mask"))
    inputs["mm_encoder_outputs"] = {
        "image": model.get_image_features(inputs["pixel_values"], extra)
    }
    with pytest.raises(ValueError, match="pixel_values or its mm_encoder_outputs, got both"):
        prune_inputs(model, inputs, method="cdpruner", q=0.5)
    del inputs["pixel_values"]
    inputs["max_new_tokens"] = 1
    pruned = prune_inputs(torch.compile(model), inputs, method="cdpruner", q=0.5)
    assert pruned.pop("max_new_tokens") == 1
    torch.testing.assert_close(generate(model, pruned), generate(model, expected), rtol=0, atol=0)


@pytest.mark.parametrize(("q", "kept"), [(0, 10), (0.55, 5), (math.nextafter(1, 0), 1)])
def test_q_becomes_a_percentage_exactly(q, kept):
    assert _methods.keep_count(10, q) == kept


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"method": "evs"}, ValueError, "method must be 'vidcom2' or 'cdpruner', got 'evs'"),
        ({"q": 75}, ValueError, r"q must be a fraction in \[0, 1\), got 75"),
        ({"backend": "cuda"}, ValueError, "backend must be"),
        ({"method": "vidcom2", "split": True}, TypeError, "vidcom2 has no option 'split'"),
        ({"keep": 3}, TypeError, "no option 'keep'. Its options: relevance_weight"),
        ({"relevance_weight": 2}, ValueError, "relevance_weight must be"),
        ({}, TypeError, "inputs must be the processor's output, got NoneType"),
    ],
)
def test_bad_arguments_are_refused_before_the_encoder_runs(arguments, error, message):
    with pytest.raises(error, match=message):
        prune_inputs(
            vlms.load("qwen2_vl")[0], None, **{"method": "cdpruner", "q": 0.5, **arguments}
        )


def test_bad_inputs(kind, model):
    inputs = vlms.process(kind, "An image here")
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    cut = {"input_ids": ids[:, :8], "attention_mask": mask[:, :8]}
    halves = {
        name: x[:, : ids.shape[1] // 2 * 2].view(2, -1) for name, x in inputs.items() if name in cut
    }
    for change, error, message in [
        ({"input_ids": ids.tolist()}, TypeError, 'return_tensors="pt"'),
        ({"input_ids": ids[0]}, ValueError, r"input_ids must have shape \[B, L\]"),
        ({"attention_mask": mask[:, 1:]}, ValueError, "the shape of input_ids"),
        ({"attention_mask": 0 * mask}, ValueError, "must not hide image tokens"),
        ({"labels": ids}, ValueError, "must not hold labels"),
        ({"pixel_values": None}, ValueError, "for each of the 0 from pixel_values"),
        (cut, ValueError, "Was the prompt truncated"),
        (halves, ValueError, "prompt 0"),
    ]:
        with pytest.raises(error, match=message):
            prune_inputs(model, {**inputs, **change}, method="vidcom2", q=0.5)
    pruned = prune_inputs(model, inputs, method="vidcom2", q=0.5)
    with pytest.raises(ValueError, match="not pruned before"):
        prune_inputs(model, pruned, method="vidcom2", q=0.5)


def test_other_models_get_the_list_of_supported_ones():
    other = transformers.LlamaForCausalLM(transformers.LlamaConfig(**vlms.TEXT, vocab_size=8))
    for model in (other, vlms.load("qwen2_vl")[0].model, "a name"):
        with pytest.raises(TypeError, match=r"SmolVLM2, Qwen2-VL, Qwen2\.5-VL or Qwen3-VL model"):
            prune_inputs(model, {}, method="vidcom2", q=0.5)


@pytest.mark.parametrize(
    ("kind", "version", "needed"), [("qwen2_vl", "5.9.0", "5.17"), ("qwen3_vl", "5.17.0", "5.18")]
)
def test_an_older_transformers_is_named(monkeypatch, kind, version, needed):
    model = vlms.load(kind)[0]
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.raises(RuntimeError, match=f"needs transformers {needed} or later, got {version}"):
        prune_inputs(model, {}, method="vidcom2", q=0.5)
