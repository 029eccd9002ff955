"""The reference against the original arithmetic and against test vectors."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import DTYPES, assert_same, chi_square_p, randn, relaid, unmask_options
from tokensieve import _torch, unmask
from tokensieve.perf.suites.unmask import SUITE, _workload, logits, original
from tokensieve.reference import _philox
from tokensieve.reference import unmask as reference

ONES = 0xFFFFFFFF


@pytest.mark.parametrize(
    ("seed", "counter", "words"),
    [
        (0, [0] * 4, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (-1, [ONES] * 4, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            0x299F31D0_A4093822,
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_gives_the_known_answers_of_random123(seed, counter, words):
    result = _philox.philox(torch.tensor(seed), tuple(torch.tensor(counter)))
    assert [int(word) for word in result] == words


def test_uniforms_have_the_range_of_torch_rand():
    assert _philox.uniform(torch.tensor([0, ONES])).tolist() == [0, 1 - 2**-24]


def test_every_key_of_the_noise_matters():
    seeds, steps = torch.tensor([1, 1, 2, 1 + 2**32]), torch.tensor([0, 1, 0, 0])
    cells = reference.all_cells(torch.empty(4, 3, 3))
    classes = reference.class_uniforms(cells, seeds, steps, 9)
    positions = reference.position_uniforms(cells, seeds, steps)
    drawn = torch.cat([classes.flatten(), positions.flatten()])
    assert len(drawn.unique()) == len(drawn)


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_drop_ins_give_the_originals_bits(dtype, temperature):
    c, u = (x.to(dtype).float() for x in logits((1, 8, 30, 1025)))
    torch.manual_seed(0)
    log_probs = original.guided(c.log_softmax(-1), u.log_softmax(-1), 2.0)
    log_probs[..., 1024] = -math.inf
    tokens = original.draw(log_probs, temperature, 0.1) if temperature else log_probs.argmax(-1)
    expected = tokens, log_probs.amax(-1)
    torch.manual_seed(0)
    assert_same(unmask.predict_tokens_with_scoring(c, u, 1024, 2, temperature), expected)


@pytest.mark.parametrize("rows", [slice(1), slice(4)])
def test_the_rival_decodes_as_our_step_does(rows):
    """Their noise differs, so the temperatures are too small for it to matter."""
    c, u = (x[rows] for x in logits((4, 3, 9, 50)))
    options = {
        "reveal_counts": [5, 99, 0, 2], "lengths": [6, 3, 4, 9], "c_offsets": [3, 0, 1, 5],
        "guidance_scale": [2, 0, 1, 0.5], "class_temperature": [1e-9, 0, 0, 1e-9],
        "layer_penalty_factor": [0.1, 5, 0, -1], "position_temperature": [0, 1e-9, 0, 1e-9],
    }  # fmt: skip
    options = {name: values[rows] for name, values in options.items()}
    canvas = torch.full((len(c), 3, 6), 49).index_fill(2, torch.tensor(1), 7)
    (workload,) = SUITE.given(c, u, canvas, **options)
    _, *arguments = workload.make(canvas.device)
    theirs, ours = canvas.clone(), canvas.clone()
    SUITE.original()[1](theirs, *arguments)
    SUITE.op(ours, *arguments)
    assert_same([theirs], [ours])
    assert (ours != canvas).sum((1, 2)).tolist() == [5, 6, 0, 2][rows]


def test_the_rival_needs_no_sync_and_no_more_ops_than_m_star():
    arguments = _workload(32, (8, 9, 50), torch.float32, "mixed").make(torch.device("meta"))
    SUITE.original()[1](*arguments)
    ops = []
    with _torch.watching_ops(lambda op, _: ops.append(op)):
        SUITE.original()[1](*arguments)
    assert 0 < len(ops) <= 73


def test_a_cpus_parts_give_what_one_pass_over_all_cells_gives():
    c, u = logits((2, 8, 80, 1025))
    canvas = torch.full((2, 8, 70), 1024).index_fill(1, torch.tensor(3), 5)
    options = unmask_options(
        "cpu", 2, mask_id=1024, reveal_counts=[300, 99], c_offsets=[9, 2], class_temperature=1
    )
    in_parts = unmask.step(canvas.clone(), c, u, **options)
    assert_same([unmask.step(canvas, c, u, backend="reference", **options)], [in_parts])


@pytest.mark.parametrize("kind", ["greedy", "sampled", "mixed"])
def test_off_the_cpu_it_needs_no_sync_and_traces(kind):
    arguments = _workload(2, (8, 9, 50), torch.bfloat16, kind).make(torch.device("meta"))
    graphs = []
    torch.compiler.reset()
    torch.compile(SUITE.reference, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)(
        *arguments
    )
    assert len(graphs) == 1


def test_the_shifts_cancel():
    c, u = (x.double() for x in logits((1, 2, 3, 50)))
    expected = (4 * c - 3 * u).log_softmax(-1).index_fill(-1, torch.tensor(7), -torch.inf)
    for shift in (reference._log_softmax, reference.subtract_max):
        torch.testing.assert_close(reference.guided_log_probs(c, u, 7, 3, shift), expected)


def test_largest_is_a_stable_sort():
    values = (randn(50, 20) * 2).round()
    for k in (1, 7, 20):
        expected = values.argsort(descending=True, stable=True).argsort() < k
        assert torch.equal(reference.largest(values, k), expected)


def test_the_schedule_adds_up_and_is_cached():
    for frames, steps, shift in itertools.product([0, 1, 7, 750], [1, 2, 64], [1e-6, 0.1, 1, 1e6]):
        schedule = unmask.build_reveal_schedule(frames, 8, steps, shift)
        assert (sum(schedule), len(schedule), min(schedule) >= 0) == (8 * frames, steps, True)
        assert unmask.build_reveal_schedule(frames, 8, steps, shift) is schedule


def test_the_chi_square_test_can_fail():
    assert chi_square_p(torch.tensor([0] * 60 + [1] * 40), torch.ones(2)) == pytest.approx(
        0.0455, abs=1e-4
    )
    assert chi_square_p(torch.tensor([0, 1, 2]), torch.tensor([1.0, 1.0, 0.0])) == 0


@given(
    vocabulary=st.sampled_from([2, 9, 70]),
    dtype=st.sampled_from([*DTYPES, torch.float64]),
    order=st.permutations(range(4)),
    guidance=st.sampled_from([0, 0.3, 2, 1e30]),
    temperature=st.sampled_from([0, 1e-30, 1, 30]),
    ratio=st.sampled_from([0.1, 0.5, 1]),
    fault=st.sampled_from([0, math.nan, math.inf, -math.inf]),
)
def test_the_cpus_step_is_the_references(
    vocabulary, dtype, order, guidance, temperature, ratio, fault
):
    c, u = (relaid(x.round().to(dtype), order, 1) for x in logits((2, 2, 5, vocabulary)))
    c[0, 0, 1, 1:] = fault
    options = unmask_options(
        "cpu", 2, mask_id=0, reveal_counts=[5, 9], lengths=[4, 3], c_offsets=[0, 3],
        guidance_scale=guidance, class_temperature=temperature, top_k_ratio=ratio,
    )  # fmt: skip
    canvas = torch.zeros(2, 2, 4, dtype=torch.int64)
    tuned, plain = (
        unmask.step(canvas.clone(), c, u, backend=name, **options) for name in ("auto", "reference")
    )
    assert torch.equal(tuned, plain)
