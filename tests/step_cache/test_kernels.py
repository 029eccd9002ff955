"""The step caches' kernels: any layout, the bytes that they move, and real compiles."""

import dataclasses
import math
import re
from contextlib import ExitStack

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import DTYPES, relaid
from tokensieve.kernels import step_cache
from tokensieve.kernels.step_cache import _distances as distances
from tokensieve.kernels.step_cache._forecast import forecast_config
from tokensieve.kernels.step_cache._residuals import combine_config
from tokensieve.perf.harness.parity import ParityError
from tokensieve.perf.suites.step_cache import (
    KANDINSKY6_PRO,
    PASSES,
    arguments,
    neighbours,
    verify,
    verify_pass,
)
from tokensieve.testing.interpreter import checked
from tokensieve.testing.recorder import recording


@settings(max_examples=20)
@given(data=st.data())
def test_any_shapes_layouts_and_dtypes(device, data):
    shape = st.tuples(st.lists(st.integers(1, 3), max_size=3), st.sampled_from([1, 2, 5, 19]))
    shapes = [
        (*leading, width) for leading, width in data.draw(st.lists(shape, min_size=1, max_size=2))
    ]

    def stored(x):
        x = x.to(data.draw(st.sampled_from(DTYPES)))
        if data.draw(st.integers(0, 4)) == 4:
            return x[:1].expand(x.shape)
        return relaid(x, data.draw(st.permutations(range(x.ndim))), data.draw(st.integers(0, 1)))

    with ExitStack() as stack:
        stack.enter_context(distances.l1_config.override(TILE=16, programs=3))
        stack.enter_context(distances.ratio_config.override(TILE=16, columns=8, programs=3))
        stack.enter_context(distances.total_config.override(BLOCK=2))
        stack.enter_context(combine_config.override(TILE=64))
        stack.enter_context(forecast_config.override(TILE=64))
        a, b = (list(map(stored, side)) for side in neighbours(shapes, device))
        verify(a, b, "triton")
    verify_pass("apply a forecast", *arguments("apply a forecast", a, b), "auto")


def test_four_dimensions_that_do_not_merge(device):
    verify(*([x[::2, ::2, ::2, ::2]] for (x,) in neighbours([(3, 3, 3, 3)], device)), "triton")


@pytest.mark.parametrize("name", PASSES)
def test_the_checker_refuses_a_wrong_result(monkeypatch, name):
    right = PASSES[name].ours
    wrong = PASSES[name]._replace(
        ours=lambda a, b, backend: right([a[0], a[1] * 1.001], b, backend)
    )
    monkeypatch.setitem(PASSES, name, wrong)
    with pytest.raises(ParityError):
        verify_pass(name, *arguments(name, *neighbours([(30, 8), (5, 8)])), "reference")


@pytest.mark.interpreter
@pytest.mark.parametrize("name", PASSES)
def test_a_pass_moves_each_tensor_once(name):
    a, b = arguments(name, *neighbours([(1, 40, 512), (1, 5, 64)]))
    with checked() as traffic:
        PASSES[name].ours(a, b, "triton")
    moved = sum(
        sum(x[k].values()) for x in map(dataclasses.asdict, traffic) for k in ("read", "written")
    )
    assert moved / sum(x.nbytes for x in a) == pytest.approx(PASSES[name].moves, abs=0.01)


WITH_OWN = {"residual_sums", "apply_forecast"}  # These also take a cache's contiguous residuals.


def record(target, layouts, names):
    """For each list of (shape, strides, dtype), on meta tensors, where a sync would raise."""
    with recording(target) as result:
        for streams in layouts:
            a = [torch.empty_strided(*x[:2], dtype=x[2], device="meta") for x in streams]
            own = [x.new_empty(x.shape) for x in a] if WITH_OWN & set(names) else []
            inputs = {"snapshot": (a,), "l1_sums": (a, a, True), "residual_sums": (a, a, own)}
            inputs["apply_forecast"] = a, own, a, 1 + len(result.launches) % 16, 1
            for name in names:
                getattr(step_cache, name)(*inputs.get(name, (a, a)))
    return result


def layout(*shape, dtype=torch.bfloat16, view=lambda x: x):
    x = view(torch.empty(shape, dtype=dtype, device="meta"))
    return x.shape, x.stride(), dtype


ALL = [
    *("relative_l1", "l1_sums", "residual_sums", "magnitude_ratio"),
    *("apply_forecast", "snapshot", "store_residuals"),
]
PRODUCTION = [layout(*shape) for shape in KANDINSKY6_PRO]
SLICED = [layout(2, 4000, 3072, dtype=torch.float32, view=lambda x: x[:, 300:])]


@pytest.mark.parametrize(
    ("target", "streams"), [("sm_80", PRODUCTION), ("sm_90", PRODUCTION), ("sm_90", SLICED)]
)
def test_production_shapes(compiler, target, streams):
    result = compiler(record, target, [streams], ALL)
    assert (len(result.launches), result.torch_ops) == (11, [])
    assert not any(launch.spilled for launch in result.launches)
    loads = [re.findall(r"ld\.global\S*", launch.assembly) for launch in result.launches]
    assert all(re.search(r"v4\.b32|v2\.b64", load) for launch in loads for load in launch)
    assert len(loads[-1]) == 2 * len(loads[-2]) > 0  # A copy reads only one side.
    assert compiler(record, target, [streams], ["relative_l1"]).allocated_bytes < 200_000


def test_the_forecast_allocates_only_its_result(compiler):
    size = sum(math.prod(shape) * 2 for shape in KANDINSKY6_PRO)
    result = compiler(record, "sm_90", [PRODUCTION], ["apply_forecast"])
    assert result.allocated_bytes == size


@pytest.mark.parametrize(
    ("target", "streams"),
    [
        ("sm_100", PRODUCTION),
        ("gfx942", PRODUCTION),
        ("sm_90", [layout(1, dtype=torch.float16), ((2, 2, 2), (1, 1, 1), torch.float32)]),
        ("sm_90", [layout(2**20, 4096), ((2, 2, 2), (2**31, 0, 2**31 + 1), torch.float32)]),
        ("sm_90", [layout(0, 8), layout(2, 16, 3, 9, 9, view=lambda x: x.movedim(1, -1))]),
    ],
    ids=["sm_100", "gfx942", "all ones", "64 bits", "empty and channels-first"],
)
def test_other_targets_and_layouts_compile_with_no_copy(compiler, target, streams):
    names = ["l1_sums", "residual_sums", "magnitude_ratio", "apply_residuals", "apply_forecast"]
    result = compiler(record, target, [streams], names)
    assert (len(result.launches), result.torch_ops) == (8, [])


def test_a_sweep_of_lengths_compiles_a_handful(compiler):
    layouts = [[layout(1, n, 4096), PRODUCTION[1]] for n in range(100, 201)]
    assert compiler(record, "sm_90", layouts, ALL).compiles == 10  # Two for the ratio.
