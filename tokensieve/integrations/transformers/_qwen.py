"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: each image and video has a grid, and 3D positions."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tokensieve import _validate
from tokensieve.integrations.transformers._prompts import Layout

ENCODERS = {
    "image": ("pixel_values", "image_grid_thw"),
    "video": ("pixel_values_videos", "video_grid_thw"),
}
WHY_COUNTS_DIFFER = "Was the prompt truncated?"


def layouts(
    core: Any, ids: Tensor, inputs: Mapping[str, Any]
) -> tuple[dict[str, list[Layout]], Tensor]:
    """Each modality's items in order, and `[B, L]` bool: the vision regions with their markers."""
    config = core.config
    area = config.vision_config.spatial_merge_size**2
    found = {}
    for modality, (_, name) in ENCODERS.items():
        if (ids == getattr(config, f"{modality}_token_id")).any():
            grids = _validate.tensor(name, inputs.get(name), "[items, 3]").tolist()
            found[modality] = [Layout(t, h * w // area, modality == "video") for t, h, w in grids]
    kinds = ("image", "video", "vision_start", "vision_end")
    special = ids.new_tensor([getattr(config, f"{kind}_token_id") for kind in kinds])
    return found, torch.isin(ids, special)


def positions(core: Any, ids: Tensor, attended: Tensor, inputs: Mapping[str, Any]) -> Tensor:
    """`[3, B, L]`."""
    types = (ids == core.config.image_token_id) + 2 * (ids == core.config.video_token_id)
    names = ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")
    given = {name: inputs[name] for name in names if inputs.get(name) is not None}
    found: Tensor = core.get_rope_index(
        ids,
        mm_token_type_ids=types,
        attention_mask=attended,
        **{name: torch.as_tensor(value, device=ids.device) for name, value in given.items()},
    )[0]
    return found
