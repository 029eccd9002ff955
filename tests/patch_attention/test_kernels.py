"""The kernel and the CPU path against the oracle, and proof that the comparison can fail."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import DTYPES, randn, relaid
from tokensieve.perf.harness.parity import ParityError
from tokensieve.perf.suites.patch_attention import SUITE, ragged
from tokensieve.reference.fast import patch_attention as fast
from tokensieve.testing.interpreter import checked
from tokensieve.testing.targets import TARGETS

counts = st.sampled_from([0, 1, 15, 16, 33, 64, 65])


@settings(max_examples=20)
@given(
    sizes=st.lists(st.tuples(counts, counts), max_size=4),
    channels=st.sampled_from([3, 16, 24, 72]),
    dtype=st.sampled_from(DTYPES),
    order=st.permutations(range(3)),
    gap=st.integers(0, 1),
    has_bias=st.booleans(),
)
def test_sizes_strides_and_biases(device, sizes, channels, dtype, order, gap, has_bias):
    problem = ragged([*sizes, (9, 9)], channels, dtype, device)
    problem.query, problem.value = (relaid(x, order, gap) for x in (problem.query, problem.value))
    problem.bias = randn(len(problem.key_rows)).to(device, dtype) if has_bias else None
    for backend in ("triton", "auto"):
        problem.verify(backend)


@pytest.mark.interpreter
@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
def test_each_gpus_config_in_one_launch(target):
    with checked(TARGETS[target].gpu) as traffic:
        ragged([(140, 70), (130, 20)], 72, torch.bfloat16).verify("triton")
    assert len(traffic) == 1


@pytest.mark.interpreter
def test_bounds_that_fall_reach_nothing_outside_the_tensors(backend):
    problem = ragged([(20, 20)] * 4, 8)
    problem.key_bounds = torch.tensor([9, 70, -3, 2**40, 1])
    with checked():
        problem.verify(backend)


@pytest.mark.parametrize("far", range(3))
def test_offsets_past_32_bits(device, far):
    problem = ragged([(5, 7)], 3, torch.half, device)
    small = randn(3, 3, 3).to(device, torch.half)
    strides = [2**30 + 1 if axis == far else 3**axis for axis in range(3)]
    rows = small.new_empty(2**31 + 128).as_strided(small.shape, strides).copy_(small)
    tables = {"query_rows": problem.query_rows % 3, "key_rows": problem.key_rows % 3}
    replace(problem, query=rows, key=rows, value=rows, **tables).verify("triton")


def video(frames, changed, seed, dtype=torch.float32):
    """Groups of 160 rows, in each of which some rows differ from those of the group before."""
    generator, problem = (
        torch.Generator().manual_seed(seed),
        ragged([(160, 160)] * frames, 8, dtype),
    )
    for rows in (problem.query_rows.view(frames, -1), problem.key_rows.view(frames, -1)):
        for t in range(1, frames):
            rows[t] = rows[t].where(torch.rand(160, generator=generator) < changed, rows[t - 1])
    return problem


@settings(max_examples=25)
@given(st.integers(1, 40), st.floats(0, 1), st.integers(0, 99), st.sampled_from(DTYPES))
def test_the_cpu_path_is_exact_however_many_rows_repeat(frames, changed, seed, dtype):
    video(frames, changed**2, seed, dtype).verify("auto")


def test_a_key_that_took_all_the_weight_leaves_no_trace_once_it_is_gone():
    problem = video(6, 0, 0)
    problem.key_rows.clamp_(min=1)[0] = 0
    problem.key[0], problem.value[0] = 50, 1e6
    later = replace(problem, key_rows=problem.key_rows.clamp(min=1)).attend("reference").output
    torch.testing.assert_close(problem.attend("auto").output[160:], later[160:])


def test_the_cpu_path_multiplies_few_pairs_if_few_rows_change(monkeypatch):
    pairs, batched = [], fast._Call.batched

    def counted(call, query_rows, key_rows, bias):
        pairs.append(query_rows.numel() * key_rows.shape[1])
        return batched(call, query_rows, key_rows, bias)

    monkeypatch.setattr(fast._Call, "batched", counted)
    video(16, 0.02, 0).attend("auto")
    assert 0 < sum(pairs) < 0.3 * 16 * 160 * 160


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: replace(x, key_bounds=x.key_bounds - 1).attend("reference"),
        lambda x: replace(x, scale=1.02 / 8).attend("reference"),
        lambda x: (y := x.attend("reference"))._replace(log_sum_exp=y.log_sum_exp + 1e-3),
        lambda x: (y := x.attend("reference"))._replace(output=y.output * math.nan),
    ],
    ids=["a key in the wrong group", "the scale", "the log-sum-exp", "NaN"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_wrong_result_fails_parity(fault, dtype):
    problem = ragged([(9, 70), (9, 70)], 64, dtype)
    with pytest.raises(ParityError):
        problem.judge(fault(problem), on_cpu_path=True)


@pytest.mark.parametrize("number", [0, 2])
def test_the_rivals_agree_with_the_op(number):
    arguments = SUITE.workloads[number].make(torch.device("cpu"))
    arguments = *(x[:, :1, :8] for x in arguments[:3]), *arguments[3:]
    ours = SUITE.op(*arguments).output
    for rival in (SUITE.reference(*arguments).output, SUITE.original()[1](*arguments)):
        torch.testing.assert_close(rival.flatten(0, 1), ours)
