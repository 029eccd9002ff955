"""One step of patch merging in five launches, with no host sync.

| Stage | Launches | Writes |
|---|---|---|
| `_partners` | the norms; the search; the costs | each even row's partner, and what joining costs |
| `_groups` | the picks; the means | each old row's new row, and the new rows with their sizes |

`merge` matches that of `tokensieve.reference.patch_merge`. It assumes valid input, with at least
one item and one row to merge.
"""

from torch import Tensor

from tokensieve.kernels import _device
from tokensieve.kernels.patch_merge._groups import average, pick
from tokensieve.kernels.patch_merge._partners import find_partners


def merge(rows: Tensor, sizes: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `[B, N − count, D]` rows, their sizes, and the `[B, N]` index."""
    with _device.enter(rows.device) as gpu:
        partners, costs = find_partners(gpu, rows, sizes)
        index = pick(gpu, partners, costs, rows.shape[1], count)
        return *average(gpu, rows, sizes, partners, index, count), index
