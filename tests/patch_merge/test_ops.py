"""The public function: its results, its arguments, and its place in PyTorch."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import assert_same, bunny, randn
from tokensieve import patch_merge
from tokensieve.perf.suites.patch_merge import sizes_for
from tokensieve.perf.suites.patch_merge.original import eager_merge
from tokensieve.perf.suites.patch_merge.parity import verify
from tokensieve.reference.fast import patch_merge as fast
from tokensieve.reference.patch_merge import survivors


def merged(values, sizes, count, device, backend):
    rows, sizes = (torch.tensor([x], dtype=torch.float32, device=device) for x in (values, sizes))
    found = patch_merge.merge(rows[..., None], sizes, count, backend=backend)
    return [x.flatten().tolist() for x in found]


def test_the_sizes_decide_the_partner_and_weigh_the_mean(device, backend):
    """Row 0 is nearer to row 1, but joining it costs 4 · 4.5, and joining row 3 costs 9 · 0.9."""
    found = merged([0, 2, 50, -3], [9, 9, 1, 1], 1, device, backend)
    assert found == [pytest.approx([2, 50, -0.3]), [9, 1, 10], [2, 0, 1, 2]]


def test_several_rows_join_one_partner_and_an_odd_length_keeps_its_last(device, backend):
    found = merged([1, 99, 3, 2, 40], [1, 1, 1, 2, 1], 2, device, backend)
    assert found == [[99, 2, 40], [1, 4, 1], [1, 0, 1, 1, 2]]
    assert survivors(torch.tensor([found[2]]), 2).tolist() == [[1, 3, 4]]


def test_ties_go_to_the_lowest_index(device, backend):
    assert merged([0, 1, 0, -1, 0, 1], [1] * 6, 2, device, backend)[2] == [0, 0, 0, 1, 2, 3]


def test_a_row_that_is_not_finite_merges_last_and_spoils_no_other(device, backend):
    rows, _, index = merged([math.nan, math.inf, 5, 7, -math.inf, 0], [1] * 6, 1, device, backend)
    assert (str(rows), index) == ("[nan, inf, 6.0, -inf, 0.0]", [0, 1, 2, 2, 3, 4])


def test_a_row_that_nobody_joins_keeps_its_bits(device, backend):
    rows = bunny(2, 30, 40).to(device)
    sizes = sizes_for(rows)
    found = patch_merge.merge(rows, sizes, 4, backend=backend)
    is_alone = found.sizes.gather(1, found.index) == sizes
    assert is_alone.sum() >= 2 * (30 - 8)
    assert torch.equal(
        found.rows.take_along_dim(found.index[..., None], 1)[is_alone], rows[is_alone]
    )


@pytest.mark.parametrize(("shape", "count"), [((2, 1, 3), 0), ((2, 0, 3), 0), ((0, 6, 3), 2)])
def test_nothing_to_merge(device, backend, shape, count):
    rows = randn(*shape).to(device)
    found = patch_merge.merge(rows, sizes_for(rows), count, backend=backend)
    assert_same(found[:2], (rows[:, count:], sizes_for(rows)[:, count:]))
    assert_same(found.index, torch.arange(shape[1]).expand(shape[:2]))


@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(2, 40), st.integers(1, 20)),
    share=st.floats(0, 1),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    step=st.sampled_from([1e-3, 2]),
    at_once=st.sampled_from([1, 50, 2**20]),
)
def test_the_cpu_path_follows_the_rule_in_any_chunks(shape, share, dtype, step, at_once):
    rows = ((randn(*shape) / step).round() * step).to(dtype)  # A large step gives many ties.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fast, "VALUES_AT_ONCE", at_once)
        verify(rows, sizes_for(rows), round(share * (shape[1] // 2)), backend="auto")


def test_the_original_gives_the_references_result():
    rows = bunny(3, 64, 100)
    expected = patch_merge.merge(rows, sizes_for(rows), 20, backend="reference")
    torch.testing.assert_close(eager_merge(rows, sizes_for(rows), 20), tuple(expected))


def huge(items, n):
    return {"rows": torch.ones(1).expand(items, n, 1), "sizes": torch.ones(1).expand(items, n)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rows": torch.ones(5, 3)}, ValueError, r"rows must have shape \[B, N, D\]"),
        ({"rows": torch.ones(2, 5, 0)}, ValueError, "rows must have 1 to 65,536 channels"),
        ({"rows": torch.ones(2, 5, 3).double()}, TypeError, "float64 on the reference backend"),
        ({"sizes": torch.ones(2, 5).long()}, TypeError, "sizes must be float32, got torch.int64"),
        ({"sizes": torch.ones(2, 4)}, ValueError, r"sizes must have shape \[2, 5\], got \[2, 4\]"),
        ({"sizes": torch.ones(2, 5, device="meta")}, ValueError, "sizes must be on the other"),
        ({"count": 3}, ValueError, "count must be from 0 to 2, got 3"),
        ({"count": 0.5}, TypeError, "count must be an integer"),
        (huge(1, 2**17 + 1), ValueError, "rows in an item must be from 0 to 131,072"),
        (huge(2**20, 33), ValueError, "rows in all must be from 0 to 33,554,432"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(monkeypatch, changes, error, message):
    monkeypatch.delattr("tokensieve.kernels._device.enter")
    good = {"rows": torch.ones(2, 5, 3), "sizes": torch.ones(2, 5), "count": 1}
    with pytest.raises(error, match=message):
        patch_merge.merge(**good | changes, backend="triton")
