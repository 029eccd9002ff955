"""This module refuses a cache that cannot work on a model, and warns of ill-fitting presets."""

import re
from typing import Any

from torch import nn

from tokensieve.integrations.diffusers._calls.pipelines import config_of, shift_of
from tokensieve.integrations.diffusers._models.families import (
    FAMILIES,
    Family,
    blocks_of,
    built_in_class,
)
from tokensieve.step_cache import TeaCache
from tokensieve.step_cache._base import StepCache
from tokensieve.step_cache._presets import Preset, known_checkpoint

FINE_TUNED_FROM = {"WanVACETransformer3DModel": "WanTransformer3DModel"}
WAN_CHANNELS = 16, 48
"""The latents of Wan 2.2's TI2V checkpoint have 48 channels, and those of all others have 16."""
EDITING = re.compile("Edit|Kontext|Layered")
"""The checkpoints of these pipelines have the same config as their text-to-image relatives."""


def require_fit(model: nn.Module, family: Family, cache: StepCache, pipeline: Any) -> None:
    name, preset = type(model).__name__, cache.preset
    refuse_conflicts(model, family, cache)
    if cache.signal_kind == "first block" and len(blocks_of(model, family)) < 2:
        raise ValueError(f"FirstBlockCache needs two or more blocks, and this {name} has one")
    if isinstance(cache, TeaCache) and not family.attention and not family._embeddings:
        raise ValueError("TeaCache needs a signal: name the family's attention")
    if preset is None:
        return
    known = built_in_class(model)
    is_built_in = known is not None and family is FAMILIES[known]
    if is_built_in and preset.transformer not in (known, FINE_TUNED_FROM.get(str(known))):
        raise ValueError(f"the preset {preset.model} is for a {preset.transformer}, got a {name}")
    if preset.signal not in (None, *(family._embeddings or ["first_block_modulated_input"])):
        raise ValueError(
            f"the preset {preset.model} compares the {preset.signal}, which the family of "
            f"this {name} does not give"
        )
    if misfit := _other_checkpoint(preset, model, pipeline):
        preset.warn(misfit)


def refuse_conflicts(model: Any, family: Family, cache: StepCache) -> None:
    """Refuse the model's features that conflict with the cache.

    This also runs at every call, because those features can be turned on later.
    """
    if getattr(model, "is_cache_enabled", False):
        raise ValueError("the transformer has one of diffusers' caches: call disable_cache() first")
    parallel = getattr(model, "_parallel_config", None)
    if parallel is None or parallel.context_parallel_config is None:
        return
    if any(path.partition(".")[0] in family.blocks for path in model._cp_plan or ()):
        raise ValueError(
            f"context parallelism splits the tokens of {type(model).__name__} within its first "
            "block, so the blocks' output has no residual against their input"
        )
    if getattr(cache, "group", True) is None:
        raise ValueError(
            f"under context parallelism, give {type(cache).__name__} the process group as group=, "
            "or its ranks would decide apart"
        )


def check_shift(preset: Preset, scheduler: Any) -> None:
    """Warn if the scheduler's shift is not the preset's.

    This runs at each request, because users often replace the scheduler after enabling a cache.
    """
    if preset.shift and (shift := shift_of(scheduler)) and shift != preset.shift:
        preset.warn(
            f"it is for a scheduler with shift {preset.shift:g}, and this one has {shift:g}"
        )


def _other_checkpoint(preset: Preset, model: nn.Module, pipeline: Any) -> str | None:
    """Return what shows that the model is not the checkpoint that the preset was made for."""
    if built_in_class(model) not in (None, preset.transformer):
        return f"it is for a {preset.transformer}, and this is a {type(model).__name__}"
    if EDITING.search(type(pipeline).__name__):
        return f"a {type(pipeline).__name__} runs another task's checkpoint"
    for owner in (pipeline, model):
        loaded = known_checkpoint(str(config_of(owner, "_name_or_path")))
        if loaded not in (None, preset.model):
            return f"the checkpoint is {loaded}"
    inputs = config_of(model, "in_channels")
    if inputs is None or preset.takes_image is None:
        return None
    outputs = config_of(model, "out_channels") or inputs
    takes_image = inputs > outputs or config_of(model, "image_condition_type") is not None
    if takes_image != preset.takes_image:
        return f"this checkpoint takes {'an' if takes_image else 'no'} image, unlike the preset's"
    if outputs in WAN_CHANNELS and preset.latent_channels not in (None, outputs):
        return f"it is for {preset.latent_channels} latent channels, and this model has {outputs}"
    return None
