"""What is particular to MiniMax-H3, LTX-2, Stable Diffusion 3, Wan VACE and FLUX.2."""

import diffusers
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3.references import MiniMaxH3ImageReference
from PIL import Image

from tests.helpers import assert_same, randn
from tests.integrations.families import (
    AUTHORS,
    CACHES,
    SKIPPED,
    STEPS,
    Host,
    call_at,
    first_call,
    transformer,
    watch,
)
from tokensieve.integrations.diffusers import disable_step_cache, enable_step_cache
from tokensieve.step_cache import Calibrator, FirstBlockCache, MagCache, Schedule, TeaCache

NEW = ["flux2", "z-image", "sd3", "vace", "hunyuan 1.5", "ltx2", "h3"]


@pytest.mark.parametrize("method", CACHES)
@pytest.mark.parametrize("name", NEW)
def test_with_the_same_inputs_a_skipped_step_equals_a_computed_one(name, method):
    host = Host(name)
    call = first_call(host)
    right = call_at(host.model, 0, *call)
    enable_step_cache(host.model, cache := CACHES[method]())
    for step in range(3):
        torch.testing.assert_close(call_at(host.model, step, *call), right)
    assert cache.skipped_steps()[-1] == 2


@pytest.mark.parametrize("moving", ["hidden_states", "audio_hidden_states"])
@pytest.mark.parametrize("name", ["h3", "ltx2"])
def test_video_and_audio_must_both_allow_a_skip(name, moving):
    host = Host(name)
    args, still = first_call(host)
    moved = still | {moving: still[moving].flip(-1)}
    for cache in (FirstBlockCache(warmup_steps=0), TeaCache([1, 0], num_steps=4)):
        enable_step_cache(host.model, cache)
        for step in range(2):
            call_at(host.model, step, args, [still, moved][step])
        video, audio = cache.report()[1].errors
        if isinstance(cache, TeaCache):  # Its signal is taken before the two streams meet.
            assert (audio if moving == "hidden_states" else video) == 0
        cache.threshold = 0.999 * max(video, audio)
        assert min(video, audio) < 0.9 * cache.threshold  # So a pooled distance would skip.
        for step, kwargs in enumerate([still, moved, moved]):
            call_at(host.model, step, args, kwargs)
        assert cache.skipped_steps() == [2]


def test_magcaches_table_for_h3_bounds_the_error_of_video_and_of_audio():
    host = Host("h3")
    rows = [first_call(host)[1][name] for name in ("video_indices", "audio_indices")]
    enable_step_cache(host.pipeline, calibrator := Calibrator())
    before, after = watch(host.blocks[0], pre=True), watch(host.blocks[-1])
    host()
    norms = torch.cat([(y - x[0]).norm(dim=-1) for x, y in zip(before, after, strict=True)])
    ratios = torch.stack([(norms[1:] / norms[:-1])[:, each].mean(1) for each in rows])
    table = torch.tensor(calibrator.result().ratios)[1:, 0]
    torch.testing.assert_close(table, 1 + (ratios - 1).abs().amax(0))


@pytest.mark.parametrize("method", CACHES)
def test_h3s_ref2va_model(method):
    host = Host("h3", kind="MiniMaxH3Ref2VACoreDenoiseStep")
    references = {
        "normalized_references": [MiniMaxH3ImageReference(Image.new("RGB", (32, 32)))],
        "condition_latents": [randn(1, 24, 1, 2, 2)],
        "audio_condition_latents": [],
    }
    plain, results = host(**references), []
    enable_step_cache(host.pipeline, Schedule(range(STEPS)))
    assert_same([host(**references)], [plain])
    for target in (host.pipeline, host.model):  # The reference's own time does not rise.
        enable_step_cache(target, cache := CACHES[method]())
        results.append(host(**references))
        assert cache.skipped_steps() == SKIPPED[method]
    assert_same(results[:1], results[1:])
    assert not torch.equal(results[0], plain)
    disable_step_cache(host.pipeline)
    assert_same([host(**references)], [plain])


def test_ltx2s_three_guidance_calls_are_three_branches():
    host = Host("ltx2")
    options = {"stg_scale": 1, "modality_scale": 3, "spatio_temporal_guidance_blocks": [1]}
    attended = watch(host.blocks[0].attn1.to_q)
    enable_step_cache(host.pipeline, cache := CACHES["tea"]())
    host(**options)
    assert [cache.skipped_steps(branch) for branch in range(3)] == [SKIPPED["tea"]] * 3
    assert len(attended) == 3 * (STEPS - len(SKIPPED["tea"]))  # The signal costs no attention.


@pytest.mark.parametrize("enabled", ["pipeline", "model"])
@pytest.mark.parametrize("layers", [[0], [1], [2], [0, 1], [0, 1, 2]])
def test_sd3s_call_with_layers_left_out_is_a_branch_of_its_own(layers, enabled):
    host = Host("sd3")
    options = {"skip_guidance_layers": layers, "skip_layer_guidance_stop": 0.6}
    plain = host(**options)
    enable_step_cache(getattr(host, enabled), FirstBlockCache(threshold=0))
    assert_same([host(**options)], [plain])
    enable_step_cache(getattr(host, enabled), cache := CACHES["tea"]())
    host(**options)
    assert cache.skipped_steps(0) == SKIPPED["tea"]
    assert cache.skipped_steps(1) == ([2, 3] if len(layers) < 3 else [])


@pytest.mark.parametrize("method", CACHES)
@pytest.mark.parametrize("layers", [[0, 1], [0, 2]])
def test_vaces_blocks_are_skipped_unless_a_hint_follows_the_last_block(layers, method):
    host = Host("vace", transformer("vace", vace_layers=layers))
    call = first_call(host)
    right = call_at(host.model, 0, *call)
    enable_step_cache(host.model, cache := CACHES[method]())
    hints, first = watch(host.model.vace_blocks[-1]), watch(host.blocks[0])
    for step in range(STEPS):
        torch.testing.assert_close(call_at(host.model, step, *call), right)
    computed = STEPS - len(cache.skipped_steps())
    assert computed < STEPS
    assert len(hints) == (STEPS if 2 in layers else computed)
    assert len(first) == (STEPS if method == "first block" else computed)


def test_flux2s_residual_reaches_across_the_join_of_its_streams():
    model = transformer("flux2", guidance_embeds=True)
    host = Host("flux2", model, diffusers.Flux2Pipeline)
    before, after = watch(model.x_embedder), watch(model.norm_out, pre=True)
    enable_step_cache(host.pipeline, cache := MagCache([1.0], retention_ratio=0.5, **AUTHORS))
    host(guided=False, steps=4)
    residuals = [y[0] - x for x, y in zip(before, after, strict=True)]
    assert cache.skipped_steps() == [2, 3]
    torch.testing.assert_close(residuals[2:], [residuals[1]] * 2)
    assert not torch.allclose(residuals[0], residuals[1], atol=1e-3)
