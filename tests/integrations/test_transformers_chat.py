"""Later turns, against the oracle on the whole conversation."""

import copy

import pytest
import torch
from torch.nn.functional import pad

from tests.integrations import vlms
from tests.integrations.oracle import BATCH, MIXED, assert_generate_alike, generate, hidden
from tokensieve.integrations.transformers import prune_inputs

REPLIES = ["And then?", "So", "Tell me more of it", "Why"]


class Chat:
    """It keeps the unpruned conversation beside the pruned one."""

    def __init__(self, kind, *prompts):
        self.model, processor = vlms.load(kind)
        self.tokenizer, self.whole = processor.tokenizer, vlms.process(kind, *prompts)
        self.pruned = prune_inputs(self.model, self.whole, method="vidcom2", q=0.75)

    def answer(self, **options):
        options = {"max_new_tokens": 3, "return_dict_in_generate": True, **options}
        return self.model.generate(**self.pruned, **options)

    def say(self, side="left"):
        texts = REPLIES[: len(self.pruned.input_ids)]
        return self.tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")

    def go_on(self, output, side="left", spoken=None):
        answer = getattr(output, "sequences", output)[:, self.pruned.input_ids.shape[1] :]
        new, kept = self.say(), self.pruned.kept
        mask = torch.cat(
            [torch.ones_like(answer) if spoken is None else spoken, new.attention_mask], 1
        )
        for name in self.whole.keys() & {"token_type_ids", "mm_token_type_ids"}:
            self.whole[name] = pad(self.whole[name], (0, mask.shape[1]))
        self.whole["input_ids"] = torch.cat([self.whole["input_ids"], answer, new.input_ids], 1)
        self.whole["attention_mask"] = torch.cat([self.whole["attention_mask"], mask], 1)
        self.pruned = self.pruned.extend(self.model, output, self.say(side))
        if side == "right":
            self.pruned.kept[:, -new.input_ids.shape[1] :] = new.attention_mask
        assert torch.equal(self.pruned.kept, torch.cat([kept, mask.bool()], 1))

    def check(self, cached):
        assert bool(self.pruned.keys() & {"cache", "past_key_values"}) == cached
        expected = hidden(self.model, self.whole, self.pruned.kept)
        assert_generate_alike(generate(self.model, copy.deepcopy(self.pruned)), expected)


@pytest.mark.parametrize("kind", vlms.kinds())
def test_three_turns_from_the_cache(kind):
    chat = Chat(kind, MIXED)
    for _ in range(2):
        chat.go_on(chat.answer())
        chat.check(cached=True)


@pytest.mark.parametrize("kind", vlms.kinds(quick=["qwen2_vl", "qwen3_5", "gemma3", "llava"]))
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_batch_whose_replies_are_of_unlike_lengths(kind, side):
    chat = Chat(kind, *BATCH)
    chat.go_on(chat.answer(), side)
    chat.check(cached=not kind.startswith(("qwen3_5", "gemma")))


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen3_5", "llava"])
@pytest.mark.parametrize("pads_with_end", [False, True])
def test_a_batch_in_which_one_answer_ends_early(monkeypatch, kind, pads_with_end):
    chat = Chat(kind, MIXED, "An image here")
    end, start = 9, chat.pruned.input_ids.shape[1]
    script = [[1, end, 2, 3, 4], [1, 2, 3, 4, 5]]
    monkeypatch.setattr(chat.model.generation_config, "eos_token_id", [end])
    output = chat.answer(
        max_new_tokens=5,
        prefix_allowed_tokens_fn=lambda row, ids: [script[row][len(ids) - start]],
        **{"pad_token_id": end} if pads_with_end else {},
    )
    chat.go_on(output, spoken=torch.tensor([[1, 1, 0, 0, 0], [1] * 5]))
    monkeypatch.undo()
    chat.check(cached=kind != "qwen3_5")


@pytest.mark.parametrize("kind", vlms.kinds(["qwen3_vl", "llava"]))
@pytest.mark.parametrize(
    "options",
    [{"return_dict_in_generate": False}, {"num_beams": 2}, {"cache_implementation": "static"}],
    ids=["ids", "beams", "static"],
)
def test_with_no_cache_to_go_on_from_the_features_come_back(kind, options):
    chat = Chat(kind, MIXED)
    chat.go_on(chat.answer(**options))
    chat.check(cached=False)
    chat.go_on(chat.answer())
    chat.check(cached=True)
    chat.go_on(chat.answer(return_dict_in_generate=False))
    chat.check(cached=False)


@pytest.mark.parametrize("kind", vlms.kinds(quick=["qwen2_vl", "qwen3_5", "gemma3", "llava"]))
@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False},
        {"num_beams": 2},
        {"num_return_sequences": 3, "do_sample": True, "top_k": 1},
    ],
    ids=["no cache", "beams", "samples"],
)
def test_a_later_turn_takes_the_options_that_a_first_one_does(kind, options):
    chat = Chat(kind, MIXED, "An image here")
    output, new = (
        chat.answer(),
        torch.tensor([[5] * 200, [6] * 200])[:, : 200 if kind == "llava" else 2],
    )
    afresh, resumed = (chat.pruned.extend(chat.model, x, new) for x in (output.sequences, output))
    assert resumed.keys() & {"cache", "past_key_values"}
    assert_generate_alike(*(generate(chat.model, x, **options) for x in (resumed, afresh)))


def test_a_later_turn_where_the_model_names_a_cache_implementation(monkeypatch):
    chat = Chat("qwen2_vl", MIXED)
    monkeypatch.setattr(chat.model.generation_config, "cache_implementation", "dynamic")
    chat.go_on(chat.answer())
    chat.check(cached=True)
    chat.go_on(chat.answer(return_dict_in_generate=False))
    assert "cache_implementation" not in chat.pruned


def test_a_cache_is_never_used_twice():
    chat = Chat("qwen2_vl", MIXED)
    output = chat.answer()
    turn = chat.pruned.extend(chat.model, output, chat.say().input_ids)
    generate(chat.model, turn)
    with pytest.raises(ValueError, match="call extend again"):
        generate(chat.model, turn)
    chat.go_on(output)
    chat.check(cached=False)


def test_bad_arguments():
    chat = Chat("qwen2_vl", MIXED)
    output, new = chat.answer(), chat.say()
    for arguments, error, message in [
        (("An answer", new), TypeError, "output must be what generate returned, got str"),
        ((output.sequences[:, -3:], new), ValueError, "which starts with its"),
        ((output.sequences.repeat(2, 1), new), ValueError, "one sequence for each prompt"),
        ((output, "Why?"), TypeError, "new must be the processor's output, got str"),
        ((output, chat.tokenizer("Why?")), TypeError, 'return_tensors="pt"'),
        ((output, new.input_ids.repeat(2, 1)), ValueError, "each of the 1 prompts, got 2"),
        ((output, chat.whole["input_ids"]), ValueError, "token for each of the 0 from pixel"),
    ]:
        with pytest.raises(error, match=message):
            chat.pruned.extend(chat.model, *arguments)
