"""The parity rule fails on each kind of wrong result."""

import pytest
import torch

from tokensieve.perf.harness.parity import ParityError
from tokensieve.perf.suites.patch_merge.parity import judge
from tokensieve.reference.patch_merge import averaged, merge

ROWS, SIZES = torch.tensor([0.0, 1, 10, 12, 20, 24]).view(1, 6, 1), torch.ones(1, 6)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ([1, 0, 1, 1, 2, 3], "row 0 joined 3, which is not its cheapest"),
        ([0, 0, 1, 2, 3, 3], "took a cost of 8 and left 2"),
        ([1, 1, 0, 0, 2, 3], "does not number the rows in order"),
        ([0, 0, 1, 1, 3, 3], "does not number the rows in order"),
        ([0, 0, 1, 2, 1, 3], "does not number the rows in order"),
    ],
)
def test_wrong_joins(index, message):
    with pytest.raises(ParityError, match=message):
        judge(ROWS, SIZES, 2, averaged(ROWS, SIZES, torch.tensor([index]), 2))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [("rows", 1e-3, "rows: "), ("rows", torch.nan, "finite values: "), ("sizes", 1, "sizes: ")],
)
def test_wrong_means_and_sizes(name, change, message):
    found = merge(ROWS, SIZES, 2)
    judge(ROWS, SIZES, 2, found)
    getattr(found, name)[0, 1] += change
    with pytest.raises(ParityError, match=message):
        judge(ROWS, SIZES, 2, found)
