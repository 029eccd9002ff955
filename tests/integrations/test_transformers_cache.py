"""A cache that holds a pruned prompt serves calls that know nothing of pruning."""

import contextlib
import copy

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from tests.integrations import vlms
from tests.integrations.oracle import BATCH, MIXED, TOLERANCE, assert_generate_alike, generate
from tokensieve.integrations.transformers import disable_pruning, enable_pruning, prune_inputs

OPTIONS = {"method": "vidcom2", "q": 0.75}
THREE = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
NAME = (
    "cache"
    if "cache" in transformers.generation.GenerateDecoderOnlyOutput.__annotations__
    else "past_key_values"
)
every_family = pytest.mark.parametrize("kind", vlms.kinds(quick=["qwen2_vl", "llava", "gemma3"]))


@contextlib.contextmanager
def enabled(kind, **options):
    model = vlms.load(kind)[0]
    enable_pruning(model, **options or OPTIONS)
    try:
        yield model
    finally:
        disable_pruning(model)


def followed_by(inputs, more):
    """Return what the processor gives for the conversation with more text, pixels and all."""
    longer = {"input_ids": torch.cat([inputs["input_ids"], more], 1)}
    for name in inputs.keys() & {"attention_mask", "token_type_ids", "mm_token_type_ids"}:
        longer[name] = pad(inputs[name], (0, more.shape[1]), value=int(name == "attention_mask"))
    return {**inputs, **longer}


def words(rows):
    return torch.tensor([[40, 41, 42]]).expand(rows, -1)


def text_of(inputs):
    return {name: inputs[name] for name in ("input_ids", "attention_mask")}


@every_family
@pytest.mark.parametrize("mask", ["none", "pruned", "whole"])
@torch.no_grad()
def test_a_decoding_loop_needs_no_positions(kind, mask):
    model, inputs = vlms.load(kind)[0], vlms.process(kind, *BATCH)
    pruned = prune_inputs(model, inputs, **OPTIONS)
    expected = model.generate(**pruned, **THREE)
    attended = (inputs if mask == "whole" else pruned)["attention_mask"]
    if "inputs_embeds" in pruned:
        del pruned["input_ids"]
    cache = model(**pruned)[NAME]
    for step in (1, 2):
        more = {} if mask == "none" else {"attention_mask": pad(attended, (0, step), value=1)}
        token = expected.sequences[:, step - 4, None]
        logits = model(input_ids=token, **{NAME: cache}, **more).logits[:, -1]
        torch.testing.assert_close(logits, expected.logits[step], rtol=0, atol=TOLERANCE)


@every_family
@pytest.mark.parametrize("prompts", [[MIXED], BATCH], ids=["alone", "a batch"])
def test_a_second_turn_takes_the_processors_own_output_or_only_its_ids(kind, prompts):
    model, inputs = vlms.load(kind)[0], vlms.process(kind, *prompts)
    pruned, new = prune_inputs(model, inputs, **OPTIONS), words(len(prompts))
    first = model.generate(**pruned, **THREE)
    expected = generate(model, pruned.extend(model, first.sequences, new))
    whole = followed_by(inputs, torch.cat([first.sequences[:, -3:], new], 1))
    short = followed_by(text_of(pruned), torch.cat([first.sequences[:, -3:], new], 1))
    for turn in (whole, text_of(whole), short):
        assert_generate_alike(generate(model, turn, **{NAME: copy.deepcopy(first[NAME])}), expected)


@pytest.mark.parametrize("kind", vlms.kinds(["llava", "qwen2_vl", "qwen3_5"]))
@pytest.mark.parametrize("said", [[], [0, 7, 7, 7], [0, 1]], ids=["left out", "changed", "cut"])
def test_ids_that_depart_from_the_answer_go_on_from_where_they_agree(kind, said):
    inputs = vlms.process(kind, MIXED)
    with enabled(kind) as model:
        first = model.generate(**inputs, max_new_tokens=5, return_dict_in_generate=True)
        answer = first.sequences[0, -5:].tolist()
        turn = followed_by(inputs, torch.tensor([[*(answer[x] if x < 5 else x for x in said), 40]]))
        if kind == "qwen3_5":  # Its recurrent state cannot go back.
            with pytest.raises(ValueError, match="cannot go on from a cache of this kind"):
                generate(model, turn, **{NAME: first[NAME]})
        else:
            assert_generate_alike(
                generate(model, turn, **{NAME: first[NAME]}), generate(model, turn)
            )


@settings(max_examples=12)
@given(
    kind=st.sampled_from(["llava", "qwen2_vl"]),
    turns=st.lists(st.sampled_from(["answer", "interrupt", "disable", "reset"]), max_size=4),
    last=st.sampled_from([{}, {"num_beams": 2}, {"use_cache": False}]),
    options=st.sampled_from([OPTIONS, {"reuse": 4}, {**OPTIONS, "positions": "compact"}]),
)
@pytest.mark.filterwarnings("ignore:reuse skipped nothing")
def test_any_conversation_gives_the_logits_of_reading_it_afresh(kind, turns, last, options):
    options = OPTIONS if kind == "qwen2_vl" and "positions" in options else options
    inputs, seen = vlms.process(kind, MIXED), []

    def interrupt(ids, scores):
        seen.append(ids)
        if len(seen) % 2 == 0:
            raise InterruptedError
        return scores

    with enabled(kind, **options) as model:
        cache = {NAME: transformers.DynamicCache(config=model.config.get_text_config())}
        for turn in ["answer", *turns]:
            if turn == "disable":
                disable_pruning(model)
            elif turn == "reset":
                cache[NAME].crop(-cache[NAME].get_seq_length())
                enable_pruning(model, **options)
            if turn == "interrupt":
                with pytest.raises(InterruptedError):
                    model.generate(
                        **inputs, **cache, max_new_tokens=3, logits_processor=[interrupt]
                    )
            else:
                seen += [model.generate(**inputs, **cache, max_new_tokens=2)] * 2
            said = seen[-1][:, inputs["input_ids"].shape[1] :]
            inputs = followed_by(inputs, torch.cat([said, words(1)], 1))
        found = generate(model, inputs, **cache, **last)
    assert_generate_alike(found, generate(model, prune_inputs(model, inputs, **options), **last))


@pytest.mark.parametrize("kind", ["llava", "qwen2_vl"])
@torch.no_grad()
def test_a_cache_that_was_reset_forgets_its_pruned_prompt(kind):
    with enabled(kind) as model:
        config, ids = model.config.get_text_config(), words(1)
        cache = {NAME: transformers.StaticCache(config=config, max_cache_len=64)}
        expected = model.generate(ids, max_new_tokens=4)
        for is_direct in (False, True):
            model.generate(**vlms.process(kind, "An image here"), **cache, max_new_tokens=2)
            cache[NAME].reset()
            first = expected[:, :4] if is_direct else model.generate(ids, **cache, max_new_tokens=1)
            if is_direct:
                model(input_ids=ids, **cache)
            assert torch.equal(model.generate(first, **cache, max_new_tokens=3), expected)
            cache[NAME].reset()


@torch.no_grad()
def test_what_a_pruned_cache_cannot_serve_is_refused():
    inputs = vlms.process("llava", "An image here")
    with enabled("llava") as model:
        first = model.generate(**inputs, **THREE)
        cache, ids = {NAME: first[NAME]}, torch.cat([first.sequences, words(1)], 1)
        other = vlms.process("llava", "Another image, and then image again")
        with_an_image = torch.cat([ids, inputs["input_ids"]], 1)
        for turn, message in [
            ({"input_ids": ids[:, -4:]}, "unless input_ids hold that prompt"),
            ({"input_ids": ids[:, :-7]}, "unless input_ids hold that prompt"),
            ({"inputs_embeds": model.get_input_embeddings()(ids)}, "without input_ids"),
            (other, "unless input_ids hold that prompt"),
            ({"input_ids": with_an_image}, "one image token for each of the 0 from pixel_values"),
            ({"input_ids": with_an_image.repeat(2, 1)}, "must be of one conversation, got 2"),
        ]:
            with pytest.raises(ValueError, match=message):
                model.generate(**turn, **copy.deepcopy(cache), max_new_tokens=1)
        with pytest.raises(ValueError, match="these repeat a part of the pruned prompt"):
            model(input_ids=ids[:, first[NAME].get_seq_length() :], **cache)
        first[NAME].crop(-5)
        with pytest.raises(ValueError, match="cut within its pruned prompt"):
            model(input_ids=words(1), **cache)


@pytest.mark.parametrize("kind", vlms.kinds(["llava", "qwen2_vl", "smolvlm"]))
def test_the_same_prompt_is_answered_again_but_never_for_another_picture(kind):
    inputs = vlms.process(kind, "An image b")
    other = vlms.process(kind, "An image b", media=lambda *x: np.roll(vlms.media(*x), 2, 1))
    with enabled(kind) as model:
        cache = {NAME: model.generate(**inputs, **THREE)[NAME]}
        assert_generate_alike(generate(model, inputs, **cache), generate(model, inputs))
        for turn in (other, followed_by(other, words(1))):
            with pytest.raises(ValueError, match="has other pictures than the cache holds"):
                generate(model, turn, **cache)
        with pytest.raises(ValueError, match="go on from 0 cached tokens"):
            generate(model, prune_inputs(model, inputs, **OPTIONS), **cache)


@pytest.mark.parametrize("beams", [(2, 2), (3, 1), (1, 2)])
def test_beams_in_one_turn_never_mix_the_conversations_of_the_next(beams):
    inputs = vlms.process("llava", "An image here", "A image there")
    with enabled("llava") as model:
        first = model.generate(**inputs, **THREE, num_beams=beams[0])
        turn = followed_by(inputs, torch.cat([first.sequences[:, -3:], words(2)], 1))
        expected = generate(model, turn, num_beams=beams[1])
        assert_generate_alike(
            generate(model, turn, num_beams=beams[1], **{NAME: first[NAME]}), expected
        )


@pytest.mark.parametrize("kind", ["llava", "qwen2_vl"])
def test_an_answer_to_text_may_be_tidied_before_a_turn_with_an_image(kind):
    with enabled(kind) as model:
        first, image = model.generate(words(1), **THREE), vlms.process(kind, "An image b")
        said = torch.cat([words(1), first.sequences[:, -2:]], 1)
        turn = image | {"input_ids": torch.cat([said, image["input_ids"]], 1)}
        for name in image.keys() & {"attention_mask", "mm_token_type_ids"}:
            turn[name] = pad(image[name], (said.shape[1], 0), value=int(name == "attention_mask"))
        assert_generate_alike(generate(model, turn, **{NAME: first[NAME]}), generate(model, turn))


@pytest.mark.parametrize("kind", ["llava", "qwen2_vl"])
@torch.no_grad()
def test_direct_calls_with_copies_of_the_inputs_are_right_or_refused(kind):
    model, inputs = vlms.load(kind)[0], vlms.process(kind, MIXED)
    pruned = prune_inputs(model, inputs, **OPTIONS)
    expected = model.generate(**pruned, **THREE)
    if "inputs_embeds" in pruned:
        del pruned["input_ids"]
    copies = {name: x.clone() if torch.is_tensor(x) else x for name, x in pruned.items()}
    cache = {NAME: model(**copies)[NAME]}
    logits = model(input_ids=expected.sequences[:, -3:-2], **cache).logits[:, -1]
    torch.testing.assert_close(logits, expected.logits[1], rtol=0, atol=TOLERANCE)
    with pytest.raises(ValueError, match="only generate can add images or videos"):
        model(**inputs, **cache)
    with pytest.raises(ValueError, match="go on from 0 cached tokens"):
        model(**pruned, **cache)


def test_assisted_decoding_is_right_or_refused():
    model, inputs = vlms.load("llava")[0], vlms.process("llava", "abab image abab")
    pruned, options = prune_inputs(model, inputs, **OPTIONS), {"max_new_tokens": 6}
    with (
        pytest.raises(ValueError, match="assisted")
        if "inputs_embeds" in pruned
        else contextlib.nullcontext()
    ):
        found = model.generate(**pruned, **options, prompt_lookup_num_tokens=3)
        assert torch.equal(found, model.generate(**pruned, **options))
