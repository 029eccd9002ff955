"""Reuse between images, a `PatchCache` across calls, and later turns that have media."""

import copy
import threading
import weakref

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import without_collection
from tests.integrations import tower_oracle, vlms
from tests.integrations.oracle import TOLERANCE, assert_generate_alike, generate, plain
from tests.integrations.test_transformers_cache import NAME, OPTIONS, enabled
from tests.integrations.test_transformers_encoder import EXACT, WITH_VIDEO
from tokensieve.integrations.transformers import PatchCache, enable_pruning, prune_inputs
from tokensieve.integrations.transformers._encoder import updates
from tokensieve.reference.patch_attention import softmax_attention

QUICK = ["smolvlm", "qwen2_5_vl", "qwen3_vl", "llava", "llava_onevision", "gemma3"]
every_family = pytest.mark.parametrize("kind", vlms.kinds(quick=QUICK))
pytestmark = pytest.mark.filterwarnings("ignore:reuse skipped nothing")


def screen(step, width=64):
    """A picture of noise, in which one small field has a new value at each step."""
    pixels = np.random.default_rng(width).integers(128, size=(64, width, 3), dtype=np.uint8)
    pixels[1:7, 17:23] = step * 101 % 256
    return pixels


def showing(kind, prompt, *media):
    pictures = iter(media)
    return vlms.process(
        kind, *([prompt] if isinstance(prompt, str) else prompt), media=lambda *_: next(pictures)
    )


def encoded(model, inputs, **options):
    """Return the result of `prune_inputs`, and the `[N, D]` tokens of each item."""
    found = []

    def noting(tokens):
        found.append(tokens.flatten(0, 1))
        return torch.ones(tokens.shape[:2], dtype=torch.bool)

    return prune_inputs(model, inputs, method=noting, **options), found


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCE)


def rows_through_the_blocks(model, call):
    rows, mlp = [], tower_oracle.parts(model)[1][0].mlp
    with mlp.register_forward_pre_hook(lambda _, x: rows.append(x[0][..., 0].numel())):
        call()
    return sum(rows)


@every_family
def test_an_image_stands_on_the_last_one_of_its_size_in_its_own_prompt(kind):
    model, pictures = vlms.load(kind)[0], [screen(0), screen(0, 128), screen(1), screen(1)]
    inputs = showing(kind, ["image a image b image c image", "image d"], *pictures, screen(1))
    pruned, found = encoded(model, inputs, **EXACT)
    assert_close(found, encoded(model, inputs)[1])
    first, _, _, repeat, alone = (x.computed for x in pruned._media)
    assert (first.mean(), repeat.mean(), alone) == (1, 0, None)

    two = showing(kind, "image a image", screen(0), screen(1))
    loose = prune_inputs(model, two, reuse=0.08, reuse_tolerance=torch.inf)
    assert 0 < loose._media[1].computed.mean() < 0.3


@pytest.mark.parametrize("kind", vlms.kinds(["smolvlm", "internvl", "llava_next"]))
def test_a_tile_that_did_not_change_costs_nothing(kind):
    model, cache = vlms.load(kind)[0], PatchCache()
    first, second = (showing(kind, "An image", screen(x, 128)) for x in (0, 1))
    prune_inputs(model, first, patch_cache=cache, **EXACT)
    shares = prune_inputs(model, second, patch_cache=cache, **EXACT)._media[0].computed
    assert set(shares.mean((1, 2)).tolist()) == {0, 1}
    with torch.profiler.profile() as profile:
        again = rows_through_the_blocks(
            model, lambda: prune_inputs(model, second, patch_cache=cache, **EXACT)
        )
    assert again == 0
    assert not [x for x in profile.events() if "attend" in x.name or "spread" in x.name]


def test_with_pixelprune_images_stay_pixelprunes():
    model, inputs = vlms.load("qwen2_vl")[0], showing("qwen2_vl", "image image", *[screen(0)] * 2)
    cache = PatchCache()
    pruned = prune_inputs(model, inputs, method="pixelprune", reuse=0.08, patch_cache=cache)
    assert (pruned.computed, cache.nbytes) == (1, 0)


@pytest.mark.parametrize("kind", vlms.kinds(WITH_VIDEO, QUICK))
@pytest.mark.parametrize("tolerance", [0.01, 0.1, 0.4])
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_video_in_chunks_gives_the_features_of_one_call(kind, tolerance, backend):
    model, processor = vlms.load(kind)
    step = getattr(processor.video_processor, "temporal_patch_size", 1)
    video = np.repeat(tower_oracle.still_camera("video4", 0)[[0, 1, 1, 2, 3, 0, 3]], step, 0)
    options = {"reuse": 0.08, "reuse_tolerance": tolerance, "backend": backend}
    (whole,) = encoded(model, showing(kind, "A video4 b", video), **options)[1]
    for size in (step, 3 * step):
        cache, chunks = PatchCache(), np.split(video, range(size, len(video), size))
        found = [
            encoded(model, showing(kind, "A video4 b", x), patch_cache=cache, **options)[1][0]
            for x in chunks
        ]
        assert_close(torch.cat(found), whole)


@pytest.mark.parametrize("kind", ["qwen2_vl", "llava"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_long_stream_is_updated_without_drift_and_its_memory_stops_growing(
    monkeypatch, kind, dtype
):
    model, cache, sizes, calls = (
        copy.deepcopy(vlms.load(kind)[0]).to(dtype),
        PatchCache(pictures=3),
        [],
        [],
    )
    update, options = updates.updated, {"reuse": 0.08, "reuse_tolerance": 0.7}

    def checked(attend, memory, changed, new, tolerance):
        calls.append(found := update(attend, memory, changed, new, tolerance))
        rows = (memory.rows[name].float() for name in new)
        exact = softmax_attention(*rows, None, attend.keywords["scale"]).output
        assert (found[0].output - exact).norm() <= 8 * torch.finfo(dtype).eps * exact.norm()
        return found

    monkeypatch.setattr(updates, "updated", checked)
    for step in range(40):
        prune_inputs(model, showing(kind, "An image", screen(step)), patch_cache=cache, **options)
        sizes.append(cache.nbytes)
    assert len(calls) > 30
    assert sizes[0] < sizes[2] == sizes[-1]
    cache.reset()
    assert cache.nbytes == 0


def test_a_stream_goes_through_the_kernels(device):
    model, pictures = copy.deepcopy(vlms.load("llava")[0]).to(device), [screen(0), screen(1)]
    options, cache = {"reuse": 0.08, "reuse_tolerance": 0.3, "backend": "triton"}, PatchCache()
    expected = encoded(model, showing("llava", "image image", *pictures), **options)[1]
    inputs = (showing("llava", "An image", x) for x in pictures)
    assert_close([encoded(model, x, patch_cache=cache, **options)[1][0] for x in inputs], expected)


@pytest.mark.parametrize("kind", vlms.kinds(["smolvlm", "qwen3_vl", "llava"]))
def test_a_sliding_window_encodes_only_its_newest_picture(kind):
    model, cache, features = vlms.load(kind)[0], PatchCache(), []
    for step in range(5):
        steps = range(max(step - 2, 0), step + 1)
        inputs = showing(kind, "image a " * len(steps), *map(screen, steps))
        pruned, found = encoded(model, inputs, patch_cache=cache)
        features.append(found[-1])
        assert_close(found, features[-3:])
        assert [bool(x.computed.any()) for x in pruned._media] == [x == step for x in steps]


def test_it_keeps_the_state_of_only_the_last_sizes():
    model, cache, shares = vlms.load("qwen2_vl")[0], PatchCache(pictures=0, sizes=2), []
    for width in (64, 32, 64, 128, 64, 32):
        inputs = showing("qwen2_vl", "An image", screen(0, width))
        shares.append(prune_inputs(model, inputs, patch_cache=cache).computed)
    assert shares == [1, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("change", ["a weight", "a scale", "the tolerance", "inference mode"])
def test_it_never_serves_what_would_now_be_computed_otherwise(change):
    model, cache = copy.deepcopy(vlms.load("llava")[0]), PatchCache()
    first, second = (showing("llava", "An image", screen(x)) for x in (0, 1))
    tolerance = torch.inf if change == "the tolerance" else 0
    with torch.inference_mode(change == "inference mode"):
        for inputs in (first, second, first):
            prune_inputs(model, inputs, patch_cache=cache, reuse=0, reuse_tolerance=tolerance)
    attention = tower_oracle.parts(model)[1][0].self_attn
    if change == "a weight":
        torch.nn.init.normal_(attention.v_proj.weight)
    attention.scale *= 1 + 99 * (change == "a scale")
    for inputs in (first, second):
        assert_close(
            encoded(model, inputs, patch_cache=cache, **EXACT)[1], encoded(model, inputs)[1]
        )


def test_a_plain_call_leaves_it_alone_and_a_copy_is_a_stream_of_its_own():
    model, cache = vlms.load.__wrapped__("llava")[0], PatchCache()
    first, second = (showing("llava", "An image", screen(x)) for x in (0, 1))
    prune_inputs(model, first, patch_cache=cache)
    model(**first)
    assert prune_inputs(model, second, patch_cache=copy.deepcopy(cache)).computed > 0
    assert prune_inputs(model, first, patch_cache=cache).computed == 0


def test_reset_and_del_free_the_memory_at_once():
    model, cache = vlms.load.__wrapped__("qwen2_vl")[0], PatchCache()
    inputs = showing("qwen2_vl", "An image", screen(0))
    prune_inputs(model, inputs, patch_cache=cache)  # transformers sets itself up in a first call.
    with without_collection():
        prune_inputs(model, showing("qwen2_vl", "An image", screen(1)), patch_cache=cache)
        held = [weakref.ref(x) for (tile,) in cache._tiles.values() for x in tile.tensors()]
        weights = [weakref.ref(x) for x in model.parameters()]
        cache.reset()
        assert held
        assert all(x() is None for x in held)
        del model
        assert all(x() is None for x in weights)


def test_the_first_turns_relevance_is_not_applied_to_a_later_picture():
    model, inputs = vlms.load("llava")[0], showing("llava", "An image b", screen(0))
    pruned = prune_inputs(model, inputs, method="cdpruner", keep=4, relevance=[torch.rand(16)])
    with pytest.raises(ValueError, match="relevance describes the first turn's media"):
        pruned.extend(model, model.generate(**pruned, max_new_tokens=1), inputs)


def test_misuse_gets_a_clear_error():
    model, inputs, cache = (
        vlms.load("llava")[0],
        showing("llava", "An image", screen(0)),
        PatchCache(),
    )
    errors = []

    def meanwhile(*_):
        def other():
            with pytest.raises(RuntimeError, match="another thread is using") as error:
                prune_inputs(model, inputs, patch_cache=cache)
            errors.append(error)

        (thread := threading.Thread(target=other)).start()
        thread.join()

    with tower_oracle.parts(model)[1][0].mlp.register_forward_pre_hook(meanwhile):
        prune_inputs(model, inputs, patch_cache=cache)
    assert errors
    with pytest.raises(ValueError, match="the state of another model"):
        prune_inputs(copy.deepcopy(model), inputs, patch_cache=cache)
    with pytest.raises(
        ValueError, match="serves one stream, so inputs must hold one prompt, got 2"
    ):
        prune_inputs(model, vlms.process("llava", "An image", "An image"), patch_cache=cache)
    with pytest.raises(TypeError, match="pass patch_cache to generate"):
        enable_pruning(model, patch_cache=cache)
    with pytest.raises(TypeError, match="only after enable_pruning"):
        model.generate(**inputs, patch_cache=cache)
    with pytest.raises(TypeError, match="must be a PatchCache, got dict"):
        prune_inputs(model, inputs, patch_cache={})
    with pytest.raises(ValueError, match="sizes must be at least 1"):
        PatchCache(sizes=0)
    assert prune_inputs(model, inputs, patch_cache=cache).computed == 0


class Conversation:
    """The processor's output for each turn by itself, and for all of them together."""

    def __init__(self, kind):
        self.kind, self.turns = kind, []

    def say(self, prompt, *media):
        self.turns.append(showing(self.kind, prompt, *media))

    def hear(self, ids):
        self.turns.append({"input_ids": ids, "attention_mask": torch.ones_like(ids)})

    def whole(self, only_new_pixels=False):
        found = {}
        for name in {name: None for turn in self.turns for name in turn}:
            turns = self.turns[-1:] if only_new_pixels else self.turns
            parts = [torch.as_tensor(turn[name]) for turn in turns if name in turn]
            if name in ("input_ids", "attention_mask") or name.endswith("type_ids"):
                parts = [turn.get(name, 0 * turn["input_ids"]) for turn in self.turns]
                found[name] = torch.cat(parts, 1)
            elif parts:
                by_view = self.kind in ("smolvlm", "idefics3") and name.startswith("pixel")
                found[name] = torch.cat(parts, int(by_view))
        return found


@every_family
@pytest.mark.parametrize("only_new_pixels", [False, True])
@pytest.mark.parametrize("options", [EXACT, OPTIONS], ids=["exact", "pruned"])
def test_the_usual_chat_loop_encodes_each_picture_once(kind, only_new_pixels, options):
    chat, patches = Conversation(kind), {"patch_cache": PatchCache()} if options is EXACT else {}
    video = np.stack([screen(x) for x in range(4)])
    last = ("And image", screen(2)) if kind in vlms.NO_VIDEO else ("And video4 too", video)
    with enabled(kind, **options) as model:
        cache = {NAME: transformers.DynamicCache(config=model.config.get_text_config())}
        for turn in [
            ("Hello",),
            ("See image now", screen(0)),
            ("So",),
            ("An image b", screen(1)),
            last,
        ]:
            chat.say(*turn)
            if turn[1:] and kind == "gemma3" and transformers.__version__ < "5.27":
                with pytest.raises(ValueError, match="misreads an image that follows a cache"):
                    model.generate(**chat.whole(), **cache, **TWO)
                return
            if options is EXACT:
                with torch.no_grad():
                    expected = type(model).generate(model, **plain(model, chat.whole()), **TWO)
            else:
                expected = model.generate(**chat.whole(), **TWO)
            inputs, found = chat.whole(only_new_pixels), []
            rows = rows_through_the_blocks(
                model,
                lambda: found.append(model.generate(**inputs, **cache, **patches, **TWO)),  # noqa: B023
            )
            alone = rows_through_the_blocks(model, lambda: prune_inputs(model, chat.turns[-1]))
            assert rows <= alone
            assert torch.equal(found[0].sequences, expected.sequences)
            assert_close(found[0].logits, expected.logits)
            chat.hear(found[0].sequences[:, -2:])


TWO = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}


@every_family
@pytest.mark.parametrize("has_cache", [True, False])
def test_extend_takes_media(kind, has_cache):
    model, chat, cache = vlms.load(kind)[0], Conversation(kind), PatchCache()
    chat.say("See image now", screen(0))
    pruned = prune_inputs(model, chat.whole(), **OPTIONS, **EXACT, patch_cache=cache)
    for step in (1, 2):
        output = model.generate(**pruned, **TWO)
        chat.hear(output.sequences[:, -2:])
        chat.say("And image too", screen(step))
        output = output if has_cache == (step == 1) else output.sequences
        pruned = pruned.extend(model, output, chat.turns[-1], patch_cache=cache)
        afresh = prune_inputs(model, chat.whole(), **OPTIONS)
        assert torch.equal(pruned.kept, afresh.kept)
        assert len(pruned.masks) == step + 1
        for beams in (1, 2):
            found = generate(model, copy.deepcopy(pruned), num_beams=beams)
            assert_generate_alike(found, generate(model, afresh, num_beams=beams))


ACTIONS = ["picture", "picture", "wide picture", "words", "reset", "fail to encode", "interrupt"]


@settings(max_examples=15)
@given(
    kind=st.sampled_from(["qwen2_vl", "llava"]),
    method=st.sampled_from([{}, OPTIONS, {"method": "uniform", "keep": 3}]),
    turns=st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 2)), min_size=2, max_size=6),
    only_new_pixels=st.booleans(),
)
def test_any_conversation_is_as_if_read_afresh(kind, method, turns, only_new_pixels):
    chat, patches = Conversation(kind), PatchCache(pictures=1, sizes=1)

    def fail(*_):
        raise InterruptedError

    with enabled(kind, **method, **EXACT) as model:
        cache = {NAME: transformers.DynamicCache(config=model.config.get_text_config())}
        for action, step in turns:
            if action == "reset":
                patches.reset()
            picture = screen(step, 128 if action == "wide picture" else 64)
            chat.say(*(["So"] if action == "words" else ["An image b", picture]))
            inputs = chat.whole(only_new_pixels) | cache | {"patch_cache": patches}
            if action == "fail to encode":
                other = showing(kind, "An image", screen(9))
                hook = tower_oracle.parts(model)[1][-1].mlp.register_forward_pre_hook(fail)
                with hook, pytest.raises(InterruptedError):
                    prune_inputs(model, other, patch_cache=patches, **EXACT)
            if action == "interrupt":
                with pytest.raises(InterruptedError):
                    model.generate(**inputs, **TWO, logits_processor=[fail])
            found = model.generate(**inputs, **TWO)
            expected = model.generate(**prune_inputs(model, chat.whole(), **method), **TWO)
            assert_close(found.logits, expected.logits)
            chat.hear(found.sequences[:, -2:])
