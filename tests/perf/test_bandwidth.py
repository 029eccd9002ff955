"""The kernel that measures the floor's bandwidth."""

import contextlib

import pytest
import torch

from tokensieve.perf.harness import bandwidth, timing


@pytest.mark.parametrize(("block", "warps"), bandwidth.CONFIGS)
def test_it_moves_every_word(device, block, warps):
    memory = torch.arange(4 * block, dtype=torch.int32, device=device) % 1000
    sums = bandwidth.stream(memory, False, block, warps)
    assert sums.tolist() == memory.view(4, block).sum(1).tolist()
    expected = memory[: 2 * block].repeat(2)
    bandwidth.stream(memory, True, block, warps)
    assert torch.equal(memory, expected)


def test_the_best_of_reading_and_copying_counts(monkeypatch):
    def graph(call, inputs, seconds):
        ((_, copy, *config),) = inputs
        return {"median_us": 2.0 if (copy, *config) == (False, *bandwidth.CONFIGS[1]) else 3.0}

    monkeypatch.setattr(timing, "graph", graph)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    assert bandwidth.best(torch.device("meta")) == 2**31 / 2e-6


def compiled():
    from tokensieve.testing.recorder import recording

    memory = torch.empty(bandwidth.WORDS, dtype=torch.int32)
    with recording("sm_90") as record:
        for copy in (False, True):
            for config in bandwidth.CONFIGS:
                bandwidth.stream(memory, copy, *config)
    return [(launch.spilled, launch.widest_load) for launch in record.launches], record.torch_ops


def test_it_compiles_to_the_widest_loads(compiler):
    assert compiler(compiled) == ([(0, 16)] * 2 * len(bandwidth.CONFIGS), [])
