"""Gemma 3: each image or crop is one run of placeholders, whose tokens all see one another."""

from typing import Any

from torch import Tensor

from tokensieve.integrations.transformers._families.base import Family, Layout, widened


class Gemma(Family):
    per_token = ("token_type_ids",)
    oldest = (5, 19)  # Its `generate` takes no `inputs_embeds`, so it must take our features.

    def layouts(self, modality: str, output: Any) -> list[Layout]:
        return [Layout(len(image)) for image in output.pooler_output]

    def in_vision(self) -> Tensor:
        return widened(self.is_any("image"))
