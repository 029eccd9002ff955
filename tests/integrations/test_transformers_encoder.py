"""Patch reuse and PixelPrune in `prune_inputs`, against the model's own vision tower."""

import contextlib
import copy
import itertools
import math
import threading

import accelerate
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from tests.integrations import tower_oracle, vlms
from tests.integrations.oracle import (
    BATCH,
    MIXED,
    TOLERANCE,
    assert_generate_alike,
    generate,
    hidden,
    is_visual,
    plain,
)
from tests.integrations.tower_oracle import SPREADING, THRESHOLD, page, still_camera
from tokensieve.integrations.transformers import prune_inputs

WITH_VIDEO = [kind for kind in vlms.KINDS if kind not in vlms.NO_VIDEO]
WITH_PIXELPRUNE = ["smolvlm", "idefics3", *vlms.QWENS]
ONE_OF_EACH_TOWER = [
    "smolvlm",
    "qwen2_5_vl",
    "qwen3_vl",
    "llava_next_video",
    "llava_onevision",
    "internvl",
]
EXACT = {"reuse": 0, "reuse_tolerance": 0}
with_video = pytest.mark.parametrize("kind", vlms.kinds(WITH_VIDEO, ONE_OF_EACH_TOWER))
with_pixelprune = pytest.mark.parametrize("kind", vlms.kinds(WITH_PIXELPRUNE, ONE_OF_EACH_TOWER))


def case(kind, prompts, draw):
    """Return the model, its inputs, and each medium with the word that stood for it."""
    words = []

    def recorded(word, seed):
        words.append((word, draw(word, seed)))
        return words[-1][1]

    return vlms.load(kind)[0], vlms.process(kind, *prompts, media=recorded), words


def features(pruned):
    outputs = pruned.get("mm_encoder_outputs", {}).values()
    return [x for x in tree_leaves([pruned.get("inputs_embeds"), *outputs]) if x is not None]


def assert_features_alike(found, expected):
    assert features(expected)
    torch.testing.assert_close(features(found), features(expected), rtol=0, atol=TOLERANCE)


def share(masks, stage=slice(1, None)):
    """By default, the mean over the blocks. Stage 0 is the decision from the pixels."""
    return float(torch.cat([mask[stage].flatten() for mask in masks]).float().mean())


def as_in(pruned):
    """Return a method that keeps the same tokens."""
    return lambda tokens, index: pruned.masks[index]


@with_video
def test_reuse_gives_the_oracles_features_in_a_padded_batch_of_mixed_media(kind):
    model, inputs, words = case(kind, BATCH, still_camera)
    spread_in_part = []
    for tolerance in (0.004, 0.015, 0.06, 0.25, math.inf):
        options = {"reuse": THRESHOLD, "reuse_tolerance": tolerance}
        pruned = prune_inputs(model, inputs, **options)
        with tower_oracle.skipping(model, inputs, words, pruned, **options) as masks:
            assert_features_alike(pruned, prune_inputs(model, inputs))
        videos = [x.computed.flatten() for x in pruned._media if x.layout.is_video]
        assert float(torch.cat(videos).mean()) == pytest.approx(share(masks))
        spread_in_part.append(share(masks, 0) < share(masks) < 1)
    assert any(spread_in_part)
    assert 0.2 < share(masks, 0) == share(masks, -1) < 0.8
    assert torch.equal(pruned.kept, inputs["attention_mask"].bool())
    with pytest.raises(AssertionError, match="not close"):  # So the oracle is not the plain model.
        assert_features_alike(pruned, prune_inputs(model, inputs))


@with_video
def test_reuse_with_a_method_equals_hiding_tokens_from_the_oracle(kind):
    model, inputs, words = case(kind, BATCH, still_camera)
    pruned = prune_inputs(model, inputs, method="vidcom2", q=0.5, **SPREADING)
    with tower_oracle.skipping(model, inputs, words, pruned, **SPREADING):
        expected = hidden(model, inputs, pruned.kept)
    assert_generate_alike(generate(model, pruned), expected)


@with_video
def test_repeated_frames_give_the_plain_logits_and_no_patch_comes_from_another_video(kind):
    def frozen(word, seed):
        return np.repeat(vlms.media(word, 0)[:1], 4, 0)

    model, inputs, _ = case(kind, ["A video4 video4 b", "And video4 c"], frozen)
    pruned = prune_inputs(model, inputs, reuse=0)
    assert pruned.computed == 1 / len(pruned.masks[0])
    assert_generate_alike(generate(model, pruned), generate(model, plain(model, inputs)))


@with_video
def test_with_no_threshold_and_no_tolerance_the_features_are_the_plain_models(kind):
    def with_one_change(word, seed):
        video = vlms.media(word, seed)
        if word != "image":
            video[:], video[-2:, 9:20, 17:29] = video[0], 255
        return video

    model, inputs, _ = case(kind, ["A video6 b image", "And video6 c"], with_one_change)
    pruned, expected = (prune_inputs(model, inputs, **x) for x in (EXACT, {}))
    assert pruned.computed < 1
    assert_features_alike(pruned, expected)
    stale = prune_inputs(model, inputs, reuse=0, reuse_tolerance=math.inf)
    with pytest.raises(AssertionError, match="not close"):
        assert_features_alike(stale, expected)


@pytest.mark.parametrize("kind", vlms.kinds(quick=["qwen2_vl", "llava", "internvl"]))
def test_where_everything_changes_reuse_gives_the_plain_models_bits(kind):
    model, inputs = vlms.load(kind)[0], vlms.process(kind, MIXED, "image image c")
    pruned = prune_inputs(model, inputs, reuse=0.01)
    assert pruned.computed == 1
    torch.testing.assert_close(
        features(pruned), features(prune_inputs(model, inputs)), rtol=0, atol=0
    )


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "llava_next_video"])
@settings(max_examples=10)
@given(
    seed=st.integers(0, 1000),
    changed=st.floats(0, 1),
    tolerance=st.sampled_from([0.02, 0.1, 0.5, math.inf]),
)
def test_any_pattern_of_changes_at_any_tolerance(kind, seed, changed, tolerance):
    def flickering(word, number):
        video, generator = vlms.media(word, seed + number), np.random.default_rng(seed)
        for before, frame in itertools.pairwise(video):
            still = generator.random((len(frame) // 8, 8)) >= changed
            np.copyto(frame, before, where=np.kron(still, np.ones((8, 8), bool))[..., None])
        return video

    model, inputs, words = case(kind, ["A video6 b video4"], flickering)
    options = {"reuse": THRESHOLD, "reuse_tolerance": tolerance}
    pruned = prune_inputs(model, inputs, **options)
    with tower_oracle.skipping(model, inputs, words, pruned, **options):
        assert_features_alike(pruned, prune_inputs(model, inputs))


@pytest.mark.parametrize("layer", [-1, 1, -2])
def test_llava_reads_the_layer_that_the_inputs_name(layer):
    model, inputs, words = case("llava_onevision", ["A video4 b"], still_camera)
    inputs["vision_feature_layer"] = layer
    pruned = prune_inputs(model, inputs, **SPREADING)
    with tower_oracle.skipping(model, inputs, words, pruned, **SPREADING):
        assert_features_alike(pruned, prune_inputs(model, inputs))


@pytest.mark.model
def test_smolvlms_padding_stays_hidden_from_attention():
    model, inputs, words = case("smolvlm", ["A video4 b", "And video2 c"], still_camera)
    inputs["pixel_attention_mask"][0, :, 20:] = 0
    pruned = prune_inputs(model, inputs, **SPREADING)
    with tower_oracle.skipping(model, inputs, words, pruned, **SPREADING):
        assert_features_alike(pruned, prune_inputs(model, inputs))


@pytest.mark.parametrize("kind", vlms.kinds(ONE_OF_EACH_TOWER))
def test_the_blocks_multiply_only_the_computed_rows(kind):
    model, inputs, _ = case(kind, ["A video4 b"], still_camera)
    rows, blocks = [], tower_oracle.parts(model)[1]
    with contextlib.ExitStack() as stack:
        for block in blocks:
            hook = block.mlp.register_forward_pre_hook(
                lambda _, x: rows.append(x[0][..., 0].numel())
            )
            stack.enter_context(hook)
        prune_inputs(model, inputs)
        pruned = prune_inputs(model, inputs, reuse=THRESHOLD)
    class_tokens = 4 * len(blocks) * (kind in ("llava_next_video", "internvl"))
    whole, ours = (sum(x) - class_tokens for x in (rows[: len(blocks)], rows[len(blocks) :]))
    assert ours == round(whole * pruned.computed) < whole


class Adapted(torch.nn.Module):
    """A linear layer with a low-rank adapter and no `weight` of its own, as LoRA makes one."""

    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, torch.nn.Linear(base.in_features, 2)
        self.up = torch.nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@pytest.mark.parametrize("kind", vlms.kinds(ONE_OF_EACH_TOWER))
def test_adapted_and_offloaded_weights_and_eager_attention(kind):
    model, inputs, words = case(kind, ["A video4 b"], still_camera)
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    tower, blocks = tower_oracle.parts(model)
    for name, module in list(blocks.named_modules()):
        if isinstance(module, torch.nn.Linear):
            blocks.set_submodule(name, Adapted(module))
    pruned = prune_inputs(model, inputs, **SPREADING)
    with tower_oracle.skipping(model, inputs, words, pruned, **SPREADING):
        expected = prune_inputs(model, inputs)
    accelerate.cpu_offload(tower, preload_module_classes=["MultiheadAttention"])
    for _ in range(2):
        assert_features_alike(prune_inputs(model, inputs, **SPREADING), expected)
    assert all(weight.is_meta for weight in tower.parameters())


@pytest.mark.parametrize("kind", vlms.kinds(ONE_OF_EACH_TOWER))
def test_the_model_is_not_changed_and_another_thread_is_not_disturbed(kind):
    model, inputs, _ = case(kind, ["A video4 b"], still_camera)
    expected, meanwhile = prune_inputs(model, inputs), []

    def state():
        return [
            {name: copy.copy(x) if isinstance(x, dict) else x for name, x in vars(module).items()}
            for module in model.modules()
        ], model.config.vision_config._attn_implementation

    def interrupt(*_):
        if threading.current_thread() is main:
            other = threading.Thread(target=lambda: meanwhile.append(prune_inputs(model, inputs)))
            other.start()
            other.join()

    main, before = threading.current_thread(), state()
    with tower_oracle.parts(model)[1][-1].mlp.register_forward_pre_hook(interrupt):
        assert prune_inputs(model, inputs, reuse=THRESHOLD).computed < 1
    assert state() == before
    torch.testing.assert_close(features(meanwhile[0]), features(expected), rtol=0, atol=0)


@pytest.mark.parametrize("part", ["", "blocks.1", "blocks.0.attn"])
def test_a_compiled_module_works_and_a_wrapper_that_calls_the_original_is_refused(part):
    model, inputs, _ = case("qwen2_5_vl", ["A video4 b"], still_camera)
    expected, model = prune_inputs(model, inputs, reuse=THRESHOLD), copy.deepcopy(model)
    path = f"model.visual.{part}".rstrip(".")
    module = model.get_submodule(path)
    model.set_submodule(path, torch.compile(module, backend="eager"))
    assert_features_alike(prune_inputs(model, inputs, reuse=THRESHOLD), expected)

    model.set_submodule(path, module)
    forward = module.forward
    module.forward = lambda *arguments, **named: forward(*arguments, **named)
    with pytest.raises(TypeError, match="something wraps it"):
        prune_inputs(model, inputs, reuse=THRESHOLD)


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "internvl"])
def test_through_the_kernels_the_features_are_the_oracles(device, kind):
    model, inputs, words = case(kind, ["A video4 b"], still_camera)
    pruned = prune_inputs(copy.deepcopy(model).to(device), inputs, backend="triton", **SPREADING)
    with tower_oracle.skipping(model, inputs, words, pruned, **SPREADING):
        assert_features_alike(pruned.to("cpu"), prune_inputs(model, inputs))


def test_each_block_attends_in_one_call_and_never_through_pytorchs_dispatch():
    """On Hopper, that sends attention to cuDNN, which builds a plan for each new shape."""
    model, inputs, _ = case("qwen2_5_vl", BATCH, page)
    with torch.profiler.profile() as profile:
        prune_inputs(model, inputs, method="pixelprune", threshold=0.1, **SPREADING)
    calls = [event.name for event in profile.events()]
    assert calls.count("tokensieve::patch_attention_attend") == 2 * len(model.model.visual.blocks)
    assert "aten::scaled_dot_product_attention" not in calls


def test_the_kernels_decide_in_bfloat16(device):
    model, inputs, _ = case("qwen2_5_vl", [MIXED], page)
    model = copy.deepcopy(model).to(device, torch.bfloat16)
    options = {"method": "pixelprune", "threshold": 0.1, "reuse": THRESHOLD}
    pruned, expected = (
        prune_inputs(model, inputs, backend=x, **options) for x in ("triton", "reference")
    )
    assert pruned.computed == expected.computed < 1
    assert torch.equal(pruned.kept, expected.kept)
    assert generate(model, pruned)[1].isfinite().all()


@with_pixelprune
@pytest.mark.parametrize(
    "options", [{"threshold": 0.1}, {"threshold": 0.1, **SPREADING, "keep_last": True}]
)
def test_pixelprune_gives_the_oracles_features_and_logits_in_a_mixed_batch(kind, options):
    model, inputs, words = case(kind, BATCH, page)
    pruned = prune_inputs(model, inputs, method="pixelprune", **options)
    with tower_oracle.skipping(model, inputs, words, pruned, **options) as masks:
        expected = prune_inputs(model, inputs, method=as_in(pruned))
        assert 0.2 < share(masks, 0) < 0.8
        assert pruned.computed == pytest.approx(share(masks))
        logits = hidden(model, inputs, pruned.kept)
    assert_features_alike(pruned, expected)
    assert_generate_alike(generate(model, pruned), logits)
    is_whole = [bool(mask.all()) for mask in pruned.masks]
    assert is_whole == [word != "image" for word, _ in words]
    assert all(mask[:, -1].all() for mask in pruned.masks) == ("keep_last" in options)


@pytest.mark.parametrize("kind", vlms.kinds(["smolvlm", "qwen2_5_vl"]))
def test_pixelprune_keeps_exactly_the_first_token_of_a_blank_tile(kind):
    model, inputs, _ = case(kind, ["An image b"], lambda *_: np.full((64, 64, 3), 200, np.uint8))
    pruned = prune_inputs(model, inputs, method="pixelprune")
    (mask,) = pruned.masks
    assert mask.nonzero().tolist() == [[tile, 0] for tile in range(len(mask))]
    assert is_visual(model, pruned.input_ids).sum() == len(mask)


@with_pixelprune
def test_a_photo_with_nothing_to_drop_gives_the_plain_models_bits(kind):
    model, inputs = vlms.load(kind)[0], vlms.process(kind, "An image here")
    pruned = prune_inputs(model, inputs, method="pixelprune")
    assert pruned.computed == 1
    torch.testing.assert_close(generate(model, pruned), generate(model, inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    "kind", vlms.kinds(["llava", "llava_onevision", "internvl", "gemma3", "glm4v"])
)
def test_pixelprune_tells_other_families_why_they_are_refused(kind):
    with pytest.raises(TypeError, match=f"pixelprune takes .* refuses {kind} because"):
        prune_inputs(vlms.load(kind)[0], {}, method="pixelprune")


def test_reuse_names_a_tower_that_it_does_not_know(monkeypatch):
    model, inputs, _ = case("llava_onevision", ["A video4 b"], still_camera)
    monkeypatch.setattr(model.config.vision_config, "model_type", "dinov2")
    with pytest.raises(TypeError, match="CLIP or SigLIP vision encoder, and this one is dinov2"):
        prune_inputs(model, inputs, reuse=THRESHOLD)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reuse": -0.1}, ValueError, "reuse must be from 0 to"),
        ({"reuse": float("nan")}, ValueError, "reuse must be from 0 to"),
        ({"reuse": True}, TypeError, "reuse must be a number, got True"),
        ({"reuse": 10}, ValueError, "reuse must be at most 4, .* 10 grey levels are about 0.078"),
        ({"method": "pixelprune", "threshold": 13}, ValueError, "threshold must be at most 4"),
        ({"reuse": 0, "reuse_tolerance": -1}, ValueError, "reuse_tolerance must be from 0 to"),
        ({"reuse": 0, "reuse_tolerance": math.nan}, ValueError, "reuse_tolerance must be from"),
        ({"reuse_tolerance": 0.3}, TypeError, "reuse_tolerance needs reuse"),
        ({"reuse": 0.1, "q": 0.5}, TypeError, "q and keep need a method"),
        ({"reuse": 0.1, "threshold": 0.5}, TypeError, "no option 'threshold'"),
        ({"method": "pixelprune", "threshold": -1}, ValueError, "threshold must be from 0 to"),
        ({"method": "pixelprune", "keep": 3}, TypeError, "pixelprune takes no q or keep"),
        ({"reuse": 0.1, "encoded": True}, ValueError, "reuse .* must hold the pixels"),
        (
            {"method": "pixelprune", "encoded": True},
            ValueError,
            "pixelprune .* must hold the pixels",
        ),
    ],
)
def test_bad_options_are_refused_before_the_encoder_runs(options, error, message):
    model, inputs, options = vlms.load("qwen2_vl")[0], vlms.process("qwen2_vl", MIXED), {**options}
    if options.pop("encoded", False):
        pixels = inputs.pop("pixel_values_videos"), inputs["video_grid_thw"]
        inputs["mm_encoder_outputs"] = {"video": model.get_video_features(*pixels)}
    with FlopCounterMode(display=False) as counter, pytest.raises(error, match=message):
        prune_inputs(model, inputs, **options)
    assert counter.get_total_flops() == 0


@pytest.mark.parametrize("kind", vlms.kinds(["smolvlm", "internvl", "qwen2_vl"]))
def test_a_truncated_video_is_refused_with_reuse_too(kind):
    model, inputs, _ = case(kind, ["A video4 b"], still_camera)
    width = int(is_visual(model, inputs["input_ids"]).nonzero()[15, 1]) + 2 * (kind != "qwen2_vl")
    cut = {name: inputs[name][:, :width] for name in ("input_ids", "attention_mask")}
    with pytest.raises(ValueError, match="Was the prompt truncated"):
        prune_inputs(model, inputs | cut, reuse=THRESHOLD)
