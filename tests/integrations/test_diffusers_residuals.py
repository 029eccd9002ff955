"""A residual is valid only for the call that it came from, in diffusers' real pipelines."""

from types import SimpleNamespace

import diffusers
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3.references import MiniMaxH3ImageReference
from PIL import Image

from tests.helpers import assert_same
from tests.integrations.families import (
    CACHES,
    STEPS,
    Host,
    call_at,
    first_call,
    noise,
    transformer,
)
from tokensieve.integrations.diffusers import Family, enable_step_cache
from tokensieve.step_cache import Calibrator, FirstBlockCache, MagCache, Schedule, TeaCache


def reasons(cache):
    return {row.step: row.reason for row in cache.report() if row.branch == 0 and row.reason}


@pytest.mark.parametrize("name", ["flux", "wan"])
def test_a_prompt_that_a_callback_swaps_in_reaches_the_picture(name):
    def request(seed):
        def swap(pipeline, step, *_):
            return {"prompt_embeds": 3 * noise(1, 5, 8, seed=seed)} if step == 4 else {}

        return host(guided=False, callback_on_step_end=swap)

    host = Host(name)
    uncached = (request(1) - request(2)).norm()
    cache = enable_step_cache(host.pipeline, CACHES["forecast"]())
    assert (request(1) - request(2)).norm() > uncached / 2
    assert (reasons(cache)[5], cache.skipped_steps()) == ("new encoder_hidden_states", [2, 3, 6, 7])


class ControlNet(diffusers.FluxControlNetModel):
    """It gives other samples at each step, as a real one does."""

    def forward(self, hidden_states, conditioning_scale, **_):
        return [conditioning_scale * hidden_states.repeat(1, 1, 3)], None


@pytest.mark.parametrize("count", [1, 2])
def test_a_controlnets_window_is_computed_where_it_opens_and_closes(count):
    sizes = {
        "num_attention_heads": 1,
        "attention_head_dim": 4,
        "conditioning_embedding_channels": 4,
    }
    nets = [ControlNet(num_layers=0, num_single_layers=0, **sizes) for _ in range(count)]
    host = Host("flux", kind=diffusers.FluxControlNetPipeline, controlnet=nets)
    host.pipeline.check_inputs = lambda *_, **__: None
    host.pipeline.vae = SimpleNamespace(dtype=torch.float32)
    cache = enable_step_cache(host.pipeline, Schedule([]))
    window = {
        "control_guidance_start": [0.25, 0][:count],
        "control_guidance_end": [0.75, 1][:count],
    }
    images = [torch.ones(1, 3, 32, 32)] * count
    host(guided=False, control_image=images, controlnet_conditioning_scale=[1.0] * count, **window)
    assert list(reasons(cache)) == [0, 2, 6]


def test_in_a_loop_of_ones_own_samples_count_only_when_they_start_or_stop():
    args, kwargs = first_call(host := Host("flux"))
    cache = enable_step_cache(host.model, Schedule([]))
    for step, scale in enumerate([None, None, 1, 2, 3, 0, 0, 1]):
        samples = None if scale is None else [scale * noise(1, 4, 24, seed=step)]
        call_at(host.model, step, args, kwargs | {"controlnet_block_samples": samples})
    assert list(reasons(cache)) == [0, 2, 5, 7]


@pytest.mark.parametrize(("varying", "skipped"), [((), []), ("guidance", [1, 2])])
def test_a_family_names_its_own_inputs_that_vary(varying, skipped):
    args, kwargs = first_call(host := Host("hunyuan"))
    family = Family(
        host.tiny.blocks, streams=["hidden_states", "encoder_hidden_states"], varying=varying
    )
    cache = enable_step_cache(host.model, Schedule([]), family=family)
    for step in range(3):
        call_at(host.model, step, args, kwargs | {"guidance": kwargs["guidance"] + step})
    assert cache.skipped_steps() == skipped


@pytest.mark.parametrize("how", ["attention_kwargs", "set_adapters", "disable_lora"])
def test_a_loras_scale_that_changes_within_a_request(how):
    host, options = Host("wan"), {"scale": 1.0}
    layer, host.model.peft_config = host.blocks[1].attn1.to_q, {"style": None}
    layer.scaling, layer._disable_adapters = {"style": 0.7}, False  # As PEFT's layers have them.

    def change(pipeline, step, *_):
        layer.scaling["style"] *= 1 + 2**-52  # diffusers' scaling and unscaling rounds like this.
        if step == 2 and how == "attention_kwargs":
            options["scale"] = 0.5
        elif step == 2:
            vars(layer).update(
                {"scaling": {"style": 0.1}} if "set" in how else {"_disable_adapters": True}
            )
        return {}

    cache = enable_step_cache(host.pipeline, Schedule([]))
    host(guided=False, steps=5, attention_kwargs=options, callback_on_step_end=change)
    assert list(reasons(cache)) == [0, 3]


@pytest.mark.parametrize("trained", ["weights", "latents"])
def test_a_call_that_needs_gradients_is_computed_and_touches_no_request(trained):
    model, plain = transformer("wan").requires_grad_(trained == "weights"), transformer("wan")
    x = noise(1, 4, 2, 4, 4).requires_grad_(trained == "latents")
    inputs, cache = (x, torch.ones(1), noise(1, 5, 8)), enable_step_cache(model, Schedule([]))
    assert_same([model(*inputs).sample], [plain(*inputs).sample])  # A trainer tells no step.
    with cache.request(2):
        for _ in range(2):
            with torch.no_grad():
                model(*inputs)
            with pytest.warns(UserWarning, match="no step is skipped outside torch.no_grad"):
                model(*inputs).sample.sum().backward()
    assert (x if trained == "latents" else model.blocks[-1].attn1.to_q.weight).grad is not None
    assert (len(cache.report()), cache.skipped_steps()) == (2, [1])


def with_references(name, count):
    """A model's first call, with more reference tokens, and the tokens that are generated."""
    if name == "h3":
        host = Host("h3", kind="MiniMaxH3Ref2VACoreDenoiseStep")
        references = {
            "normalized_references": [MiniMaxH3ImageReference(Image.new("RGB", (32, 32)))] * count,
            "condition_latents": [noise(1, 24, 1, 8, 8)] * count,
            "audio_condition_latents": [],
        }
        return host.model, first_call(host, **references)[1], slice(16 * count, None)
    call, more = first_call(host := Host(name))[1], 4 * count
    x = call["hidden_states"]
    own, call["hidden_states"] = x.shape[1], torch.cat([x, noise(1, more, x.shape[2])], 1)
    if name == "qwen":
        call["img_shapes"] = [[(1, 2, 2)] * (1 + count)]
    elif name == "ltx":
        call["timestep"] = torch.cat([torch.full((1, own), 900), torch.zeros(1, more)], 1)
        call["video_coords"] = torch.zeros(1, 3, own + more)
    else:
        ids = call["img_ids"]
        call["img_ids"] = torch.cat([ids, *[ids + 1] * count], -2)
    return host.model, call, slice(own)


@pytest.mark.parametrize("name", ["h3", "flux", "flux2", "qwen", "ltx"])
def test_reference_tokens_do_not_dilute_a_distance(name, monkeypatch):
    """With no attention, the generated tokens change alike however many references there are."""
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda query, **_: 0 * query
    )

    def measure(count):
        (model, still, own), results = with_references(name, count), []
        still["hidden_states"][:, own] = noise(*still["hidden_states"][:, own].shape)
        moved = still | {"hidden_states": still["hidden_states"].clone()}
        moved["hidden_states"][:, own] += 1
        for cache in (TeaCache([1, 0], num_steps=3), FirstBlockCache(), Calibrator(num_steps=2)):
            enable_step_cache(model, cache)
            call_at(model, 0, (), still), call_at(model, 1, (), moved)
            results += cache.report()[1].errors[:1] or cache.result().coefficients
        return [*results, *cache.result().ratios[1]]

    assert measure(12) == pytest.approx(measure(1), rel=1e-4)


def test_a_forecast_stays_finite_where_flux_clips_its_float16_stream():
    model = transformer("flux").half()
    weight = model.single_transformer_blocks[-1].proj_out.weight.data
    weight[3] = (weight[3].float() * 6e5).clamp(-6e4, 6e4).half()
    host = Host("flux", model)
    cache = enable_step_cache(host.pipeline, Schedule.widening())
    assert host(guided=False, steps=20).isfinite().all()
    assert len(cache.skipped_steps()) == 10


def test_flux2_kleins_first_step_takes_no_branch():
    host = Host("flux2", kind=diffusers.Flux2KleinKVPipeline)
    places = torch.zeros(1, 4, 4)
    places[0, :, 0], places[0, :, 1] = 10, torch.arange(4)
    host.pipeline.prepare_image_latents = lambda **_: (noise(1, 4, 8), places)  # It has no VAE.
    host.pipeline.vae.dtype = torch.float32
    request = host.request(guided=False, image=Image.new("RGB", (64, 64)))
    del request["guidance_scale"]
    calibrator = enable_step_cache(host.pipeline, Calibrator())
    host.pipeline(**request)
    table = calibrator.result().ratios
    cache = enable_step_cache(host.pipeline, MagCache(table, threshold=9))
    host.pipeline(**request)
    assert (len(table), len(table[0]), cache.skipped_steps()) == (STEPS, 1, [2, 3, 5, 6])


@torch.no_grad()
def test_a_name_that_is_no_longer_called_gives_up_its_branch():
    args, kwargs = first_call(host := Host("flux"))
    cache = enable_step_cache(host.model, CACHES["tea"]())
    for step in range(STEPS):
        with host.model.cache_context("main" if step else "first", step_index=step):
            host.model(*args, **kwargs)
    assert (reasons(cache)[1], cache.skipped_steps()) == ("no residual", [2, 3, 5, 6])
