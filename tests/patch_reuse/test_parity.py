"""The parity rule can fail, and the suite's other parts agree with the op."""

import math

import pytest
import torch

from tokensieve import patch_reuse
from tokensieve.perf.harness.parity import ParityError
from tokensieve.perf.suites.patch_reuse import SUITE, synthetic
from tokensieve.perf.suites.patch_reuse.parity import require_reuse
from tokensieve.reference.patch_reuse import select, with_sources


def judge(values, computed, threshold=1):
    """Judge the decisions on a video of one patch of one value."""
    reuse = with_sources(torch.tensor(computed).bool()[:, None])
    return require_reuse(torch.tensor(values)[:, None, None], threshold, None, reuse)


@pytest.mark.parametrize(
    ("values", "right", "wrong", "message"),
    [
        ([0.0, 0], [1, 0], [0, 0], "frame 0 is not computed"),
        ([0, 0.9999], [1, 0], [1, 1], "frame 1 computes a patch within"),
        ([0, 1.0001], [1, 1], [1, 0], "frame 1 reuses a patch beyond"),
        ([0, 0.6, 1.2], [1, 0, 1], [1, 0, 0], "frame 2 reuses a patch beyond"),
        ([0, math.nan], [1, 1], [1, 0], "frame 1 reuses a patch beyond"),
        ([0.0, 0], [1, 0], [1], "expected torch.bool"),
    ],
)
def test_wrong_decisions_fail(values, right, wrong, message):
    assert judge(values, right) == 0
    with pytest.raises(ParityError, match=message):
        judge(values, wrong)


def test_a_near_tie_may_go_either_way_and_binds_the_later_frames():
    values = [0, 1 + 2**-23, 1.5]
    assert (judge(values, [1, 1, 0]), judge(values, [1, 0, 1])) == (0, 1)
    with pytest.raises(ParityError, match="frame 2 reuses"):
        judge(values, [1, 0, 0])


def test_a_threshold_of_zero_has_no_near_ties():
    with pytest.raises(ParityError, match="frame 1 reuses"):
        judge([0, 1e-30], [1, 0], threshold=0)


def test_a_source_that_is_only_the_frame_before_fails():
    still = torch.zeros(3, 1, 1)
    reuse = SUITE.op(still, 1, None)._replace(source=torch.tensor([[0], [0], [1]]))
    with pytest.raises(ParityError, match="source: 1 of 3"):
        require_reuse(still, 1, None, reuse)


@pytest.mark.parametrize("width", ["1,176", "12,288"])
@pytest.mark.parametrize(
    "fault",
    [
        lambda patches, threshold: (torch.nn.functional.pad(patches[..., :-1], (0, 1)), threshold),
        lambda patches, threshold: (patches, threshold * 1.001),
        lambda patches, threshold: (patches, threshold * 0.999),
    ],
    ids=["misses the last value", "a limit too high", "a limit too low"],
)
def test_the_cases_catch_a_slightly_wrong_sum(monkeypatch, fault, width):
    monkeypatch.setattr(patch_reuse, "select", lambda *given, **_: select(*fault(*given)))
    with pytest.raises(ParityError, match="the threshold"):
        [x.run(torch.device("cpu"), "triton") for x in SUITE.cases if width in x.name]


@pytest.mark.parametrize("case", [x for x in SUITE.cases if not x.needs_gpu], ids=lambda x: x.name)
def test_each_case_of_several_frames_has_both_decisions(case):
    computed, _, total, *_ = case.run(torch.device("cpu"), "reference").replace(",", "").split()
    assert 0 < int(computed) < int(total) or total == "0"


@pytest.mark.parametrize(("shape", "patch_size"), [((6, 9, 8), None), ((6, 3, 13, 9), 4)])
def test_all_contenders_take_what_a_user_gives(shape, patch_size):
    (workload,) = SUITE.given(synthetic(shape), threshold=0.05, patch_size=patch_size)
    arguments = workload.make(torch.device("cpu"))
    mask = SUITE.op(*arguments).mask
    assert SUITE.verify(*arguments, backend="auto").startswith(f"{mask[1:].sum()} of ")
    assert torch.equal(SUITE.reference(*arguments).mask, mask)
    assert torch.equal(SUITE.original()[1](*arguments), mask)
