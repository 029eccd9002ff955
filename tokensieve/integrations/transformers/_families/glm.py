"""GLM-4V: Qwen's grids, but a video is image tokens between two markers of its own."""

from typing import Any

from torch import Tensor

from tokensieve.integrations.transformers._families.base import Layout, runs
from tokensieve.integrations.transformers._families.qwen import Qwen


class Glm(Qwen):
    takes_features_from = (5, 19)

    def arranged(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """All as images, in the order of the prompts."""
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        order, parts = self._order(), {}
        for modality in self.encoders:
            found = outputs[modality].pooler_output if modality in outputs else ()
            if len(found) != order.count(modality):
                raise ValueError(
                    f"input_ids must have a place for each of the {len(found)} {modality}s, "
                    f"got {order.count(modality)}. {self.why_counts_differ}"
                )
            parts[modality] = iter(found)
        return {"image": BaseModelOutputWithPooling(pooler_output=[next(parts[x]) for x in order])}

    def layouts(self, modality: str, output: Any) -> list[Layout]:
        order = self._order()
        each = {name: iter(Qwen.layouts(self, name, output)) for name in set(order)}
        return [next(each[name]) for name in order]

    def in_vision(self) -> Tensor:
        return self.is_any("image", "image_start", "image_end", "video_start", "video_end")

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
