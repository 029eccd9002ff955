"""`enable_pruning`, against `prune_inputs` and the caller's own prompt."""

import copy
import pickle
import warnings
import weakref
from functools import partial

import pytest
import torch
import transformers
from PIL import Image

from tests.helpers import without_collection
from tests.integrations import vlms
from tests.integrations.oracle import BATCH, MIXED, assert_generate_alike, generate
from tests.integrations.tower_oracle import THRESHOLD, still_camera
from tokensieve.integrations.transformers import disable_pruning, enable_pruning, prune_inputs

OPTIONS = {"method": "vidcom2", "q": 0.75}


@pytest.fixture
def kind():
    return "llava"


@pytest.fixture
def model(kind):
    model = vlms.load(kind)[0]
    enable_pruning(model, **OPTIONS)
    yield model
    disable_pruning(model)


@pytest.mark.parametrize("kind", vlms.kinds())
def test_the_switch_gives_the_callers_prompt_and_the_tokens_of_prune_inputs(kind, model):
    options = {**OPTIONS, "reuse": THRESHOLD}
    enable_pruning(model, **options)
    for prompts, beams in (([MIXED], 1), (BATCH, 2)):
        inputs = vlms.process(kind, *prompts, media=still_camera)
        settings = {"num_beams": beams, "num_return_sequences": beams}
        expected = generate(model, prune_inputs(model, inputs, **options), **settings)
        assert_generate_alike(generate(model, inputs, **settings), expected)
        output = model.generate(**inputs, max_new_tokens=4, **settings)
        whole = torch.cat([inputs["input_ids"].repeat_interleave(beams, 0), expected[0]], 1)
        assert torch.equal(output, whole)


def test_it_can_be_enabled_twice_and_undone(model):
    inputs = vlms.process("llava", MIXED)
    pruned = generate(model, inputs)
    enable_pruning(torch.compile(model), method="uniform", keep=1)
    assert not torch.equal(generate(model, inputs)[1], pruned[1])
    for _ in range(2):
        disable_pruning(model)
    assert_generate_alike(generate(model, inputs), generate(model, prune_inputs(model, inputs)))


def test_a_models_own_generate_gets_the_pruned_prompt_until_pruning_is_disabled():
    model, seen = copy.deepcopy(vlms.load("llava")[0]), []
    model.generate = lambda **named: seen.append(named) or named["input_ids"]
    enable_pruning(model, **OPTIONS)
    inputs = vlms.process("llava", MIXED)
    assert torch.equal(model.generate(**inputs), inputs["input_ids"])
    assert seen[0]["input_ids"].shape[1] == inputs["input_ids"].shape[1] - 24
    disable_pruning(model)
    model.generate(**inputs)
    assert seen[1]["input_ids"] is inputs["input_ids"]


def test_it_can_be_disabled_and_enabled_again_after_someone_wrapped_generate():
    model, inputs = copy.deepcopy(vlms.load("llava")[0]), vlms.process("llava", MIXED)
    expected = generate(model, inputs)
    enable_pruning(model, **OPTIONS)
    pruned = generate(model, inputs, num_beams=2)
    model.generate = torch.inference_mode()(model.generate)
    disable_pruning(model)
    assert_generate_alike(generate(model, inputs), expected)
    enable_pruning(model, **OPTIONS)
    assert_generate_alike(generate(model, inputs, num_beams=2), pruned)


def test_del_frees_the_weights_at_once_and_a_pickled_model_still_prunes():
    model, inputs = vlms.load.__wrapped__("llava")[0], vlms.process("llava", MIXED)
    enable_pruning(model, **OPTIONS, reuse=0.08)
    loaded = pickle.loads(pickle.dumps(model))
    assert_generate_alike(generate(loaded, inputs), generate(model, inputs))
    weight, method = weakref.ref(model.lm_head.weight), model.generate
    with without_collection():
        del model
        assert weight() is None
    with pytest.raises(ReferenceError, match="the model was freed"):
        method(**inputs)


def test_a_batch_with_no_mask_gets_the_one_that_generate_infers(model):
    inputs = vlms.process("llava", "A image b", "A much longer one image or image then")
    expected = generate(model, inputs)
    del inputs["attention_mask"]
    assert_generate_alike(generate(model, inputs), expected)
    assert_generate_alike(generate(model, prune_inputs(model, inputs, **OPTIONS)), expected)


@pytest.mark.parametrize("option", [{"cache_implementation": "paged"}, {"token_healing": True}])
def test_what_it_cannot_serve_is_refused(model, option):
    with pytest.raises(ValueError, match=f"a pruned prompt cannot use {next(iter(option))}"):
        model.generate(**vlms.process("llava", MIXED), **option)


@pytest.mark.parametrize(
    ("options", "idle", "served"),
    [
        ({"method": "evs", "q": 0.5}, "image", "video4"),
        ({"reuse": 0.08}, "video2", "video4"),
        ({"method": "pixelprune"}, "video4", "image"),
    ],
)
@pytest.mark.parametrize("kind", ["qwen2_vl"])
def test_an_option_that_can_skip_nothing_warns_once(kind, model, options, idle, served):
    enable_pruning(model, **options)
    counts = []
    for prompt in ("Just words", served, idle, idle):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.generate(**vlms.process(kind, f"A {prompt} b"), max_new_tokens=1)
        counts.append(sum("skipped nothing" in str(x.message) for x in caught))
    assert counts == [0, 0, 1, 0]


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(
    "setting",
    [
        {"repetition_penalty": 3.0},
        {"encoder_repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"encoder_no_repeat_ngram_size": 1},
    ],
    ids=lambda x: next(iter(x)),
)
def test_transformers_own_processors_read_the_callers_prompt(model, setting, beams):
    """These prompts need padding only once they are pruned, and a penalty must not count it."""
    length = vlms.process("llava", "A image b")["input_ids"].shape[1]
    inputs = vlms.process("llava", "A image b", "b" * length)
    assert inputs["attention_mask"].all()
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_scores": True}
    options |= {"output_logits": True, "suppress_tokens": [], "num_beams": beams}

    def touched(generate):
        output = generate(**inputs, **options, **setting)
        logits = output.logits[0] if beams == 1 else output.logits[0].log_softmax(1)
        return ~torch.isclose(output.scores[0], logits)

    expected = touched(partial(type(model).generate, model))
    assert expected.any()
    assert torch.equal(touched(model.generate), expected)


def test_a_copy_of_the_model_prunes_with_its_own_weights(model):
    inputs, twin = vlms.process("llava", MIXED), copy.deepcopy(model)
    torch.nn.init.normal_(twin.model.multi_modal_projector.linear_2.weight)
    assert_generate_alike(
        generate(twin, inputs), generate(twin, prune_inputs(twin, inputs, **OPTIONS))
    )
    assert not torch.equal(generate(twin, inputs)[1], generate(model, inputs)[1])


def test_a_prompt_with_no_media_is_untouched_and_may_go_on_from_its_cache(model):
    ids = vlms.process("llava", "Just words")["input_ids"]
    options = {"max_new_tokens": 3, "return_dict_in_generate": True}
    first = model.generate(ids, **options)
    name = "cache" if "cache" in first else "past_key_values"
    second = model.generate(first.sequences, **{name: first[name]}, **options)
    assert torch.equal(second.sequences, type(model).generate(model, ids, max_new_tokens=6))


def test_the_result_of_prune_inputs_and_its_later_turns_are_not_pruned_again(model):
    pruned = prune_inputs(model, vlms.process("llava", MIXED), method="uniform", q=0.5)
    first = model.generate(**pruned, max_new_tokens=2, return_dict_in_generate=True)
    assert torch.equal(first.sequences, type(model).generate(model, **pruned, max_new_tokens=2))
    new = torch.tensor([[5, 6]])
    expected = generate(model, pruned.extend(model, first.sequences, new))
    assert_generate_alike(generate(model, pruned.extend(model, first, new)), expected)


def test_every_callback_sees_the_callers_prompt(model):
    inputs, seen = vlms.process("llava", MIXED, "An image"), {}
    ids = inputs.pop("input_ids")

    def look(name, result):
        return lambda *given: seen.setdefault(name, []).append(given) or result(*given)

    class Streamer:
        put, end = look("put", lambda *_: None), look("end", lambda *_: None)

    output = model.generate(
        ids,
        **inputs,
        max_new_tokens=9,
        streamer=Streamer(),
        logits_processor=[
            look("logits", lambda _, x: x),
            transformers.PrefixConstrainedLogitsProcessor(look("prefix", lambda *_: [5, 6]), 1),
        ],
        stopping_criteria=[
            look("stop", lambda x, _: torch.full((2,), x.shape[1] == ids.shape[1] + 3))
        ],
    )
    allowed = look("allowed", lambda *_: [5, 6])
    again = model.generate(ids, **inputs, max_new_tokens=3, prefix_allowed_tokens_fn=allowed)
    assert torch.equal(again, output)
    assert torch.equal(seen["prefix"][-1][1], output[1, :-1])
    assert output.shape[1] == ids.shape[1] + 3
    assert torch.equal(torch.column_stack([x for _, x in seen["put"]]), output)
    assert len(seen["end"]) == 1
    assert torch.equal(seen["logits"][-1][0], output[:, :-1])
    assert torch.equal(seen["stop"][-1][0], output)
    assert torch.equal(seen["allowed"][-1][1], output[1, :-1])


def test_transformers_own_callbacks_replace_its_defaults_and_count_the_callers_prompt(model):
    inputs = vlms.process("llava", MIXED)
    length = inputs["input_ids"].shape[1]
    no_penalty = transformers.LogitsProcessorList(
        [transformers.RepetitionPenaltyLogitsProcessor(1.0)]
    )
    stop = transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(length + 12)])
    options = {"logits_processor": no_penalty, "stopping_criteria": stop}
    output = model.generate(**inputs, **options, repetition_penalty=9.0, max_new_tokens=8)
    assert torch.equal(output, model.generate(**inputs, max_new_tokens=12))
    assert stop[0].max_length == length + 12


def test_an_adapter_and_the_model_inside_it_have_one_switch(model):
    class Adapter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.config = model, model.config

        def generate(self, **named):
            return self.base.generate(**named)

    inputs = vlms.process("llava", MIXED)
    disable_pruning(Adapter())
    assert_generate_alike(generate(model, inputs), generate(model, prune_inputs(model, inputs)))
    enable_pruning(Adapter(), **OPTIONS)
    expected = generate(model, prune_inputs(model, inputs, **OPTIONS))
    assert_generate_alike(generate(model, inputs), expected)


def test_max_length_and_min_length_count_the_callers_prompt(model):
    inputs = vlms.process("llava", MIXED)
    length = inputs["input_ids"].shape[1]
    config = transformers.GenerationConfig(max_length=length + 2)
    assert model.generate(**inputs, generation_config=config).shape[1] == length + 2
    ends_at_once = {"eos_token_id": 5, "sequence_bias": [[[5], 99.0]], "max_length": length + 9}
    assert model.generate(**inputs, **ends_at_once).shape[1] == length + 1
    assert model.generate(**inputs, **ends_at_once, min_length=length + 3).shape[1] == length + 4


@pytest.mark.parametrize("source", ["default", "keyword", "config", "model"])
def test_only_a_call_with_no_cache_pays_for_an_attention_mask(monkeypatch, model, source):
    inputs, masks = vlms.process("llava", MIXED), []
    expected, options = generate(model, inputs), {}
    if source == "keyword":
        options["use_cache"] = False
    elif source == "config":
        options["generation_config"] = transformers.GenerationConfig(use_cache=False)
    elif source == "model":
        monkeypatch.setattr(model.generation_config, "use_cache", False)
    with model.register_forward_pre_hook(
        lambda _, __, named: masks.append(named.get("attention_mask")), with_kwargs=True
    ):
        assert_generate_alike(generate(model, inputs, **options), expected)
    assert (masks[0] is None or bool(masks[0].all())) == (source == "default")


@pytest.mark.model
@pytest.mark.parametrize("kind", ["smolvlm"])
def test_a_pipeline_with_batches_and_beams(kind, model):
    processor = copy.deepcopy(vlms.load(kind)[1])
    processor.tokenizer.padding_side = "left"
    chats = []
    for seed, text in ((0, "What?"), (3, "And what is this one?")):
        image = {"type": "image", "image": Image.fromarray(vlms.media("image", seed))}
        chats.append([{"role": "user", "content": [image, {"type": "text", "text": text}]}])
    options = {"max_new_tokens": 4, "num_beams": 2}
    pipe = transformers.pipeline("image-text-to-text", model=model, processor=processor)
    found = pipe(text=chats, batch_size=2, return_full_text=False, generate_kwargs=dict(options))
    for chat, (result,) in zip(chats, found, strict=True):
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        answer = generate(model, prune_inputs(model, inputs, **OPTIONS), **options)[0]
        assert result["generated_text"].strip() == processor.decode(answer[0]).strip() != ""


def test_bad_options_and_models_are_refused_at_once_and_change_nothing(model):
    inputs = vlms.process("llava", MIXED)
    expected = generate(model, inputs)
    with pytest.raises(ValueError, match="q must be a fraction"):
        enable_pruning(model, method="vidcom2", q=75)
    with pytest.raises(TypeError, match="refuses llava"):
        enable_pruning(model, method="pixelprune")
    with pytest.raises(TypeError, match="model must be a SmolVLM2"):
        enable_pruning(model.model, **OPTIONS)
    assert_generate_alike(generate(model, inputs), expected)
