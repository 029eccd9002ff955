"""In Gemma 3, each image or crop is one run of placeholders, whose tokens all see one another."""

from typing import Any

from torch import Tensor

from tokensieve.integrations.transformers._encoder import tower_kinds
from tokensieve.integrations.transformers._encoder.tower import Tower
from tokensieve.integrations.transformers._families.base import PromptFormat, square, widened
from tokensieve.integrations.transformers._families.layout import MediaLayout


class Gemma(PromptFormat):
    per_token = ("token_type_ids",)
    oldest = (5, 19)  # Its `generate` takes no `inputs_embeds`, so it must take our features.
    later_media_from = (5, 27)  # In 5.19, an image's mask is not shifted by the cache's length.
    why_no_pixelprune = (
        "its encoder was trained only on whole pictures of one size, and PixelPrune is not tested "
        "with it"
    )

    def layouts(self, modality: str, output: Any) -> list[MediaLayout]:
        return [MediaLayout(len(x), grids=square(len(x))) for x in output.pooler_output]

    def pixel_layouts(self, modality: str) -> list[MediaLayout]:
        return [MediaLayout(self.core.config.mm_tokens_per_image)] * len(
            self.inputs["pixel_values"]
        )

    def tower_kind(self) -> type[Tower]:
        return tower_kinds.Siglip

    def in_vision(self) -> Tensor:
        return widened(self.is_any("image"))
