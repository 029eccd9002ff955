"""The three steps on tensors: their noise, their arguments, and their place in PyTorch."""

import numpy as np
import pytest
import torch

from tests.helpers import assert_same, randn
from tokensieve import ref2va
from tokensieve.perf.harness.parity import ParityError
from tokensieve.perf.suites.ref2va import (
    GOLDEN,
    empty_noise_cache,
    frames,
    moments,
    original,
    statistics,
)
from tokensieve.perf.suites.ref2va.parity import require_anchor, verify_visual
from tokensieve.reference.ref2va import patchify

MEAN, STD = statistics("latents")
X, SOUND, BYTES = torch.zeros(1, 48, 1, 2, 2), torch.zeros(2, 24, 3), frames((1, 2, 2))


def test_trimming():
    kept = {n: min(n, ref2va.trim_num_frames(n)) for n in (1, 5, 21, 22, 38, 39, 124, 140)}
    assert kept == {1: 1, 5: 5, 21: 21, 22: 22, 38: 22, 39: 39, 124: 124, 140: 124}


def test_reordering_keeps_each_sample_and_moves_the_blends_noise(device, backend):
    a, b = moments((1, 2, 4), (2, 2, 6), device=device)

    def anchor(inputs, clean_time):
        return ref2va.visual_anchor(inputs, MEAN, STD, clean_time=clean_time, backend=backend)

    assert_same([anchor([b, a], 1)], [anchor([a, b], 1).roll(-2, 0)])
    for order in ([a, b], [b, a]):
        generator = torch.Generator().manual_seed(42)
        noise = [torch.randn(x[:, :24].shape, generator=generator) for x in order]
        assert_same([anchor(order, 0)], [torch.cat([patchify(x, (1, 2, 2)) for x in noise])])
    assert not torch.equal(anchor([b, a], 0.999), anchor([a, b], 0.999).roll(-2, 0))


def test_a_rows_values_run_over_channel_and_then_patch():
    z = torch.arange(2 * 4 * 4).view(1, 2, 1, 4, 4)
    assert patchify(z, (1, 2, 2))[1].tolist() == [2, 3, 6, 7, 18, 19, 22, 23]


def test_the_global_generator_and_the_inputs_are_untouched(device, backend):
    (x,) = moments((1, 2, 4), device=device)
    before, state = x.clone(), torch.get_rng_state()
    empty_noise_cache()
    anchor = ref2va.visual_anchor([x.requires_grad_()], MEAN, STD, backend=backend)
    expected = anchor.clone()
    anchor.zero_()
    assert not anchor.requires_grad
    assert_same(
        [x, torch.get_rng_state(), ref2va.visual_anchor([x], MEAN, STD, backend=backend)],
        [before, state, expected],
    )


def test_statistics_in_any_form(device, backend):
    inputs = moments((1, 2, 2), device=device)
    expected = ref2va.visual_anchor(inputs, MEAN, STD, backend=backend)
    for form in (
        torch.Tensor.tolist,
        torch.Tensor.numpy,
        list,
        lambda x: list(x.numpy()),
        lambda x: x.numpy()[::-1].astype(">f4")[::-1],
        lambda x: x.double().to(device).view(1, -1, 1, 1, 1),
        lambda x: x.to(device).repeat_interleave(2)[::2],
    ):
        actual = ref2va.visual_anchor(inputs, form(MEAN), form(STD), backend=backend)
        assert_same([actual], [expected])


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
@pytest.mark.parametrize(
    ("mean", "std", "name"),
    [
        (0.0, 0.0, "latents_std"),
        (0.0, -1.0, "latents_std"),
        (0.0, np.nan, "latents_std"),
        (np.inf, 1.0, "latents_mean"),
    ],
)
def test_statistics_on_the_host_are_checked_in_any_form(device, backend, form, mean, std, name):
    vectors = form([0.0] * 23 + [mean]), form([1.0] * 23 + [std])
    for anchor, x in ((ref2va.visual_anchor, X), (ref2va.audio_anchor, SOUND)):
        with pytest.raises(ValueError, match=f"each of {name} must be from"):
            anchor([x.to(device)], *vectors, backend=backend)


def with_numbers(pixels, x, mean, std, patch, clean_time, seed, backend):
    options = {"patch_size": patch, "clean_time": clean_time, "seed": seed, "backend": backend}
    return (
        ref2va.normalize_pixels(pixels, mean, std, backend=backend),
        ref2va.visual_anchor([x], mean, std, **options),
    )


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("form", [np.array, torch.tensor])
def test_numbers_from_numpy_and_torch_act_as_pythons(device, backend, form, compiled):
    torch.compiler.reset()
    call = torch.compile(with_numbers, backend="eager") if compiled else with_numbers
    tensors = BYTES.to(device), randn(1, 6, 1, 2, 4).to(device)
    for seed in (7, 2**40 + 8):
        numbers = [0.5, 0.25, seed % 2 / 8], [1.0, 2.0, 4.0], [1, 1, 2], 0.5, seed
        expected = with_numbers(*tensors, *numbers, backend)
        assert_same(call(*tensors, *(form(x)[()] for x in numbers), backend), expected)
    with pytest.raises(ValueError, match="each of latents_std must be from"):
        (torch.compile(ref2va.audio_anchor, backend="eager") if compiled else ref2va.audio_anchor)(
            [SOUND.to(device)], form([0.0] * 24), form([0.0] * 24), backend=backend
        )


def test_an_array_of_integers_is_taken_as_a_list_is():
    anchor = ref2va.audio_anchor([torch.full((2, 1, 1), 5.0)], np.array([1]), np.array([2]))
    assert anchor.tolist() == [[2.0], [2.0]]


def test_nothing_gives_empty_results(device, backend):
    results = (
        ref2va.visual_anchor([], *statistics("latents", device), backend=backend),
        ref2va.audio_anchor((), [0] * 32, [1] * 32, backend=backend),
        ref2va.normalize_pixels(BYTES.to(device)[:0], backend=backend),
    )
    assert [x.shape for x in results] == [(0, 96), (0, 32), (1, 3, 0, 2, 2)]
    assert {x.dtype for x in results} == {torch.float32}


def test_the_rivals_give_our_results():
    require_anchor(
        original.visual(GOLDEN["moments"], MEAN, STD), GOLDEN["visual_anchor"], MEAN, STD
    )
    assert_same(
        [original.pixels(BYTES), original.audio(GOLDEN["audio_latents"][0], *statistics("audio"))],
        [ref2va.normalize_pixels(BYTES), GOLDEN["audio_anchor"][:14]],
    )


@pytest.mark.parametrize(
    ("count", "error", "message"),
    [
        (3, 1e-4, None),
        (4, 1e-4, "4 of 3456"),
        (1, 1e-2, "over a float16"),
        (1, torch.nan, "over a"),
    ],
)
def test_the_checker_allows_only_a_few_tipped_roundings(count, error, message):
    right = GOLDEN["visual_anchor"]
    wrong = right.clone()
    wrong.view(-1)[right.flatten().topk(count).indices] += error
    if message is None:
        assert require_anchor(wrong, right, MEAN, STD) == count
    else:
        with pytest.raises(ParityError, match=message):
            require_anchor(wrong, right, MEAN, STD)


@pytest.mark.parametrize("error", [1e-4, -1e-4, torch.nan, torch.inf])
def test_the_oracle_refuses_one_wrong_value(monkeypatch, error):
    inputs, right = moments((1, 2, 4)), ref2va.visual_anchor
    wrong = right(inputs, MEAN, STD)
    wrong[1, 5] += error
    monkeypatch.setattr(ref2va, "visual_anchor", lambda *_, **__: wrong)
    with pytest.raises(ParityError, match="1 of 192 values are off"):
        verify_visual(inputs, MEAN, STD, backend="reference")


def test_the_oracle_bounds_the_share_of_tips_and_allows_for_cancellation(monkeypatch):
    (x,) = moments((2, 48, 84))
    with monkeypatch.context() as patches:
        patches.setattr("tokensieve.perf.suites.ref2va.parity.TIPPED_SHARE", 1e-5)
        with pytest.raises(ParityError, match="roundings are tipped"):
            verify_visual([x], MEAN, STD, backend="reference")
    x[:, :24], x[:, 24:] = x[:, :24] * 400, 12.3
    assert verify_visual([x], MEAN, STD, backend="reference")


def everything(pixels, x, sound, mean, backend):
    return (
        ref2va.normalize_pixels(pixels, backend=backend),
        ref2va.visual_anchor([x, x[:, :, :1]], mean, [2.0] * 24, backend=backend),
        ref2va.audio_anchor([sound], [0.5] * 24, mean.exp(), backend=backend),
    )


def inputs(size, device):
    pixels, (x,) = frames((size, 2, 5), device), moments((size, 2, 4), device=device)
    return pixels, x, randn(2, 24, size).to(device), MEAN.to(device)


def test_the_default_dtype_and_inference_mode_change_nothing(device, backend):
    arguments = inputs(2, device)
    expected = everything(*arguments, backend)
    empty_noise_cache()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.autocast(device.type):
            assert_same(everything(*arguments, backend), expected)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(everything(*arguments, backend), expected)


GOOD = {
    "normalize_pixels": {"frames": BYTES},
    "visual_anchor": {"moments": [X], "latents_mean": MEAN, "latents_std": STD},
    "audio_anchor": {"latents": [SOUND], "latents_mean": MEAN, "latents_std": STD},
}
BAD = {
    "normalize_pixels": [
        ("frames", BYTES.float(), TypeError, "frames must be uint8"),
        ("frames", np.zeros((1, 2, 2, 3), np.uint8), TypeError, "frames must be a tensor"),
        ("frames", BYTES[0], ValueError, r"\[T, H, W, 3\], got \[2, 2, 3\]"),
        ("frames", BYTES.movedim(3, 1), ValueError, r"\[T, H, W, 3\], got \[1, 3, 2, 2\]"),
        ("frames", BYTES.expand(2**29, 2, 2, 3), ValueError, "2,147,483,647 pixels"),
        ("mean", (0.5,), ValueError, "mean must have 3 entries"),
        ("std", (1, 0, 1), ValueError, "each of std must be from 1e-30"),
    ],
    "visual_anchor": [
        ("moments", X, TypeError, "moments must be a list"),
        ("moments", [X, None], TypeError, "moments of reference 1 must be a tensor"),
        ("moments", [X, X[:, :24]], ValueError, r"reference 1 must have shape \[1, 48, T, H, W\]"),
        ("moments", [X.expand(2, -1, -1, -1, -1)], ValueError, r"reference 0 .* got \[2, 48"),
        ("moments", [X, X[:, :, :0]], ValueError, "reference 1 .* no size of 0"),
        ("moments", [X, X, X[..., :1]], ValueError, "does not divide the latent of reference 2"),
        ("moments", [X, X.to("meta")], ValueError, "reference 1 is on meta"),
        ("moments", [X.double()], TypeError, "float64 on the reference backend"),
        ("moments", [X.expand(-1, -1, 2**29, -1, -1)], ValueError, "1,073,741,824 positions"),
        ("latents_mean", None, TypeError, "latents_mean must be a sequence of numbers"),
        ("latents_mean", MEAN.view(2, 12), ValueError, r"latents_mean must have shape \[C\]"),
        ("latents_mean", MEAN.to("meta"), ValueError, "latents_mean must be on .* got meta"),
        ("latents_std", STD[:5], ValueError, "latents_std must have 24 entries"),
        ("latents_std", [0.0] * 24, ValueError, "each of latents_std must be from 1e-30"),
        ("patch_size", 2, TypeError, "patch_size must be three integers"),
        ("patch_size", (1, 0, 2), ValueError, "patch_size must be from 1 to 64, got 0"),
        ("patch_size", (2, 2, 2), ValueError, r"patch \(2, 2, 2\) does not divide"),
        ("clean_time", 999, ValueError, r"clean_time must be a fraction in \[0, 1\]"),
        ("seed", np.uint64(2**63), ValueError, "seed must be from 0 to"),
        ("seed", None, TypeError, "seed must be an integer"),
    ],
    "audio_anchor": [
        ("latents", [SOUND, SOUND[:1]], ValueError, r"reference 1 must have shape \[2, 24, L\]"),
        ("latents", [SOUND.mT], ValueError, r"reference 0 .* got \[2, 3, 24\]"),
        ("latents", [SOUND.int()], TypeError, "latents of reference 0 must be float32"),
    ],
}


@pytest.mark.parametrize(
    ("function", "name", "value", "error", "message"),
    [(function, *case) for function, cases in BAD.items() for case in cases],
)
def test_bad_arguments_are_refused_before_any_launch(
    monkeypatch, function, name, value, error, message
):
    monkeypatch.delattr("tokensieve.kernels._device.enter")
    with pytest.raises(error, match=message):
        getattr(ref2va, function)(**{**GOOD[function], name: value}, backend="triton")
