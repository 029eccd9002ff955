"""Patch merging in `prune_inputs` and the switch, against the model's own vision tower."""

import contextlib
import copy
import warnings

import accelerate
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from tests.integrations import tower_oracle, vlms
from tests.integrations.oracle import BATCH, MIXED, assert_generate_alike, generate, hidden, plain
from tests.integrations.test_transformers_encoder import (
    ONE_OF_EACH_TOWER,
    assert_features_alike,
    features,
)
from tests.integrations.tower_oracle import still_camera
from tokensieve import patch_merge
from tokensieve.integrations.transformers import PatchCache, enable_pruning, prune_inputs
from tokensieve.integrations.transformers._encoder import dense_print
from tokensieve.integrations.transformers._encoder.merging import schedule
from tokensieve.perf import data
from tokensieve.reference.patch_reuse import as_rows

each_tower = pytest.mark.parametrize("kind", vlms.kinds(ONE_OF_EACH_TOWER))


@contextlib.contextmanager
def merging(model, share):
    """Make the plain model the oracle. `share` may be a function of a frame's or window's number.

    Its blocks run on all the patches, each with a copy of its group's row and rotary position. So
    a group counts in attention once for each of its patches, with no bias.
    """
    tower, blocks = tower_oracle.parts(model)
    leading, units, masks = int(tower.config.model_type.startswith(("clip", "internvl"))), [], []

    def start(rows, named):
        numbers = torch.arange(rows[..., 0].numel()).view(rows.shape[:-1])
        if rows.ndim == 2:  # The first block of a Qwen has its smallest groups.
            found = numbers.split(named["cu_seqlens"].diff().tolist())
        elif masks[-1] is None:
            found = numbers[:, leading:]
        else:
            found = [x[mask.flatten()] for x, mask in zip(numbers, masks[-1], strict=True)]
        units[:] = [(patches, patches.clone()) for patches in found]

    def before(number, _, arguments, named):
        if number == 1:
            start(arguments[0], named)
        rows = arguments[0].flatten(0, -2).clone()
        positions = torch.arange(len(rows))
        for unit, (patches, leaders) in enumerate(units):
            alive, owners, sizes = leaders.unique(return_inverse=True, return_counts=True)
            gone = (share(unit) if callable(share) else share) * number / len(blocks)
            count = min(len(alive) - round(len(patches) * (1 - gone)), len(alive) // 2)
            new = patch_merge.merge(
                rows[alive][None], sizes[None].float(), count, backend="reference"
            )
            index = new.index[0].tolist()
            odd = dict(zip(index[1::2], alive[1::2].tolist(), strict=True))
            leaders[:] = torch.tensor(list(map(odd.get, index, alive.tolist())))[owners]
            rows[patches], positions[patches] = new.rows[0, new.index[0, owners]], leaders
        if "position_embeddings" in named:
            named["position_embeddings"] = [x[positions] for x in named["position_embeddings"]]
        return (rows.view_as(arguments[0]), *arguments[1:]), named

    with contextlib.ExitStack() as stack:
        hooks = [(tower, lambda _, __, named: masks.append(named.get("patch_attention_mask")))]
        hooks += [(x, lambda *a, n=n: before(n, *a)) for n, x in enumerate(blocks, 1)]
        for module, hook in hooks:
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def assert_follows_the_oracle(model, inputs, share, **options):
    pruned = prune_inputs(model, inputs, merge=share, **options)
    with merging(model, share):
        assert_features_alike(pruned, prune_inputs(model, inputs))
    return pruned


@pytest.mark.parametrize("kind", vlms.kinds(quick=ONE_OF_EACH_TOWER))
def test_the_features_are_the_oracles_in_a_padded_batch_of_mixed_media(kind):
    model, inputs = vlms.load(kind)[0], vlms.process(kind, *BATCH)
    pruned = assert_follows_the_oracle(model, inputs, 0.75)
    assert pruned.computed == pytest.approx((0.625 + 0.3125) / 2, abs=0.04)
    assert torch.equal(pruned.kept, inputs["attention_mask"].bool())
    with pytest.raises(AssertionError, match="not close"):  # So the oracle is not the plain model.
        assert_features_alike(pruned, prune_inputs(model, inputs))


@settings(max_examples=8)
@given(share=st.floats(0.01, 0.999), seed=st.integers(0, 100))
def test_any_share_on_windows_of_several_sizes(share, seed):
    inputs = vlms.process("qwen2_5_vl", "An image and video4 b", first_seed=seed)
    assert_follows_the_oracle(vlms.load("qwen2_5_vl")[0], inputs, share)


def test_the_schedule_falls_evenly_and_at_most_halves():
    assert schedule(1024, 0.875, 12)[::5] == [949, 576, 203]
    assert schedule(1024, 0.875, 12)[-1] == 128
    assert (schedule(9, 0.99, 2), schedule(1, 0.99, 2)) == ([5, 3], [1, 1])


@each_tower
def test_with_a_method_it_equals_hiding_tokens_from_the_oracle(kind):
    model, inputs = vlms.load(kind)[0], vlms.process(kind, *BATCH)
    pruned = prune_inputs(model, inputs, method="vidcom2", q=0.5, merge=0.5)
    with merging(model, 0.5):
        assert_generate_alike(generate(model, pruned), hidden(model, inputs, pruned.kept))


@each_tower
def test_a_share_of_zero_gives_the_plain_models_logits(kind):
    model, inputs = vlms.load(kind)[0], vlms.process(kind, MIXED)
    pruned = prune_inputs(model, inputs, merge=0)
    assert pruned.computed == 1
    assert_generate_alike(generate(model, pruned), generate(model, plain(model, inputs)))


@pytest.mark.parametrize("layer", [-1, 1])
def test_llava_reads_the_layer_that_the_inputs_name(layer):
    inputs = vlms.process("llava", "An image b") | {"vision_feature_layer": layer}
    assert_follows_the_oracle(vlms.load("llava")[0], inputs, 0.75)


def test_padding_never_merges_and_stays_hidden_from_attention():
    inputs = vlms.process("idefics3", "An image b", "And image c")
    inputs["pixel_attention_mask"][0, :2, 20:] = 0
    assert_follows_the_oracle(vlms.load("idefics3")[0], inputs, 0.75)


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "internvl"])
def test_through_the_kernels_the_features_are_the_oracles(device, kind):
    model, inputs = vlms.load(kind)[0], vlms.process(kind, "An image b")
    pruned = prune_inputs(copy.deepcopy(model).to(device), inputs, merge=0.75, backend="triton")
    with merging(model, 0.75):
        assert_features_alike(pruned.to("cpu"), prune_inputs(model, inputs))


def test_offloaded_weights_and_autocast():
    model, inputs = copy.deepcopy(vlms.load("qwen2_5_vl")[0]), vlms.process("qwen2_5_vl", MIXED)
    expected = prune_inputs(model, inputs, merge=0.5)
    with torch.autocast("cpu"):
        assert all(x.isfinite().all() for x in features(prune_inputs(model, inputs, merge=0.5)))
    accelerate.cpu_offload(tower_oracle.parts(model)[0])
    assert_features_alike(prune_inputs(model, inputs, merge=0.5), expected)


def tokens_of(model, inputs, **options):
    """Return the features of each image and video."""
    found = []

    def note(tokens):
        found.append(tokens.clone())
        return torch.ones(tokens.shape[:2], dtype=torch.bool)

    with warnings.catch_warnings(action="ignore"):
        prune_inputs(model, inputs, method=note, **options)
    return found


@each_tower
def test_with_reuse_too_each_medium_takes_whichever_computes_less(kind):
    def draw(word, seed):
        pixels = vlms.media(word, 3 * seed)  # They all have one size.
        return np.repeat(pixels[:1], len(pixels), 0) if seed == 1 else pixels

    model = vlms.load(kind)[0]
    inputs = vlms.process(kind, "A video4 b video4 c", "An image d", media=draw)
    both, reused, merged = (
        tokens_of(model, inputs, **x)
        for x in ({"reuse": 0.08, "merge": 0.5}, {"reuse": 0.08}, {"merge": 0.5})
    )
    assert not any(map(torch.allclose, reused, merged))
    torch.testing.assert_close(both, [merged[0], reused[1], merged[2]], rtol=0, atol=1e-4)


def test_images_of_one_size_decide_together_and_a_patch_cache_means_reuse():
    def draw(_, seed):
        return vlms.media("image", [0, 0, 0, 3, 1][seed])

    model, options = vlms.load("qwen2_vl")[0], {"reuse": 0.08, "merge": 0.5}
    inputs = vlms.process("qwen2_vl", "image image image image image", media=draw)
    whole, merged = tokens_of(model, inputs), tokens_of(model, inputs, merge=0.5)
    torch.testing.assert_close(tokens_of(model, inputs, **options), [*whole[:4], merged[4]])
    torch.testing.assert_close(tokens_of(model, inputs, patch_cache=PatchCache(), **options), whole)


def test_pixelprune_takes_the_images_and_merging_the_videos():
    model = vlms.load("qwen2_vl")[0]
    inputs = vlms.process("qwen2_vl", "An image b video4 c", media=tower_oracle.page)
    options = {"method": "pixelprune", "threshold": 0.1}
    both, dropped, merged = (
        prune_inputs(model, inputs, **x)
        for x in (options | {"merge": 0.5}, options, {"merge": 0.5})
    )
    expected = [dropped._media[0].computed, merged._media[1].computed]
    torch.testing.assert_close([x.computed for x in both._media], expected)


def lines_of_print(lines, size=20):
    page = Image.new("RGB", (512, 512), "white")
    for line in range(lines):
        text = "market window doctor candle street silver radio river"[line % 5 :]
        at = 14, 14 + line * 1.6 * size
        ImageDraw.Draw(page).text(at, text, "black", ImageFont.load_default(size))
    return page


def share_merged(picture):
    pixels = torch.tensor(np.array(picture)).permute(2, 0, 1)[None] / 127.5 - 1
    is_printed = dense_print.printed(as_rows(pixels, 16))[0]
    return float(dense_print.limited(0.875, is_printed, torch.zeros(1024, dtype=torch.int64))[0])


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        ImageOps.invert,
        lambda x: x.point(lambda value: 150 + value // 3),
        lambda x: x.filter(ImageFilter.GaussianBlur(1)),
        lambda x: x.rotate(90),
    ],
    ids=["clean", "dark", "faint", "blurred", "sideways"],
)
def test_a_page_that_is_full_of_print_does_not_merge(change):
    assert share_merged(change(lines_of_print(14))) == 0


def test_some_print_halves_and_a_photo_or_one_line_merges_fully():
    with Image.open(data.FOLDER / "astronaut.jpg") as photo:
        with_a_panel = photo.copy()
        with_a_panel.paste(lines_of_print(6).crop((0, 0, 512, 200)), (0, 300))
        pictures = photo, lines_of_print(1), lines_of_print(4), with_a_panel
        assert list(map(share_merged, pictures)) == [0.875, 0.875, 0.5, 0.5]


@pytest.mark.parametrize("kind", ["qwen2_vl", "llava_onevision"])
def test_each_view_has_a_limit_of_its_own(kind, monkeypatch):
    printed, merged = [0.5, 0.2, 0, 0.5], [0, 0.5, 0.9, 0]

    def pretended(pixels):
        return torch.linspace(0, 1, pixels.shape[1]) < torch.tensor(printed)[:, None]

    monkeypatch.setattr(dense_print, "printed", pretended)
    model, inputs = vlms.load(kind)[0], vlms.process(kind, "A video8 b")
    pruned = prune_inputs(model, inputs, merge=0.9)
    with merging(model, merged.__getitem__):
        assert_features_alike(pruned, prune_inputs(model, inputs))


def test_a_page_gives_the_plain_models_bits_and_says_why():
    page = np.array(lines_of_print(20, 8).crop((16, 16, 80, 80)))
    model, inputs = (
        vlms.load("qwen2_vl")[0],
        vlms.process("qwen2_vl", "image", media=lambda *_: page),
    )
    with pytest.warns(UserWarning, match="merge skipped nothing: .* full of print"):
        pruned = prune_inputs(model, inputs, merge=0.875)
    assert all(map(torch.equal, features(pruned), features(prune_inputs(model, inputs))))


def test_windows_of_print_do_not_merge_on_a_page_that_is_mostly_blank():
    page = Image.new("RGB", (256, 256), "white")
    page.paste(lines_of_print(20, 8).crop((16, 16, 80, 80)), (64, 128))
    inputs = vlms.process("qwen2_5_vl", "image", media=lambda *_: np.array(page))
    (medium,) = prune_inputs(vlms.load("qwen2_5_vl")[0], inputs, merge=0.875)._media
    is_whole = torch.zeros(1, 32, 32, dtype=torch.bool)
    is_whole[:, 16:24, 8:16] = True
    assert torch.equal(medium.computed == 1, is_whole)


@pytest.mark.parametrize(
    ("merge", "error"),
    [(1, ValueError), (-0.1, ValueError), (np.nan, ValueError), (True, TypeError)],
)
def test_a_bad_share_is_refused(merge, error):
    with pytest.raises(error, match=r"merge must be a (fraction|number) in \[0, 1\)"):
        prune_inputs(vlms.load("qwen2_vl")[0], {}, merge=merge)


def switched(**options):
    model = copy.deepcopy(vlms.load("qwen2_vl")[0])
    enable_pruning(model, **options)
    return model


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({}, {"reuse": 0.08}),
        ({"reuse_tolerance": 0.1}, {"reuse": 0.08, "reuse_tolerance": 0.1}),
        ({"merge": 0.5}, {"merge": 0.5}),
        ({"method": None}, {}),
    ],
)
def test_the_switch_reuses_unless_something_else_is_chosen(given, meant):
    model = vlms.load("qwen2_vl")[0]
    inputs = vlms.process("qwen2_vl", "A video6 b", media=still_camera)
    expected = generate(model, prune_inputs(model, inputs, **meant))
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(generate(switched(**given), inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("prompt", ["An image b", "A video4 b"])
def test_with_no_options_it_says_once_what_would_help(prompt):
    model, inputs = switched(), vlms.process("qwen2_vl", prompt)
    with pytest.warns(UserWarning, match="next to nothing: .* pass merge=0.875") as caught:
        found = [generate(model, inputs) for _ in range(2)]
    assert len(caught) == 1
    assert_generate_alike(found[1], generate(vlms.load("qwen2_vl")[0], inputs))


def test_with_no_options_it_takes_features_that_are_already_encoded():
    model, inputs = vlms.load("qwen2_vl")[0], vlms.process("qwen2_vl", "An image b")
    expected = generate(model, inputs)
    encoded = model.get_image_features(inputs.pop("pixel_values"), inputs["image_grid_thw"])
    found = generate(switched(), inputs | {"mm_encoder_outputs": {"image": encoded}})
    assert_generate_alike(found, expected)


def test_the_first_picture_of_a_stream_gives_no_warning():
    inputs = vlms.process("qwen2_vl", "An image b")
    with warnings.catch_warnings(action="error"):
        generate(switched(), inputs | {"patch_cache": (cache := PatchCache())})
    assert cache.nbytes
