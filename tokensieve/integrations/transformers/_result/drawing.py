"""Draw what pruning kept, over the image or the frames that it was applied to."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from tokensieve import _validate
from tokensieve.integrations.transformers._families.layout import MediaLayout
from tokensieve.integrations.transformers._result.pruned_inputs import Medium, PrunedInputs

if TYPE_CHECKING:
    from PIL.Image import Image

CELL, GAP, CAPTION = 384, 8, 24
LEAST_WIDTH = 280  # A narrower picture leaves this much room for its caption.
THINNEST = 64  # A thinner picture is stretched, so that each of its patches shows.
BRIGHTNESS_OF_PRUNED = 0.22
TINT_OF_REUSED, STRENGTH_OF_TINT = (0, 110, 255), 0.45


class _View(NamedTuple):
    """One picture on the sheet, with the masks that cover it."""

    label: str
    picture: "Image"
    kept: Tensor
    computed: Tensor | None = None
    longest_side: int = CELL


def draw_mask(
    pruned: PrunedInputs, media: Any, *, index: int = 0, labels: Sequence[str] | None = None
) -> "Image":
    """Draw an image or a video's frames, with the pruned tokens dimmed and reused patches in blue.

    A patch's blue is in proportion to the share of the encoder's blocks that reused it. A frame
    that merged has an even blue, for the share of its rows that were gone.

    Args:
        pruned: What `prune_inputs` returned.
        media: The image, or the sequence of frames, that the processor was given. Each picture is
            a Pillow image or an `[H, W, 3]` uint8 array. If the processor sampled the frames, give
            the ones that it took.
        index: Which image or video of the batch this is, as in `pruned.masks`.
        labels: A caption for each frame, such as its time. The default is the frame's number.

    Returns:
        A Pillow image with a captioned picture for each frame. An image that the model reads as
        tiles and as a global view has a picture for each of the two.

    Example::

        draw_mask(pruned, frames).save("kept.png")
    """
    from PIL import Image

    if not isinstance(pruned, PrunedInputs) or not pruned.masks:
        raise ValueError("pruned must be the result of prune_inputs, with an image or a video")
    index = _validate.integer("index", index, 0, len(pruned.masks) - 1)
    mask, medium = pruned.masks[index].cpu(), pruned._media[index]
    if not medium.layout.grids:
        raise ValueError("this model's tokens do not lie on a grid, so its mask cannot be drawn")
    is_one = isinstance(media, Image.Image) or getattr(media, "ndim", None) == 3
    pictures = [
        (x if isinstance(x, Image.Image) else Image.fromarray(np.asarray(x))).convert("RGB")
        for x in ([media] if is_one else media)
    ]
    if medium.layout.is_cropped:
        pictures = list(map(_centre, pictures))
    if medium.layout.is_video:
        views = _frames(pictures, labels, mask, medium)
        return _sheet(views, max(4, math.isqrt(len(views))))
    if len(pictures) != 1:
        raise ValueError(f"media must be one image, as item {index} is, got {len(pictures)} frames")
    return _sheet(_parts_of_image(pictures[0], mask, medium.layout), 2)


def _frames(
    frames: list["Image"], labels: Sequence[str] | None, mask: Tensor, medium: Medium
) -> list[_View]:
    step = -(-len(frames) // len(mask))  # The Qwens and GLM-4V read frames in pairs.
    if step not in (1, 2) or len(frames[::step]) != len(mask):
        raise ValueError(
            f"media must be the {len(mask)} frames that the model read, or a pair for each of "
            f"them, got {len(frames)}"
        )
    labels = [f"Frame {number}" for number in range(len(frames))] if labels is None else labels
    if len(labels) != len(frames):
        raise ValueError(
            f"labels must have one for each of {len(frames)} frames, got {len(labels)}"
        )
    kept = mask.unflatten(1, medium.layout.grids[0])
    computed = [None] * len(mask) if medium.computed is None else medium.computed
    return list(map(_View, labels[::step], frames[::step], kept, computed))


def _parts_of_image(image: "Image", mask: Tensor, layout: MediaLayout) -> list[_View]:
    if len(layout.grids) == 2:
        parts = zip(mask[0].split([*map(math.prod, layout.grids)]), layout.grids, strict=True)
        overview, tiles = (part.view(grid) for part, grid in parts)
    elif len(mask) > 1:
        # The tiles go row by row and stretch the image to fill them. The global view comes last.
        count, (height, width) = len(mask) - 1, layout.grids[0]
        columns = layout.tile_columns or min(
            (x for x in range(1, count + 1) if count % x == 0),
            key=lambda x: abs(x * x / count - image.width / image.height),
        )
        tiles = mask[:-1].reshape(-1, columns, height, width).transpose(1, 2)
        overview, tiles = mask[-1].view(height, width), tiles.reshape(-1, columns * width)
    else:
        return [_View("Image", image, mask.view(layout.grids[0]), longest_side=2 * CELL)]
    return [
        _View("Tiles", image, tiles, longest_side=2 * CELL),
        _View("Global view", image, overview),
    ]


def _centre(picture: "Image") -> "Image":
    side = min(picture.size)
    left, top = ((length - side) // 2 for length in picture.size)
    return picture.crop((left, top, left + side, top + side))


def _sheet(views: list[_View], columns: int) -> "Image":
    from PIL import Image, ImageDraw, ImageFont

    pictures = list(map(_painted, views))
    *lefts, right = accumulate(
        (max(x.width, LEAST_WIDTH) + GAP for x in pictures[:columns]), initial=GAP
    )
    row_height = max(picture.height for picture in pictures) + CAPTION + GAP
    sheet = Image.new("RGB", (right, GAP + math.ceil(len(views) / columns) * row_height))
    for number, (view, picture) in enumerate(zip(views, pictures, strict=True)):
        x, y = lefts[number % columns], GAP + number // columns * row_height
        sheet.paste(picture, (x, y + CAPTION))
        caption = f"{view.label}, kept {int(view.kept.sum()):,} of {view.kept.numel():,}"
        if view.computed is not None:
            caption += f", skipped {1 - float(view.computed.mean()):.0%}"
        ImageDraw.Draw(sheet).text((x, y + 2), caption, "white", ImageFont.load_default(15))
    return sheet


def _painted(view: _View) -> "Image":
    from PIL import Image

    scale = view.longest_side / max(view.picture.size)
    width, height = (max(THINNEST, round(side * scale)) for side in view.picture.size)
    picture = view.picture.resize((width, height))

    def where(share: Tensor, otherwise: Image.Image) -> Image.Image:
        cover = Image.fromarray((share * 255.0).round().byte().contiguous().numpy())
        return Image.composite(
            picture, otherwise, cover.resize(picture.size, Image.Resampling.NEAREST)
        )

    if view.computed is not None:
        tint = Image.new("RGB", picture.size, TINT_OF_REUSED)
        picture = where(view.computed, Image.blend(picture, tint, STRENGTH_OF_TINT))
    return where(view.kept, picture.point(lambda value: round(value * BRIGHTNESS_OF_PRUNED)))
