"""Text diffusion's launchers, really compiled. Meta tensors make any host sync raise."""

import re

import pytest
import torch

from tokensieve.kernels import text_diffusion
from tokensieve.perf.suites.text_diffusion import SUITE
from tokensieve.testing.recorder import recording

PLAIN = {
    "threshold": 0.9, "temperature": 0.0, "top_k": None, "top_p": None, "score": "probability",
    "guidance_scale": 0.0, "edit_threshold": None,
}  # fmt: skip
ALL = {"temperature": 1.0, "top_k": 2, "top_p": 0.9, "guidance_scale": 1.0, "edit_threshold": 0.5}
MIXED = dict.fromkeys(
    ("temperature", "guidance_scale", "threshold", "edit_threshold"), torch.empty(8, device="meta")
)


def meta(*shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype, device="meta")


def record_steps(target, shapes, options, stride=None):
    """With a `stride`, every tensor has it in every dimension that may."""

    def strided(tensor):
        return tensor if stride is None else meta(2**35, dtype=tensor.dtype).as_strided(
            tensor.shape, [stride] * tensor.ndim
        )  # fmt: skip

    with recording(target) as record:
        for index, shape in enumerate(shapes):
            x, tokens = strided(meta(*shape, dtype=torch.bfloat16)), meta(*shape[:2])
            u, editable = (
                (x, strided(tokens.bool())) if "guidance_scale" in options else (None,) * 2
            )
            text_diffusion.step(
                tokens, x, u, 1 if stride else shape[2] - 289, strided(meta(shape[0])),
                index + 1, None, index + 1, None, editable=editable, **PLAIN | options,
            )  # fmt: skip
    return record


@pytest.mark.parametrize(
    ("target", "shape", "options", "launches"),
    [
        ("sm_90", (1, 32, 157_184), {}, 3),
        ("sm_90", (8, 32, 262_144), {"temperature": 1.0, "score": "untempered"}, 3),
        ("sm_90", (1, 32, 157_184), {**ALL, "score": "entropy"}, 7),
        ("sm_90", (1, 512, 152_064), {"top_p": 0.95, "always_cut": True, "score": "entropy"}, 5),
        ("sm_90", (8, 32, 157_184), MIXED, 3),
        ("sm_90", (8, 32, 157_184), {**MIXED, "top_p": 0.9, "score": "margin"}, 5),
        ("sm_80", (1, 512, 126_464), {"temperature": 1.0, "top_p": 0.9, "score": "margin"}, 5),
    ],
)
def test_production_shapes(compiler, target, shape, options, launches):
    record = compiler(record_steps, target, [shape], options)
    assert (len(record.launches), record.torch_ops) == (launches, [])
    assert [launch.kernel for launch in record.launches if launch.spilled] == []
    assert record.launches[0].widest_load == 16
    assert record.allocated_bytes < torch.Size(shape).numel() / 4
    assert not any(re.search(r"\b(atom|red)\.", launch.assembly) for launch in record.launches)


@pytest.mark.parametrize(
    ("target", "shape", "stride"),
    [("sm_90", (1, 1, 3), 1), ("sm_90", (2, 2, 3), 2**31), ("sm_100", (2, 2, 700), None),
     ("gfx942", (2, 2, 700), None)],
)  # fmt: skip
def test_edge_layouts_and_other_targets_compile_with_no_copy(compiler, target, shape, stride):
    record = compiler(record_steps, target, [shape], ALL, stride)
    assert (len(record.launches), record.torch_ops) == (7, [])


def test_a_sweep_of_lengths_batches_and_steps_compiles_a_handful(compiler):
    shapes = [(1 + n % 3, n, 157_184) for n in range(100, 201)]
    record = compiler(record_steps, "sm_90", shapes, {})
    assert (len(record.launches), record.compiles) == (3 * len(shapes), 5)


def test_the_reference_needs_no_sync_and_traces():
    arguments = SUITE.shaped((2, 3, 50), torch.bfloat16)[1].make(torch.device("meta"))
    graphs = []
    torch.compiler.reset()
    torch.compile(SUITE.reference, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)(
        *arguments
    )
    assert len(graphs) == 1
