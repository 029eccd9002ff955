"""MagCache and TeaCache: their rules, the faults reported of other caches, and their arguments."""

import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.helpers import assert_same, randn
from tests.step_cache.toy import assert_own_residuals, request, rule_of
from tokensieve.perf import data
from tokensieve.step_cache import (
    KANDINSKY6_PRO_RATIOS,
    FirstBlockCache,
    MagCache,
    Schedule,
    TeaCache,
    VelocityCache,
    _caches,
)

X = torch.ones(2, 4)
# Many requests are short here, or are cut short.
pytestmark = pytest.mark.filterwarnings("ignore:a request ran", "ignore:the preset")


@pytest.fixture(params=["MagCache", "TeaCache"])
def make(request):
    """Either cache, set to skip two steps in three."""

    def build(num_steps=20, **options):
        options = {"num_steps": num_steps, "threshold": 0.2, "max_skip_steps": 2, **options}
        options["forecast"] = None
        if request.param == "MagCache":
            return MagCache([1.01] * 9 + [2], retention_ratio=0, last_steps=0, **options)
        return TeaCache([1, 0], **options)

    return build


def test_the_kandinsky_table_is_the_golden_one():
    assert list(map(list, KANDINSKY6_PRO_RATIOS)) == data.load("golden/step_cache.json")["ratios"]


def test_each_stream_and_branch_gets_its_own_residual(make, device, backend):
    cache = make(7, backend=backend)
    outputs, computed = request(cache, branches=(0, 1), device=device)
    assert_own_residuals(outputs, computed)
    assert computed == [(step, branch) for step in (0, 3, 6) for branch in (0, 1)]
    assert [cache.skipped_steps(branch) for branch in (0, 1, 2)] == [[1, 2, 4, 5]] * 2 + [[]]


@pytest.mark.parametrize("branches", [(0, 1), (1,)], ids=["both", "only the negative branch"])
@pytest.mark.parametrize("first_ends_at", [20, 5, 1])
def test_a_second_request_equals_a_fresh_one(make, branches, first_ends_at):
    cache, fresh = make(), make()
    request(cache, range(first_ends_at), branches)
    outputs, computed = request(cache, branches=branches, tag=1)
    assert_own_residuals(outputs, computed, tag=1)
    assert computed == request(fresh, branches=branches)[1]
    assert cache.skipped_steps(1) == fresh.skipped_steps(1) != []


def test_the_negative_branch_alone_follows_its_own_column():
    golden = data.load("golden/step_cache.json")["runs"][3]
    cache = MagCache(
        KANDINSKY6_PRO_RATIOS,
        num_steps=25,
        threshold=0.06,
        max_skip_steps=3,
        retention_ratio=0.1,
        last_steps=0,
    )
    for _ in range(2):
        assert [step for step, _ in request(cache, branches=(1,))[1]] == golden["computed"][1]


def test_going_from_1_to_3_to_1_branches_keeps_residuals_apart(make):
    cache = make()
    for tag, branches in enumerate([(0,), (0, 1, 2), (0,)]):
        assert_own_residuals(*request(cache, range(11), branches, tag=tag), tag)

    for steps, branches in [(range(4), (0,)), (range(4, 9), (2, 0, 1)), (range(9, 20), (0,))]:
        outputs, computed = request(cache, steps, branches, tag=7)
        assert_own_residuals(
            {call: y for call, y in outputs.items() if call[1]}, computed, tag=7
        )  # Branches that join within a request start by computing.
    assert cache.skipped_steps(0)[:6] == [1, 2, 4, 5, 7, 8]


def test_20_steps_and_then_8_at_four_times_the_tokens(make):
    cache = make()
    request(cache)
    outputs, computed = request(cache, range(8), tokens=12, tag=1)
    assert computed[0] == (0, 0)
    assert_own_residuals(outputs, computed, tag=1)


@pytest.mark.parametrize("first_ends_at", [20, 12, 4])
def test_a_run_from_step_10_never_returns_the_previous_requests_result(make, first_ends_at):
    cache = make()
    request(cache, range(first_ends_at))
    assert_own_residuals(*request(cache, range(10, 20), tag=1), tag=1)
    assert cache.skipped_steps()[-1] > 10


def test_a_50_step_table_works_for_any_number_of_steps():
    for num_steps, rows in [(20, [0, 3, 5, 8]), (3, [0, 24, 49]), (99, [0, 0, 1, 2]), (1, [0])]:
        cache = MagCache(np.array(KANDINSKY6_PRO_RATIOS), num_steps=num_steps, forecast=None)
        assert rule_of(cache).table[:4] == tuple(KANDINSKY6_PRO_RATIOS[row] for row in rows)
        assert_own_residuals(*request(cache, branches=(0, 1)))


@pytest.mark.parametrize("changed", [X[:1], X.half(), None], ids=["shape", "dtype", "absent"])
def test_a_change_of_form_within_a_request_computes(make, changed):
    cache = make()
    for step, second in enumerate([X, changed, changed]):
        outputs = cache.run(lambda a, b: (a + 1, b), (X, second), step=step, signal=X)
    assert cache.skipped_steps() == [2]
    assert outputs[1] is None if changed is None else torch.equal(outputs[1], changed)


def test_blocks_may_work_in_place_and_callers_may_reuse_buffers(make, device, backend):
    cache, buffer = make(backend=backend), torch.zeros(2, 4, device=device)
    results = []
    for step in range(3):
        buffer.fill_(100 + step)
        (output,) = cache.run(lambda x: x.mul_(2), (buffer,), step=step, signal=buffer)
        results.append(output[0, 0].item())
        output.zero_()
    assert results == [200, 201, 202]


def test_a_skipped_step_has_the_dtype_that_the_blocks_give(make, device, backend):
    cache, x = make(backend=backend), randn(2, 4).bfloat16().to(device)
    first, second = (cache.run(lambda x: x.float() / 3, (x,), step=i, signal=x) for i in range(2))
    assert cache.skipped_steps() == [1]
    torch.testing.assert_close(second, first)


def test_after_the_blocks_raise_the_next_call_computes(make):
    cache = make()
    request(cache, range(3))
    with pytest.raises(ZeroDivisionError):
        cache.run(lambda *_: 1 / 0, (torch.ones(3, 4), torch.ones(2, 2)), step=3, signal=X)
    assert request(cache, [3, 4])[1] == [(3, 0)]


def test_threshold_0_returns_the_blocks_own_tensors(make):
    for cache in (make(threshold=0), TeaCache([-1.0], num_steps=20, threshold=0)):
        for step in range(20):
            assert cache.run(lambda x: x, (X,), step=step, signal=X)[0] is X


def test_nothing_is_held_after_the_last_step_or_a_reset(make):
    cache = make(4)
    for finish in (lambda: request(cache, [3]), cache.reset):
        request(cache, range(3))
        state = cache._latest.branches[0]
        held = [weakref.ref(x) for group in (state.residuals, *state.signal) for x in group]
        del state
        finish()
        gc.collect()
        assert [ref() for ref in held] == [None] * len(held)
    assert cache.skipped_steps() == []


@pytest.mark.parametrize("trained", ["stream", "weight"])
def test_a_call_that_needs_gradients_is_computed_and_no_graph_is_kept(make, trained):
    x, weight = (X.clone().requires_grad_(name == trained) for name in ("stream", "weight"))
    cache = make()
    outputs = [cache.run(weight.mul, (x,), step=step, signal=x)[0] for step in range(2)]
    assert ([y.requires_grad for y in outputs], cache.report()[1].reason) == (
        [True] * 2,
        "gradients",
    )
    assert not cache._latest.branches[0].residuals[0].requires_grad
    with torch.no_grad():
        cache.run(weight.mul, (x,), step=2, signal=x)
    assert cache.skipped_steps() == [2]


def test_a_flat_table_gives_every_branch_the_same_retention():
    cache = MagCache(torch.ones(10), num_steps=10, max_skip_steps=None, retention_ratio=0.3)
    request(cache, branches=(0, 1, 5))
    assert [cache.skipped_steps(branch) for branch in (0, 1, 5)] == [list(range(3, 9))] * 3


def test_teacache_follows_its_rule():
    signals = (randn(30, 5, 4) * torch.linspace(0.3, 0.01, 30)[:, None, None]).cumsum(0) + 1
    expected, total = [], 0.0
    for step in range(1, 29):
        x = (signals[step] - signals[step - 1]).abs().sum() / signals[step - 1].abs().sum()
        total += np.polyval([3, 0.5, 0.01], x.item())
        expected, total = ([*expected, step], total) if total < 0.15 else (expected, 0)

    cache = TeaCache([3, 0.5, 0.01], num_steps=30, threshold=0.15, max_skip_steps=None)
    for step, signal in enumerate(signals):
        cache.run(torch.sin, (X,), step=step, signal=(signal[:2], None, signal[2:]))
    assert cache.skipped_steps() == expected
    assert 10 < len(expected) < 26


def test_teacache_computes_where_its_polynomial_is_negative():
    """The signal moves by half at each step, which is far outside the range of this fit."""
    request(cache := TeaCache.for_model("Wan2.1-T2V-14B", num_steps=30), signal=lambda i: 1.5**i)
    assert {row.reason for row in cache.report()[1:-1]} == {"negative estimate"}


def test_magcache_resamples_its_table_once_and_again_if_it_is_replaced(monkeypatch):
    calls, real = [], _caches.nearest_rows
    monkeypatch.setattr(_caches, "nearest_rows", lambda *x: calls.append(x) or real(*x))
    request(cache := MagCache([1.0] * 5, num_steps=20), range(10), branches=(0, 1))
    cache.ratios = [2.0]
    request(cache, range(10, 20))
    assert (calls, cache.skipped_steps()) == ([(5, 20), (1, 20)], [4, 5, 7, 8])


@pytest.mark.parametrize("bad", [0, math.nan, math.inf])
def test_a_zero_or_nan_signal_computes_the_step(device, backend, bad):
    cache = TeaCache([0.0], num_steps=7, backend=backend)  # Any distance would do.
    request(cache, device=device, signal=lambda step: bad if step == 2 else 1)
    assert cache.skipped_steps() == [1, 4, 5]
    request(cache, range(3), device=device, signal=lambda step: bad)
    assert cache.skipped_steps() == []


def test_a_none_that_moves_is_not_taken_for_the_other_stream():
    cache = TeaCache([1, 0], num_steps=4)
    for step, signal in enumerate([(X, None), (None, X), (None, X)]):
        cache.run(lambda v, a: (v, a), (X, X), step=step, signal=signal)
    assert cache.skipped_steps() == [2]
    with pytest.raises(ValueError, match=r"blocks must have its tensors at .* \[0\], got \[1\]"):
        cache.run(lambda v, a: (None, v), (X, None), step=0, signal=X)
    assert cache.run(lambda v, a: v, (X, None), step=0, signal=X) == (X, None)


def test_a_request_of_another_length_names_num_steps(make):
    cache = make(6)
    request(cache, range(4), branches=(0, 1))
    with pytest.warns(UserWarning, match="ran 4 steps, and its step cache has num_steps=6") as seen:
        request(cache, branches=(0, 1))
    assert len(seen) == 1
    with pytest.raises(ValueError, match="got 6: the step cache has num_steps=6"):
        request(cache, range(7))


@pytest.mark.parametrize("number", [np.array, torch.tensor, lambda x: np.array(x)[()]])
def test_numbers_may_come_from_numpy_or_torch(number):
    def schedules(n):
        limits = {"num_steps": n(8), "threshold": n(0.25), "max_skip_steps": n(2)}
        mag = MagCache([n(1.0), n(1.125)], retention_ratio=n(0.25), **limits)
        tea, first = TeaCache([n(1.0), n(0.0)], **limits), FirstBlockCache(**limits)
        preset = MagCache.for_model("Wan2.2-I2V-A14B", switch_step=n(2), **limits)
        velocity = VelocityCache([n(1.0)], retention_ratio=n(0.25), **limits)
        for step in map(n, range(8)):
            for cache in (mag, tea, preset):
                cache.run(torch.sin, (X,), step=step, branch=n(1), signal=X)
            first.run([torch.sin] * 2, (X,), step=step, branch=n(1))
            if not velocity.should_skip(step):
                velocity.store(X, X)
        return [x.skipped_steps(n(1)) for x in (mag, tea, first, preset)], velocity.skipped_steps()

    assert repr(schedules(number)) == repr(schedules(lambda x: x))
    assert all(schedules(number)[0])


def test_magcache_needs_no_sync():
    cache = MagCache([1.0], num_steps=5)
    request(cache, device="meta")
    assert cache.skipped_steps() == [1, 2]


@pytest.mark.parametrize("kind", [MagCache, VelocityCache])
@pytest.mark.parametrize(
    ("ratios", "options", "error", "message"),
    [
        ([], {}, ValueError, "ratios must not be empty"),
        ([[], []], {}, ValueError, "one entry for each branch"),
        ([1, 0], {}, ValueError, "positive and finite, got 0 at step 1"),
        ([[1, 1], [1, -2]], {}, ValueError, "got -2 at step 1"),
        (torch.tensor([math.nan]), {}, ValueError, "got nan at step 0"),
        ([[1, 1], [1]], {}, ValueError, "2 at step 0 and 1 at step 1"),
        (torch.ones(2, 2, 2), {}, TypeError, "must be a number, got list"),
        ("1.0", {}, TypeError, "ratios must be a list"),
        ([1], {"num_steps": 0}, ValueError, "num_steps must be at least 1"),
        ([1], {"threshold": -0.1}, ValueError, "threshold must be from 0"),
        ([1], {"threshold": math.nan}, ValueError, "threshold must be from 0"),
        ([1], {"max_skip_steps": -1}, ValueError, "max_skip_steps must be at least 0"),
        ([1], {"retention_ratio": 20}, ValueError, "retention_ratio must be a fraction"),
    ],
)
def test_a_bad_table_or_setting_is_refused(kind, ratios, options, error, message):
    with pytest.raises(error, match=message):
        kind(ratios, **{"num_steps": 5, **options})


@pytest.mark.parametrize(
    ("coefficients", "options", "error", "message"),
    [
        ([], {}, ValueError, "coefficients must not be empty"),
        (None, {}, TypeError, "coefficients must be a list"),
        ([1, math.inf], {}, ValueError, "coefficients must be finite"),
        ([1], {"group": [0, 1]}, TypeError, "group must be a ProcessGroup"),
        ([1], {"backend": "cuda"}, ValueError, "backend must be"),
    ],
)
def test_a_bad_teacache_is_refused(coefficients, options, error, message):
    with pytest.raises(error, match=message):
        TeaCache(coefficients, num_steps=5, **options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"step": 20}, ValueError, "step must be from 0 to 19, got 20"),
        ({"step": -1}, ValueError, "step must be from 0 to 19, got -1"),
        ({"branch": -1}, ValueError, "branch must be at least 0"),
        ({"blocks": [torch.sin]}, TypeError, "blocks must be callable"),
        ({"streams": X}, TypeError, r"pass \(x,\)"),
        ({"streams": (None,)}, ValueError, "at least one tensor"),
        ({"streams": (X, X.long())}, TypeError, r"streams\[1\] must be float32"),
        ({"streams": (X, X.to("meta"))}, ValueError, r"streams\[1\] must be on .* got meta"),
    ],
)
def test_a_bad_call_leaves_the_request_as_it_was(make, change, error, message):
    cache, call = make(), {"blocks": torch.sin, "streams": (X,), "signal": X}
    expected = cache.run(**call, step=0)
    with pytest.raises(error, match=message):
        cache.run(**{**call, "step": 1, **change})
    torch.testing.assert_close(cache.run(**call, step=1), expected)
    assert cache.skipped_steps() == [1]


def test_other_bad_calls():
    cache = MagCache(KANDINSKY6_PRO_RATIOS, num_steps=5)
    with pytest.raises(ValueError, match="branch must be from 0 to 1, got 2"):
        cache.run(torch.sin, (X,), step=0, branch=2)
    with pytest.raises(ValueError, match=r"result of blocks .* \[\[2, 4\]\], got \[\[4, 2\]\]"):
        cache.run(torch.t, (X,), step=0)
    with pytest.raises(TypeError, match="signal must be a tensor or a tuple of them, got None"):
        TeaCache([1], num_steps=5).run(torch.sin, (X,), step=0)
    assert_same(cache.run(torch.sin, [X], step=1), [X.sin()])


@pytest.mark.parametrize("cache", [MagCache([1.0]), TeaCache([1.0])])
def test_run_needs_num_steps_for_a_rule_that_counts_them(cache):
    with pytest.raises(ValueError, match="needs num_steps="):
        cache.run(torch.sin, (X,), step=0, signal=X)


def test_two_windows_in_one_branch_are_refused(make):
    with pytest.raises(ValueError, match="called twice at step 1"):
        request(make(), [0, 0, 1, 1])


def test_no_residual_comes_from_a_step_that_was_called_twice(make):
    assert [step for step, _ in request(make(), [0, 1, 1, 2, 3])[1]] == [0, 1, 2]


def test_one_thread_never_gets_the_residual_of_another(make):
    cache = make()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(request, cache, [0]).result()
        assert request(cache, [1, 2], tag=1)[1] == [(1, 0)]


def test_a_setting_that_is_assigned_takes_effect(make):
    cache = make(7, threshold=0)
    cache.threshold, cache.max_skip_steps = 0.2, 1
    request(cache)
    assert (cache.skipped_steps(), cache.threshold) == ([1, 3, 5], 0.2)

    velocity = VelocityCache([2.0], num_steps=3)
    velocity.ratios, velocity.retention_ratio = [1.0], 0.7
    for step in range(3):
        velocity.should_skip(step), velocity.store(X, X)
    assert velocity.skipped_steps() == [2]


@pytest.mark.parametrize(
    ("cache", "name", "value", "error"),
    [
        (FirstBlockCache(), "threshold", -1, ValueError),
        (FirstBlockCache(), "warmup_steps", 0.5, TypeError),
        (FirstBlockCache(), "forecast", "quadratic", ValueError),
        (FirstBlockCache(), "num_steps", 8, AttributeError),
        (MagCache([1.0]), "ratios", [0.0], ValueError),
        (MagCache.for_model("Wan2.2-T2V-A14B"), "switch_step", 3, AttributeError),
        (TeaCache([1.0]), "backend", "cuda", ValueError),
        (Schedule.widening(), "window", 3, AttributeError),
        (VelocityCache([1.0], num_steps=3), "num_steps", 8, AttributeError),
    ],
)
def test_an_assignment_that_cannot_take_effect_raises(cache, name, value, error):
    before = dict(vars(cache))
    with pytest.raises(error, match=name):
        setattr(cache, name, value)
    assert vars(cache) == before
