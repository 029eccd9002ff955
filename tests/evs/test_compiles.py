"""EVS's launchers, really compiled. Meta tensors make any host sync raise."""

import re
from unittest import mock

import pytest
import torch

from tests.plans.driver import listening, warm
from tests.vidcom2.test_compiles import WIDE_LOAD, layout, meta
from tokensieve import _video, evs
from tokensieve.kernels import evs as kernels
from tokensieve.testing.recorder import recording

PRODUCTION = {
    "SmolVLM2": meta(8, 64, 576, dtype=torch.float32),
    "Qwen2.5-VL 7B": meta(32, 196, 3584),
    "Qwen2.5-VL 7B, in float32": meta(32, 196, 3584, dtype=torch.float32),
    "Qwen3-VL 2B": meta(64, 256, 8192),
    "Qwen3-VL 4B": meta(64, 256, 10_240),
    "Qwen3-VL 8B": meta(64, 256, 16_384),
    "the widest": meta(32, 196, 20_480),
    "the longest": meta(768, 1024, 576, dtype=torch.float16),
}


def record_select(target, *inputs):
    with recording(target) as record:
        for shape, strides, dtype in inputs:
            tokens = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            kernels.select(tokens, shape[1])
    return record


@pytest.mark.parametrize("name", PRODUCTION)
def test_production_shapes(compiler, name):
    tokens = PRODUCTION[name]
    record = compiler(record_select, "sm_90", layout(tokens))
    changes = record.launches[0].assembly

    assert len(record.launches) == (6 if name == "the longest" else 2)
    assert record.torch_ops == []
    assert record.allocated_bytes < tokens.nbytes / 50
    assert [launch.kernel for launch in record.launches if launch.spilled] == []
    assert re.search(WIDE_LOAD, changes)
    assert changes.count("shfl.") <= 18  # A thread adds up its own part of a row first.
    # The interpreter fuses nothing, so only here would a repeated token's 0 be seen to go.
    assert not re.search(r"\b(mul|sub)\.f32", changes)
    assert set(re.findall(r"\bfma\.\S*f32.* (\S+);", changes)) <= {"0f00000000"}  # A plain product.


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_other_targets_compile(compiler, target):
    assert len(compiler(record_select, target, layout(meta(32, 196, 3584))).launches) == 2


@pytest.mark.parametrize(
    "tokens",
    [
        meta(1, 1, 1).as_strided((1, 1, 1), (1, 1, 1)),
        meta(1, 49, 666, dtype=torch.float16)[:, :40, ::2].expand(5, -1, -1),
        meta(2**32 + 64).as_strided((2, 2, 2), (2**31, 8, 2**31 + 1)),
        pytest.param(meta(2, 4, 65_536), marks=[pytest.mark.long, pytest.mark.slow]),
    ],
    ids=["all ones", "odd and broadcast", "64-bit strides", "the channel limit"],
)
def test_edge_layouts_compile_with_no_copy(compiler, tokens):
    record = compiler(record_select, "sm_90", layout(tokens))
    assert (len(record.launches), record.torch_ops) == (2, [])


def test_a_sweep_of_lengths_compiles_each_kernel_once(compiler):
    shapes = [(8, n) for n in range(100, 201)] + [(n, 96) for n in range(100, 201)]
    record = compiler(record_select, "sm_90", *(layout(meta(*shape, 3584)) for shape in shapes))
    assert (len(record.launches), record.compiles) == (2 * len(shapes), 2)


def checks_in_a_planned_call(frames, amount):
    tokens = torch.empty(frames, 100, 8)
    with listening():
        call = warm(lambda: evs.select(tokens, **amount, backend="triton"))
        with mock.patch.object(_video, "check_tokens") as check:
            call()
    return check.call_count


@pytest.mark.parametrize(("frames", "amount"), [(3, {"q": 0.5}), (400, {"keep": 999})])
def test_a_plan_covers_the_whole_call(compiler, frames, amount):
    assert compiler(checks_in_a_planned_call, frames, amount) == 0
