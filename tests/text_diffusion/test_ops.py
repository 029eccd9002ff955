"""`text_diffusion.step` against its definition, on every backend."""

import importlib
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import DTYPES, assert_same, chi_square_p, relaid
from tokensieve import text_diffusion
from tokensieve.perf.suites.text_diffusion import TAIL_CLASSES, TAIL_SHARE, logits, long_tail
from tokensieve.perf.suites.text_diffusion.parity import verify_step
from tokensieve.reference import text_diffusion as reference

SHARES = [0.1, 0.4, 0.05, 0.25, 0.2]


def run(x, backend, tokens=None, **options):
    """On masks, unless `tokens` are given. Returns the tokens and the step."""
    options = {"mask_id": x.shape[-1] - 1, "step_index": 0, **options}
    options.setdefault("seeds", torch.arange(len(x), device=x.device))
    masks = torch.full(x.shape[:2], options["mask_id"], device=x.device)
    tokens = masks if tokens is None else torch.tensor(tokens, device=x.device)
    return tokens, text_diffusion.step(tokens, x, backend=backend, **options)


def from_shares(shares, device):
    """The mask comes last, with a logit that would win."""
    x = torch.tensor(shares, device=device).log()
    return torch.nn.functional.pad(x, (0, 1), value=9)


CUTS = {
    "whole": ({}, SHARES),
    "top-k": ({"top_k": 3}, [0, 0.4, 0, 0.25, 0.2]),
    "top-p": ({"top_p": 0.86}, [0.1, 0.4, 0, 0.25, 0.2]),
    "both": ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
    "cooled": ({"temperature": 0.5, "top_p": 0.9}, [0, 0.16, 0, 0.0625, 0.04]),
}


@pytest.mark.parametrize("cut", CUTS)
def test_draws_follow_the_exact_distribution(device, backend, cut):
    """The interpreter affords few draws. Parity ties each of them to the reference's many."""
    options, weights = CUTS[cut]
    count = 20 if backend == "triton" and device.type == "cpu" else 5000
    x = from_shares(SHARES, device).expand(2, count // 2, -1)
    drawn = run(x, backend, **{"temperature": 1.0, **options})[1].predicted
    assert chi_square_p(drawn, torch.tensor([*weights, 0])) > 1e-3
    assert_same([drawn], [run(x, "reference", **{"temperature": 1.0, **options})[1].predicted])


@pytest.mark.parametrize("cut", ["whole", "both"])
@pytest.mark.parametrize("score", ["probability", "untempered", "margin", "entropy"])
def test_each_score_is_its_definition(device, backend, score, cut):
    options, kept = CUTS[cut]
    x = from_shares(SHARES, device).expand(1, 3, -1)
    _, step = run(x, backend, temperature=1.0, score=score, **options)
    p = [share / sum(kept) for share in kept]
    for token, confidence in zip(step.predicted[0], step.confidence[0], strict=True):
        expected = {
            "probability": p[token],
            "untempered": SHARES[token],
            "margin": p[1] - p[3],
            "entropy": sum(share * math.log(share) for share in p if share),
        }
        assert confidence.item() == pytest.approx(expected[score], rel=1e-5)


def test_at_temperature_0_nothing_is_cut(device, backend):
    _, step = run(from_shares([[SHARES]], device), backend, top_k=1, top_p=0.1)
    assert (step.predicted.item(), step.confidence.item()) == (1, pytest.approx(0.4))


@pytest.mark.parametrize("cut", [{"top_k": 2}, {"top_p": 0.5}])
def test_classes_tied_with_the_last_are_kept(device, backend, cut):
    x = from_shares([[[0.25, 0.4, 0.1, 0.25]]], device)
    _, step = run(x, backend, temperature=1.0, score="margin", **cut)
    assert step.confidence.item() == pytest.approx(0.15 / 0.9, rel=1e-5)


def test_a_long_tail_is_drawn_at_its_true_rate(device, backend):
    """The rate is the oracle's, over many seeds. A backend must agree at the tail's two ends."""
    x, seeds = long_tail(device), torch.arange(200_000, device=device)
    noise = reference.uniforms(seeds[:, None], seeds, 0 * seeds)[:, 0]
    exact = reference.guided(x.double(), None, len(x) - 1, 0).softmax(0)
    expected = torch.searchsorted(exact.cumsum(0), noise, right=True)
    tail = TAIL_CLASSES * TAIL_SHARE
    assert chi_square_p(expected.bool().long(), torch.tensor([1 - tail, tail])) > 1e-3

    inside = int(expected.bool().sum())
    edges = noise.argsort(descending=True)[[0, inside - 1, inside]]
    _, step = run(x.expand(3, 1, -1), backend, temperature=1.0, seeds=seeds[edges])
    assert step.predicted[:, 0].bool().tolist() == [True, True, False]
    assert (step.predicted[:, 0] - expected[edges]).abs().max() <= 1


@pytest.mark.parametrize(
    ("options", "expected", "done"),
    [
        ({}, [4, 1, 4, 0, 4], False),
        ({"reveal_counts": 0}, [4, 4, 4, 0, 4], False),
        ({"reveal_counts": 3}, [0, 1, 4, 0, 2], False),
        ({"reveal_counts": 99}, [0, 1, 2, 0, 2], True),
        ({"threshold": 0.65}, [4, 1, 4, 0, 2], False),
        ({"threshold": 0.65, "reveal_counts": 3}, [0, 1, 4, 0, 2], False),
        ({"reveal_counts": 99, "edit_threshold": 0.8}, [0, 1, 2, 2, 2], False),
        ({"reveal_counts": 99, "edit_threshold": 0.95}, [0, 1, 2, 0, 2], True),
        ({"reveal_counts": 99, "edit_threshold": 0.8, "editable": [3]}, [0, 1, 2, 0, 2], True),
        ({"reveal_counts": 99, "editable": [1, 3]}, [0, 4, 2, 0, 2], True),
        ({"threshold": 0.75, "edit_threshold": 0.1, "editable": [1, 3]}, [4, 4, 4, 0, 2], False),
    ],
)
def test_what_is_revealed_and_edited(device, backend, options, expected, done):
    """Positions 0 and 2 tie. `editable` lists the positions that must stay."""
    shares = [[0.5, 0.5, 0, 0], [0.2, 0.8, 0, 0], [0, 0, 0.5, 0.5]]
    shares += [[0, 0.1, 0.9, 0], [0.3, 0, 0.7, 0]]
    x, before = from_shares([shares], device), [4, 4, 4, 0, 4]
    if "editable" in options:
        editable = [[at not in options["editable"] for at in range(5)]]
        options = {**options, "editable": torch.tensor(editable, device=device)}
    tokens, step = run(x, backend, [before], **options)
    assert tokens.tolist() == [expected]
    assert step.changed.tolist() == [[a != b for a, b in zip(before, expected, strict=True)]]
    assert step.done.tolist() == [done]
    if "editable" in options or "edit_threshold" not in options:
        assert (step.predicted[0, 3].item(), step.confidence[0, 3].item()) == (0, 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("guidance", [0, 2])
def test_faulty_logits_do_what_they_do_in_unmask(device, backend, dtype, guidance):
    low, nan, inf = torch.finfo(dtype).min, math.nan, math.inf
    rows = [[0, nan, low, -inf], [0, 1, inf, 1], [9, nan, low, 1], [0, -inf, 1, nan]]
    faulty = torch.tensor([rows], dtype=dtype, device=device)
    c, u = (torch.zeros_like(faulty), faulty) if guidance else (faulty, None)
    options = {"mask_id": 0, "u_logits": u, "guidance_scale": guidance, "reveal_counts": 3}
    tokens, step = run(c, backend, temperature=1e6, top_k=2, **options)
    assert step.confidence.tolist() == [[-inf, -inf, 1, 1]]
    assert (step.predicted.tolist(), tokens.tolist()) == ([[1, 1, 3, 2]], [[1, 0, 3, 2]])


@settings(max_examples=20)
@given(data=st.data())
def test_any_shape_layout_and_option(device, backend, data):
    rows, positions = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 2))
    vocabulary = data.draw(st.sampled_from([2, 3, 64, 65, 150]))
    dtype, grain = data.draw(st.sampled_from(DTYPES)), data.draw(st.sampled_from([1e-3, 2]))
    c, u = (
        relaid(((x / grain).round() * grain).to(dtype), data.draw(st.permutations(range(3))), 1)
        for x in logits((2, rows, positions, vocabulary), device)
    )
    c[..., : data.draw(st.sampled_from([0, 1, 70]))] = -math.inf
    per_row = st.lists(st.integers(-1, 3), min_size=rows, max_size=rows)
    per_row = per_row.map(lambda values: torch.tensor(values, device=device))
    choices = {
        "mask_id": st.sampled_from([0, vocabulary // 2, vocabulary - 1]),
        "seeds": per_row,
        "step_index": st.integers(0, 2) | per_row,
        "reveal_counts": st.integers(0, 2) | per_row,
        "threshold": st.sampled_from([None, 0.5, -1]),
        "edit_threshold": st.sampled_from([None, 0.2]),
        "temperature": st.sampled_from([1, 0, 0.1, 30]),
        "top_k": st.sampled_from([None, 1, 7, 100]),
        "top_p": st.sampled_from([None, 0, 0.6, 0.999]),
        "score": st.sampled_from(["probability", "untempered", "margin", "entropy"]),
        "guidance_scale": st.sampled_from([0, 2, 0.3, -1.5]),
    }
    options = data.draw(st.fixed_dictionaries(choices))
    tokens = torch.full((positions, rows), options["mask_id"], dtype=torch.int32, device=device).T
    tokens[1:, 1:] = vocabulary
    verify_step(tokens, c, u_logits=u, backend=backend, **options)


def test_steps_and_seeds_give_fresh_noise(device, backend):
    x = torch.zeros(1, 4, 60, device=device)
    keys = [(0, 0), (0, 0), (1, 0), (2**32, 0), (0, 1), (0, torch.tensor([2**32], device=device))]
    drawn = [
        run(x, backend, temperature=1.0, seeds=x.new_full((1,), seed).long(), step_index=index)[1]
        for seed, index in keys
    ]
    assert len({tuple(step.predicted[0].tolist()) for step in drawn}) == len(keys) - 1


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_nothing_to_do(device, backend, shape):
    _, step = run(torch.zeros(*shape, 5, device=device), backend)
    assert [part.shape for part in step] == [shape, shape, shape, shape[:1]]
    assert step.done.all()


@pytest.mark.parametrize("cut", ["top-k", "top-p", "both"])
def test_always_cut_applies_the_cuts_before_a_greedy_step_scores(device, backend, cut):
    options, kept = CUTS[cut]
    x, p = from_shares(SHARES, device)[None, None], [share / sum(kept) for share in kept if share]
    entropy = sum(share * math.log(share) for share in p)
    scores = {
        "probability": max(p),
        "untempered": 0.4,
        "margin": 0.15 / sum(kept),
        "entropy": entropy,
    }
    for score, expected in scores.items():
        _, step = run(x, backend, always_cut=True, score=score, **options)
        assert (step.predicted.item(), step.confidence.item()) == (1, pytest.approx(expected, 1e-5))


@pytest.mark.parametrize("always_cut", [False, True])
def test_dreams_setting_reveals_the_position_that_top_p_leaves_certain(device, backend, always_cut):
    """Position 0 has the higher entropy, and the cut at 0.95 leaves it with a single class."""
    x = from_shares([[[0.96] + [0.0004] * 100, [0.94, 0.06] + [0] * 99]], device)
    _, step = run(x, backend, score="entropy", top_p=0.95, always_cut=always_cut)
    assert step.changed.tolist() == [[always_cut, not always_cut]]


@pytest.mark.parametrize("module", ["reference", "reference.fast", "kernels"])
def test_the_backends_own_steps_make_no_greedy_cut_by_default(device, module):
    x, seeds = from_shares([[SHARES]], device), torch.zeros(1, device=device).long()
    arguments = (
        x,
        None,
        5,
        seeds,
        0,
        None,
        1,
        None,
        None,
        0.0,
        1,
        None,
        "probability",
        0.0,
        None,
        None,
    )
    step = importlib.import_module(f"tokensieve.{module}.text_diffusion").step
    assert step(seeds[None] + 5, *arguments)[1].item() == pytest.approx(0.4)
