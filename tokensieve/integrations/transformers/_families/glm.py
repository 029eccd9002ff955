"""GLM-4V has Qwen's grids, but its videos are image tokens between two markers of their own."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from tokensieve.integrations.transformers._families.base import runs
from tokensieve.integrations.transformers._families.layout import MediaLayout
from tokensieve.integrations.transformers._families.qwen import Qwen


class Glm(Qwen):
    takes_features_from = (5, 19)
    why_no_pixelprune = "PixelPrune is not tested with its encoder"

    def arranged(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """Present all the media as images, in the order of the prompts."""
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        parts = self.arranged_items({name: x.pooler_output for name, x in outputs.items()})
        return {"image": BaseModelOutputWithPooling(pooler_output=parts["image"])}

    def arranged_items(self, values: Mapping[str, Sequence[Any]]) -> Mapping[str, Sequence[Any]]:
        order, parts = self._order(), {}
        for modality in self.encoders:
            found = values.get(modality, ())
            if len(found) != order.count(modality):
                raise ValueError(
                    f"input_ids must have a place for each of the {len(found)} {modality}s, "
                    f"got {order.count(modality)}. {self.why_counts_differ}"
                )
            parts[modality] = iter(found)
        return {"image": [next(parts[modality]) for modality in order]}

    def layouts(self, modality: str, output: Any) -> list[MediaLayout]:
        each = {name: self.pixel_layouts(name) for name in set(self._order())}
        return list(self.arranged_items(each)["image"])

    def in_vision(self) -> Tensor:
        return self.is_any("image", "image_start", "image_end", "video_end") | self._in_video()

    def token_types(self) -> Tensor:
        return self.is_any("image") * (1 + self._in_video())

    def _in_video(self) -> Tensor:
        return self.is_any("video_start").cumsum(1) > self.is_any("video_end").cumsum(1)

    def _order(self) -> list[str]:
        in_video = self._in_video()
        return [
            "video" if videos[start] else "image"
            for videos, media in zip(in_video, in_video | self.is_any("image"), strict=True)
            for start, _ in runs(media)
        ]
