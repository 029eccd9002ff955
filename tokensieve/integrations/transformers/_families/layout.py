"""The arrangement of one image's or video's tokens, in the prompt and in the picture."""

from typing import NamedTuple

from torch import Tensor


class MediaLayout(NamedTuple):
    """How the placeholder tokens of one image or video divide into frames, rows and columns."""

    size: int
    """The number of placeholders."""
    frames: int = 1
    """The number of frames of a video, or of tiles of an image."""
    is_video: bool = False
    grids: tuple[tuple[int, int], ...] = ()
    """The rows and columns of tokens in one frame or tile.

    An image of LLaVA-NeXT has two grids: its global view, and then its tiles joined together. The
    tuple is empty if the tokens form no grid that we know.
    """
    is_patch: Tensor | None = None
    """A `[size]` bool tensor that is false for separators such as newlines, if there are any."""
    tile_columns: int | None = None
    """The number of tiles in a row of an image, if the prompt shows it."""
    is_cropped: bool = False
    """Whether the processor shows the model only the square at the centre of the picture."""
