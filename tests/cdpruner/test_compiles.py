"""CDPruner's launchers, really compiled. Meta tensors make any host sync raise."""

import re

import pytest
import torch

from tokensieve.kernels import cdpruner
from tokensieve.testing.recorder import recording

BF16 = torch.bfloat16


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def select(tokens, text, keep, relevance=None, weighting="blend", split=False):
    cdpruner.select(tokens, text, keep, relevance, 0.5, weighting, False, split)


def record_select(target, *calls):
    with recording(target) as record:
        for shape, keep, dtype, weighting in calls:
            text = meta(32, shape[-1], dtype=dtype)
            select(meta(*shape, dtype=dtype), text, keep, weighting=weighting)
    return record


PRODUCTION = {
    "LLaVA": ((1, 576, 4096), 64, BF16, "blend"),
    "frames": ((32, 256, 4096), 64, BF16, "blend"),
    "large": ((1, 4096, 3584), 1024, BF16, "blend"),
    "float32, exp": ((1, 1088, 576), 272, torch.float32, "exp"),
    "not stored": ((1, 16_384, 3584), 2048, BF16, "blend"),
}


@pytest.mark.parametrize(
    ("target", "tensor_cores"), [("sm_80", "mma.sync"), ("sm_90", "wgmma.mma")]
)
@pytest.mark.parametrize("name", PRODUCTION)
def test_production_shapes(compiler, target, tensor_cores, name):
    record = compiler(record_select, target, PRODUCTION[name])
    assert len(record.launches) == (4 if name == "not stored" else 5)
    assert record.torch_ops == []
    assert [launch.kernel for launch in record.launches[:-1] if launch.spilled] == []
    # Older dots take more registers, and addresses are hoisted out of the loop over rounds.
    assert record.launches[-1].spilled <= (0 if target == "sm_90" else 128)
    for launch in record.launches[3:]:
        assert tensor_cores in launch.assembly
        assert "cp.async.cg.shared.global" in launch.assembly
    # No result depends on timing, and no load takes the cache that an acquire does not refresh.
    assert not re.search(r"(atom|red)\.\S*\.f\d|ld\.global\.nc", record.launches[-1].assembly)


@pytest.mark.parametrize("target", ["sm_75"])
@pytest.mark.parametrize("name", ["LLaVA", "float32, exp", "not stored"])
def test_a_gpu_without_tensor_cores_spills_nothing(compiler, target, name):
    record = compiler(record_select, target, PRODUCTION[name])
    assert {launch.spilled for launch in record.launches} == {0}


def test_the_sum_over_channels_stays_outside_the_tensor_cores(compiler):
    matrix = compiler(record_select, "sm_90", PRODUCTION["LLaVA"]).launches[3]
    loop = re.search(r"(\$L__BB\w+):((?!\$L__BB).)*wgmma\.mma.*?bra\s+\1;", matrix.assembly, re.S)
    assert loop[0].count("sub.f32") >= 64 * 64 // 128  # One per entry of a thread's share.


def test_a_large_problem_is_spread_and_its_memory_is_as_documented(compiler):
    large, largest = (
        compiler(record_select, "sm_90", PRODUCTION[n]) for n in ("large", "not stored")
    )
    assert (large.launches[-1].grid, largest.launches[-1].grid) == ((1, 64), (1, 256))
    assert 4 * 4096 * (4096 + 1024) < large.allocated_bytes < 85e6
    assert 4 * 16_384 * 2048 < largest.allocated_bytes < 135e6


def test_sweeps_of_lengths_counts_and_batches_compile_each_kernel_once(compiler):
    calls = [((1, n, 4096), 64) for n in range(100, 201)]
    calls += [((items, 200, 4096), items) for items in range(1, 201)]
    record = compiler(record_select, "sm_90", *((*call, BF16, "blend") for call in calls))
    assert (len(record.launches), record.compiles) == (5 * len(calls), 5)


def record_list(target, lengths, keeps):
    with recording(target) as record:
        tokens, text = meta(sum(lengths), 4096), meta(300, 4096)
        cdpruner.select_ragged(tokens, lengths, text, keeps, None, 1, "blend", True, True)
    return record


@pytest.mark.long
def test_a_list_shares_its_launches(compiler):
    record = compiler(record_list, "sm_90", [576, 1, 300, 2000], [64, 1, 0, 500])
    assert len(record.launches) == 5
    assert record.torch_ops == ["lift_fresh", "_to_copy"]  # The table of lengths.


def test_scratch_stays_bounded_over_a_batch_or_an_uneven_list(compiler):
    batch = compiler(record_select, "sm_90", ((16, 8192, 3584), 512, BF16, "blend"))
    uneven = compiler(record_list, "sm_90", [8192] + [576] * 200, [2048] + [144] * 200)
    assert max(batch.allocated_bytes, uneven.allocated_bytes) < 300e6


def record_all(target, shape, strides, dtype):
    tokens = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    with recording(target) as record:
        select(tokens, None, 1, tokens[..., 0], "exp", split=True)
        cdpruner.relevance(tokens, tokens[0], True)
        cdpruner.greedy_map(tokens[..., : shape[1]], 1)
    return record


@pytest.mark.long
@pytest.mark.parametrize(
    ("target", "shape", "strides", "dtype"),
    [
        ("sm_90", (1, 1, 1), (1, 1, 1), torch.float16),
        ("sm_90", (2, 3, 5), (2**31, 2**31 + 1, 2**32), torch.float32),
        ("sm_90", (1, 100, 128), (12_800, 128, 1), BF16),
        ("sm_100", (2, 576, 4096), (576 * 4096, 4096, 1), BF16),
        ("gfx942", (2, 576, 4096), (576 * 4096, 4096, 1), torch.float32),
    ],
    ids=["all ones", "64-bit strides", "one column a thread", "sm_100", "gfx942"],
)
def test_edge_layouts_and_other_targets_compile_with_no_copy(
    compiler, target, shape, strides, dtype
):
    record = compiler(record_all, target, shape, strides, dtype)
    assert (len(record.launches), record.torch_ops) == (9, [])
