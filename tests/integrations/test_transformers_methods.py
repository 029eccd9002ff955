"""Which tokens `prune_inputs` keeps: budgets, EVS, a callable, and CDPruner's relevance."""

import functools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.integrations import vlms
from tests.integrations.oracle import BATCH, MIXED
from tokensieve import cdpruner, evs, vidcom2
from tokensieve.integrations.transformers import prune_inputs
from tokensieve.integrations.transformers._encoder import run as encoder_run
from tokensieve.integrations.transformers._methods.budget import Budget


@functools.cache
@torch.no_grad()
def case(kind, *prompts):
    """The model, its inputs, and their items."""
    model, inputs = vlms.load(kind)[0], vlms.process(kind, *prompts)
    return model, inputs, encoder_run.encode(model, inputs).items


def masks(kind, prompts, **arguments):
    model, inputs, items = case(kind, *prompts)
    kept = prune_inputs(model, inputs, **arguments).kept
    return [(item, kept[item.row, item.places]) for item in items]


def picked(mask, problems):
    return mask.view(len(problems), -1).nonzero()[:, 1].view(len(problems), -1)


@pytest.mark.parametrize("kind", ["qwen2_vl", "llava_onevision"])
@settings(max_examples=8)
@given(method=st.sampled_from(["vidcom2", "cdpruner", "evs"]), keep=st.integers(16, 50))
def test_keep_is_exact_for_each_item_and_counts_no_newlines(kind, method, keep):
    for item, mask in masks(kind, BATCH, method=method, keep=keep):
        stays_whole = method == "evs" and not item.is_video
        assert mask.sum() == (mask.numel() if stays_whole else min(keep, mask.numel()))


@pytest.mark.parametrize("op", [vidcom2, evs])
@pytest.mark.parametrize("budget", [{"q": 0.4}, {"keep": 19}])
def test_a_video_gets_the_ops_mask(op, budget):
    method = op.__name__.rpartition(".")[2]
    ((item, mask),) = masks("internvl", ["A video4 b"], method=method, **budget)
    assert torch.equal(mask, op.select(item.tokens, **budget).mask)


def test_evs_does_not_take_tiles_for_frames():
    ((item, mask),) = masks("internvl", ["An image b"], method="evs", q=0.5)
    assert (len(item.tokens), bool(mask.all())) == (3, True)


def test_cdpruners_first_frames_get_what_does_not_divide():
    ((item, mask),) = masks("internvl", ["A video4 b"], method="cdpruner", keep=14)
    for tokens, kept, count in zip(item.tokens, mask, [4, 4, 3, 3], strict=True):
        assert torch.equal(kept.nonzero()[:, 0], cdpruner.select(tokens, item.text, count))


@pytest.mark.parametrize(("method", "least"), [("vidcom2", 4), ("cdpruner", 4), ("evs", 16)])
def test_the_least_that_each_method_can_keep(method, least):
    assert masks("internvl", ["A video4 b"], method=method, keep=least)[0][1].sum() == least
    with pytest.raises(ValueError, match=f"keep must be at least {least} for a video of prompt 0"):
        masks("internvl", ["A video4 b"], method=method, keep=least - 1)


@pytest.mark.parametrize(
    ("options", "calls"),
    [({}, 1), ({"negate": True}, 1), ({"split": True}, 3), ({"backend": "reference"}, 3)],
)
def test_items_of_one_shape_share_a_call_and_get_what_they_would_alone(monkeypatch, options, calls):
    prompts, select, shapes = ["image who", "image image what", "why image so"], cdpruner.select, []

    def counting(tokens, *arguments, **more):
        shapes.extend([tokens.shape] if len(tokens) else [])
        return select(tokens, *arguments, **more)

    monkeypatch.setattr(cdpruner, "select", counting)
    found = masks("llava", prompts, method="cdpruner", keep=5, **options)
    assert (len(shapes), sum(shape[0] for shape in shapes)) == (calls, 4)
    for item, mask in found:
        expected = select(item.problems, item.text, 5, **options)
        assert torch.equal(picked(mask, item.problems), expected)


def test_relevance_goes_to_the_items_in_the_order_of_the_prompts():
    items, generator = case("qwen2_vl", *BATCH)[2], torch.Generator().manual_seed(0)
    given = [torch.rand(item.places.numel(), generator=generator) for item in items]
    given[2] = None
    options = {"relevance_weight": 1.0}
    found = masks("qwen2_vl", BATCH, method="cdpruner", q=0.75, relevance=given, **options)
    assert [item.is_video for item in items] == [True, False, False, False, True, True]
    for (item, mask), r in zip(found, given, strict=True):
        problems = item.problems
        r = None if r is None else r.view(problems.shape[:2])
        keep = problems.shape[1] // 4
        expected = cdpruner.select(problems, item.text, keep, relevance=r, **options)
        assert torch.equal(picked(mask, problems), expected)


def test_the_relevance_of_views_can_be_packed_by_the_model():
    model, inputs, (item,) = case("llava_next", "An image b")
    r = torch.zeros(3, 16)
    r[2, 5] = 1  # The second row and column of the right-hand view.
    packed = model.model.pack_image_features([r[..., None]], inputs["image_sizes"], "default")[0]
    options = {"relevance": packed, "relevance_weight": 1.0}
    kept = prune_inputs(model, inputs, method="cdpruner", keep=1, **options).kept
    assert kept[0, item.places[0]].nonzero().tolist() == [[16 + 8 + 4 + 1]]


def test_a_callable_gets_what_it_names_and_the_options():
    calls = []

    class First(torch.nn.Module):
        def forward(self, tokens, *, keep, text, is_video, note):
            calls.append((tokens, keep, text, is_video, note))
            return torch.arange(tokens.shape[:2].numel()) < keep

    found = masks("qwen2_vl", [MIXED], method=First(), q=0.75, note="x")
    assert len(found) == 2
    for (item, mask), (tokens, keep, text, *rest) in zip(found, calls, strict=True):
        assert torch.equal(tokens, item.tokens)
        assert torch.equal(text, item.text)
        assert [keep, *rest] == [mask.numel() // 4, item.is_video, "x"]
        assert mask.flatten().nonzero()[:, 0].tolist() == list(range(keep))


@pytest.mark.parametrize(("q", "kept"), [(0, 10), (0.55, 5), (math.nextafter(1, 0), 1)])
def test_q_becomes_a_percentage_exactly(q, kept):
    assert Budget(q).count(10) == kept


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"method": "x"}, ValueError, "'vidcom2', 'cdpruner', 'evs', .* or a callable, got 'x'"),
        ({"q": 75}, ValueError, r"q must be a fraction in \[0, 1\), got 75"),
        ({"keep": 3}, TypeError, "q.* keep.* both"),
        ({"q": None}, TypeError, "q.* keep.* neither"),
        ({"q": None, "keep": 0}, ValueError, "keep must be at least 1, got 0"),
        ({"q": None, "keep": 0.5}, TypeError, "keep must be an integer"),
        ({"backend": "cuda"}, ValueError, "backend must be"),
        ({"method": "vidcom2", "split": True}, TypeError, "vidcom2 has no option 'split'"),
        ({"weight": 3}, TypeError, "no option 'weight'. Its options: relevance_weight"),
        ({"relevance_weight": 2}, ValueError, "relevance_weight must be"),
        ({"relevance": 2}, TypeError, "relevance must be a list"),
        ({"method": lambda tokens: 0}, TypeError, "unexpected keyword argument 'keep'"),
        ({"method": lambda tokens, keep: 0, "q": None}, TypeError, "missing .* 'keep'"),
        ({}, TypeError, "inputs must be the processor's output, got NoneType"),
    ],
)
def test_bad_arguments_are_refused_before_the_encoder_runs(arguments, error, message):
    with pytest.raises(error, match=message):
        prune_inputs(
            vlms.load("qwen2_vl")[0], None, **{"method": "cdpruner", "q": 0.5, **arguments}
        )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"method": lambda x, keep: x[..., 0]}, TypeError, "bool tensor.* got torch.float32"),
        ({"method": lambda x, keep: None}, TypeError, "bool tensor.* got NoneType"),
        ({"method": lambda x, keep: x[..., 0].T > 0}, ValueError, r"shape \[2, 8\].* got \[8, 2\]"),
        ({"relevance": [None]}, ValueError, "each of the 2 images and videos, got 1"),
        ({"relevance": [None, torch.ones(3)]}, ValueError, r"relevance\[1\] .* each of 12 patches"),
    ],
)
def test_what_does_not_fit_the_media_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        masks("qwen2_vl", [MIXED], **{"method": "cdpruner", "q": 0.5, **arguments})
