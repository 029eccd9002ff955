"""PixelPrune's launchers, really compiled. Meta tensors make any host sync raise."""

import pytest
import torch

from tests.vidcom2.test_compiles import layout, meta
from tokensieve.kernels import pixelprune as kernels
from tokensieve.testing.recorder import recording

KERNELS = ["_repeats_kernel", "_clear_kernel", "_wavefront_kernel"]
PRODUCTION = {
    "Qwen3-VL": meta(1, 64, 48, 6144),
    "Qwen2.5-VL": meta(1, 73, 55, 4704, dtype=torch.float32),
    "SmolVLM2 in uint8": meta(17, 8, 8, 12_288, dtype=torch.uint8),
}


def record_select(target, *inputs):
    """Each input runs at a threshold of 0, and then above it."""
    with recording(target) as record:
        for shape, strides, dtype in inputs:
            for threshold in (0, 0.1):
                tokens = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
                kernels.select(tokens, threshold)
    return record


@pytest.mark.parametrize("name", PRODUCTION)
def test_production_shapes(compiler, name):
    tokens = PRODUCTION[name]
    record = compiler(record_select, "sm_90", layout(tokens))
    repeats, _, wavefront = record.launches

    assert record.torch_ops == []
    assert record.allocated_bytes < tokens.nbytes / 1000
    assert [launch.spilled for launch in record.launches] == [0, 0, 0]
    assert (repeats.widest_load, wavefront.widest_load) == (min(8 * tokens.itemsize, 16), 16)
    assert 3 * repeats.warps * 32 * repeats.registers <= 65_536  # Three fit a multiprocessor.
    assert "acquire" not in wavefront.assembly  # It would empty the cache that holds the tokens.


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_other_targets_compile(compiler, target):
    record = compiler(record_select, target, layout(PRODUCTION["Qwen3-VL"]))
    assert [launch.kernel for launch in record.launches] == KERNELS


@pytest.mark.parametrize(
    "tokens",
    [
        meta(1, 1, 1, 1),
        meta(1, 9, 7, 666, dtype=torch.float16)[..., ::2].expand(5, -1, -1, -1),
        meta(2**32 + 64).as_strided((2, 2, 2, 2), (2**31, 8, 3, 2**31 + 1)),
        pytest.param(meta(1, 2, 4, 65_536), marks=[pytest.mark.long, pytest.mark.slow]),
    ],
    ids=["all ones", "odd and broadcast", "64-bit strides", "the limit"],
)
def test_edge_layouts_compile_with_no_copy(compiler, tokens):
    record = compiler(record_select, "sm_90", layout(tokens))
    assert ([launch.kernel for launch in record.launches], record.torch_ops) == (KERNELS, [])


def test_a_sweep_of_sizes_compiles_each_kernel_once(compiler):
    shapes = [(1 + n % 3, n, 101 - n) for n in range(1, 101)]
    record = compiler(record_select, "sm_90", *(layout(meta(*shape, 6144)) for shape in shapes))
    assert (len(record.launches), record.compiles) == (3 * len(shapes), 3)
