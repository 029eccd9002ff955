"""A pruning method of the user's own: what it is given, and what it may return."""

import pytest
import torch

from tests.integrations import vlms
from tests.integrations.oracle import BATCH, MIXED, assert_generate_alike, generate, hidden
from tests.integrations.test_transformers_methods import case, masks
from tokensieve.integrations.transformers import prune_inputs

FIRST = torch.tensor([0])


@pytest.mark.parametrize(
    ("kind", "grids"),
    [
        ("qwen2_vl", [(2, 2, 4), (1, 3, 4)]),
        ("internvl", [(4, 4, 4), (1, 4, 4)]),
        ("llava", [(1, 4, 4), (1, 4, 4)]),
        ("llava_onevision", [(4, 2, 2), None]),
    ],
)
def test_it_can_ask_for_the_grid_and_the_index(kind, grids):
    seen = []

    def look(tokens, grid, index):
        seen.append((index, grid))
        assert grid is None or tokens.unflatten(1, grid[1:]).shape[:3] == grid
        return FIRST

    masks(kind, ["Just words", MIXED], method=look)
    assert seen == list(enumerate(grids))


def test_it_gets_what_it_names_whether_or_not_the_parameter_has_a_default():
    seen = []

    def look(tokens, grid=7, index=8, backend="mine"):
        seen.append((grid, index, backend))
        return FIRST

    for options in ({}, {"backend": "reference", "index": 9}):
        masks("llava", ["image a"], method=look, **options)
    assert seen == [((1, 4, 4), 0, "auto"), ((1, 4, 4), 9, "reference")]


def test_the_librarys_options_stay_the_librarys():
    model, inputs, _ = case("llava_onevision", MIXED)
    seen, own = [], {"seed": "a", "threshold": "b", "cls": 3}

    def by_kwargs(tokens, **options):
        seen.append(options)
        return FIRST

    options = {"reuse": 4, "keep_last": True, "positions": "compact", "backend": "reference"}
    pruned = prune_inputs(model, inputs, method=by_kwargs, **options, **own)
    assert seen == [own] * 2
    assert pruned.computed < 1
    assert all(mask[:, -1].all() for mask in pruned.masks)
    assert (pruned.position_ids.diff() == 1).all()
    with pytest.raises(TypeError, match="missing a required argument: 'reuse'"):
        prune_inputs(model, inputs, method=lambda tokens, reuse: FIRST, reuse=0.1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("written", [0, 1])
def test_a_method_that_writes_to_what_it_is_given_is_refused(mode, written):
    def writing(tokens, text):
        (tokens, text)[written][0].zero_()
        return FIRST

    with mode(), pytest.raises(ValueError, match="must not write to its tokens or its text"):
        masks("llava", ["image a"], method=writing)


@pytest.mark.parametrize(
    "indices", [[17, 63, 2, 32], [[2], [1], [0], [15]]], ids=["flat", "by frame"]
)
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_it_can_return_indices(indices, dtype):
    ((_, mask),) = masks(
        "internvl", ["video4 a"], method=lambda _: torch.tensor(indices, dtype=dtype)
    )
    assert mask.nonzero().tolist() == [[0, 2], [1, 1], [2, 0], [3, 15]]


def test_keep_last_shortens_its_tokens_and_budget_or_adds_to_its_choice():
    def leading(tokens, keep, grid):
        assert (tokens.shape[:2], keep, grid) == ((4, 15), 2, None)
        return torch.arange(keep)

    for options in ({"method": leading, "keep": 6}, {"method": lambda _: torch.arange(2)}):
        ((_, mask),) = masks("internvl", ["video4 a"], keep_last=True, **options)
        assert mask.flatten().nonzero()[:, 0].tolist() == [0, 1, 15, 31, 47, 63]


@pytest.mark.parametrize("kind", vlms.kinds(["smolvlm", "qwen3_vl", "llava_onevision", "glm4v"]))
@pytest.mark.parametrize("form", ["all", "kept", "kept but for the last"])
def test_it_can_merge_tokens(kind, form):
    model, inputs, items = case(kind, *BATCH)
    keep_last = form == "kept but for the last"

    def merge(tokens, keep):
        rows = tokens.flatten(0, 1)
        indices, merged = torch.arange(keep).flip(0), rows + rows.mean(0)
        return indices, merged.view(tokens.shape) if form == "all" else merged[indices]

    def put_in(_, arguments, named):
        """The oracle's language model gets the merged tokens in the unpruned prompt."""
        if named["inputs_embeds"].shape[1] > 1:
            for item in items:
                places, tokens = (x[:, :-1] if keep_last else x for x in (item.places, item.tokens))
                named["inputs_embeds"][item.row, places] = tokens + tokens.mean((0, 1))

    pruned = prune_inputs(model, inputs, method=merge, q=0.5, keep_last=keep_last)
    language_model = getattr(model.model, "language_model", None) or model.model.text_model
    with language_model.register_forward_pre_hook(put_in, with_kwargs=True):
        expected = hidden(model, inputs, pruned.kept)
    assert_generate_alike(generate(model, pruned), expected)
    assert not torch.allclose(expected[1], hidden(model, inputs, pruned.kept)[1], atol=1e-3)


def test_a_choice_over_its_budget_warns_and_stands():
    with pytest.warns(UserWarning, match="kept 3 tokens .* over its budget of 2"):
        ((_, mask),) = masks("llava", ["image a"], method=lambda _, keep: torch.arange(3), keep=2)
    assert mask.sum() == 3


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (torch.tensor([3, 3]), "distinct indices or a bool mask"),
        (torch.ones(4, 16, dtype=torch.int64), "distinct indices or a bool mask"),
        (torch.tensor([-1]), "indices from 0 to 63, got -1"),
        (torch.tensor([[0], [1], [16], [2]]), "indices from 0 to 15, got 16"),
        (torch.tensor([[0], [1]]), r"each of the 4 frames or tiles, got shape \[2, 1\]"),
        (torch.tensor(1), r"got shape \[\]"),
        ((FIRST, torch.ones(2, 32)), r"\[4, 16, 32\] for all .* \[1, 32\] for the kept ones"),
    ],
)
def test_what_it_must_not_return(result, message):
    with pytest.raises(ValueError, match=message):
        masks("internvl", ["video4 a"], method=lambda _: result)
