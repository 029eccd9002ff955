"""Step caches for diffusers' transformers and pipelines, and a fused scheduler for text.

| File | Job |
|---|---|
| `_families` | describes each transformer |
| `_attachment` | hooks a cache to one, and follows its requests |
| `_clock` | tells a call's step and branch |
| `_forward` | stands in for the blocks during a call |
| `_signals` | reads what TeaCache compares |
| `_scheduler` | decodes LLaDA 2's blocks |
"""

from typing import Any

from torch import nn

from tokensieve.integrations._modules import unwrapped
from tokensieve.step_cache import Calibrator, FirstBlockCache, MagCache, TeaCache

try:
    from tokensieve.integrations.diffusers import _attachment
    from tokensieve.integrations.diffusers._families import Family, family_of
    from tokensieve.integrations.diffusers._scheduler import FusedBlockRefinementScheduler
except ImportError as error:
    raise ImportError(
        f'this integration needs diffusers 0.43 or later: pip install ".[diffusers]" ({error})'
    ) from error

__all__ = ["Family", "FusedBlockRefinementScheduler", "disable_step_cache", "enable_step_cache"]


def enable_step_cache(
    transformer: Any,
    cache: FirstBlockCache | MagCache | TeaCache | Calibrator,
    *,
    family: Family | None = None,
) -> None:
    """Run a transformer's blocks through `cache`, in place of any earlier one.

    The step and branch come from `transformer.cache_context(name, step_index=...)` where the loop
    gives them, and otherwise from the timesteps and latents, at one host sync a call.

    Args:
        transformer: Or a pipeline, which stands for its `transformer` and `transformer_2`.
        cache: Several transformers may share one. None of them reuses another's residual.
        family: Describes a transformer that is not built in.

    Example:
        >>> enable_step_cache(pipeline, FirstBlockCache())  # doctest: +SKIP
    """
    models = _transformers(transformer)
    families = [family_of(model, family) for model in models]
    if not isinstance(cache, FirstBlockCache | MagCache | TeaCache | Calibrator):
        raise TypeError(
            "cache must be a FirstBlockCache, MagCache, TeaCache or Calibrator, "
            f"got {type(cache).__name__}"
        )
    for model, each in zip(models, families, strict=True):
        _attachment.require_fit(model, each, cache)
    disable_step_cache(transformer)
    pipeline = None if isinstance(transformer, nn.Module) else transformer
    for model, each in zip(models, families, strict=True):
        _attachment.attach(model, each, cache, pipeline)


def disable_step_cache(transformer: Any) -> None:
    """Undo `enable_step_cache`, and free the cache's tensors. Without one, it does nothing."""
    for model in _transformers(transformer):
        _attachment.detach(model)


def _transformers(given: object) -> list[nn.Module]:
    if isinstance(given, nn.Module):
        return [unwrapped("transformer", given)]
    parts = {name: getattr(given, name, None) for name in ("transformer", "transformer_2")}
    models = [unwrapped(name, part) for name, part in parts.items() if part is not None]
    if not models:
        raise TypeError(
            f"transformer must be a torch module, got {type(given).__name__}. "
            "It may also be a pipeline that has a transformer"
        )
    return list(dict.fromkeys(models))
