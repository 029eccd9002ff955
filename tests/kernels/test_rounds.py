"""The queue of rounds, by itself."""

import pytest
import torch
import triton
import triton.language as tl

from tokensieve.kernels import _rounds
from tokensieve.perf.harness.check import kernels_on
from tokensieve.testing.interpreter import checked


@triton.jit
def double(queue_ptr, cells_ptr, totals_ptr, workers_ptr, tasks, rounds):
    """Each task adds the last total to its cell, and each round ends by summing the cells."""
    task = _rounds.next_task(queue_ptr, tasks)
    while task >= 0:
        if task < tasks:
            tl.store(cells_ptr + task, tl.load(cells_ptr + task) + tl.load(totals_ptr))
            tl.store(workers_ptr + tl.program_id(0), 1)
        if _rounds.finish_task(queue_ptr, tasks):
            at = tl.arange(0, 256)
            done = tl.load(totals_ptr + 1)
            total = tl.sum(tl.load(cells_ptr + at, mask=at < tasks, other=0), 0)
            tl.debug_barrier()
            tl.store(totals_ptr, total % 1009)
            tl.store(totals_ptr + 1, done + 1)
            _rounds.advance(queue_ptr, done == rounds)
        task = _rounds.next_task(queue_ptr, tasks)


def run(device, programs, tasks, rounds):
    queue, totals, workers = (
        torch.zeros(size, dtype=torch.int32, device=device)
        for size in (_rounds.SIZE.value, 2, programs)
    )
    cells = torch.arange(1, tasks + 1, dtype=torch.int32, device=device)
    expected = cells.clone()
    for _ in range(rounds):
        expected += expected.sum() % 1009
    double[(programs,)](queue, cells, totals, workers, tasks, rounds)
    assert torch.equal(cells, expected)
    return int(workers.sum())


@pytest.mark.interpreter
@pytest.mark.parametrize("tasks", [1, 2, 7])
@pytest.mark.parametrize(("programs", "resident"), [(1, 1), (5, 1), (5, 2), (12, 12)])
def test_every_task_runs_once_a_round_under_any_schedule(programs, resident, tasks):
    for seed in range(3):
        with checked(seed=seed, resident=resident):
            workers = run("cpu", programs, tasks, rounds=4)
        if tasks == 7:
            assert (workers > 1) == (resident > 1)


@pytest.mark.gpu
def test_far_more_programs_than_the_gpu_holds():
    with kernels_on(torch.device("cuda")):
        assert run("cuda", programs=100_000, tasks=250, rounds=500) > 1
