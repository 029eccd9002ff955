"""This package puts step caches on diffusers' pipelines, and has a fused scheduler for text.

`_models` describes a transformer, `_calls` runs each of its calls through a cache, and `_sweep`
compares caches. `_text_scheduler` stands apart from those.
"""

from typing import Any

from torch import nn

from tokensieve.step_cache import Calibrator, FirstBlockCache, MagCache, Schedule, TeaCache
from tokensieve.step_cache._presets import FEWEST_STEPS

try:
    from tokensieve.integrations.diffusers._calls import attachment
    from tokensieve.integrations.diffusers._calls.pipelines import transformers_of
    from tokensieve.integrations.diffusers._models import fit
    from tokensieve.integrations.diffusers._models.families import Family, family_of
    from tokensieve.integrations.diffusers._sweep.run import sweep
    from tokensieve.integrations.diffusers._text_scheduler import FusedBlockRefinementScheduler
except ImportError as error:
    raise ImportError(
        f"this integration needs diffusers 0.43 or later: pip install -U diffusers ({error})"
    ) from error

__all__ = [
    "Family",
    "FusedBlockRefinementScheduler",
    "disable_step_cache",
    "enable_step_cache",
    "sweep",
]

Cache = FirstBlockCache | MagCache | Schedule | TeaCache | Calibrator


def enable_step_cache(
    transformer: Any, cache: Cache | None = None, *, family: Family | None = None
) -> Cache:
    """Run a transformer's blocks through a step cache, in place of any that it had, and return it.

    A pipeline opens each request and counts its steps. Put a loop of your own within
    `with cache.request(num_steps):`, or give `cache_context(name, step_index=...)` the step.

    Args:
        transformer: A transformer, or a pipeline, which stands for its `transformer`,
            `transformer_2` and `transformer_ref`. Every pipeline that shares a transformer gets
            its cache.
        cache: The step cache. The default is `FirstBlockCache(min_steps=10)`. Several transformers
            may share one, and none of them then reuses another's residual.
        family: The description of a transformer that is not built in.

    Example:
        >>> cache = enable_step_cache(pipeline)  # doctest: +SKIP
    """
    cache = FirstBlockCache(min_steps=FEWEST_STEPS) if cache is None else cache
    families = {model: family_of(model, family) for model in transformers_of(transformer)}
    if not isinstance(cache, Cache):
        raise TypeError(
            "cache must be a FirstBlockCache, Schedule, MagCache, TeaCache or Calibrator, "
            f"got {type(cache).__name__}"
        )
    pipeline = None if isinstance(transformer, nn.Module) else transformer
    for model, each in families.items():
        fit.require_fit(model, each, cache, pipeline)
    for model, each in families.items():
        attachment.attach(model, each, cache)
    return cache


def disable_step_cache(transformer: Any) -> None:
    """Take the cache off a transformer or a pipeline, and free its tensors.

    This affects every pipeline that shares the transformer. If there is no cache, it does nothing.
    """
    for model in transformers_of(transformer):
        attachment.detach(model)
