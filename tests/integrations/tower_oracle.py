"""The oracles of patch reuse and PixelPrune: a model's own vision tower, on all the patches.

For reuse, hooks overwrite each reused row with its source's, before the first block and after every
block. They replay the decisions of the run under test, and check each against the rule. For
PixelPrune, the tower's attention is given a mask that hides the dropped patches as keys.
"""

import contextlib
import itertools
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn.functional import pad, scaled_dot_product_attention, unfold
from transformers import AttentionInterface
from transformers.vision_utils import get_vision_window_index

from tests.integrations import vlms
from tokensieve import patch_reuse, pixelprune
from tokensieve.perf.suites.patch_reuse.parity import require_spread
from tokensieve.reference.patch_reuse import with_sources

THRESHOLD = 0.08
SPREADING = {"reuse": THRESHOLD, "reuse_tolerance": 0.15}  # Random weights spread less.


def still_camera(word, seed):
    """Stand in for `vlms.media`. A video is one picture with faint noise and a moving square."""
    pixels, generator = vlms.media(word, seed), np.random.default_rng(seed)
    if word != "image":
        pixels[:] = pixels[0] // 2
        pixels += generator.integers(2, size=pixels.shape, dtype=np.uint8)
        for number, frame in enumerate(pixels):
            frame[20:32, 16:32] += 6 * (number // 2 % 2)  # A faint change beside it.
            frame[9:20, 17 + 5 * number :][:, :12] = 255
    return pixels


def page(word, seed):
    """Stand in for `vlms.media`. An image is almost white, with a few blocks of noise."""
    if word != "image":
        return still_camera(word, seed)
    generator = np.random.default_rng(seed)
    pixels = generator.integers(254, 256, size=(64 + 16 * (seed % 3), 96, 3), dtype=np.uint8)
    for top, left in generator.integers(56, size=(3, 2)):
        pixels[top : top + 7, left : left + 13] = generator.integers(256, size=(7, 13, 3))
    return pixels


def parts(model):
    """Return the tower and its blocks."""
    core = model.model
    tower = next(
        getattr(core, x) for x in ("visual", "vision_model", "vision_tower") if hasattr(core, x)
    )
    name = next(x for x, _ in tower.named_modules() if x.endswith(("blocks", "layers", "layer")))
    return tower, tower.get_submodule(name)


@contextlib.contextmanager
def skipping(
    model,
    inputs,
    words,
    pruned,
    *,
    reuse=None,
    reuse_tolerance=0.4,
    threshold=None,
    keep_last=False,
):
    """Make the plain model the oracle of `pruned`, for inputs whose media are the given words.

    It yields a list with masks for each item that a threshold applies to: `[1 + blocks, T, P]`
    for the patches that the pixels choose, and then for those that each block computes.
    """
    tower, blocks = parts(model)
    call, masks = SimpleNamespace(), []
    has_class_token = tower.config.model_type.startswith(("clip", "internvl"))
    replayed = itertools.cycle(x.computed for x in pruned._media if x.layout.is_video)

    def decide(_, arguments, named):
        pixels = arguments[0] if arguments else named["pixel_values"]
        call.items, visible = [], []
        for frames, side, is_video in _items(model, inputs, words, pixels):
            computed = torch.ones(1 + len(blocks), *frames.shape[:2], dtype=torch.bool)
            seen, grid = computed[0].clone(), _grid(model, frames, side)
            if is_video and reuse is not None:
                later_blocks = torch.arange(len(blocks)).flip(0).view(-1, 1, 1, 1)
                computed[0][:, grid] = _changed(frames[:, grid], reuse)
                computed[1:, :, grid] = (next(replayed) * len(blocks)).round() > later_blocks
                masks.append(computed)
            if not is_video and threshold is not None:
                seen = _unpredicted(model, frames, side, threshold, keep_last)
                masks.append(seen.expand_as(computed))
            call.items.append(pad(computed, (int(has_class_token), 0), value=True))
            visible.append(pad(seen, (int(has_class_token), 0), value=True).flatten())
        call.sizes = [x[0].numel() for x in call.items]
        call.order = torch.arange(sum(call.sizes))
        if hasattr(tower, "window_size"):
            sizes = 2, tower.window_size, tower.patch_size
            units = get_vision_window_index(named["grid_thw"], *sizes)[0]
            call.order = call.order.view(-1, 4)[units].flatten()
        call.visible, call.at = torch.cat(visible)[call.order], 0

    def by_item(rows):
        split = rows.flatten(0, -2)[call.order.argsort()].split(call.sizes)
        return [(x.unflatten(0, y.shape[1:]), y) for x, y in zip(split, call.items, strict=True)]

    def overwritten(stage, rows):
        taken = [
            x[with_sources(computed[stage]).source, torch.arange(x.shape[1])].flatten(0, 1)
            for x, computed in by_item(rows)
        ]
        return torch.cat(taken)[call.order].view(rows.shape)

    def check_decisions(number, _, arguments):
        for outputs, computed in by_item(arguments[0]):
            before, after = computed[number : number + 2]
            require_spread(outputs, before, reuse_tolerance, with_sources(after), rtol=1e-3)

    def masked(_, query, key, value, *__, scaling, **___):
        """The Qwens call this for each frame or window in turn, and the others for all at once."""
        count = key.shape[0] * key.shape[2]
        visible = call.visible[call.at : call.at + count].view(len(key), 1, 1, -1)
        call.at = (call.at + count) % len(call.visible)
        visible = visible | ~visible.any(-1, keepdim=True)  # Nothing reads an empty window.
        return scaled_dot_product_attention(query, key, value, visible, scale=scaling).transpose(
            1, 2
        ), None

    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(tower.register_forward_pre_hook(decide, with_kwargs=True))
        enter(blocks[0].register_forward_pre_hook(lambda _, x: (overwritten(0, x[0]), *x[1:])))
        for n, block in enumerate(blocks):
            enter(
                block.register_forward_hook(lambda *x, n=n: overwritten(n + 1, x[2]), prepend=True)
            )
            (projection,) = (
                module
                for name, module in block.named_modules()
                if name.endswith(("attn.out_proj", "attn.proj", "attention.projection_layer"))
            )
            enter(projection.register_forward_pre_hook(partial(check_decisions, n)))
        if threshold is not None:
            AttentionInterface.register("masked", masked)
            stack.callback(
                setattr, tower.config, "_attn_implementation", tower.config._attn_implementation
            )
            tower.config._attn_implementation = "masked"
        yield masks


def _items(model, inputs, words, pixels):
    """Yield each item's `[T, P, D]` patches, the patches in a row, and whether it is a video."""
    if pixels.ndim == 2:
        is_video = len(pixels) == len(inputs.get("pixel_values_videos", ())) and pixels.equal(
            inputs["pixel_values_videos"]
        )
        grids = inputs["video_grid_thw" if is_video else "image_grid_thw"]
        for part, (t, _, w) in zip(
            pixels.split(grids.prod(1).tolist()), grids.tolist(), strict=True
        ):
            yield part.unflatten(0, (t, -1)), w, is_video
        return
    size = np.ravel(model.config.vision_config.patch_size)[0].item()
    patches, side = unfold(pixels, size, stride=size).transpose(1, 2), pixels.shape[-1] // size
    if model.config.model_type.startswith("llava"):
        videos = inputs["pixel_values_videos"]
        is_video = pixels.equal(videos.flatten(0, 1))
        yield from ((x, side, is_video) for x in patches.split(videos.shape[1]))
        return
    processor, start = vlms.load(model.config.model_type)[1], 0
    for word, medium in words:
        count = len(medium)
        if word == "image":
            more = {"crop_to_patches": True} if model.config.model_type == "internvl" else {}
            tiles = processor.image_processor([medium], return_tensors="pt", **more)["pixel_values"]
            count = tiles.shape[-4]
        yield patches[start : start + count], side, word != "image"
        start += count


def _grid(model, frames, side):
    """Return the number of each patch, arranged as they lie in the picture."""
    numbers = torch.arange(frames.shape[1])
    if hasattr(model.model, "visual"):  # The four patches of a token are consecutive.
        numbers = numbers.view(-1, side // 2, 2, 2).permute(0, 2, 1, 3)
    return numbers.reshape(-1, side)


def _changed(patches, threshold):
    """Return which `[T, rows, columns, D]` patches changed, or faintly did beside such a one."""
    changed, faintly = (
        patch_reuse.select(patches.flatten(1, 2), x, backend="reference").mask.view(
            patches.shape[:3]
        )
        for x in (threshold, threshold / 4)
    )
    result = changed.clone()
    for t, y, x in faintly.nonzero().tolist():
        result[t, y, x] = changed[t, max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2].any()
    return result


def _unpredicted(model, frames, side, threshold, keep_last):
    """Return the `[T, P]` mask of the patches whose tokens PixelPrune keeps. A token has 2×2."""
    numbers = _grid(model, frames, side).view(-1, 2, side // 2, 2).transpose(1, 2).flatten(2)
    kept = pixelprune.select(frames[:, numbers].flatten(3), threshold, backend="reference")
    kept[:, -1, -1] |= keep_last
    mask = torch.zeros(frames.shape[:2], dtype=torch.bool)
    mask[:, numbers] = kept[..., None]
    return mask
