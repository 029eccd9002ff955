"""Inputs on which the original goes wrong, and the distributions that sampling must follow."""

import itertools
import math

import pytest
import torch

from tests.helpers import DTYPES, assert_same, chi_square_p, unmask_options
from tokensieve import unmask
from tokensieve.perf.suites.unmask import logits

SIGNIFICANCE = 1e-3


def sample_size(device, backend, interpreted):
    return interpreted if (device.type, backend) == ("cpu", "triton") else 50_000


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("branch", [0, 1])
@pytest.mark.parametrize("ruled_in", ["the same dtype", torch.float16, torch.bfloat16])
def test_a_ruled_out_class_is_as_if_absent(device, backend, dtype, branch, ruled_in):
    pair = [x.to(dtype) for x in logits((1, 2, 2, 12), device)]
    expected = unmask.predict_tokens_with_scoring(
        *(x[..., 3:].double() for x in pair), 8, 2, 0, backend="reference"
    )
    pair[1 - branch][..., :3] = 100 if branch else -100  # Otherwise they would win.
    lowest = torch.finfo(dtype if isinstance(ruled_in, str) else ruled_in).min
    pair[branch][..., :3] = torch.tensor([-math.inf, math.nan, lowest])
    tokens, confidence = unmask.predict_tokens_with_scoring(*pair, 11, 2, 0, backend=backend)
    assert_same([tokens - 3], expected[:1])
    torch.testing.assert_close(confidence, expected[1].float())


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(("mask_id", "lowest"), [(0, 1), (4, 0), (9, 0)])
def test_a_cell_with_no_class_left_is_revealed_last(device, backend, mask_id, lowest, temperature):
    c, u = logits((1, 1, 7, 10), device)
    c[0, 0, 0], u[0, 0, 1] = math.nan, -math.inf
    c[0, 0, 2] = torch.where(torch.arange(10) == mask_id, 0, -math.inf)
    c[0, 0, 3, 5], u[0, 0, 4, mask_id] = math.inf, math.inf
    tokens, confidence = unmask.predict_tokens_with_scoring(
        c, u, mask_id, 2, temperature, backend=backend
    )
    assert (tokens[0, 0, :5] == lowest).all()
    assert confidence.isfinite().flatten().tolist() == [False] * 5 + [True] * 2
    assert (confidence[0, 0, :5] == -math.inf).all()

    canvas = torch.full((1, 1, 7), mask_id, device=device)
    options = unmask_options(device, reveal_counts=[3], class_temperature=temperature)
    unmask.step(canvas, c, u, mask_id=mask_id, backend=backend, **options)
    assert canvas[0, 0, :5].tolist() == [lowest] + [mask_id] * 4
    assert (canvas[0, 0, 5:] != mask_id).all()


@pytest.mark.parametrize("temperature", [0, 5])
def test_a_nan_score_is_revealed_last(device, backend, temperature):
    scores = torch.tensor([[[math.nan, -1e30, -math.inf, math.inf, -math.nan]]], device=device)
    canvas = torch.full((1, 1, 5), 9, device=device)
    for order in range(5):
        predicted = torch.full_like(canvas, order)
        unmask.apply_reveal(canvas, predicted, scores, 1, 9, 5, temperature, backend=backend)
    assert canvas.flatten().tolist() == [2, 1, 3, 0, 4]


def test_revealing_10_with_3_masked_leaves_the_finished_cells(device, backend):
    start = torch.tensor([[[1, 1, 9, 1, 1], [1, 9, 1, 9, 1]]], device=device)
    expected = start.where(start != 9, 2)
    c = torch.eye(10, device=device)[2].expand(1, 2, 5, 10)
    predictions = unmask.predict_tokens_with_scoring(c, c, 9, 2, 0, backend=backend)
    options = unmask_options(device, reveal_counts=[10])
    assert_same(
        [
            unmask.apply_reveal(start.clone(), *predictions, 10, 9, 5, 5, backend=backend),
            unmask.step(start.clone(), c, c, mask_id=9, backend=backend, **options),
        ],
        [expected] * 2,
    )


def test_each_row_of_a_batch_gets_its_own_count(device, backend):
    canvas = torch.full((2, 8, 5), 9, device=device)
    scores = torch.tensor([0.0, -1000], device=device)[:, None, None].expand(2, 8, 5)
    unmask.apply_reveal(canvas, torch.zeros_like(canvas), scores, 20, 9, 5, 5, backend=backend)
    assert (canvas != 9).sum((1, 2)).tolist() == [20, 20]


def test_bfloat16_logits_get_float32_noise(device, backend):
    """With bfloat16 noise, the first quarter of the equal classes would win 64% of draws."""
    cells = 300 if backend == "triton" and device.type == "cpu" else 5000
    c = torch.zeros(1, 1, cells, 1025, dtype=torch.bfloat16, device=device)
    c[..., 100:] = -math.inf
    generator = torch.Generator().manual_seed(0)
    tokens, _ = unmask.predict_tokens_with_scoring(c, None, 1024, 0, 1, generator, backend=backend)
    assert chi_square_p(tokens // 25, torch.ones(4)) > SIGNIFICANCE
    expected = torch.rand(c.shape, generator=generator.manual_seed(0))[..., :100].argmax(-1)
    assert_same([tokens], [expected])


@pytest.mark.parametrize("end", [0.0, 1 - 2**-24, 1.0])
def test_a_uniform_at_either_end_of_its_range(device, backend, monkeypatch, end):
    def rand(shape, **options):  # Ruled-out classes and finished cells get the opposite end.
        return torch.where(torch.arange(shape[-1]) % 2 == 1, end, 1 - end).expand(shape).to(device)

    monkeypatch.setattr(torch, "rand", rand)
    c = torch.zeros(1, 1, 4, 100, device=device)
    c[..., ::2] = c[..., 6:] = -math.inf  # Fewer are left than the top k has places.
    tokens, confidence = unmask.predict_tokens_with_scoring(c, c, 1, 2, 1, backend=backend)
    assert tokens.flatten().tolist() == [3] * 4
    torch.testing.assert_close(confidence, torch.full_like(confidence, -math.log(3)))

    canvas = torch.tensor([[[7, 1, 7, 1]]], device=device)
    confidence[..., 1] = -math.inf
    unmask.apply_reveal(canvas, tokens, confidence, 1, 1, 5, 5, backend=backend)
    assert canvas.flatten().tolist() == [7, 1, 7, 3]


@pytest.mark.parametrize("temperature", [1e-300, 1e-30, 1e-6])
def test_a_tiny_temperature_is_greedy(device, backend, temperature):
    c, _ = logits((1, 1, 3, 50), device)
    c[0, 0, 2, 49] = 1e10  # The mask class: the others' log-probabilities over τ overflow.
    c[0, 0, 2, 20] = 5e9
    tokens, _ = unmask.predict_tokens_with_scoring(c, None, 49, 0, temperature, backend=backend)
    assert_same([tokens], [c[..., :49].argmax(-1)])


def test_a_tiny_temperature_still_draws_among_tied_classes(device, backend):
    c = torch.tensor([0.0, 1, 1, 1, 0], device=device).expand(1, 1, 20, 5)
    canvases = [
        unmask.step(
            torch.full((1, 1, 20), 4, device=device), c, c, mask_id=4, backend=backend,
            **unmask_options(device, class_temperature=temperature, top_k_ratio=0.6),
        )
        for temperature in (1e-9, 1)
    ]  # fmt: skip
    assert_same(canvases[:1], canvases[1:])
    assert canvases[0].unique().tolist() == [1, 2, 3]


def test_ties_at_the_threshold_keep_exactly_k(device, backend):
    c = torch.zeros(20, device=device)
    c[[0, 5]], c[17] = -1, 0.01
    canvas = torch.full((1, 1, 60), 2, device=device)
    options = unmask_options(device, class_temperature=1, top_k_ratio=0.25, guidance_scale=0)
    unmask.step(canvas, c.expand(1, 1, 60, 20), None, mask_id=2, backend=backend, **options)
    assert canvas.unique().tolist() == [1, 3, 4, 6, 17]


def test_guided_ties_of_16_bit_logits_go_to_the_lowest_class(device, backend):
    """The logits are drawn on the CPU: a GPU's generator gives others, with too few ties."""
    c, u = ((x * 2).round().to(device, torch.bfloat16) for x in logits((1, 4, 10, 200)))
    c = c.clamp(max=9)
    guided = (3 * c.double() - 2 * u.double())[..., :199]
    assert ((guided == guided.amax(-1, keepdim=True)).sum(-1) > 1).sum() > 5
    canvas = torch.full((1, 4, 10), 199, device=device)
    unmask.step(canvas, c, u, mask_id=199, backend=backend, **unmask_options(device))
    assert_same([canvas], [guided.argmax(-1)])


def test_sampled_tokens_follow_the_exact_distribution(device, backend):
    cells = sample_size(device, backend, 400)
    c, u = (x[0, 0, 0] / 8 for x in logits((1, 1, 1, 12), device))
    weights = ((3 * c - 2 * u).double() / 0.7).exp()
    weights[4] = 0
    weights[weights < weights.topk(6).values[-1]] = 0

    canvas = torch.full((1, 4, cells // 4), 4, device=device)
    pair = (x.expand(*canvas.shape, 12) for x in (c, u))
    options = unmask_options(device, class_temperature=0.7, top_k_ratio=0.5)
    unmask.step(canvas, *pair, mask_id=4, backend=backend, **options)
    assert chi_square_p(canvas, weights) > SIGNIFICANCE
    assert chi_square_p(canvas, weights**2) < SIGNIFICANCE  # Half the temperature.


def test_the_reveal_order_follows_the_exact_distribution(device, backend):
    """Gumbel noise draws cells one by one, in proportion to exp(rank / τ). Two of 3 are taken."""
    rows = sample_size(device, backend, 150)
    probability = torch.tensor([0.2, 0.9, 0.9])
    weights = (probability.log() - 0.8 * torch.arange(3)).div(0.7).exp().tolist()
    left_out = torch.zeros(3)
    for first, second, last in itertools.permutations(range(3)):
        left_out[last] += weights[first] * weights[second] / (weights[second] + weights[last])

    c = torch.stack([probability, 1 - probability], 1).log().to(device)
    canvas = torch.ones(rows, 3, 1, dtype=torch.int64, device=device)
    unmask.step(
        canvas, c[:, None].expand(rows, 3, 1, 2), None, mask_id=1, guidance_scale=0,
        layer_penalty_factor=0.8, position_temperature=0.7, backend=backend,
        **unmask_options(device, rows, reveal_counts=[2] * rows),
    )  # fmt: skip
    assert chi_square_p(canvas.argmax(1), left_out) > SIGNIFICANCE
    assert chi_square_p(canvas.argmax(1), torch.ones(3)) < SIGNIFICANCE
