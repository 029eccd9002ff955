"""Qwen2-VL to Qwen3.5: each image and video has a grid, and 3D positions."""

from typing import Any, ClassVar

from torch import Tensor

from tokensieve.integrations.transformers._families.base import Family, Layout


class Qwen(Family):
    encoders: ClassVar = {
        "image": ("pixel_values", "image_grid_thw"),
        "video": ("pixel_values_videos", "video_grid_thw"),
    }
    sizes = ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")
    takes_features_from = (5, 18)

    def layouts(self, modality: str, output: Any) -> list[Layout]:
        area = self.core.config.vision_config.spatial_merge_size**2
        grids = self.listed(f"{modality}_grid_thw", "[items, 3]")
        return [Layout(t * h * w // area, t, modality == "video") for t, h, w in grids]

    def in_vision(self) -> Tensor:
        return self.is_any("image", "video", "vision_start", "vision_end")

    def positions(self) -> Tensor:
        given = {
            name: self.inputs[name] for name in self.sizes if self.inputs.get(name) is not None
        }
        found: Tensor = self.core.get_rope_index(
            self.ids, mm_token_type_ids=self.token_types(), attention_mask=self.attended, **given
        )[0]
        return found

    def token_types(self) -> Tensor:
        """`[B, L]`: 0 for text, 1 for an image's tokens and 2 for a video's."""
        return self.is_any("image") + 2 * self.is_any("video")


class Deepstack(Qwen):
    oldest = (5, 18)  # Only from then on can a model be given deepstack features.
