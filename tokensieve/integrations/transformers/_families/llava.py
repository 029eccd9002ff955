"""The LLaVAs put no markers around an item, so the encoder's output tells where it ends.

From LLaVA-NeXT on, an image is a global view and then a grid of patches with its padding cut off.
A learned *newline* embedding ends each row of that grid. The two parts have different shapes, so
together they count as one frame.
"""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from tokensieve.integrations.transformers._encoder import tower_kinds
from tokensieve.integrations.transformers._encoder.tower import Tower
from tokensieve.integrations.transformers._families.base import PromptFormat, square
from tokensieve.integrations.transformers._families.layout import MediaLayout

FEATURE_OPTIONS = ("vision_feature_layer", "vision_feature_select_strategy")
_IMAGE = ("pixel_values", "image_sizes", *FEATURE_OPTIONS)
_VIDEO = ("pixel_values_videos", *FEATURE_OPTIONS)
_TOWERS = {"clip_vision_model": tower_kinds.Clip, "siglip_vision_model": tower_kinds.Siglip}


class Llava(PromptFormat):
    encoders: ClassVar = {"image": _IMAGE}
    why_no_pixelprune = (
        "its encoder was trained only on whole pictures of one size, and from LLaVA-NeXT on the "
        "model crops and resamples the features, so a token need not match a block of pixels"
    )

    def layouts(self, modality: str, output: Any) -> list[MediaLayout]:
        has_any_shape = self.inputs.get("image_sizes") is not None  # As Pixtral's images have.
        return [
            MediaLayout(size, grids=() if has_any_shape else square(size), is_cropped=True)
            for size in map(len, output.pooler_output)
        ]

    def pixel_layouts(self, modality: str) -> list[MediaLayout]:
        name = "vision_feature_select_strategy"
        has_class_token = (self.inputs.get(name) or getattr(self.core.config, name)) == "full"
        size = self.side**2 + (has_class_token and self.tower_kind() is tower_kinds.Clip)
        return [MediaLayout(size)] * len(self.inputs["pixel_values"])

    def tower_kind(self) -> type[Tower]:
        kind = self.core.config.vision_config.model_type
        if kind not in _TOWERS:
            raise TypeError(
                f"reuse and merge need a CLIP or SigLIP vision encoder, and this one is {kind}"
            )
        return _TOWERS[kind]

    @property
    def side(self) -> int:
        """The side of a view, in patches."""
        vision = self.core.config.vision_config
        return int(vision.image_size // vision.patch_size)


class Next(Llava):
    sizes: ClassVar[tuple[str, ...]] = ("image_sizes",)

    def layouts(self, modality: str, output: Any) -> list[MediaLayout]:
        if modality == "video":
            return [self.video(math.prod(video.shape[:-1])) for video in output.pooler_output]
        sizes = self.listed("image_sizes", "[images, 2]")
        pairs = zip(sizes, output.pooler_output, strict=True)
        return [
            self._image(size, len(x) != self.side**2 + 1)._replace(frames=1) for size, x in pairs
        ]

    def pixel_layouts(self, modality: str) -> list[MediaLayout]:
        if modality == "image":
            sizes, counts = (
                self.listed("image_sizes", "[images, 2]"),
                self.inputs.get("batch_num_images"),
            )
            counts = [1] * len(sizes) if counts is None else torch.as_tensor(counts).tolist()
            return list(map(self._image, sizes, (n == 1 for n in counts for _ in range(n))))
        videos, frames = self.inputs["pixel_values_videos"].shape[:2]
        return [MediaLayout(frames * self.per_frame, frames, is_video=True)] * int(videos)

    @property
    def per_frame(self) -> int:
        return int(self.side // self.core.config.spatial_pool_stride) ** 2

    def video(self, size: int) -> MediaLayout:
        frames = size // self.per_frame
        return MediaLayout(size, frames, True, square(self.per_frame), is_cropped=True)

    def packing(self) -> dict[str, Any]:
        return {"vision_feature_select_strategy": self.core.config.vision_feature_select_strategy}

    def _image(self, size: list[int], is_tiled: bool) -> MediaLayout:
        """Find the newlines with the model's own packing, given patches of 0 and newlines of 1."""
        from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

        config, views, area = self.core.config, 1, self.side**2
        if is_tiled:  # OneVision gives each of several images only a global view.
            pixels = config.vision_config.image_size
            views = image_size_to_num_patches(size, config.image_grid_pinpoints, pixels)
        packed: list[Tensor] = self.core.pack_image_features(
            [torch.zeros(views, area, 1)], [size], image_newline=torch.ones(1), **self.packing()
        )[0]
        is_patch, grids = packed[0][:, 0] == 0, square(area)
        if tiled := int(is_patch.sum()) - area:
            rows = int((~is_patch).sum())
            grids += ((rows, tiled // rows),)
        return MediaLayout(len(is_patch), views, grids=grids, is_patch=is_patch)


class NextVideo(Next):
    encoders: ClassVar = {"image": _IMAGE, "video": _VIDEO}


class OneVision(Next):
    """In LLaVA-OneVision, one newline ends a video."""

    sizes = ("image_sizes", "batch_num_images")
    encoders: ClassVar = {
        "image": (*_IMAGE, "batch_num_images", "vision_aspect_ratio"),
        "video": _VIDEO,
    }

    def arranged(self, outputs: dict[str, Any]) -> dict[str, Any]:
        videos = outputs["video"].pooler_output if "video" in outputs else None
        if videos is None or videos.shape[1] % self.per_frame:
            return outputs
        # In transformers 5.17 it is the forward pass that adds the newline.
        newlines = self.core.image_newline.to(videos).expand(len(videos), 1, -1)
        ended = type(outputs["video"])(pooler_output=torch.cat([videos, newlines], 1))
        return outputs | {"video": ended}

    @property
    def per_frame(self) -> int:
        return math.ceil(self.side / 2) ** 2

    def video(self, size: int) -> MediaLayout:
        is_patch = torch.arange(size) < size - 1
        return MediaLayout(size, size // self.per_frame, True, square(self.per_frame), is_patch)

    def packing(self) -> dict[str, Any]:
        name = "vision_aspect_ratio"
        return {name: self.inputs.get(name) or getattr(self.core.config, name)}
