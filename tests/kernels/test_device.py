"""Which backend runs, as users meet it: with the stock interpreter, or with none."""

import pytest
import torch
import triton

from tests.helpers import assert_same, bunny, python
from tokensieve import cdpruner, vidcom2

PROGRAM = """
import torch
from tests.helpers import astronaut
from tokensieve import cdpruner
from tokensieve.perf import data, vidcom2
tokens = data.load("features.pt")["bunny"][:2, :20, :70]
tokens[1, 2, 3], tokens[0, 5] = torch.nan, 0
for dtype in (torch.float32, torch.float16, torch.bfloat16):
    print(vidcom2.verify(tokens.to(dtype), 0.5, backend="triton"))
photo, text = (x.bfloat16() for x in astronaut(70))
picks = [cdpruner.select(photo, text, 9, backend=b) for b in ("triton", "reference")]
print("CDPruner agrees:", torch.equal(*picks))
"""


def test_the_stock_interpreter_works_from_triton_3_7():
    result = python("-W", "error::RuntimeWarning", "-c", PROGRAM, TRITON_INTERPRET="1")
    if triton.__version__.startswith("3.6."):
        assert "ValueError: backend='triton' needs Triton 3.7 or later" in result.stderr
    else:
        assert result.stdout.count("20 picks exact") == 3, result.stderr
        assert "CDPruner agrees: True" in result.stdout, result.stderr


@pytest.mark.parametrize("first", ["", "import os, triton; os.environ['TRITON_INTERPRET'] = '1'"])
def test_cpu_tensors_raise_without_the_interpreter(first):
    assert "ValueError: backend='triton' got tensors on cpu" in python("-c", first + PROGRAM).stderr


def test_the_triton_path_never_calls_the_reference(device, monkeypatch):
    tokens = bunny(2, 6, 16).to(device)
    expected = vidcom2.select(tokens, 0.5, backend="reference")
    for name in ("is_finite", "pick", "channel_variance", "_gaussians"):
        monkeypatch.delattr(f"tokensieve.reference.vidcom2.{name}")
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
    for name in ("_greedy.rank", "cdpruner._inverse_norms"):
        monkeypatch.delattr(f"tokensieve.reference.{name}")
    assert_same(run("triton"), expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    tokens = bunny(4)
    selection = vidcom2.select(tokens.to("cuda:1"), 0.5)
    assert (selection.mask.device.index, torch.cuda.current_device()) == (1, 0)
    assert_same(selection, vidcom2.select(tokens.double(), 0.5))
