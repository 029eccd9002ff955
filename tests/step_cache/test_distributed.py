"""Two gloo ranks with uneven shards, against one process with all the tokens."""

import multiprocessing
import operator
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.helpers import randn
from tokensieve.step_cache import Calibrator, FirstBlockCache, TeaCache

STEPS = 16


def decide(shard, group):
    """The first tokens move far more than the rest, and one is NaN for a step."""
    speed = torch.tensor([0.3] * 2 + [0.02] * 9)[:, None]
    signals = 3 + (randn(STEPS, 11, 8) * speed).cumsum(0)
    cache = TeaCache([1, 0], num_steps=STEPS, threshold=0.05, max_skip_steps=None, group=group)
    calibrator = Calibrator(num_steps=STEPS, group=group)
    first = FirstBlockCache(threshold=0.05, max_skip_steps=None, warmup_steps=0, group=group)
    for step, signal in enumerate(signals):
        first.run([lambda x: 2 * x, torch.sin], (signal[shard],), step=step)
        calibrator.run(torch.sin, (signal[shard],), step=step, signal=signal[shard])
        signal[0] = torch.nan if step == 9 else signal[0]
        cache.run(torch.sin, (signal[shard],), step=step, signal=signal[shard])
    result = calibrator.result(degree=1)
    return (cache.skipped_steps(), first.skipped_steps()), [
        *sum(result.ratios, ()),
        *result.coefficients,
    ]


def rank_decides(rank, folder):
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=60), world_size=2, rank=rank
    )
    try:
        splits = [(slice(cut), slice(cut, 11)) for cut in (2, 11)]
        decisions = [decide(split[rank], dist.group.WORLD) for split in splits]

        cache = TeaCache([0], num_steps=5, group=dist.group.WORLD)
        calibrator = Calibrator(num_steps=5, group=dist.group.WORLD)
        for step in range(5):
            calibrator.run(torch.sin, (torch.ones(2, 4),), step=step)
        for step in range(5):  # Only one rank's shard changes its shape.
            x = torch.ones((3 if rank == 1 and step >= 2 else 2), 4)
            cache.run(torch.sin, (x,), step=step, signal=x)
            calibrator.run(torch.sin, (x,), step=step)
        assert calibrator.result().ratios == ((1,),) * 5
        return decisions, cache.skipped_steps()
    finally:
        dist.destroy_process_group()


@pytest.mark.long
def test_uneven_shards_decide_as_one_process_does(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    skipped, calibration = decide(slice(11), None)
    for shard in (slice(2), slice(2, 11)):
        assert all(map(operator.ne, decide(shard, None)[0], skipped))
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for decisions, after_reshaping in pool.map(rank_decides, range(2), [tmp_path] * 2):
            assert decisions == [(skipped, pytest.approx(calibration, rel=1e-4))] * 2
            assert after_reshaping == [1, 3]
