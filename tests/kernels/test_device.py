"""Which backend runs, as users meet it: with the stock interpreter, or with none."""

from types import SimpleNamespace

import pytest
import torch
import triton

from tests.helpers import assert_same, bunny, python, unmask_options
from tokensieve import cdpruner, unmask, vidcom2
from tokensieve.kernels import _device
from tokensieve.testing.targets import TARGETS

PROGRAM = """
import torch
from tests.helpers import astronaut
from tokensieve import cdpruner
from tokensieve.perf import data
from tokensieve.perf.suites import step_cache
from tokensieve.perf.suites import unmask
from tokensieve.perf.suites import vidcom2
tokens = data.load("features.pt")["bunny"][:2, :20, :70]
tokens[1, 2, 3], tokens[0, 5] = torch.nan, 0
for dtype in (torch.float32, torch.float16, torch.bfloat16):
    print(vidcom2.verify(tokens.to(dtype), 0.5, backend="triton"))
photo, text = (x.bfloat16() for x in astronaut(70))
picks = [cdpruner.select(photo, text, 9, backend=b) for b in ("triton", "reference")]
print("CDPruner agrees:", torch.equal(*picks))
for case in unmask.SUITE.cases:
    if "NaN" in case.name or "bfloat16" in case.name:
        print("unmask agrees:", case.run(torch.device("cpu"), "triton"))
print(step_cache.verify([photo.half()[:9], text.float()], [photo.half()[9:18], -text], "triton"))
"""


def test_the_stock_interpreter_works_from_triton_3_7():
    result = python("-W", "error::RuntimeWarning", "-c", PROGRAM, TRITON_INTERPRET="1")
    if triton.__version__.startswith("3.6."):
        assert "ValueError: backend='triton' needs Triton 3.7 or later" in result.stderr
    else:
        assert result.stdout.count("20 picks exact") == 3, result.stderr
        assert "CDPruner agrees: True" in result.stdout, result.stderr
        assert result.stdout.count("unmask agrees") == 2, result.stderr
        assert "residuals exact" in result.stdout, result.stderr


@pytest.mark.parametrize("first", ["", "import os, triton; os.environ['TRITON_INTERPRET'] = '1'"])
def test_cpu_tensors_raise_without_the_interpreter(first):
    assert "ValueError: backend='triton' got tensors on cpu" in python("-c", first + PROGRAM).stderr


def test_the_triton_path_never_calls_the_reference(device, monkeypatch):
    tokens = bunny(2, 6, 16).to(device)
    expected = vidcom2.select(tokens, 0.5, backend="reference")
    for name in ("is_finite", "pick", "channel_variance", "gaussians"):
        monkeypatch.delattr(f"tokensieve.reference.vidcom2.{name}")
    monkeypatch.delattr("tokensieve.reference.fast.vidcom2._is_finite")
    assert_same(vidcom2.select(tokens, 0.5, backend="triton"), expected)
    if device.type == "cuda":
        assert_same(vidcom2.select(tokens, 0.5), expected)


def test_cdpruners_triton_path_never_calls_the_reference(device, monkeypatch):
    tokens = bunny(2, 6, 16).to(device)

    def run(backend):
        return (
            cdpruner.select(tokens, tokens[0, :2], 3, backend=backend),
            *cdpruner.select(list(tokens), None, 3, backend=backend),
            cdpruner.greedy_map(tokens @ tokens.mT, 3, backend=backend),
        )

    expected = run("reference")
    for name in (
        "cdpruner.greedy",
        "cdpruner.unit",
        "fast._greedy.greedy",
        "fast.cdpruner._widened",
    ):
        monkeypatch.delattr(f"tokensieve.reference.{name}")
    assert_same(run("triton"), expected)


def test_unmasks_triton_path_never_calls_the_reference(device, monkeypatch):
    c = bunny(2, 3, 16).to(device)[None]

    def run(backend):
        canvas = torch.full((1, 2, 3), 15, device=device)
        predictions = unmask.predict_tokens_with_scoring(c, -c, 15, 2, 0, backend=backend)
        unmask.apply_reveal(canvas, *predictions, 2, 15, 5, 0, backend=backend)
        options = unmask_options(device, reveal_counts=[2], class_temperature=1)
        return unmask.step(canvas, c, -c, mask_id=15, backend=backend, **options)

    expected = run("reference")
    for name in ("guided_log_probs", "choose", "rank_cells", "reveal", "philox"):
        monkeypatch.delattr(f"tokensieve.reference.unmask.{name}")
    assert_same(run("triton"), expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    tokens = bunny(4)
    selection = vidcom2.select(tokens.to("cuda:1"), 0.5)
    assert (selection.mask.device.index, torch.cuda.current_device()) == (1, 0)
    assert_same(selection, vidcom2.select(tokens.double(), 0.5))


@pytest.mark.parametrize(("major", "target"), [(7, "sm_75"), (8, "sm_80"), (9, "sm_90")])
def test_a_real_gpu_is_described_as_its_stand_in_is(monkeypatch, major, target):
    gpu = TARGETS[target].gpu
    properties = SimpleNamespace(
        name=gpu.name,
        major=major,
        multi_processor_count=gpu.multiprocessors,
        shared_memory_per_block_optin=gpu.shared_bytes,
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.version, "hip", None)
    assert _device._describe.__wrapped__(0) == gpu
