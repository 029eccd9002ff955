"""Step caches on diffusers' real Kandinsky classes, tiny and with random weights."""

import copy
import pickle
from contextlib import nullcontext
from itertools import pairwise

import diffusers
import pytest
import torch

from tests.helpers import assert_same, python
from tests.integrations.families import AUTHORS, signals_of, watch
from tests.integrations.kandinsky import STEPS, TINY, generate, pipeline_of, tiny6
from tokensieve.integrations.diffusers import disable_step_cache, enable_step_cache
from tokensieve.perf.data import seeded_normal
from tokensieve.step_cache import (
    KANDINSKY6_PRO_RATIOS,
    Calibration,
    Calibrator,
    FirstBlockCache,
    MagCache,
    TeaCache,
)


@pytest.fixture
def k6():
    return tiny6()


@pytest.fixture
def k5():
    torch.manual_seed(0)
    model = diffusers.Kandinsky5Transformer3DModel(**TINY).eval()
    for block in model.visual_transformer_blocks:  # They start as zeros, so blocks do nothing.
        block.visual_modulation.out_layer.reset_parameters()
    return model


@torch.no_grad()
def denoise5(model, times, names=(None, None), seed=0, cache=None):
    """A loop of one's own over Kandinsky 5, which updates the latents in place."""
    normal = seeded_normal("cpu")
    prompts = [(normal(1, 5, 8), normal(1, 8)) for _ in names]
    latents = normal(1, 2, 4, 4, 4) + seed

    def velocity(name, text, pooled, time):
        arguments = latents, text, time[None], pooled, [torch.arange(2)] * 3, torch.arange(5)
        if name is None:
            return model(*arguments).sample
        with model.cache_context(name):
            return model(*arguments).sample

    with cache.request(len(times), calls_per_step=len(names)) if cache else nullcontext():
        for time in times:
            cond, *uncond = (velocity(n, *p, time) for n, p in zip(names, prompts, strict=True))
            latents -= 0.1 * (cond + 2 * sum(cond - x for x in uncond))
    return latents


def magcache(**options):
    return MagCache(KANDINSKY6_PRO_RATIOS, **{"num_steps": STEPS, **AUTHORS, **options})


@pytest.mark.parametrize("method", ["magcache", "teacache"])
def test_kandinsky_6_calibrates_and_then_runs_cached(k6, tmp_path, method):
    plain = generate(k6)
    calibrator = Calibrator(num_steps=STEPS)
    enable_step_cache(k6, calibrator)
    assert_same(generate(k6), plain)
    generate(k6, seed=1)
    calibrator.result(degree=1).save(tmp_path / "k6.json")
    calibration = Calibration.load(tmp_path / "k6.json", branches=2)

    if method == "magcache":
        cache = MagCache(calibration.ratios, num_steps=STEPS)
    else:
        cache = TeaCache(calibration.coefficients, num_steps=STEPS, threshold=0.5)
    enable_step_cache(k6, cache)
    calls = [watch(block) for block in k6.visual_transformer_blocks]
    cached = generate(k6)
    skipped = len(cache.skipped_steps(0)) + len(cache.skipped_steps(1))
    assert skipped >= 4
    assert list(map(len, calls)) == [2 * STEPS - skipped] * 3
    for ours, exact in zip(cached, plain, strict=True):
        assert 0 < (ours - exact).norm() < 0.2 * exact.norm()
    assert_same(generate(k6), cached)


def test_both_streams_get_their_own_residual(k6, device, backend):
    cache = magcache(backend=backend)
    enable_step_cache(k6.to(device), cache)
    inputs = watch(k6.visual_embeddings), watch(k6.audio_embeddings)
    outputs = watch(k6.out_layer, pre=True), watch(k6.audio_out_layer, pre=True)
    generate(k6)
    for before, after in zip(inputs, outputs, strict=True):
        residuals = [y[0] - x for x, y in zip(before, after, strict=True)]
        for call in range(2, 2 * STEPS):
            reused = torch.allclose(residuals[call], residuals[call - 2], atol=1e-5)
            assert reused == (call // 2 in cache.skipped_steps(call % 2))
    assert cache.skipped_steps(0) != [] != cache.skipped_steps(1)


@pytest.mark.parametrize("options", [{}, {"sample_audio": False}, {"guidance_scale": 1.0}])
def test_threshold_0_and_turning_it_off_are_bit_identical_to_no_cache(k6, options):
    plain, keys = generate(k6, **options), list(k6.state_dict())
    for cache in (magcache(threshold=0), TeaCache([1, -9], num_steps=STEPS, threshold=0)):
        enable_step_cache(k6, cache)
        assert_same(generate(k6, **options), plain)
    enable_step_cache(k6, cache := magcache())
    assert not torch.equal(generate(k6, **options)[0], plain[0])
    assert (cache.skipped_steps(0), list(k6.state_dict())) == ([2, 3, 5, 6, 8], keys)
    for _ in range(2):
        disable_step_cache(k6)
        assert_same(generate(k6, **options), plain)


@pytest.mark.parametrize("options", [{}, {"sample_audio": False}])
def test_the_signal_is_what_the_first_self_attention_gets(k5, k6, options):
    first = k6.visual_transformer_blocks[0]
    parts6 = [first.video_dec_block, first.audio_dec_block][: 2 - len(options)]
    for model, parts, run in [
        (k6, parts6, lambda: generate(k6, steps=1, **options)),
        (
            k5,
            [k5.visual_transformer_blocks[0]],
            lambda: denoise5(k5, torch.tensor([900.0]), cache=cache),
        ),
    ]:
        enable_step_cache(model, cache := TeaCache([1], num_steps=1))
        signals, attended = signals_of(cache), watch(parts[0].self_attention)
        run()
        assert len(attended) == 2  # Once for each branch, and not for the signal.
        seen = [watch(part.self_attention, pre=True) for part in parts]
        run()  # With such hooks, the signal is read in the other way.
        for signal in (signals[1], signals[3]):
            assert_same(signal, [calls[-1][0] for calls in seen])


def test_first_block_cache_on_both_kandinskys(k5, k6):
    times = torch.linspace(1000, 100, 4)
    for model, run in [
        (k5, lambda cache: [denoise5(k5, times, cache=cache)]),
        (k6, lambda cache: generate(k6, steps=4)),
    ]:
        plain = run(None)
        assert_same(run(enable_step_cache(model, FirstBlockCache(threshold=0))), plain)
        cache = FirstBlockCache(threshold=99, max_skip_steps=1, warmup_steps=0, forecast=None)
        enable_step_cache(model, cache)
        calls = [watch(block) for block in model.visual_transformer_blocks]
        for ours, exact in zip(run(cache), plain, strict=True):
            assert 0 < (ours - exact).norm() < 0.5 * exact.norm()
        assert (list(map(len, calls)), cache.skipped_steps(1)) == ([8, 4, 4], [1, 3])


def test_calibration_with_guidance_on_for_only_some_steps(k6):
    def guide(pipeline, step, timestep, tensors):
        pipeline._guidance_scale = 5.0 if 1 <= step <= 6 else 1.0
        starts.append(len(after))
        return {}

    blocks, starts = k6.visual_transformer_blocks, [0]
    before, after = watch(blocks[0], pre=True), watch(blocks[-1])
    enable_step_cache(k6, calibrator := Calibrator(num_steps=STEPS))
    generate(k6, guidance_scale=1.0, callback_on_step_end=guide)
    norms = [
        torch.cat([(after[call][i] - before[call][i]).norm(dim=-1).flatten() for i in (0, 1)])
        for call in starts[:-1]
    ]
    cond, uncond = zip(*calibrator.result().ratios, strict=True)
    assert cond[1:] == pytest.approx([float((b / a).mean()) for a, b in pairwise(norms)], rel=1e-5)
    assert [step for step in range(STEPS) if cond[step] != uncond[step]] == [3, 4, 5, 6, 7]


@pytest.mark.filterwarnings("ignore:a request ran")
@pytest.mark.parametrize("last_step", [0, 3])
def test_a_request_after_one_that_was_cut_short(k6, last_step):
    def stop(pipeline, step, timestep, tensors):
        if step == last_step:
            raise InterruptedError
        return {}

    enable_step_cache(k6, magcache(retention_ratio=0))
    expected = generate(k6)
    with pytest.raises(InterruptedError):
        generate(k6, seed=1, callback_on_step_end=stop)
    assert_same(generate(k6), expected)


@pytest.mark.filterwarnings("error:a request ran")
def test_a_pipeline_gives_a_bare_transformer_its_number_of_steps(k6):
    cache = enable_step_cache(k6, magcache())
    for steps in (4, 12):
        generate(k6, steps=steps)
        assert (len(cache.report()), bool(cache.skipped_steps())) == (2 * steps, True)


@pytest.mark.parametrize("names", [("cond",), ("cond", "uncond")])
def test_kandinsky_5_agrees_with_diffusers_own_magcache(k5, names):
    times, ratios = torch.linspace(1000, 100, 20), [row[0] for row in KANDINSKY6_PRO_RATIOS]
    settings = {"threshold": 0.06, "max_skip_steps": 3, "retention_ratio": 0.2}
    k5.enable_cache(diffusers.MagCacheConfig(mag_ratios=ratios, num_inference_steps=20, **settings))
    theirs = denoise5(k5, times, names)
    cache = MagCache(ratios, **settings, **AUTHORS)
    with pytest.raises(ValueError, match="disable_cache"):
        enable_step_cache(k5, cache)
    k5.disable_cache()
    assert not torch.equal(denoise5(k5, times, names), theirs)

    enable_step_cache(k5, cache)
    for each in (names, [None] * len(names)):
        assert_same([denoise5(k5, times, each, cache=cache)], [theirs])


@pytest.mark.parametrize("names", [(None,), (None, None), ("positive", "negative"), ("uncond",)])
def test_steps_that_share_a_16_bit_timestep(k5, names):
    times = torch.linspace(999, 970, STEPS).bfloat16()
    assert len(times.unique()) < STEPS
    enable_step_cache(k5, cache := magcache())
    for seed in range(2):
        denoise5(k5, times, names, seed, cache)
        branches = [1] if names == ("uncond",) else range(len(names))
        assert [cache.skipped_steps(branch) for branch in branches] == [[2, 3, 5, 6, 8]] * len(
            names
        )


@torch.no_grad()
def test_one_cache_on_two_transformers_keeps_their_residuals_apart(k6):
    second = tiny6()
    for weight in second.visual_transformer_blocks.parameters():
        weight.mul_(2)
    inputs = [torch.ones(shape) for shape in [(1, 2, 4, 4, 4), (1, 5, 8), (1, 8), (1,)]]
    right, cache = (
        second(*inputs).sample,
        MagCache([1.0], num_steps=3, retention_ratio=0, **AUTHORS),
    )
    for model in (k6, second):
        enable_step_cache(model, cache)
    for step, model in enumerate([k6, second, second]):
        with model.cache_context("cond", step_index=step):
            result = model(*inputs).sample
    torch.testing.assert_close(result, right)
    assert cache.skipped_steps() == [2]


@pytest.mark.parametrize("offload_first", [True, False])
def test_offloading_neither_drops_the_cache_nor_brings_it_back(k6, offload_first):
    pipeline, calls = pipeline_of(k6), watch(k6.visual_transformer_blocks[0])
    steps = [lambda: pipeline.enable_model_cpu_offload(device="cpu")]
    steps.insert(offload_first, lambda: enable_step_cache(k6, magcache()))
    steps[0]()
    counts = []
    for change in (steps[1], list, lambda: disable_step_cache(k6), list):
        change()
        calls.clear()
        generate(k6, pipeline=pipeline)
        counts.append(len(calls))
    assert counts == [10, 10, 20, 20]


@pytest.mark.parametrize("fault", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("stack", ["text_transformer_blocks", "visual_transformer_blocks"])
def test_a_call_that_fails_ends_its_request(k5, stack, fault):
    def fail(*_):
        raise fault

    times = torch.linspace(1000, 100, STEPS)
    cache = enable_step_cache(k5, magcache(retention_ratio=0))
    expected = denoise5(k5, times, cache=cache)
    with getattr(k5, stack)[0].register_forward_pre_hook(fail), pytest.raises(fault):
        denoise5(k5, times, seed=1, cache=cache)
    assert isinstance(k5.visual_transformer_blocks, torch.nn.ModuleList)
    assert_same([denoise5(k5, times, cache=cache)], [expected])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_model_runs_its_own_blocks(k5, duplicate):
    enable_step_cache(k5, cache := magcache())
    inputs = torch.ones(1, 2, 4, 4, 4), torch.ones(1, 5, 8), torch.ones(1), torch.ones(1, 8)
    with torch.no_grad(), k5.cache_context("cond", step_index=0):  # It leaves a residual behind.
        k5(*inputs, [torch.arange(2)] * 3, torch.arange(5))
    twin, own_cache = duplicate((k5, cache))
    calls = watch(twin.visual_transformer_blocks[0])
    denoise5(twin, torch.linspace(1000, 100, STEPS), ("cond", "uncond"), cache=own_cache)
    assert (len(calls), cache.skipped_steps()) == (10, [])


@torch.no_grad()
def test_a_loop_that_gives_the_step_needs_no_sync(k6):
    enable_step_cache(torch.compile(k6.to("meta")), cache := magcache())
    inputs = [torch.empty(s, device="meta") for s in [(1, 2, 4, 4, 4), (1, 5, 8), (1, 8), (1,)]]
    for step in range(4, STEPS):
        with k6.cache_context("uncond", step_index=step):
            k6(*inputs)
    assert cache.skipped_steps(1) == [5, 6, 8]


def test_what_is_not_supported_is_named(k6, monkeypatch):
    with pytest.raises(TypeError, match=r"Kandinsky5Transformer3DModel or a .*, got Linear"):
        enable_step_cache(torch.nn.Linear(2, 2), magcache())
    with pytest.raises(TypeError, match="transformer must be a torch module, got str"):
        disable_step_cache("pipeline")
    with pytest.raises(TypeError, match="MagCache, TeaCache or Calibrator, got tuple"):
        enable_step_cache(k6, KANDINSKY6_PRO_RATIOS)
    monkeypatch.setattr(type(k6.visual_transformer_blocks[0]), "forward", lambda self, x: x)
    with pytest.raises(RuntimeError, match=f"in diffusers {diffusers.__version__} are not"):
        enable_step_cache(k6, magcache())


def test_without_diffusers_the_error_says_what_to_install():
    program = (
        "import sys; sys.modules['diffusers'] = None; import tokensieve.integrations.diffusers"
    )
    assert "pip install -U diffusers" in python("-c", program).stderr
