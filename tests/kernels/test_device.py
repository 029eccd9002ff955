"""Which backend runs, as users meet it: with the stock interpreter, or with none."""

from types import SimpleNamespace

import pytest
import torch
import triton

from tests.helpers import assert_same, bunny, python
from tokensieve import vidcom2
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


@pytest.mark.long
def test_the_stock_interpreter_works_from_triton_3_7():
    result = python("-W", "error::RuntimeWarning", "-c", PROGRAM, TRITON_INTERPRET="1")
    if triton.__version__.startswith("3.6."):
        assert "ValueError: backend='triton' needs Triton 3.7 or later" in result.stderr
    else:
        assert result.stdout.count("20 picks exact") == 3, result.stderr
        assert "CDPruner agrees: True" in result.stdout, result.stderr
        assert result.stdout.count("unmask agrees") == 2, result.stderr
        assert "residuals exact" in result.stdout, result.stderr


@pytest.mark.long
@pytest.mark.parametrize("first", ["", "import os, triton; os.environ['TRITON_INTERPRET'] = '1'"])
def test_cpu_tensors_raise_without_the_interpreter(first):
    assert "ValueError: backend='triton' got tensors on cpu" in python("-c", first + PROGRAM).stderr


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
