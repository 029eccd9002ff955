"""The public function: its results, its arguments, and its place in PyTorch."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tokensieve.perf.suites.patch_attention import ragged

SIZES = [(3, 5), (0, 2), (4, 0), (2, 20)]
GOOD = ragged(SIZES, 8)


def test_it_is_pytorchs_attention_under_a_block_mask(device, backend):
    x = ragged([(3, 5), (0, 2), (2, 20)], 8, device=device)
    x.bias, x.scale = torch.linspace(-1, 1, 27, device=device), 0.3
    queries, keys = (torch.repeat_interleave(b.diff()) for b in (x.query_bounds, x.key_bounds))
    mask = x.bias.where(queries[:, None] == keys, -math.inf)
    rows = x.query[x.query_rows], x.key[x.key_rows], x.value[x.key_rows]
    q, k, v = (each.transpose(0, 1) for each in rows)
    output = scaled_dot_product_attention(q, k, v, mask, scale=0.3).transpose(0, 1)
    log_sum_exp = (0.3 * q @ k.mT + mask).logsumexp(2).T
    torch.testing.assert_close(tuple(x.attend(backend)), (output, log_sum_exp))


def test_a_query_with_no_keys_gets_zeros(device, backend):
    output, log_sum_exp = ragged(SIZES, 8, device=device).attend(backend)
    assert (output[3:7] == 0).all()
    assert (log_sum_exp == -math.inf).all(1).tolist() == [False] * 3 + [True] * 4 + [False] * 2


def test_empty_tables(device, backend):
    assert [x.shape for x in ragged([(0, 3)], 8).attend(backend)] == [(0, 2, 8), (0, 2)]
    x = ragged([(2, 0)], 8, device=device)
    assert not replace(x, key=x.key[:0], value=x.value[:0]).attend(backend).output.any()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": GOOD.query[0]}, ValueError, r"query must have shape \[N, H, D\]"),
        ({"query": GOOD.query.double()}, TypeError, "float64 on the reference backend"),
        ({"query": torch.zeros(3, 2, 129)}, ValueError, "1 to 128 channels, got 2 of 129"),
        ({"query": GOOD.query[:0]}, ValueError, "query must have a row for query_rows to name"),
        ({"key": GOOD.key.half()}, TypeError, "key must be torch.float32, as query is"),
        ({"key": GOOD.key.to("meta")}, ValueError, "key must be on the other tensors' device"),
        ({"value": GOOD.value[1:]}, ValueError, r"value must have shape \[150, 2, 8\]"),
        ({"key_rows": GOOD.key_rows.float()}, TypeError, "key_rows must be int64 or int32"),
        ({"key_rows": GOOD.key_rows[:1].expand(2**30 + 1)}, ValueError, "key_rows may have a"),
        ({"query_bounds": GOOD.query_bounds[:1]}, ValueError, "at least 2 entries, got 1"),
        ({"key_bounds": GOOD.key_bounds[1:]}, ValueError, "the 5 entries that query_bounds has"),
        ({"bias": torch.zeros(3)}, ValueError, "bias must have the 27 entries that key_rows has"),
        ({"scale": 0}, ValueError, "scale must be from 1e-30"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(monkeypatch, changes, error, message):
    monkeypatch.delattr("tokensieve.kernels._device.enter")
    with pytest.raises(error, match=message):
        replace(GOOD, **changes).attend("triton")
