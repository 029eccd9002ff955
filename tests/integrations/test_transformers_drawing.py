"""`draw_mask` must dim exactly the pixels that became the pruned tokens."""

import numpy as np
import pytest
import torch
from PIL import Image

from tests.integrations import vlms
from tokensieve.integrations.transformers import draw_mask, prune_inputs
from tokensieve.integrations.transformers._result import drawing

TOP_LEFT = drawing.GAP, drawing.GAP + drawing.CAPTION


def with_a_spot(height, width, top, left):
    picture = np.full((height, width, 3), 100, np.uint8)
    picture[top : top + 2, left : left + 2] = 255
    return picture


def inputs_of(kind, word, pixels):
    return vlms.load(kind)[0], vlms.process(kind, f"A {word} b", media=lambda *_: pixels)


@pytest.mark.parametrize(
    "kind",
    vlms.kinds(["smolvlm", "idefics3", "qwen2_5_vl", "llava", "llava_next", "internvl", "gemma3"]),
)
@pytest.mark.parametrize("place", [(64, 128, 43, 75), (128, 64, 75, 11), (64, 64, 11, 43)])
def test_keeping_the_tokens_that_a_spot_changes_keeps_the_spot_bright(kind, place):
    spotted, tokens = with_a_spot(*place), []

    def remember(found):
        tokens.append(found)
        change = (found - tokens[0]).norm(dim=-1)
        # Each tile's most changed token stays. LLaVA-NeXT's two views are one frame to a method.
        count = 2 if kind == "llava_next" else 1
        return (change >= change.topk(count).values[:, -1:]) & (change > 1e-4)

    for pixels in (np.full_like(spotted, 100), spotted):
        pruned = prune_inputs(*inputs_of(kind, "image", pixels), method=remember)
    sheet = np.asarray(draw_mask(pruned, spotted))[TOP_LEFT[1] :, :, 0]
    assert (sheet > 200).any(), "The spot is dimmed."
    assert (sheet == 22).sum() > 8 * (sheet == 100).sum() > 0


@pytest.mark.parametrize("kind", vlms.kinds(["smolvlm", "qwen2_vl", "llava_onevision", "glm4v"]))
def test_a_video_shows_its_reused_patches_in_blue_and_its_pruned_tokens_dimmed(kind):
    video = np.full((4, 64, 64, 3), 100, np.uint8)
    video[2:, 4:12, 52:60] = 255

    def all_but_each_frames_first(tokens):
        return torch.arange(1, tokens.shape[1]).expand(len(tokens), -1)

    model, inputs = inputs_of(kind, "video4", video)
    pruned = prune_inputs(model, inputs, method=all_but_each_frames_first, reuse=0.2)
    sheet, frames = draw_mask(pruned, video), len(pruned.masks[0])
    assert sheet.width == frames * (drawing.CELL + drawing.GAP) + drawing.GAP

    def colour(frame, x, y):
        left = TOP_LEFT[0] + frame * (drawing.CELL + drawing.GAP)
        return sheet.getpixel((left + 6 * x, TOP_LEFT[1] + 6 * y))

    changed, reused = frames // 2, (55, 104, 169)
    assert [colour(0, 1, 1), colour(0, 56, 56)] == [(22, 22, 22), (100, 100, 100)]
    assert [colour(changed, 56, 8), colour(changed, 56, 56)] == [(255, 255, 255), reused]
    assert colour(changed, 8, 56) == reused


def test_a_patch_that_half_of_the_blocks_reused_is_half_as_blue():
    video = np.full((4, 64, 64, 3), 100, np.uint8)
    pruned = prune_inputs(*inputs_of("qwen2_vl", "video4", video), reuse=0)
    pruned._media[0].computed[0] = 0.5
    assert draw_mask(pruned, video).getpixel(TOP_LEFT) == pytest.approx((78, 102, 134), abs=1)


def test_a_thin_image_is_stretched_so_that_its_patches_show():
    pruned = prune_inputs(*inputs_of("internvl", "image", with_a_spot(32, 32, 0, 0)))
    sheet = draw_mask(pruned, Image.new("L", (2048, 1)))
    assert sheet.height == drawing.THINNEST + drawing.CAPTION + 2 * drawing.GAP


def test_bad_arguments():
    model, video = vlms.load("internvl")[0], vlms.media("video4", 0)
    pruned = prune_inputs(model, vlms.process("internvl", "video4 image a"))
    for arguments, options, message in [
        (({}, video), {}, "pruned must be the result of prune_inputs"),
        ((pruned, video), {"index": 2}, "index must be from 0 to 1, got 2"),
        ((pruned, video[:3]), {}, "the 4 frames that the model read, .* got 3"),
        ((pruned, video), {"index": 1}, "must be one image, as item 1 is, got 4 frames"),
        ((pruned, video), {"labels": ["a"]}, "one for each of 4 frames, got 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            draw_mask(*arguments, **options)
