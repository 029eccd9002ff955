"""The diffusion steps' settings: one number for a batch, or a tensor with one for each row.

The public ops check a number. They cannot read a tensor without a host sync, so its entries are
clamped here, and in the same way in the kernels. Each function shapes its result to broadcast
against `like`, whose first dimension is the batch, in the dtype that `like` is computed in.
"""

from torch import Tensor

from tokensieve.reference._dtypes import wide

Setting = float | Tensor

MAX_FLOAT = 1e30  # It and its inverse are well within float32.


def is_used(setting: Setting) -> bool:
    """Return whether the setting may be other than 0 in some row."""
    return isinstance(setting, Tensor) or setting != 0


def per_row(setting: Setting, like: Tensor) -> Setting:
    if not isinstance(setting, Tensor):
        return setting
    return setting.to(wide(like)).view(-1, *[1] * (like.ndim - 1))


def factors(setting: Setting, like: Tensor) -> Setting:
    """Clamp a tensor's entries to ±`MAX_FLOAT`. NaN becomes 0."""
    values = per_row(setting, like)
    return (
        values.nan_to_num().clamp(-MAX_FLOAT, MAX_FLOAT) if isinstance(values, Tensor) else values
    )


def temperatures(setting: Setting, like: Tensor) -> Tensor:
    """Clamp a tensor's positive entries to [1 / `MAX_FLOAT`, `MAX_FLOAT`]. The others become 0.

    A number becomes a tensor too, because on a GPU PyTorch rounds a division by a number otherwise.
    """
    values = per_row(setting, like)
    if isinstance(values, Tensor):
        return values.clamp(1 / MAX_FLOAT, MAX_FLOAT).where(values > 0, 0)
    return like.new_full((), values, dtype=wide(like))


def unless_unguided(u: Tensor, c: Tensor, guidance: Setting) -> Tensor:
    """Replace u by c in the rows that have no guidance, where u may hold anything."""
    return u.where(guidance != 0, c) if isinstance(guidance, Tensor) else u
