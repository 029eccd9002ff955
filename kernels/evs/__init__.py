"""EVS in two launches and one read of the input, with no host sync.

The first gives each token a key, and the second keeps the smallest keys. A long video takes four
more launches for that.

`select` matches that of `tokensieve.reference.evs`, and assumes valid, non-empty input.
"""

import torch
from torch import Tensor

from tokensieve.autotune import Config, Gpu, tunable
from tokensieve.kernels import _device, _kept
from tokensieve.kernels.evs._changes import KEY_BITS, change_keys


@tunable("evs.kept", "programs", "BLOCK num_warps")
def kept_config(gpu: Gpu, dtype: torch.dtype, total: int) -> Config:
    return _kept.default_config(gpu)


def select(tokens: Tensor, keep: int) -> tuple[Tensor, Tensor, Tensor]:
    """`[T, P, D]` -> mask `[T, P]`, indices `[keep]`, frame counts `[T]`."""
    with _device.enter(tokens.device) as gpu:
        totals = _kept.new_totals(tokens, tokens.shape[0] * tokens.shape[1])
        keys = change_keys(gpu, tokens, totals)
        return _kept.keep_smallest(gpu, kept_config, keys, keep, KEY_BITS, totals)
