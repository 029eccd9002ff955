"""The launcher, really compiled. Meta tensors make any host sync raise."""

import pytest
import torch

from tests.vidcom2.test_compiles import meta
from tokensieve.kernels import patch_attention as kernels
from tokensieve.testing.recorder import recording

# Groups, the patches in each, heads and channels.
PRODUCTION = {
    "SmolVLM2": (16, 1024, 12, 64),
    "SigLIP": (16, 729, 16, 72),
    "Qwen2.5-VL's windows": (452, 64, 16, 80),
    "GLM-4V": (4, 1196, 12, 128),
}


def record_attend(target, shapes, dtype=torch.bfloat16, has_bias=False):
    with recording(target) as record:
        for groups, places, *head in shapes:
            rows = meta(groups * places, *head, dtype=dtype)
            table, bounds = (meta(n, dtype=torch.int64) for n in (len(rows), groups + 1))
            bias = meta(len(rows), dtype=torch.float32) if has_bias else None
            kernels.attend(rows, rows, rows, table, table, bounds, bounds, bias, 0.125)
    return record


@pytest.mark.parametrize("name", PRODUCTION)
def test_production_shapes(compiler, name):
    groups, places, heads, channels = PRODUCTION[name]
    record = compiler(record_attend, "sm_90", [PRODUCTION[name]])
    (launch,) = record.launches
    assert record.torch_ops == []
    assert record.allocated_bytes == groups * places * heads * (2 * channels + 4)  # The results.
    assert (launch.spilled, launch.widest_load) == (0, 16)
    assert "wgmma" in launch.assembly
    assert "cp.async.cg" in launch.assembly  # Keys are fetched ahead, through their table.


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_other_targets_compile(compiler, target):
    assert len(compiler(record_attend, target, [PRODUCTION["SigLIP"]]).launches) == 1


def test_sizes_of_one_compile_in_float32_with_a_bias(compiler):
    assert len(compiler(record_attend, "sm_90", [(1, 1, 1, 1)], torch.float32, True).launches) == 1


def test_videos_of_any_length_and_size_share_one_compile(compiler):
    record = compiler(record_attend, "sm_90", [(n % 20 + 1, n, 12, 64) for n in range(100, 201)])
    assert (len(record.launches), record.compiles) == (101, 1)
