"""The linear forecast in every cache, and `Schedule`."""

import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import assert_same, randn
from tests.step_cache.toy import assert_own_residuals, request
from tokensieve.step_cache import FirstBlockCache, MagCache, Schedule, TeaCache

X = torch.zeros(2, 4)
LIMITS = {"num_steps": 8, "threshold": 9, "max_skip_steps": 2}


def run(cache, blocks, streams, **where):
    if isinstance(cache, FirstBlockCache):
        return cache.run([lambda *xs: tuple(x + 1 for x in xs), blocks], streams, **where)
    return cache.run(
        blocks, tuple(x + 1 for x in streams), signal=torch.ones_like(streams[0]), **where
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: MagCache([1.0], retention_ratio=0.25, **LIMITS, **options),
        lambda **options: TeaCache([1, 0], **LIMITS, **options),
        lambda **options: FirstBlockCache(warmup_steps=2, **LIMITS, **options),
        lambda **options: Schedule([1, 4], **options),
    ],
    ids=["MagCache", "TeaCache", "FirstBlockCache", "Schedule"],
)
def test_a_linear_residual_is_forecast_exactly(make, device, backend):
    cache = make(backend=backend)
    start, slope, x = (randn(3, 2, 5) * 2).round().to(device)
    for step in range(8):
        for branch, sign in enumerate([1, -1]):
            residual = sign * (start + step * slope)

            def blocks(video, audio, residual=residual):
                return video + residual, audio - residual.T.bfloat16()

            streams = x + step, x.T.bfloat16()
            outputs = run(cache, blocks, streams, step=step, branch=branch)
            if step > 2:  # Every one of these caches has two residuals by now.
                assert_same(outputs, blocks(*(each + 1 for each in streams)))
    assert len([step for step in cache.skipped_steps(1) if step > 2]) >= 2


@settings(max_examples=30)
@given(steps=st.sets(st.integers(3, 14)), second=st.integers(1, 2))
def test_under_heun_a_residual_that_is_linear_in_the_noise_level_is_exact(steps, second):
    cache = Schedule({second, *steps})
    with cache.request(15, heun=True):
        for step in range(15):
            right = X.double() + 3 + (step + 1) // 2
            (result,) = cache.run(right.add, (X.double(),))
            if step >= second:
                torch.testing.assert_close(result, right)


@settings(max_examples=30)
@given(steps=st.sets(st.integers(0, 30)), forecast=st.sampled_from([None, "linear"]))
def test_a_schedule_follows_the_formula(steps, forecast):
    cache, residuals, computed = Schedule(steps, forecast=forecast), randn(25, 2, 4).double(), []
    for step, residual in enumerate(residuals):
        (result,) = cache.run(residual.add, (X.double(),), step=step)
        computed += [step] if step in {0, *steps} else []
        s1, s2 = ([None, *computed])[-2:]
        right = residuals[s2]
        if forecast and s1 is not None:
            right = right + (right - residuals[s1]) * (step - s2) / (s2 - s1)
        torch.testing.assert_close(result, right)
    assert cache.skipped_steps() == sorted(set(range(25)) - set(computed))


@pytest.mark.parametrize("change", ["request", "shape", "conditioning"])
def test_a_forecast_never_reaches_across_a_change(change):
    cache = Schedule([1], forecast="linear")
    for step in range(2):
        cache.run((X + 100 * step).add, (X,), step=step)
    x = X[:1] if change == "shape" else X
    prompt = "second" if change == "conditioning" else None
    for step in (5, 6) if change == "request" else (2, 3):
        (result,) = cache.run(lambda x: x + 7, (x,), step=step, conditioning=prompt)
        assert_same([result], [x + 7])
    assert cache.skipped_steps() == [step]


@pytest.mark.parametrize(("forecast", "held"), [(None, 1), ("linear", 2)])
def test_a_forecast_holds_one_more_residual(forecast, held):
    cache, residuals = Schedule(range(5), forecast=forecast), []
    for step in range(5):
        cache.run(torch.cos, (X,), step=step)
        residuals.append(weakref.ref(cache._latest.branches[0].residuals[0]))
    gc.collect()
    assert sum(residual() is not None for residual in residuals) == held


def computed_by(cache, steps):
    return [step for step, _ in request(cache, range(steps), device="meta")[1]]


def test_the_widening_schedule_is_spectrums_and_needs_no_sync():
    assert computed_by(Schedule.widening(), 50) == [*range(5), 6, 8, 11, 15, 20, 25, 31, 38, 46]
    assert computed_by(Schedule.widening(0, 3, 0), 8) == [0, 3, 6]
    assert computed_by(Schedule.widening(2, 1, 1), 12) == [0, 1, 2, 4, 7, 11]
    assert computed_by(Schedule.widening(num_steps=11), 11) == [*range(5), 6, 8, 10]


def test_a_schedule_takes_any_integers_and_computes_where_it_has_no_residual():
    for steps in (torch.tensor([6, 3]), torch.tensor([3, 6, 6]).numpy(), iter([3, 6, 99])):
        outputs, computed = request(
            Schedule(steps, forecast=None), [0, 1, 2, 3, 5, 6, 7], branches=(0, 1)
        )
        assert_own_residuals(outputs, computed)
        assert computed == [(step, branch) for step in (0, 3, 5, 6) for branch in (0, 1)]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Schedule(14), TypeError, "steps must be the numbers of the steps to compute"),
        (lambda: Schedule("012"), TypeError, "steps must be the numbers"),
        (lambda: Schedule([-1]), ValueError, "each of steps must be at least 0"),
        (lambda: Schedule([True, False]), TypeError, "each of steps must be an integer"),
        (lambda: Schedule([0], forecast=True), ValueError, "None or 'linear', got True"),
        (lambda: Schedule.widening(-1), ValueError, "warmup_steps must be at least 0"),
        (lambda: Schedule.widening(window=0.5), ValueError, "window must be from 1"),
        (lambda: Schedule.widening(growth=-1), ValueError, "growth must be from 0"),
        (lambda: Schedule.widening(backend="cuda"), ValueError, "backend must be"),
    ],
)
def test_a_bad_schedule_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
