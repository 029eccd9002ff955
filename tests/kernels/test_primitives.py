import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from tokensieve.kernels._primitives import cdiv, select_smallest

KEYS = st.sampled_from([0, 1, 2, 2**30, 2**31 - 2]) | st.integers(0, 2**31 - 2)


@triton.jit(do_not_specialize=["n", "k", "part"])
def select_in_parts(keys_ptr, mask_ptr, indices_ptr, n, k, part, BITS: tl.constexpr):
    first = tl.program_id(0) * part
    select_smallest(
        keys_ptr, mask_ptr, indices_ptr, n, k, first, tl.minimum(first + part, n), BITS, 16
    )


@settings(max_examples=40)
@given(
    st.lists(KEYS, min_size=1, max_size=50),
    st.floats(0, 1),
    st.integers(1, 3),
    st.sampled_from([31, 32]),
)
def test_select_smallest_equals_a_stable_sort(device, values, share, programs, bits):
    if bits == 32:
        values = [~value if i % 2 else value for i, value in enumerate(values)] + [-(2**31)]
    keys = torch.tensor(values, dtype=torch.int32, device=device)
    n, k = len(values), round(share * len(values))
    mask, indices = torch.ones_like(keys, dtype=torch.bool), keys.new_full((k,), -1).long()
    part = cdiv(n, programs)
    select_in_parts[(cdiv(n, part),)](keys, mask, indices, n, k, part, bits)

    expected = keys.argsort(stable=True)[:k].sort().values
    assert torch.equal(indices, expected)
    assert torch.equal(mask.nonzero()[:, 0], expected)
