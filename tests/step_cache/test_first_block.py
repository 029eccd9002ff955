"""FirstBlockCache around blocks of one's own."""

import math

import numpy as np
import pytest
import torch

from tests.helpers import assert_same, randn
from tokensieve.step_cache import FirstBlockCache

X = torch.ones(2, 4)
ORIGINAL = {"threshold": 0.05, "max_skip_steps": None, "warmup_steps": 0, "forecast": None}


def test_it_compares_with_the_last_computed_step_and_reuses_the_rest(device, backend):
    inputs = (2 + (0.04 * randn(12, 5, 4)).cumsum(0)).to(device)
    first, rest = (lambda v, a: (v + v.square(), a + a.square())), lambda v, a: (v * 3, a - v[0])
    cache, skipped, residual = FirstBlockCache(**ORIGINAL, backend=backend), [], None
    for step, x in enumerate(inputs):
        outputs = cache.run([first, rest], (x[:2], x[2:]), step=step)
        head = x + x.square()
        if residual is not None and (head - x - residual).abs().sum() <= 0.05 * residual.sum():
            skipped.append(step)
        else:
            residual, tail = head - x, torch.cat(rest(head[:2], head[2:])) - head
        torch.testing.assert_close(torch.cat(outputs), head + tail)
    assert cache.skipped_steps() == skipped
    assert 3 < len(skipped) < 9


def skipped_by(levels, **settings):
    """The first block's residual is the step's level."""
    cache = FirstBlockCache(**ORIGINAL | settings)
    for step, level in enumerate(levels):
        cache.run([lambda x, level=level: x + level, torch.sin], (X,), step=step)
    return cache.skipped_steps()


def test_the_rule():
    assert skipped_by([4, 5, 6, 7, 8], threshold=0.25) == [1, 3]  # Equal to the threshold skips.
    assert skipped_by([1] * 6, max_skip_steps=2) == [1, 2, 4, 5]
    assert skipped_by([1] * 3, threshold=0) == []
    for bad in (0, math.nan, math.inf):
        assert skipped_by([1, 1, bad, 1, 1], threshold=math.inf) == [1, 4]


def test_blocks_may_work_in_place_with_absent_streams_and_branches():
    cache = FirstBlockCache(**ORIGINAL, num_steps=3)
    blocks = [lambda x, _: (x.add_(1), None), *[lambda x, _: (x.mul_(2), None)] * 2]
    for step, (cond, uncond) in enumerate([(4, 44), (5, 45), (6, 46)]):
        for branch, right in enumerate([cond, uncond]):
            x = torch.full((2, 4), 10.0 * branch + step)
            y, absent = cache.run(blocks, (x, None), step=step, branch=branch)
            assert (y.unique().tolist(), absent) == ([right], None)
    assert (cache.num_steps, cache._latest.branches) == (3, {})


def test_a_module_list_and_a_second_request_of_another_size():
    blocks, cache = (
        torch.nn.ModuleList(torch.nn.Tanh() for _ in range(3)),
        FirstBlockCache(**ORIGINAL),
    )
    for x in (X, X[:1] * 2):
        (first,), _ = (cache.run(blocks, (x,), step=np.int64(step)) for step in range(2))
        assert_same([first], [x.tanh().tanh().tanh()])
        assert cache.skipped_steps() == [1]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"blocks": torch.sin}, TypeError, "two or more callables"),
        ({"blocks": [torch.sin]}, TypeError, "two or more callables"),
        ({"blocks": [torch.sin, 3]}, TypeError, "'int'"),
        ({"blocks": [torch.t, torch.t]}, ValueError, r"result of blocks\[0\] must have the shapes"),
        ({"step": -1}, ValueError, "step must be at least 0"),
    ],
)
def test_a_bad_call_leaves_the_request_as_it_was(change, error, message):
    cache, call = FirstBlockCache(**ORIGINAL), {"blocks": [torch.sin] * 2, "streams": (X,)}
    cache.run(**call, step=0)
    with pytest.raises(error, match=message):
        cache.run(**{**call, "step": 1, **change})
    cache.run(**call, step=1)
    assert cache.skipped_steps() == [1]


def test_warmup_steps_are_computed_and_do_not_count_as_skips():
    assert skipped_by([1] * 7, warmup_steps=3, max_skip_steps=2) == [3, 4, 6]
