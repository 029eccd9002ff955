"""InternVL treats tiles and frames alike, so only the prompt tells which belong together.

An image is one run of placeholders between two markers, and that run holds all its tiles. A frame
is such a run after a caption: "Frame1: ", then "Frame2: " on the next line, and so on.
"""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from torch import Tensor

from tokensieve.integrations.transformers._encoder import tower_kinds
from tokensieve.integrations.transformers._encoder.tower import Tower
from tokensieve.integrations.transformers._families.base import PromptFormat, last, runs, square
from tokensieve.integrations.transformers._families.layout import MediaLayout
from tokensieve.integrations.transformers._families.llava import FEATURE_OPTIONS

_NEWLINE, _FRAME, _ZERO, _COLON, _SPACE = 198, 4369, 15, 25, 220  # In Qwen's vocabulary.


class _Span(NamedTuple):
    """One image or video, from its first marker or caption to its last marker."""

    row: int
    start: int
    stop: int
    frames: int
    is_video: bool


class InternVL(PromptFormat):
    encoders: ClassVar = {"image": ("pixel_values", *FEATURE_OPTIONS)}
    why_no_pixelprune = (
        "its encoder was trained only on whole tiles of one size, and PixelPrune is not tested "
        "with it"
    )

    def pixel_layouts(self, modality: str) -> list[MediaLayout]:
        size = self._tile_size
        return [
            MediaLayout(x.frames * size, x.frames, x.is_video, square(size)) for x in self._spans()
        ]

    def tower_kind(self) -> type[Tower]:
        return tower_kinds.InternViT

    def latest(self, modality: str) -> dict[str, Tensor]:
        views = sum(span.frames for span in self._spans())
        return {"pixel_values": last(self.inputs["pixel_values"], views)}

    def in_vision(self) -> Tensor:
        mask = self.is_any("image")
        for span in self._spans():
            mask[span.row, max(span.start, 0) : span.stop] = True
        return mask

    @property
    def _tile_size(self) -> int:
        """The number of tokens that a tile or frame of the given pixels becomes."""
        config, pixels = self.core.config, self.inputs.get("pixel_values")
        if pixels is None:
            return int(self.inputs["mm_encoder_outputs"]["image"].pooler_output[0].shape[-2])
        side = pixels.shape[-1] // config.vision_config.patch_size[0]
        return int(side * config.downsample_ratio) ** 2

    def _spans(self) -> Iterator[_Span]:
        size = self._tile_size
        for row, (tokens, mask) in enumerate(
            zip(self.ids.tolist(), self.is_any("image"), strict=True)
        ):
            found = list[_Span]()
            for start, stop in runs(mask):
                tiles, rest = divmod(stop - start, size)
                if rest:
                    raise ValueError(
                        f"prompt {row} must have {size} image tokens for each tile or frame, "
                        f"got {stop - start:,} in a row. {self.why_counts_differ}"
                    )
                if tiles == 1 and found and (found[-1].is_video or found[-1].frames == 1):
                    before = found[-1]
                    between = tokens[before.stop : start - 1]
                    if not before.is_video:
                        before = before._replace(start=before.start - len(between) + 1)
                    if self._is_caption(between, before.frames + 1):
                        found[-1] = _Span(row, before.start, stop + 1, before.frames + 1, True)
                        continue
                found.append(_Span(row, start - 1, stop + 1, tiles, False))
            yield from found

    def _is_caption(self, tokens: list[int], number: int) -> bool:
        """Return whether these tokens are a new line and the caption of the frame of this number.

        In another vocabulary than Qwen's, "Frame2: " cannot be told from "Image2: ".
        """
        digits = [_ZERO + int(digit) for digit in str(number)]
        is_qwen = self.core.config.text_config.model_type.startswith("qwen")
        return is_qwen and tokens == [_NEWLINE, _FRAME, *digits, _COLON, _SPACE]
