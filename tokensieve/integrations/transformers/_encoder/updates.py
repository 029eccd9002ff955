"""Bring a remembered tile's attention up to date on a CPU, by attending only to what changed.

A patch that did not change keeps its query. So the old keys of the changed patches are taken out of
its softmax, and the new ones are put in. That gives only an estimate, which serves to show that the
patch may stay reused. Every other patch then attends to all the keys.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from tokensieve.integrations.transformers._encoder.memory import BlockMemory, Softmax
from tokensieve.patch_attention import Attention
from tokensieve.reference.patch_reuse import has_moved

MOST_CHANGED = 1 / 4  # Beyond this share of a tile's patches, attending to all the keys is faster.
_LEAST_ERROR_LIMIT = 1e-3


def updated(
    attend: Callable[..., Attention],
    memory: BlockMemory,
    changed: Tensor,
    new: Mapping[str, Tensor],
    tolerance: float,
) -> tuple[Softmax, Tensor]:
    """Write the `new` queries, keys and values of the places `changed`, and return the attention.

    It also returns the places whose attention is exact. No other can join the computed ones.
    `attend` is `patch_attention.attend` with its options.
    """

    def between(queries: Tensor, keys: Tensor) -> Attention:
        bounds = (torch.tensor([0, len(x)]) for x in (queries, keys))
        return attend(*(memory.rows[name] for name in new), queries, keys, *bounds)

    assert memory.softmax is not None
    last, places = memory.softmax, torch.arange(len(memory.softmax.output))
    gone = between(places, changed)
    for name, rows in new.items():
        memory.write(name, changed, rows)
    came = between(places, changed)
    less, more = ((x.log_sum_exp - last.log_sum_exp).exp_() for x in (gone, came))
    total = (1 - less + more).clamp_(min=0)
    output = last.output / total[..., None]
    output.addcmul_(gone.output, (less / total)[..., None], value=-1)
    output.addcmul_(came.output, (more / total)[..., None])

    # The subtraction can cancel, and the errors of many pictures add up.
    rounding, wide_rounding = (torch.finfo(x.dtype).eps for x in (gone.output, output))
    error = (last.error + rounding * (less + more) + wide_rounding) / total
    limit = max(_LEAST_ERROR_LIMIT, 4 * rounding)
    held = memory.rows["held"].flatten(1).to(output.dtype)
    may_join = has_moved(output.flatten(1), held, max(tolerance - 2 * limit, 0))
    again = (may_join | ~(error <= limit).all(1)).index_fill_(0, changed, True).nonzero()[:, 0]
    found = Softmax(output, last.log_sum_exp + total.log(), error)
    exact = Softmax.exact(*between(again, places))
    for name, values in vars(exact).items():
        getattr(found, name).index_copy_(0, again, values)
    return found, again
