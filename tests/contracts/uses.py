"""One use of each algorithm's public functions, for the tests that every op must pass.

A use is a function of tensors, numbers and a backend, and gives tensors. Its inputs come in two
sizes, 0 and 1, and are not contiguous where that is allowed.
"""

import torch

from tests.helpers import astronaut, bunny, randn
from tokensieve import (
    cdpruner,
    divprune,
    evs,
    patch_attention,
    patch_merge,
    patch_reuse,
    pixelprune,
    ref2va,
    step_cache,
    text_diffusion,
    unmask,
    vidcom2,
)
from tokensieve.perf.suites.patch_attention import ragged
from tokensieve.perf.suites.patch_merge import sizes_for
from tokensieve.perf.suites.patch_reuse import synthetic, with_a_mask
from tokensieve.perf.suites.pixelprune import gradients
from tokensieve.perf.suites.ref2va import frames, moments, statistics
from tokensieve.perf.suites.step_cache import neighbours
from tokensieve.perf.suites.text_diffusion import logits as text_logits
from tokensieve.perf.suites.unmask import logits as speech_logits
from tokensieve.step_cache import _streams

USES = {}


def use(make):
    """Enter a function under its name, with `make(size, device)` for its inputs."""
    return lambda function: USES.setdefault(
        function.__name__.removeprefix("use_"), (make, function)
    )


def video(size, device):
    tokens = bunny(5 + 5 * size, 4 - size, 12).to(device).transpose(0, 1)
    tokens[0, 1, 2] = torch.inf
    return tokens, (0.5, 0.9)[size]


def pruned(module, tokens, q, keep, backend):
    (count, per_frame, _), rows = tokens.shape, tokens.flatten(0, 1)
    return (
        *module.select(tokens, q, backend=backend),
        rows[module.select(tokens, keep=keep, backend=backend).indices] > 0,
        rows[: module.compute_retained_tokens_count(per_frame, count, q)] > 0,
        module.compute_retention_mask(rows, [count, per_frame, 1], 1, q, backend=backend),
    )


@use(video)
def use_vidcom2(tokens, q, backend):
    channels = vidcom2.low_variance_channels(tokens, tokens.shape[2] // 2, backend=backend)
    similarities = vidcom2.gaussian_similarity(tokens, channels, backend=backend)
    return *pruned(vidcom2, tokens, q, tokens.shape[0] + 3, backend), *similarities


@use(video)
def use_evs(tokens, q, backend):
    return pruned(evs, tokens, q, tokens.shape[1] + 2, backend)


def image(size, device):
    tokens, text = astronaut(10 + 11 * size, 16, device)
    return tokens, text, tokens @ tokens.T, tokens[:, 0].abs()


@use(image)
def use_cdpruner(tokens, text, kernel, r, backend):
    keep, batch = cdpruner.keep_count(tokens.shape[0], 75), tokens.view(-1, 2, 8).transpose(0, 1)
    return (
        cdpruner.relevance(tokens, text, negate=True, backend=backend),
        cdpruner.select(tokens, text, keep, backend=backend),
        cdpruner.select(batch, text[:, :8], 3, weighting="exp", split=True, backend=backend),
        cdpruner.greedy_map(kernel, keep, backend=backend),
        *cdpruner.select([tokens, tokens[3:]], None, 2, relevance=[r, r[3:]], backend=backend),
    )


@use(lambda size, device: (randn(2, 9, 8).to(device)[:, 2 * size :], 3 + size))
def use_divprune(tokens, keep, backend):
    return [divprune.select(tokens, keep, backend=backend)]


@use(lambda size, device: (gradients((2 + size, 4, 3, 12), device).transpose(1, 2), 0.1 / 2**size))
def use_pixelprune(tokens, threshold, backend):
    batch = pixelprune.select(tokens, threshold, backend=backend)
    return batch, pixelprune.select(tokens[0], backend=backend)


def patches(size, device):
    pixels = synthetic((4 + size, 3, 12, 5 + 3 * size), device).mT
    return pixels, *with_a_mask(synthetic((4 + size, 6, 8), device)), (0.05, 0.02)[size]


@use(patches)
def use_patch_reuse(pixels, outputs, mask, threshold, backend):
    return (
        *patch_reuse.select(pixels, threshold, patch_size=4, backend=backend),
        *patch_reuse.select(pixels[:, 0], backend=backend),
        *patch_reuse.spread(outputs, mask, threshold, backend=backend),
    )


def groups(size, device):
    return [*vars(ragged([(3, 5), (0, 2), (4, 0), (2 + size, 20)], 8, device=device)).values()][:7]


@use(groups)
def use_patch_attention(*tensors, backend):
    return patch_attention.attend(*tensors, backend=backend)


def rows(size, device):
    found = randn(2, 8, 9 + 3 * size).to(device).mT
    return found, sizes_for(found), 3 + size


@use(rows)
def use_patch_merge(*arguments, backend):
    return patch_merge.merge(*arguments, backend=backend)


def speech(size, device):
    c, u = (x.clone() for x in speech_logits((2, 2, 3 + size, 21), device))
    c[0, 0, 0, 3] = torch.inf
    return c, u, torch.tensor([1, 2], device=device), 2 + size


@use(speech)
def use_unmask(c, u, counts, index, backend):
    canvas, results = counts.new_full(c.shape[:3], 20), []
    for temperature, count in ((0, index), (1, 1)):
        pair = unmask.predict_tokens_with_scoring(c, u, 20, 2, temperature, backend=backend)
        unmask.apply_reveal(canvas, *pair, count, 20, 5, 5 * temperature, backend=backend)
        results += [*pair, canvas.clone()]
    unmask.step(
        canvas, c, u, mask_id=20, reveal_counts=counts, seeds=counts, step_index=index,
        lengths=counts + 1, class_temperature=0.5, guidance_scale=counts - 1.0, backend=backend,
    )  # fmt: skip
    return *results, canvas


@use(lambda size, device: (text_logits((2, 1 + size, 9), device), torch.arange(2, device=device)))
def use_text_diffusion(logits, seeds, backend):
    results, shared = [], {"mask_id": 8, "step_index": 0, "seeds": seeds, "temperature": 1.0}
    for options in (
        {"top_p": 0.9},
        {"top_k": 3, "reveal_counts": seeds, "score": "margin", "threshold": seeds / 2},
    ):
        tokens = seeds.new_full(logits.shape[:2], 8)
        results += [
            *text_diffusion.step(tokens, logits, backend=backend, **shared, **options),
            tokens,
        ]
    return results


def streams(size, device):
    return [x.mT for side in neighbours([(3 + 4 * size, 4), (2, 5)], device) for x in side]


@use(streams)
def use_step_cache(*tensors, backend):
    a, b = list(tensors[:2]), list(tensors[2:])
    distance = step_cache.relative_l1(a, b, backend=backend)
    return distance, step_cache.magnitude_ratio(a[0], b[0], backend=backend)


def passes_of_a_step_cache(*tensors, backend):
    """These ops are private, and a cache calls them outside any graph."""
    a, b = list(tensors[:2]), list(tensors[2:])
    _streams.l1_sums(a, b, True, backend)
    _streams.residual_sums(a, b, b, backend)
    _streams.snapshot(a, backend)
    _streams.apply_residuals(a, b, backend)
    _streams.apply_forecast(a, b, b, 2, 3, backend)
    _streams.store_residuals(a, b, backend)


def references(size, device):
    pixels, (x,) = frames((2 + size, 5, 2), device), moments((2 + size, 2, 4), device=device)
    mean = statistics("latents")[0].to(device, copy=True)
    return pixels.transpose(1, 2), x, randn(2, 24, 2 + size).to(device), mean


@use(references)
def use_ref2va(pixels, x, sound, mean, backend):
    return (
        ref2va.normalize_pixels(pixels, backend=backend),
        ref2va.visual_anchor([x, x[:, :, :1].mT.half()], mean, [2.0] * 24, backend=backend),
        ref2va.audio_anchor([sound, sound[..., :1]], [0.5] * 24, mean.exp(), backend=backend),
    )
