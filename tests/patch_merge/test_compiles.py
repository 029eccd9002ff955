"""The launcher, really compiled. Meta tensors make any host sync raise."""

import re

import pytest
import torch

from tests.vidcom2.test_compiles import meta
from tokensieve.kernels import patch_merge as kernels
from tokensieve.testing.recorder import recording

PRODUCTION = {"SmolVLM2": (16, 1024, 768), "Qwen2.5-VL's windows": (452, 64, 1280)}


def record_merge(target, shapes, dtype=torch.bfloat16):
    with recording(target) as record:
        for items, n, channels in shapes:
            rows, sizes = meta(items, n, channels, dtype=dtype), meta(items, n, dtype=torch.float32)
            kernels.merge(rows, sizes, max(n // 14, 1))
    return record


@pytest.mark.parametrize("name", PRODUCTION)
def test_production_shapes(compiler, name):
    items, n, channels = PRODUCTION[name]
    record = compiler(record_merge, "sm_90", [PRODUCTION[name]])
    norms, search, costs, _, means = record.launches
    assert record.torch_ops == []
    assert record.allocated_bytes < items * n * (2 * channels + 24)  # No matrix of costs.
    assert {launch.spilled for launch in record.launches} == {0}
    assert {launch.widest_load for launch in (norms, search, costs, means)} == {16}
    assert "wgmma" in search.assembly
    assert not any(re.search(r"(atom|red)\.\S*\.f\d", x.assembly) for x in record.launches)


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_other_targets_compile(compiler, target):
    assert len(compiler(record_merge, target, [PRODUCTION["SmolVLM2"]]).launches) == 5


def test_the_least_sizes_compile_in_float32(compiler):
    assert len(compiler(record_merge, "sm_90", [(1, 2, 1)], torch.float32).launches) == 5


def test_any_number_of_rows_shares_one_compile_of_each_kernel(compiler):
    record = compiler(record_merge, "sm_90", [(n % 20 + 1, n, 1280) for n in range(100, 201)])
    assert (len(record.launches), record.compiles) == (505, 5)
