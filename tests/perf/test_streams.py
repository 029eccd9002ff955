"""What the GPU-only stream checks rely on, which a CPU can show."""

import importlib

import pytest
import torch

import tokensieve


@pytest.mark.long
@pytest.mark.parametrize("algorithm", tokensieve.__all__)
def test_a_scene_repeats_and_tells_its_inputs_apart(algorithm):
    suite = importlib.import_module(f"tokensieve.perf.suites.{algorithm}")
    op, first, second = suite._scene(torch.device("cpu"), "reference")
    assert (first.shape, first.dtype) == (second.shape, second.dtype)
    expected = [output.clone() for output in op(first)]
    for other in (second, torch.zeros_like(first)):  # What a stale replay or stream would read.
        assert not all(map(torch.equal, op(other), expected))
    assert all(map(torch.equal, op(first.clone()), expected))
