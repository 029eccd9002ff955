"""In Qwen2-VL to Qwen3.5, each image and video has a grid, and positions have three axes."""

from typing import ClassVar

from torch import Tensor

from tokensieve.integrations.transformers._encoder import tower_kinds
from tokensieve.integrations.transformers._encoder.tower import Tower
from tokensieve.integrations.transformers._families.base import PromptFormat, last, last_match
from tokensieve.integrations.transformers._families.layout import MediaLayout

_OPENING_ANGLE, _CLOSING_ANGLE = 27, 29  # These are "<" and ">" in every Qwen's vocabulary.
_MOST_TIMESTAMP_TOKENS = len("<99999.9 seconds>")


class Qwen(PromptFormat):
    encoders: ClassVar = {
        "image": ("pixel_values", "image_grid_thw"),
        "video": ("pixel_values_videos", "video_grid_thw"),
    }
    sizes = ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")
    takes_features_from = (5, 18)
    position_axes = 3
    tower_name = "visual"

    def pixel_layouts(self, modality: str) -> list[MediaLayout]:
        merge = self.core.config.vision_config.spatial_merge_size
        return [
            MediaLayout(t * h * w // merge**2, t, modality == "video", ((h // merge, w // merge),))
            for t, h, w in self.listed(f"{modality}_grid_thw", "[items, 3]")
        ]

    def tower_kind(self) -> type[Tower]:
        return tower_kinds.QwenViT

    def placeholders(self, modality: str) -> Tensor:
        return self.token_types() == (1 if modality == "image" else 2)

    def latest(self, modality: str) -> dict[str, Tensor]:
        (pixels, grids), layouts = self.encoders[modality], self.latest_layouts(modality)
        patches = (
            sum(x.size for x in layouts) * self.core.config.vision_config.spatial_merge_size**2
        )
        counts = {pixels: patches, grids: len(layouts)}
        if modality == "video" and self.inputs.get("second_per_grid_ts") is not None:
            counts["second_per_grid_ts"] = len(layouts)
        return {name: last(self.inputs[name], count) for name, count in counts.items()}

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
        """Return `[B, L]` values: 0 for text, 1 for an image's tokens and 2 for a video's."""
        return self.is_any("image") + 2 * self.is_any("video")


class Windowed(Qwen):
    """This is Qwen2.5-VL, whose vision tower attends within windows."""

    has_windows = True

    def tower_kind(self) -> type[Tower]:
        return tower_kinds.WindowedQwenViT


class Timestamped(Qwen):
    """From Qwen3-VL on, a caption such as "<1.5 seconds>" comes before each frame."""

    def in_vision(self) -> Tensor:
        mask, tokens = super().in_vision(), self.ids.tolist()
        opens_frame = self.is_any("vision_start")[:, :-1] & self.is_any("video")[:, 1:]
        for row, marker in opens_frame.nonzero().tolist():
            start = last_match(tokens[row], [_OPENING_ANGLE], marker, _MOST_TIMESTAMP_TOKENS)
            if start is not None and tokens[row][marker - 1] == _CLOSING_ANGLE:
                mask[row, start:marker] = True
        return mask


class Deepstack(Timestamped):
    """Qwen3-VL, which also adds the outputs of some of its tower's blocks to its first layers."""

    oldest = (5, 18)  # Only from then on can a model be given deepstack features.
