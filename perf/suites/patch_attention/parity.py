"""The rule by which a result of the attention within groups is judged."""

import torch
from torch import Tensor

from tokensieve.patch_attention import Attention
from tokensieve.perf.harness.parity import require_close, require_equal
from tokensieve.reference import patch_attention as reference

# For 16-bit rows, PyTorch's CPU kernel approximates the exponentials. Its log-sum-exp is given the
# four ulps of this magnitude, which change a weight by an eighth of one ulp of float16.
_ROUGH_MAGNITUDE = 256


def require_attention(
    rows: tuple[Tensor, ...],
    tables: tuple[Tensor, ...],
    bias: Tensor | None,
    scale: float,
    found: Attention,
    on_cpu_path: bool = False,
) -> float:
    """Require the oracle's output and log-sum-exp, and return the output's worst error.

    `rows` has the queries, keys and values, and `tables` the two tables and their bounds. A query
    with no key must have −inf in the same places, and a NaN may only be where the oracle has one.
    """
    query, key, value = rows
    query_rows, key_rows, query_bounds, key_bounds = tables
    arguments = query_rows, key_rows, query_bounds, key_bounds, bias, scale
    plain = reference.attend(query, key, value, *arguments)
    oracle = reference.attend(query.double(), key.double(), value.double(), *arguments)
    errors = []
    for name, ours, expected, exact in zip(Attention._fields, found, plain, oracle, strict=True):
        require_equal(f"the finite entries of {name}", ours.isfinite(), exact.isfinite())
        require_equal(f"the empty entries of {name}", ours == -torch.inf, exact == -torch.inf)
        ours, expected, exact = (x.nan_to_num(0, 0, 0) for x in (ours, expected, exact))
        is_rough = on_cpu_path and query.dtype.itemsize == 2 and name == "log_sum_exp"
        errors.append(require_close(name, ours, expected, exact, _ROUGH_MAGNITUDE * is_rough))
    return errors[0]
