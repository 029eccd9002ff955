"""Step caches on diffusers' real Kandinsky classes, tiny and with random weights."""

import copy

import diffusers
import pytest
import torch

from tests.helpers import assert_same, python
from tests.integrations.kandinsky import STEPS, TINY, generate, pipeline_of, tiny6
from tokensieve.integrations.diffusers import disable_step_cache, enable_step_cache
from tokensieve.perf.data import seeded_normal
from tokensieve.step_cache import KANDINSKY6_PRO_RATIOS, Calibration, Calibrator, MagCache, TeaCache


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
def denoise5(model, times, names=(None, None), seed=0):
    """The loop of Kandinsky 5's pipelines, which name no branch and update the latents in place."""
    normal = seeded_normal("cpu")
    prompts = [(normal(1, 5, 8), normal(1, 8)) for _ in names]
    latents = normal(1, 2, 4, 4, 4) + seed

    def velocity(name, text, pooled, time):
        arguments = latents, text, time[None], pooled, [torch.arange(2)] * 3, torch.arange(5)
        if name is None:
            return model(*arguments).sample
        with model.cache_context(name):
            return model(*arguments).sample

    for time in times:
        cond, *uncond = (velocity(n, *p, time) for n, p in zip(names, prompts, strict=True))
        latents -= 0.1 * (cond + 2 * sum(cond - x for x in uncond))
    return latents


def watch(module, pre=False):
    """A list that gains an entry for each call: its arguments, or its result."""
    calls = []
    if pre:
        module.register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
    else:
        module.register_forward_hook(lambda _, arguments, result: calls.append(result))
    return calls


def magcache(**options):
    return MagCache(KANDINSKY6_PRO_RATIOS, **{"num_steps": STEPS, **options})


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


def test_the_signal_is_what_the_first_self_attention_gets(k5, k6, monkeypatch):
    signals, cache = [], TeaCache([1], num_steps=STEPS, threshold=0)
    monkeypatch.setattr(cache, "_skips", lambda *arguments: bool(signals.append(arguments[-1])))
    first = k6.visual_transformer_blocks[0]
    for model, parts, run in [
        (k6, [first.video_dec_block, first.audio_dec_block], lambda: generate(k6)),
        (k5, [k5.visual_transformer_blocks[0]], lambda: denoise5(k5, torch.tensor([900.0]))),
    ]:
        enable_step_cache(model, cache)
        seen = [watch(part.self_attention, pre=True) for part in parts]
        run()
        assert_same(signals[-1], [calls[-1][0] for calls in seen])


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


def test_another_number_of_steps_is_not_silent(k6):
    enable_step_cache(k6, magcache())
    expected = generate(k6)
    with pytest.warns(UserWarning, match="ran 4 steps, and its step cache has num_steps=10"):
        generate(k6, steps=4)
    with pytest.raises(ValueError, match="step must be from 0 to 9, got 10"):
        generate(k6, steps=12)
    assert_same(generate(k6), expected)


@pytest.mark.parametrize("names", [("cond",), ("cond", "uncond")])
def test_kandinsky_5_agrees_with_diffusers_own_magcache(k5, names):
    times, ratios = torch.linspace(1000, 100, 20), [row[0] for row in KANDINSKY6_PRO_RATIOS]
    settings = {"threshold": 0.06, "max_skip_steps": 3, "retention_ratio": 0.2}
    k5.enable_cache(diffusers.MagCacheConfig(mag_ratios=ratios, num_inference_steps=20, **settings))
    theirs = denoise5(k5, times, names)
    cache = MagCache(ratios, num_steps=20, **settings)
    with pytest.raises(ValueError, match="disable_cache"):
        enable_step_cache(k5, cache)
    k5.disable_cache()
    assert not torch.equal(denoise5(k5, times, names), theirs)

    enable_step_cache(k5, cache)
    assert_same(
        [denoise5(k5, times, names), denoise5(k5, times, [None] * len(names))], [theirs] * 2
    )


@pytest.mark.parametrize("names", [(None,), (None, None), ("positive", "negative"), ("uncond",)])
def test_steps_that_share_a_16_bit_timestep(k5, names):
    times = torch.linspace(999, 970, STEPS).bfloat16()
    assert len(times.unique()) < STEPS
    enable_step_cache(k5, cache := magcache())
    for seed in range(2):
        denoise5(k5, times, names, seed)
        branches = [1] if names == ("uncond",) else range(len(names))
        assert [cache.skipped_steps(branch) for branch in branches] == [[2, 3, 5, 6, 8]] * len(
            names
        )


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
    enable_step_cache(k5, magcache(retention_ratio=0))
    expected = denoise5(k5, times)
    denoise5(k5, times[:1], [None])
    with getattr(k5, stack)[0].register_forward_pre_hook(fail), pytest.raises(fault):
        denoise5(k5, times)
    assert_same([denoise5(k5, times)], [expected])
    assert isinstance(k5.visual_transformer_blocks, torch.nn.ModuleList)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_request_abandoned_after_its_first_step(k5, seed):
    times = torch.linspace(1000, 100, STEPS).bfloat16()
    enable_step_cache(k5, cache := magcache(retention_ratio=0))
    expected = denoise5(k5, times)
    denoise5(k5, times[:1], seed=seed)
    if seed == 0:  # The same latents look like further branches.
        cache.reset()
    assert_same([denoise5(k5, times)], [expected])


@pytest.mark.parametrize("names", [(None, None), ("cond", "uncond")])
def test_a_solver_that_repeats_a_timestep_is_asked_for_the_step(k5, names):
    enable_step_cache(k5, magcache())
    with pytest.raises(ValueError, match=r"timestep 900 came again .* step_index=i"):
        denoise5(k5, torch.tensor([1000.0, 900, 900, 800]), names)


def test_a_copy_of_the_model_runs_its_own_blocks(k5):
    enable_step_cache(k5, cache := magcache())
    twin = copy.deepcopy(k5)
    calls = watch(twin.visual_transformer_blocks[0])
    denoise5(twin, torch.linspace(1000, 100, STEPS), ("cond", "uncond"))
    assert (len(calls), cache.skipped_steps()) == (10, [])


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


def test_without_diffusers_the_error_names_the_extra():
    program = (
        "import sys; sys.modules['diffusers'] = None; import tokensieve.integrations.diffusers"
    )
    assert 'pip install ".[diffusers]"' in python("-c", program).stderr
