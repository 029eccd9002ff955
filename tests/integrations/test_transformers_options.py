"""The baselines, and the options that `prune_inputs` applies to any method."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.integrations import vlms
from tests.integrations.oracle import BATCH, MIXED, assert_generate_alike, generate, hidden
from tests.integrations.test_transformers_methods import case, masks, picked
from tests.integrations.tower_oracle import page
from tokensieve import cdpruner, divprune, evs, vidcom2
from tokensieve.integrations.transformers import prune_inputs

METHODS = ["vidcom2", "cdpruner", "evs", "divprune", "random", "uniform"]
ONE_AXIS = [x for x in vlms.KINDS if not x.startswith(("qwen", "glm"))]
QUICK = ["smolvlm", "qwen3_vl", "llava_onevision"]


def texts(kind, *prompts, inputs=None, **options):
    """Return the text that a method gets for each item, decoded."""
    (model, processor), found = vlms.load(kind), []

    def look(tokens, text):
        ids = torch.cdist(text, model.get_input_embeddings().weight).argmin(1)
        found.append(processor.decode(ids))
        return torch.tensor([0])

    prune_inputs(model, inputs or vlms.process(kind, *prompts), method=look, **options)
    return found


@pytest.mark.parametrize("kind", vlms.kinds(quick=QUICK))
def test_each_baseline_and_keep_last_equal_hiding(kind):
    model, inputs, _ = case(kind, *BATCH)
    for options in (
        {"method": "divprune"},
        {"method": "random", "seed": 3},
        {"method": "uniform", "use_cache": True},
        {"method": "cdpruner", "keep_last": True, "question": [5, 6]},
    ):
        pruned = prune_inputs(model, inputs, q=0.75, **options)
        for mask in pruned.masks:
            assert mask.sum() == max(mask.numel() // 4, 2 * len(mask) * ("keep_last" in options))
        assert_generate_alike(generate(model, pruned), hidden(model, inputs, pruned.kept))


def test_divprune_takes_images_whole_and_videos_by_frame():
    for item, mask in masks("internvl", BATCH, method="divprune", q=0.75):
        expected = divprune.select(item.problems, item.problems.shape[1] // 4)
        assert torch.equal(picked(mask, item.problems), expected)


def test_uniform_takes_the_middle_of_equal_runs():
    ((_, mask),) = masks("internvl", ["A video4 b"], method="uniform", keep=5)
    assert mask.flatten().nonzero()[:, 0].tolist() == [6, 19, 32, 44, 57]


def test_random_follows_its_seed_and_not_its_batch_or_torchs_generator():
    def draw(prompts, **seed):
        return [mask for _, mask in masks("llava", prompts, method="random", keep=8, **seed)]

    state = torch.get_rng_state()
    first, second, other_row = draw(["image image a", "image b"])
    assert torch.equal(first, other_row)
    assert not torch.equal(first, second)
    assert not torch.equal(first, draw(["image image a", "image b"], seed=1)[0])
    torch.set_rng_state(state)
    counts = sum(draw(["image image a", "image b"], seed=seed)[0].int() for seed in range(40))
    assert torch.equal(torch.get_rng_state(), state)
    assert 8 < counts.min() <= counts.max() < 32


@settings(max_examples=25)
@given(
    method=st.sampled_from(METHODS),
    budget=st.fixed_dictionaries({"q": st.floats(0, 0.6)})
    | st.fixed_dictionaries({"keep": st.integers(19, 70)}),
)
def test_keep_last_keeps_the_last_tokens_within_the_same_budget(method, budget):
    found, usual = (
        masks("internvl", BATCH, method=method, keep_last=x, **budget) for x in (True, False)
    )
    for (_, mask), (_, other) in zip(found, usual, strict=True):
        assert mask[:, -1].all()
        assert mask.sum() == other.sum()


@pytest.mark.parametrize("op", [vidcom2, evs])
def test_with_keep_last_the_method_runs_on_the_other_tokens(op):
    method = op.__name__.rpartition(".")[2]
    ((item, mask),) = masks("internvl", ["A video4 b"], method=method, q=0.5, keep_last=True)
    assert torch.equal(mask[:, :-1], op.select(item.tokens[:, :-1], keep=32 - 4).mask)


def test_with_keep_last_the_callers_relevance_loses_its_last_values():
    relevance = torch.rand(4, 16)
    options = {"keep": 12, "relevance": [relevance], "keep_last": True}
    ((item, mask),) = masks("internvl", ["A video4 b"], method="cdpruner", **options)
    expected = cdpruner.select(item.tokens[:, :-1], None, 2, relevance=relevance[:, :-1])
    assert torch.equal(picked(mask[:, :-1].contiguous(), item.tokens), expected)


@pytest.mark.parametrize(("method", "least"), [*zip(METHODS, [8, 8, 19, 8, 5, 5], strict=True)])
def test_below_the_least_budget_of_keep_last_keep_raises_and_q_rounds_up(method, least):
    options = {"method": method, "keep_last": True}
    for budget in ({"keep": least}, {"q": 0.999}):
        assert masks("internvl", ["A video4 b"], **options, **budget)[0][1].sum() == least
    with pytest.raises(ValueError, match=f"at least {least} .* besides the last token"):
        masks("internvl", ["A video4 b"], **options, keep=least - 1)


@pytest.mark.parametrize("method", METHODS)
def test_keep_last_where_a_frame_has_one_token(method):
    model = vlms.load("qwen2_vl")[0]
    inputs = vlms.process("qwen2_vl", "A video4 b", media=lambda *x: vlms.media(*x)[:, :16, :16])
    (mask,) = prune_inputs(model, inputs, method=method, q=0.5, keep_last=True).masks
    assert mask.tolist() == [[True], [True]]


@pytest.mark.parametrize("kind", vlms.kinds(ONE_AXIS, ["smolvlm", "llava", "gemma3"]))
@pytest.mark.parametrize("prompts", [[MIXED], BATCH], ids=["alone", "batch"])
def test_compact_positions_equal_hiding_with_the_kept_tokens_renumbered(kind, prompts):
    model, inputs, _ = case(kind, *prompts)
    pruned = prune_inputs(model, inputs, method="vidcom2", q=0.75, positions="compact")
    positions = (pruned.kept.cumsum(1) - 1).clamp(min=0)
    assert pruned.attention_mask.all(1).any()
    assert torch.equal(pruned.position_ids[pruned.attention_mask == 1], positions[pruned.kept])
    expected = hidden(model, inputs, pruned.kept, positions)
    assert_generate_alike(generate(model, pruned), expected)
    assert_generate_alike(generate(model, pruned, use_cache=False), expected)


@pytest.mark.parametrize("kind", ["qwen2_vl", "glm4v"])
def test_compact_positions_are_refused_where_they_have_three_axes(kind):
    with pytest.raises(ValueError, match=f"'kept' for {kind}, got 'compact'.* three axes"):
        prune_inputs(vlms.load(kind)[0], {}, method="vidcom2", q=0.5, positions="compact")


@pytest.mark.parametrize("kind", vlms.kinds(ONE_AXIS, ["smolvlm", "llava"]))
def test_the_result_has_no_padding_and_is_right_with_or_without_a_cache(kind):
    model, inputs, _ = case(kind, MIXED)
    pruned = prune_inputs(model, inputs, method="vidcom2", q=0.5)
    assert pruned.attention_mask.all()
    expected = hidden(model, inputs, pruned.kept)
    copies = {name: x.clone() if torch.is_tensor(x) else x for name, x in pruned.items()}
    for arguments, use_cache in [(pruned, True), (pruned, False), (copies, False)]:
        assert_generate_alike(generate(model, arguments, use_cache=use_cache), expected)
    told = prune_inputs(model, inputs, method="vidcom2", q=0.5, use_cache=False)
    assert told["use_cache"] is False
    assert_generate_alike(generate(model, told), expected)


@pytest.mark.parametrize("kind", vlms.kinds([x for x in vlms.KINDS if x not in vlms.NO_VIDEO]))
def test_a_videos_captions_are_not_text(kind):
    after = "\n\n" * (kind == "smolvlm")
    assert texts(kind, "So: video12 What?", "video2 Who?") == [f"So:{after}What?", f"{after}Who?"]


def test_question_stands_for_the_text_exactly():
    tokenizer, prompts = vlms.load("llava")[1].tokenizer, ["image a image", "image b"]
    words = tokenizer(["Who?", "And where?"], padding=True, return_tensors="pt")
    for question in (words, tokenizer(["Who?", "And where?"]).input_ids):
        assert texts("llava", *prompts, question=question) == ["Who?", "Who?", "And where?"]
    for question in (words.input_ids[1], words.input_ids[1:], words.input_ids[1].tolist()):
        assert texts("llava", *prompts, question=question) == ["And where?"] * 3
    model, _, (item, *_) = case("llava", *prompts)
    (_, mask), *_ = masks("llava", prompts, method="cdpruner", keep=3, question=[7, 8])
    text = model.get_input_embeddings()(torch.tensor([7, 8]))
    assert torch.equal(picked(mask, item.problems), cdpruner.select(item.problems, text, 3))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"question": "Who?"}, TypeError, "question must be token ids"),
        ({"question": [1.5]}, TypeError, "each id of question must be an integer"),
        ({"question": [10**6]}, ValueError, "each id of question must be from 0 to"),
        ({"question": [[1], [2]]}, ValueError, "each of the 1 prompts, got 2"),
        ({"question": [1], "method": "evs"}, TypeError, "question is only for cdpruner"),
        ({"positions": "new"}, ValueError, "positions must be 'kept' or 'compact', got 'new'"),
        ({"keep_last": 1}, TypeError, "keep_last must be True or False"),
        ({"use_cache": "no"}, TypeError, "use_cache must be True or False"),
        ({"seed": 1}, TypeError, "cdpruner has no option 'seed'"),
        ({"seed": -1, "method": "random"}, ValueError, "seed must be at least 0"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        masks("llava", ["image a"], **{"method": "cdpruner", "q": 0.5, **options})


@pytest.mark.parametrize("kind", vlms.kinds(quick=["smolvlm", "qwen2_5_vl", "llava_onevision"]))
def test_another_default_device_changes_nothing(kind):
    """The meta device stands in for `torch.set_default_device("cuda")`."""
    model, inputs = vlms.load(kind)[0], vlms.process(kind, *BATCH, media=page)
    choices = [{"method": method, "q": 0.5, "keep_last": True} for method in METHODS]
    choices += [{"reuse": 0.08}, {"method": lambda x: (x[..., 0].argmax(1, keepdim=True), -x)}]
    if kind.startswith(("smol", "qwen")):
        choices.append({"method": "pixelprune", "threshold": 0.1})
    for options in choices:
        expected = prune_inputs(model, inputs, **options)
        new, answer = inputs["input_ids"][:, -1:], expected.input_ids
        with torch.device("meta"):
            pruned = prune_inputs(model, inputs, **options)
            later = pruned.extend(model, answer, new)
        assert torch.equal(later.input_ids, expected.extend(model, answer, new).input_ids)
    assert_generate_alike(generate(model, pruned), generate(model, expected))


@pytest.mark.parametrize("kind", vlms.kinds(["internvl", "llava_onevision", "qwen2_vl"]))
@pytest.mark.parametrize("pad", [None, "placeholder", 10**6])
def test_the_padding_is_never_a_word(monkeypatch, kind, pad):
    model, processor = vlms.load(kind)
    pad = model.config.image_token_id if pad == "placeholder" else pad
    monkeypatch.setattr(model.generation_config, "pad_token_id", pad)
    inputs = vlms.process(kind, "See image it", "See image it", media=lambda x, _: vlms.media(x, 0))
    inputs["attention_mask"][:, 1] = 0  # A word that the user hides is no padding either.
    pruned = prune_inputs(model, inputs, method=lambda _, index: torch.arange(index + 1))
    assert processor.batch_decode(pruned.input_ids, skip_special_tokens=True) == ["Seit"] * 2
    assert generate(model, pruned)[1].isfinite().all()


@pytest.mark.parametrize(
    "merges", [[], [("F", "r"), ("Fr", "a"), (":", "Ġ")]], ids=["bytes", "words"]
)
def test_internvl_takes_nothing_for_a_video_in_a_vocabulary_that_we_cannot_read(merges):
    pieces = {"".join(pair): 256 + number for number, pair in enumerate(merges)}
    config, processor = vlms.internvl(pieces, merges, "llama")
    model, seen = transformers.AutoModelForImageTextToText.from_config(config).eval(), []

    def look(tokens, is_video, text):
        seen.append((is_video, len(tokens), len(text)))
        return torch.tensor([0])

    text, images = "Image1: <IMG_CONTEXT>\nImage2: <IMG_CONTEXT>", [vlms.media("image", 2)] * 2
    prune_inputs(model, processor(text=[text], images=images, return_tensors="pt"), method=look)
    assert [x[:2] for x in seen] == [(False, 1)] * 2
