"""The unmask launchers, really compiled. Meta tensors make any host sync raise."""

import re

import pytest
import torch

from tokensieve.kernels import unmask
from tokensieve.testing.recorder import recording


def meta(*shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype, device="meta")


def run_step(shape, dtype, temperature, mask_id=None, step=0, count_column=0):
    rows, codebooks, frames, vocabulary = shape
    logits = meta(rows, frames + 40, codebooks, vocabulary, dtype=dtype).transpose(1, 2)
    vector, counts = meta(rows), meta(rows, 32)[:, count_column]
    unmask.step(
        meta(*shape[:3]), logits, logits, vocabulary - 1 if mask_id is None else mask_id,
        counts, vector, step, None, vector, vector, None, 2.0, temperature, 103, 5.0, 5.0,
    )  # fmt: skip


def record_steps(target, *calls):
    with recording(target) as record:
        for call in calls:
            run_step(*call)
    return record


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize(
    ("target", "shape", "dtype", "mask_id"),
    [
        ("sm_80", (32, 8, 250, 1025), torch.float32, 1024),
        ("sm_90", (32, 8, 250, 1025), torch.float32, 1024),
        ("sm_90", (1, 8, 750, 1025), torch.bfloat16, 1024),
        ("sm_90", (4, 1, 1024, 126_464), torch.bfloat16, 126_336),
        ("sm_90", (1, 1, 256, 262_144), torch.bfloat16, 262_143),
    ],
)
def test_production_shapes(compiler, target, shape, dtype, mask_id, temperature):
    record = compiler(record_steps, target, (shape, dtype, temperature, mask_id))
    predict, reveal = record.launches
    assert record.torch_ops == []
    assert record.allocated_bytes == 16 * torch.Size(shape[:3]).numel()
    assert (predict.spilled, reveal.spilled) == (0, 0)
    assert not re.search(r"\b(atom|red)\.", predict.assembly + reveal.assembly)
    if shape[-1] == 1025:  # 1,024 lanes for each branch, and a few single classes.
        loads = len(re.findall(r"ld\.global\S*\.b(16|32)", predict.assembly))
        assert 0 < loads - 2 * 1024 // (32 * predict.warps) <= 10
    else:
        assert re.search(r"ld\.global\S*\.v4\.b32", predict.assembly)


@pytest.mark.parametrize("target", ["sm_100", "gfx942"])
def test_other_targets_compile(compiler, target):
    calls = [((2, 8, 250, 1025), torch.float16, 0.0), ((2, 1, 250, 20_001), torch.bfloat16, 1.0)]
    assert len(compiler(record_steps, target, *calls).launches) == 4


def record_mixed(target, vocabulary):
    logits, rows = meta(32, 8, 250, vocabulary, dtype=torch.bfloat16), meta(32)
    scales, temperatures = meta(32, 2, dtype=torch.float32).T
    with recording(target) as record:
        unmask.step(
            meta(32, 8, 250), logits, logits, 1024, rows, rows, 0, None, None, None, None,
            scales, temperatures, 103, rows, meta(32, dtype=torch.float64),
        )  # fmt: skip
    return record


@pytest.mark.parametrize(
    ("target", "vocabulary"), [("sm_90", 1025), ("sm_90", 20_000), ("gfx942", 1025)]
)
def test_a_mixed_batch_takes_three_launches(compiler, target, vocabulary):
    record = compiler(record_mixed, target, vocabulary)
    assert ([launch.spilled for launch in record.launches], record.torch_ops) == ([0] * 3, [])
    assert vocabulary == 1025 or [launch.widest_load for launch in record.launches[:2]] == [16, 16]


def record_layout(size, stride, guided, temperature):
    """All three functions, with every size, stride and integer alike."""

    def strided(dimensions, dtype):
        shape = (size,) * min(dimensions, 3) + ((2,) if dimensions == 4 else ())
        return torch.empty_strided(shape, (stride,) * dimensions, dtype=dtype, device="meta")

    c, canvas, vector = strided(4, torch.float16), strided(3, torch.int32), strided(1, torch.int32)
    u, optional = (c, vector) if guided else (None, None)
    noise = meta(*c.shape, dtype=torch.float32) if temperature else None
    with recording("sm_90") as record:
        unmask.predict_tokens_with_scoring(c, u, 1, 1.0, temperature, 1, noise)
        unmask.apply_reveal(canvas, canvas, c[..., 0], 1, 1, 1.0, temperature, noise)
        unmask.step(
            canvas,
            c,
            u,
            1,
            vector,
            vector,
            1,
            *[optional] * 4,
            1.0,
            temperature,
            1,
            1.0,
            temperature,
        )
    return record


@pytest.mark.parametrize(
    "layout",
    [(1, 1, True, 1.0), (1, 1, False, 0.0), (3, 0, False, 1.0), (2, 2**31, True, 1.0)],
    ids=["all ones", "nothing optional", "broadcast", "64-bit strides"],
)
def test_edge_layouts_compile_with_no_copy(compiler, layout):
    record = compiler(record_layout, *layout)
    assert (len(record.launches), record.torch_ops) == (4, [])


def test_a_sweep_of_lengths_batches_and_steps_compiles_a_handful(compiler):
    calls = [
        ((1 + n % 3, 8, n, 1025), torch.float32, 0.0, 1024, n, n % 32) for n in range(100, 201)
    ]
    record = compiler(record_steps, "sm_90", *calls)
    assert (len(record.launches), record.compiles) == (2 * len(calls), 4)
