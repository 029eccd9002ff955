"""Patch merging's kernels, run: no config or layout changes the result."""

import pytest
import torch

from tests.helpers import assert_same, bunny, randn
from tokensieve import patch_merge
from tokensieve.kernels.patch_merge._groups import means_config, picks_config
from tokensieve.kernels.patch_merge._partners import search_config
from tokensieve.perf.suites.patch_merge import sizes_for
from tokensieve.perf.suites.patch_merge.parity import judge


@pytest.mark.parametrize("flavour", ["real", "ties"])
def test_small_blocks_give_the_same_bits(device, flavour):
    rows = bunny(2, 64, 24)[:, 3:] if flavour == "real" else randn(2, 61, 2).round()
    rows = rows.to(device)
    arguments = rows, sizes_for(rows), 21
    expected = patch_merge.merge(*arguments, backend="triton")
    judge(*arguments, expected)
    with (
        search_config.override(BLOCK_N=16),
        picks_config.override(BLOCK=8),
        means_config.override(BLOCK_N=8, BLOCK_D=16, BLOCK_SCAN=16),
    ):
        assert_same(patch_merge.merge(*arguments, backend="triton"), expected)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_two_billion(device, axis):
    """The storage is 4 GB, and a CPU only ever touches a few pages of it."""
    strides = [9, 3, 1]
    strides[axis] = 2**30 + 16
    rows = torch.empty_strided((3, 3, 3), strides, dtype=torch.float16, device=device)
    rows.copy_(randn(3, 3, 3))
    sizes = sizes_for(rows).T
    judge(rows.contiguous(), sizes, 1, patch_merge.merge(rows, sizes, 1, backend="triton"))


@pytest.mark.parametrize("size", [0, -1, torch.nan, torch.inf])
def test_sizes_that_make_no_sense_still_give_an_index_in_range(device, size):
    rows = randn(1, 9, 4).to(device)
    sizes = sizes_for(rows).index_fill(1, torch.arange(6, device=device), size)
    index = patch_merge.merge(rows, sizes, 4, backend="triton").index
    assert index.unique().tolist() == [0, 1, 2, 3, 4]
