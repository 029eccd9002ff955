"""Patch reuse's launcher, really compiled. Meta tensors make any host sync raise."""

import pytest
import torch

from tests.vidcom2.test_compiles import layout, meta
from tokensieve.kernels import patch_reuse as kernels
from tokensieve.testing.recorder import recording

# The input, its patch size, and the bytes that a thread loads at once.
PRODUCTION = {
    "the target": (meta(64, 1024, 768), None, 16),
    "Qwen2.5-VL, an odd number of patches": (meta(16, 999, 1176), None, 16),
    "Qwen3-VL": (meta(16, 1024, 1536, dtype=torch.float32), None, 16),
    "SmolVLM2": (meta(16, 3, 512, 512), 16, 16),
    "SmolVLM2 in uint8": (meta(16, 3, 512, 512, dtype=torch.uint8), 16, 16),
    "LLaVA-OneVision": (meta(32, 3, 384, 384, dtype=torch.float16), 14, 4),
}


def record_select(target, inputs, patch_size=None, threshold=0.08):
    with recording(target) as record:
        for shape, strides, dtype in inputs:
            patches = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            kernels.select(patches, threshold, patch_size)
    return record


@pytest.mark.parametrize("name", PRODUCTION)
def test_production_shapes(compiler, name):
    patches, patch_size, widest_load = PRODUCTION[name]
    record = compiler(record_select, "sm_90", [layout(patches)], patch_size)
    (launch,) = record.launches

    assert record.torch_ops == []
    assert record.allocated_bytes == 9 * len(patches) * launch.grid[0]  # Only the two results.
    assert (launch.spilled, launch.widest_load) == (0, widest_load)
    assert "ld.global" not in launch.assembly  # Every load is a copy that runs ahead.
    assert "st.shared" not in launch.assembly  # No sum crosses warps.


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_other_targets_compile(compiler, target):
    assert len(compiler(record_select, target, [layout(meta(4, 3, 384, 384))], 14).launches) == 1


@pytest.mark.parametrize(
    ("patches", "patch_size"),
    [
        (meta(1, 1, 1), None),
        (meta(1, 1, 1, 1), 1),
        (meta(1, 45, 50, 3, dtype=torch.uint8).permute(0, 3, 1, 2).expand(5, -1, -1, -1), 7),
        (meta(2**32 + 64).as_strided((2, 2, 2), (2**31 + 1, 8, 2**31 + 1)), None),
        pytest.param(meta(2, 4, 65_536), None, marks=[pytest.mark.long, pytest.mark.slow]),
    ],
    ids=["one value", "one pixel", "channels last and broadcast", "64-bit strides", "the limit"],
)
def test_edge_layouts_compile_with_no_copy(compiler, patches, patch_size):
    record = compiler(record_select, "sm_90", [layout(patches)], patch_size, 0)
    assert (len(record.launches), record.torch_ops) == (1, [])


def test_a_sweep_of_lengths_compiles_once(compiler):
    shapes = [(8, n) for n in range(100, 201)] + [(n, 96) for n in range(1, 101)]
    record = compiler(record_select, "sm_90", [layout(meta(*shape, 1176)) for shape in shapes])
    assert (len(record.launches), record.compiles) == (len(shapes), 1)
