"""DivPrune's launcher, really compiled. Meta tensors make any host sync raise."""

import re

import pytest
import torch

from tokensieve.kernels import divprune
from tokensieve.testing.recorder import recording

BF16 = torch.bfloat16
PRODUCTION = {
    "LLaVA": ((1, 576, 4096), 64, BF16),
    "large": ((1, 4096, 3584), 1024, BF16),
    "longest, float32": ((1, 16_384, 3584), 2048, torch.float32),
}


def record_select(target, *calls):
    with recording(target) as record:
        for shape, keep, dtype in calls:
            divprune.select(torch.empty(shape, dtype=dtype, device="meta"), keep)
    return record


@pytest.mark.parametrize(
    ("target", "tensor_cores"), [("sm_80", "mma.sync"), ("sm_90", "wgmma.mma")]
)
@pytest.mark.parametrize("name", PRODUCTION)
def test_production_shapes(compiler, target, tensor_cores, name):
    record = compiler(record_select, target, PRODUCTION[name])
    _, matrix, picks = record.launches
    assert record.torch_ops == []
    assert [(launch.spilled, launch.widest_load) for launch in record.launches] == [(0, 16)] * 3
    assert tensor_cores in matrix.assembly
    assert not re.search(r"(atom|red)\.\S*\.f\d", matrix.assembly)
    assert "redux.sync" in picks.assembly


@pytest.mark.parametrize("target", ["sm_75"])
@pytest.mark.parametrize("name", PRODUCTION)
def test_a_gpu_without_tensor_cores_spills_nothing(compiler, target, name):
    record = compiler(record_select, target, PRODUCTION[name])
    assert {launch.spilled for launch in record.launches} == {0}


def test_sweeps_of_lengths_counts_and_batches_compile_few_variants(compiler):
    calls = [((1, n, 4096), 64, BF16) for n in range(100, 201)]
    calls += [((items, 200, 4096), items, BF16) for items in range(1, 201)]
    record = compiler(record_select, "sm_90", *calls)
    assert (len(record.launches), record.compiles) == (3 * len(calls), 4)


def test_a_large_batch_goes_through_one_gibibyte_in_groups(compiler):
    record = compiler(record_select, "sm_90", ((40, 4096, 3584), 1024, BF16))
    assert [launch.grid for launch in record.launches[2::3]] == [(16,), (16,), (8,)]
    assert 2**30 < record.allocated_bytes < 1.002 * 2**30


def record_strided(target, shape, strides, dtype):
    with recording(target) as record:
        divprune.select(torch.empty_strided(shape, strides, dtype=dtype, device="meta"), 1)
    return record


@pytest.mark.parametrize(
    ("target", "shape", "strides", "dtype"),
    [
        ("sm_90", (1, 1, 1), (1, 1, 1), torch.float16),
        ("sm_90", (2, 3, 5), (2**31, 2**31 + 1, 2**32), torch.float32),
        ("sm_100", (2, 576, 4096), (576 * 4096, 4096, 1), BF16),
        ("gfx942", (2, 576, 4096), (576 * 4096, 4096, 1), torch.float32),
    ],
    ids=["all ones", "64-bit strides", "sm_100", "gfx942"],
)
def test_edge_layouts_and_other_targets_compile_with_no_copy(
    compiler, target, shape, strides, dtype
):
    record = compiler(record_strided, target, shape, strides, dtype)
    assert (len(record.launches), record.torch_ops) == (3, [])
