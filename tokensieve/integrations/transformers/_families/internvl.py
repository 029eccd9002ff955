"""InternVL: tiles and frames are all images to it, so only the prompt tells what belongs together.

An image is one run of placeholders between two markers, which holds all its tiles. A frame is such
a run after a caption: "Frame1: ", then "Frame2: " on the next line, and so on.
"""

from typing import Any, ClassVar

from torch import Tensor

from tokensieve.integrations.transformers._families.base import Family, Layout, runs, widened
from tokensieve.integrations.transformers._families.llava import FEATURE_OPTIONS

_NEWLINE, _FRAME, _ZERO, _COLON, _SPACE = 198, 4369, 15, 25, 220  # In Qwen's vocabulary.


class InternVL(Family):
    encoders: ClassVar = {"image": ("pixel_values", *FEATURE_OPTIONS)}

    def layouts(self, modality: str, output: Any) -> list[Layout]:
        size, found = output.pooler_output[0].shape[-2], list[Layout]()
        for row, (tokens, mask) in enumerate(zip(self.ids, self.is_any("image"), strict=True)):
            frames, end = 0, 0
            for start, stop in runs(mask):
                if (stop - start) % size:
                    raise ValueError(
                        f"prompt {row} must have {size} image tokens for each tile or frame, "
                        f"got {stop - start:,} in a row"
                    )
                between = tokens[end + 1 : start - 1].tolist()
                if frames and stop - start == size and between == _caption(frames + 1):
                    frames += 1
                    found[-1] = Layout(frames * size, frames, is_video=True)
                else:
                    frames = int(stop - start == size)
                    found.append(Layout(stop - start, (stop - start) // size))
                end = stop
        return found

    def in_vision(self) -> Tensor:
        return widened(self.is_any("image"))


def _caption(number: int) -> list[int]:
    return [_NEWLINE, _FRAME, *(_ZERO + int(digit) for digit in str(number)), _COLON, _SPACE]
