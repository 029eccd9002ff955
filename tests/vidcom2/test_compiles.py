"""VidCom2's launchers, really compiled. Meta tensors make any host sync raise."""

import re

import pytest
import torch

from tokensieve.kernels import vidcom2
from tokensieve.perf.suites.vidcom2 import SUITE
from tokensieve.testing.recorder import recording

READERS = ("_moments_kernel", "_norms_kernel", "_scores_kernel")
WIDE_LOAD = r"cp\.async\.cg\.shared\.global|ld\.global\S*\.v4\.b32"


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


PRODUCTION = {
    **{workload.name: workload.make(torch.device("meta"))[0] for workload in SUITE.workloads},
    "Qwen3-VL 2B": meta(64, 256, 8192),
    "Qwen3-VL 4B": meta(64, 256, 10_240),
    "Qwen3-VL 8B": meta(64, 256, 16_384),
    "LLaVA-OneVision 0.5B": meta(32, 196, 896),
    "SigLIP": meta(32, 196, 1152),
    "the largest": meta(768, 1024, 20_480),
    "the widest, in float32": meta(32, 196, 20_480, dtype=torch.float32),
}


def record_select(target, *inputs):
    with recording(target) as record:
        for shape, strides, dtype in inputs:
            vidcom2.select(torch.empty_strided(shape, strides, dtype=dtype, device="meta"), 0.75)
    return record


def record_all(target, shape, strides, dtype):
    tokens = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    with recording(target) as record:
        vidcom2.select(tokens, 0.75)
        vidcom2.gaussian_similarity(tokens, vidcom2.low_variance_channels(tokens, 1))
    return record


def layout(tensor):
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", PRODUCTION)
def test_production_shapes(compiler, target, name):
    tokens = PRODUCTION[name]
    record = compiler(record_select, target, layout(tokens))

    assert len(record.launches) == (7 if tokens[..., 0].numel() <= 32_768 else 11)
    assert record.torch_ops == []
    # In the shortest splits and slabs, the partial sums alone are a quarter and an eighth.
    share = 1 / 2 if name in ("LLaVA-OneVision 0.5B", "SigLIP") else 1 / 4
    assert record.allocated_bytes < max(share * tokens.nbytes, 2**20)
    assert [launch.kernel for launch in record.launches if launch.spilled] == []
    wide = [launch.kernel for launch in record.launches if re.search(WIDE_LOAD, launch.assembly)]
    assert set(READERS) <= set(wide)
    assert not any(
        re.search(r"(atom|red)\.\S*\.f\d", launch.assembly) for launch in record.launches
    )


@pytest.mark.parametrize("target", ["sm_100", "gfx942"])
def test_other_targets_compile(compiler, target):
    assert len(compiler(record_all, target, *layout(meta(32, 196, 3584))).launches) == 13


@pytest.mark.parametrize(
    "tokens",
    [
        meta(1, 1, 1).as_strided((1, 1, 1), (1, 1, 1)),
        meta(5, 49, 666, dtype=torch.float16)[:, :40, ::2],
        meta(1, 1, 64, dtype=torch.float32).expand(3, 7, 64),
        meta(8, 8, 8).as_strided((3, 3, 3), (1, 1, 1)),
        meta(2**32 + 64).as_strided((2, 2, 2), (2**31, 8, 2**31 + 1)),
        meta(2, 4, 65_536),
        meta(5, 37, 50, dtype=torch.float32),
    ],
    ids=[
        "all ones",
        "odd",
        "broadcast",
        "unit strides",
        "64-bit strides",
        "the channel limit",
        "one column a thread",
    ],
)
def test_edge_layouts_compile_with_no_copy(compiler, tokens):
    record = compiler(record_all, "sm_90", *layout(tokens))
    assert (len(record.launches), record.torch_ops) == (13, [])


def test_a_sweep_of_lengths_compiles_a_handful(compiler):
    shapes = [(8, n) for n in range(100, 201)] + [(n, 196) for n in range(100, 201)]
    record = compiler(record_select, "sm_90", *(layout(meta(*shape, 3584)) for shape in shapes))
    long = sum(frames * per_frame > 32_768 for frames, per_frame in shapes)
    assert len(record.launches) == 7 * len(shapes) + 4 * long
    assert record.compiles == 7 + 6  # A long video has five of its own, and its tiers.


def test_the_retention_reaches_the_gpu_in_float64(compiler):
    tiers = compiler(record_select, "sm_90", layout(meta(32, 196, 3584))).launches[5]
    assert re.search(r"\.param \.f64 _tiers_kernel_param", tiers.assembly)
