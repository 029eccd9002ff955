"""`spread`: its rule, its kernel, its arguments, and the check that judges it."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import DTYPES, randn, relaid
from tests.vidcom2.test_compiles import meta
from tokensieve import patch_reuse
from tokensieve.kernels import patch_reuse as kernels
from tokensieve.perf.harness.parity import ParityError
from tokensieve.perf.suites.patch_reuse import SUITE, synthetic, verify_spread, with_a_mask
from tokensieve.perf.suites.patch_reuse.parity import require_spread
from tokensieve.reference.patch_reuse import with_sources
from tokensieve.testing.recorder import recording

X, MASK = with_a_mask(torch.zeros(2, 4, 8))


@pytest.mark.parametrize(
    ("outputs", "anyway", "tolerance", "expected"),
    [
        ([8, 10, 12, 13, 19, 20], [], 0.5, [0, 0, 0, 3, 3, 5]),
        ([8, 10, 13, 15, 16], [1], 0.5, [0, 1, 1, 1, 4]),
        ([[3, 4], [3, 6.5], [6, 4]], [], 0.5, [0, 0, 2]),
        ([0, 0, 1e-3], [], 0.5, [0, 0, 2]),
        ([0.0, -0.0, 1e-30, 1e-30], [], 0, [0, 0, 2, 2]),
        ([0, 1e9, 5, 5], [2], math.inf, [0, 0, 2, 2]),
        ([1, math.nan, 1, 1, math.inf, math.inf], [], math.inf, [0, 1, 2, 2, 4, 5]),
    ],
    ids=["drift", "a computed patch is held", "norms", "zero", "exact", "never", "not finite"],
)
def test_the_rule_at_one_place(device, backend, outputs, anyway, tolerance, expected):
    outputs = torch.tensor(outputs, dtype=torch.float32, device=device).view(len(outputs), 1, -1)
    mask = torch.tensor([[t in anyway] for t in range(len(outputs))], device=device)
    reuse = patch_reuse.spread(outputs, mask, tolerance, backend=backend)
    assert reuse.source[:, 0].tolist() == expected
    assert reuse.mask[:, 0].tolist() == [t == x for t, x in enumerate(expected)]


@settings(max_examples=30)
@given(
    shape=st.tuples(st.integers(1, 7), st.sampled_from([1, 5, 131]), st.sampled_from([1, 24, 131])),
    order=st.permutations(range(3)),
    gap=st.integers(0, 2),
    dtype=st.sampled_from(DTYPES),
    tolerance=st.sampled_from([0, 0.05, 0.5, math.inf]),
    is_broken=st.booleans(),
)
def test_shapes_and_strides(device, shape, order, gap, dtype, tolerance, is_broken):
    values = synthetic(shape).masked_fill((randn(*shape) > 2.5) & is_broken, math.nan)
    outputs, mask = with_a_mask(relaid(values.to(device, dtype), order, gap))
    for backend in ("triton", "reference", "auto"):
        verify_spread(outputs, relaid(mask, (1, 0), gap), tolerance, backend=backend)


@pytest.mark.parametrize("far", range(3))
def test_offsets_past_32_bits(device, far):
    small, mask = with_a_mask(synthetic((3, 3, 3), device).half())
    strides = [2**30 + 1 if axis == far else 3**axis for axis in range(3)]
    outputs = small.new_empty(2**31 + 128).as_strided(small.shape, strides).copy_(small)
    verify_spread(outputs, mask, 0.05, backend="triton")


def test_an_empty_video_gives_empty_results():
    assert [x.shape for x in patch_reuse.spread(X[:0], MASK[:0])] == [(0, 4)] * 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, MASK, -1), ValueError, r"tolerance must be from 0 to 1e\+15, or inf, got -1"),
        ((X, MASK, math.nan), ValueError, "tolerance must be from 0 .* got nan"),
        ((X, MASK.long()), TypeError, "mask must be bool, got torch.int64"),
        ((X, MASK[:1]), ValueError, r"mask must have shape \[2, 4\], got \[1, 4\]"),
        ((X, MASK.to("meta")), ValueError, "mask must be on the other tensors' device"),
        ((X.byte(), MASK), TypeError, "outputs must be float32, float16 or bfloat16"),
        ((X[..., :0], MASK), ValueError, "1 to 65,536 values in each patch, got 0"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(monkeypatch, arguments, error, message):
    monkeypatch.delattr("tokensieve.kernels._device.enter")
    with pytest.raises(error, match=message):
        patch_reuse.spread(*arguments, backend="triton")


@pytest.mark.parametrize(
    ("second", "anyway", "computed", "message"),
    [(1.499, 0, 1, "within"), (1.501, 0, 0, "beyond"), (1.0, 1, 0, "beyond")],
)
def test_a_wrong_decision_fails_parity(second, anyway, computed, message):
    outputs, mask = torch.tensor([[[1.0]], [[second]]]), torch.tensor([[1], [anyway]]).bool()
    wrong, right = (with_sources(torch.tensor([[1], [x]]).bool()) for x in (computed, not computed))
    assert require_spread(outputs, mask, 0.5, right) == 0
    with pytest.raises(ParityError, match=f"{message} the tolerance"):
        require_spread(outputs, mask, 0.5, wrong)


def test_the_rivals_agree_with_the_op():
    arguments = *with_a_mask(synthetic((6, 9, 8))), 0.05
    mask = SUITE.op(*arguments).mask
    assert torch.equal(SUITE.reference(*arguments).mask, mask)
    assert torch.equal(SUITE.original()[1](*arguments), mask)


def record_spread(target, shapes):
    with recording(target) as record:
        for shape in shapes:
            kernels.spread(meta(*shape), meta(*shape[:2], dtype=torch.bool), 0.5)
    return record


def test_production_shapes_take_one_launch_that_loads_vectors_and_does_not_spill(compiler):
    record = compiler(record_spread, "sm_90", [(16, 1024, 768), (8, 9600, 1280)])
    assert record.torch_ops == []
    assert [(x.spilled, x.widest_load) for x in record.launches] == [(0, 16)] * 2


@pytest.mark.parametrize("target", ["sm_90", "sm_80", "gfx942"])
def test_sizes_of_one_compile_and_a_sweep_of_lengths_compiles_once(compiler, target):
    shapes = [(1, 1, 1), *((n % 9 + 1, n, 96) for n in range(100, 201))]
    assert compiler(record_spread, target, shapes).compiles == 2
