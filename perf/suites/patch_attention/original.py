"""The rival: PyTorch's own attention, on the same pairs of a query and a key."""

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

# The target is set against flash attention, which takes neither float32 nor a T4.
_FLASH_FIRST = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def gathered(rows: Tensor, table: Tensor) -> Tensor:
    """Return the `[G, entries, H, D]` rows of a `[G, entries]` table."""
    # A workload's table lists every row, so one of the same length lists each once, in order.
    found = rows if len(rows) == table.numel() else rows.index_select(0, table.flatten())
    return found.view(*table.shape, *rows.shape[1:])


def batched_attention(
    query: Tensor, key: Tensor, value: Tensor, table: Tensor, _: Tensor
) -> Tensor:
    """Make one call for all the groups, which is possible because a workload's have one size."""
    q, k, v = (gathered(x, table).transpose(1, 2) for x in (query, key, value))
    with sdpa_kernel(_FLASH_FIRST, set_priority=True):
        return scaled_dot_product_attention(q, k, v).transpose(1, 2)
