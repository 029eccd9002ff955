"""`cache.request`, and what makes a residual unusable: a batch's worst sample, and conditioning."""

import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import assert_same, randn
from tokensieve.step_cache import Calibrator, FirstBlockCache, MagCache, Schedule, TeaCache
from tokensieve.step_cache._conditioning import Conditioning

X = torch.ones(2, 4)


def test_a_request_counts_the_steps_of_branches_that_come_and_go():
    cache = MagCache([1.0], retention_ratio=0)
    with cache.request(7):
        for step in range(7):
            for branch in range(1 + (2 <= step <= 4)):
                cache.run(torch.sin, (X,), branch=branch)
    assert (cache.skipped_steps(0), cache.skipped_steps(1)) == ([1, 2, 4, 5], [3, 4])


def test_a_cancelled_request_frees_its_tensors_and_reaches_no_other():
    cache = Schedule([])
    with pytest.raises(ZeroDivisionError), cache.request(9):  # noqa: PT012
        cache.run(torch.sin, (X,))
        residual = weakref.ref(cache._latest.branches[0].residuals[0])
        raise ZeroDivisionError
    assert residual() is None
    with cache.request(2):
        assert_same(cache.run(torch.cos, (X,), step=1), [X.cos()])


def test_a_request_that_starts_late_reads_the_last_rows_of_the_table():
    cache = MagCache([1.0] * 7 + [2.0, 1.0, 1.0], retention_ratio=0, max_skip_steps=None)
    with cache.request(5, first_step=5):
        for _ in range(5):
            cache.run(torch.sin, (X,))
    assert cache.skipped_steps() == [1, 3]


def test_a_wrong_request_is_named():
    cache = Schedule([])
    with pytest.raises(ValueError, match=r"not told the step: .* cache\.request"):
        cache.run(torch.sin, (X,))
    for wrong in ({"num_steps": 0}, {"first_step": -1}, {"calls_per_step": 0}, {"heun": 1}):
        with (
            pytest.raises((TypeError, ValueError), match=f"{next(iter(wrong))} must be"),
            cache.request(**{"num_steps": 2} | wrong),
        ):
            pass
    with cache.request(1):
        with pytest.raises(RuntimeError, match="one is open"), cache.request(1):
            pass
        cache.run(torch.sin, (X,))
        with pytest.raises(ValueError, match="all 1 steps"):
            cache.run(torch.sin, (X,))
        with pytest.raises(ValueError, match="called twice at step 0"):
            cache.run(torch.sin, (X,), step=0)
    with pytest.warns(UserWarning, match="ran 2 steps"), cache.request(3):
        cache.run(torch.sin, (X,)), cache.run(torch.sin, (X,))


def test_a_branch_that_joins_late_gets_nothing_of_a_cancelled_request():
    cache = Schedule([])
    for step, branch in [(0, 0), (0, 1), (1, 0), (1, 1), (0, 0), (1, 0), (2, 0), (2, 1)]:
        cache.run(torch.sin, (X,), step=step, branch=branch)
    assert cache.skipped_steps(1) == []


@settings(max_examples=20)
@given(
    growths=st.lists(st.sampled_from([1.0, 1.02, 1.15]), min_size=2, max_size=4),
    is_tea=st.booleans(),
)
def test_a_batch_decides_as_its_worst_sample_does(growths, is_tea):
    start = randn(len(growths), 6, 8)

    def report(rows):
        settings = {"threshold": 0.05, "max_skip_steps": None}
        cache = TeaCache([1, 0], **settings) if is_tea else FirstBlockCache(**settings)
        with cache.request(8):
            for step in range(8):
                x = (start * torch.tensor(growths)[:, None, None] ** step)[rows]
                if is_tea:
                    cache.run(torch.sin, (x,), signal=(x, x[:, :2]))
                else:
                    cache.run([lambda x: 2 * x, torch.sin], (x,))
        return cache.skipped_steps(), [error for row in cache.report() for error in row.errors]

    worst = int(np.argmax(growths))
    skipped, errors = report(slice(worst, worst + 1))
    assert report(slice(None)) == (skipped, pytest.approx(errors, nan_ok=True))


def test_a_calibration_on_a_batch_is_that_on_its_samples():
    inputs, results = 2 + (0.1 * randn(6, 3, 5, 4)).cumsum(0), []
    for batches in ([inputs], inputs.split(1, 1)):
        calibrator = Calibrator(num_steps=6)
        for batch in batches:
            for step, x in enumerate(batch):
                calibrator.run(torch.square, (x,), step=step, signal=x)
        result = calibrator.result(degree=1)
        results.append([*sum(result.ratios, ()), *result.coefficients])
    assert results[0] == pytest.approx(results[1])


CHANGES = {
    "nothing": lambda given: None,
    "an equal tensor": lambda given: given.update(text=given["text"].clone()),
    "a view": lambda given: given.update(text=given["text"][:]),
    "another tensor": lambda given: given.update(text=given["text"] + 1),
    "a shorter tensor": lambda given: given.update(text=given["text"][:1]),
    "a write": lambda given: given["text"].add_(1),
    "a write and a copy": lambda given: given.update(text=given["text"].add_(1).clone()),
    "a number in a dict": lambda given: given["lora"].update(scale=given["lora"]["scale"] + 1),
    "a longer list": lambda given: given["layers"].append(1),
    "an array": lambda given: given["array"].__iadd__(1),
    "another object": lambda given: given.update(other=object()),
}


@settings(max_examples=40)
@given(changes=st.lists(st.sampled_from(list(CHANGES)), max_size=5), inference=st.booleans())
def test_a_step_is_computed_exactly_if_its_conditioning_has_changed(changes, inference):
    cache = Schedule([])
    with torch.inference_mode(inference):
        given = {"text": randn(9, 2), "lora": {"scale": 0.5}, "layers": [], "array": np.zeros(2)}
        for step, change in enumerate(["nothing", *changes]):
            rows = len(given["text"])
            CHANGES[change](given)
            cache.run(torch.sin, (X,), step=step, conditioning=given)
            is_same = change in list(CHANGES)[:3] or (change, rows) == ("a shorter tensor", 1)
            if step:
                assert cache.report()[-1].reason == (None if is_same else "new conditioning")


@pytest.mark.parametrize("inference", [False, True])
def test_the_same_tensors_cost_no_sync(inference):
    """A sync raises on meta tensors."""
    with torch.inference_mode(inference):
        text, hint = torch.empty(2, 3, device="meta"), torch.empty(3, device="meta")
        first, second = (Conditioning({"text": text[None], "hint": hint}, ["hint"]) for _ in "12")
        assert second.change_from(first) is None
