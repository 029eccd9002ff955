"""`cache.report()`."""

import pytest
import torch

from tests.step_cache.toy import request
from tokensieve.step_cache import FirstBlockCache, MagCache, Schedule, TeaCache


def test_magcache_reports_its_estimated_error():
    ratios = [1, 1, 1.125, 1.125, 1, 1, 1, 1]
    request(cache := MagCache(ratios, num_steps=8, threshold=0.25, retention_ratio=0.3))
    assert str(cache.report()).splitlines() == [
        "step    branch    error    threshold    decision",
        "------  --------  -------  -----------  ------------------------",
        "0       0                  0.25         computed: warm-up",
        "1       0                  0.25         computed: warm-up",
        "2       0         0.125    0.25         skipped",
        "3       0         0.3906   0.25         computed: threshold",
        "4       0         0        0.25         skipped",
        "5       0         0        0.25         skipped",
        "6       0         0        0.25         computed: max_skip_steps",
        "7       0                  0.25         computed: last step",
    ]


def test_teacache_reports_the_error_that_has_accumulated():
    request(cache := TeaCache([2, 0], num_steps=5, threshold=0.15))
    errors = [row.error for row in cache.report()]
    assert (errors[0], errors[-1]) == (None, None)
    assert errors[1:-1] == pytest.approx([0.06, 0.12, 0.18], rel=1e-4)
    assert [row.reason for row in cache.report()][2:] == [None, "threshold", "last step"]


def test_a_cache_that_skipped_nothing_shows_how_near_it_came():
    cache = FirstBlockCache(warmup_steps=0)
    for step, level in enumerate([4, 5, 10, torch.nan]):
        cache.run([lambda x, level=level: x + level, torch.sin], (torch.ones(2),), step=step)
    assert [(row.error, row.threshold, row.reason) for row in cache.report()] == [
        (None, 0.2, "no residual"),
        (0.25, 0.2, "threshold"),
        (1, 0.2, "threshold"),
        (pytest.approx(torch.nan, nan_ok=True), 0.2, "no usable distance"),
    ]


def test_a_report_covers_only_the_latest_request():
    cache = Schedule([1])
    assert (cache.report(), "decision" in str(cache.report())) == ((), True)
    for branches in [(0, 1), (0, 1), (0,)]:
        request(cache, range(3), branches)
        rows = [(row.step, row.branch, row.skipped, row.threshold) for row in cache.report()]
        assert rows == [(step, branch, step == 2, None) for step in range(3) for branch in branches]
    cache.reset()
    assert cache.report() == ()
