"""The LLaVAs. Placeholders have no markers, so the encoder's output tells where an item ends.

From LLaVA-NeXT on, an image is a global view and then a grid of patches with its padding cut off.
A learned *newline* embedding ends each row of that grid. The two parts are of unlike shapes, so
they count as one frame.
"""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from tokensieve.integrations.transformers._families.base import Family, Layout

FEATURE_OPTIONS = ("vision_feature_layer", "vision_feature_select_strategy")
_IMAGE = ("pixel_values", "image_sizes", *FEATURE_OPTIONS)
_VIDEO = ("pixel_values_videos", *FEATURE_OPTIONS)


class Llava(Family):
    encoders: ClassVar = {"image": _IMAGE}

    def layouts(self, modality: str, output: Any) -> list[Layout]:
        return [Layout(len(image)) for image in output.pooler_output]


class Next(Llava):
    sizes = ("image_sizes",)

    def layouts(self, modality: str, output: Any) -> list[Layout]:
        if modality == "video":
            return [self.video(math.prod(video.shape[:-1])) for video in output.pooler_output]
        sizes = self.listed("image_sizes", "[images, 2]")
        masks = map(self._is_patch, sizes, map(len, output.pooler_output))
        return [Layout(len(mask), is_patch=mask) for mask in masks]

    @property
    def side(self) -> int:
        """Of a view, in patches."""
        vision = self.core.config.vision_config
        return int(vision.image_size // vision.patch_size)

    def video(self, size: int) -> Layout:
        per_frame = (self.side // self.core.config.spatial_pool_stride) ** 2
        return Layout(size, size // per_frame, is_video=True)

    def packing(self) -> dict[str, Any]:
        return {"vision_feature_select_strategy": self.core.config.vision_feature_select_strategy}

    def _is_patch(self, size: list[int], length: int) -> Tensor:
        """The model's own packing, of patches that are 0 and newlines that are 1."""
        from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

        config, views = self.core.config, 1
        if length != self.side**2 + 1:  # OneVision gives several images a global view each.
            pixels = config.vision_config.image_size
            views = image_size_to_num_patches(size, config.image_grid_pinpoints, pixels)
        blank = torch.zeros(views, self.side**2, 1)
        packed: list[Tensor] = self.core.pack_image_features(
            [blank], [size], image_newline=torch.ones(1), **self.packing()
        )[0]
        return packed[0][:, 0] == 0


class NextVideo(Next):
    encoders: ClassVar = {"image": _IMAGE, "video": _VIDEO}


class OneVision(Next):
    """One newline ends a video."""

    encoders: ClassVar = {
        "image": (*_IMAGE, "batch_num_images", "vision_aspect_ratio"),
        "video": _VIDEO,
    }

    def arranged(self, outputs: dict[str, Any]) -> dict[str, Any]:
        videos = outputs["video"].pooler_output if "video" in outputs else None
        if videos is None or videos.shape[1] % self._per_frame:
            return outputs
        # In transformers 5.17 it is the forward pass that adds the newline.
        newlines = self.core.image_newline.to(videos).expand(len(videos), 1, -1)
        ended = type(outputs["video"])(pooler_output=torch.cat([videos, newlines], 1))
        return outputs | {"video": ended}

    def video(self, size: int) -> Layout:
        return Layout(size, size // self._per_frame, True, torch.arange(size) < size - 1)

    def packing(self) -> dict[str, Any]:
        name = "vision_aspect_ratio"
        return {name: self.inputs.get(name) or getattr(self.core.config, name)}

    @property
    def _per_frame(self) -> int:
        return math.ceil(self.side / 2) ** 2
