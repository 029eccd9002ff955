"""How a step cache tells requests, steps, branches and threads apart in diffusers."""

import ast
import contextlib
import dataclasses
import functools
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import ClassVar

import diffusers
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import ROOT, assert_same
from tests.integrations.families import (
    AUTHORS,
    CACHES,
    SKIPPED,
    STEPS,
    Host,
    noise,
    transformer,
    wan_vae,
    watch,
)
from tokensieve.integrations.diffusers import disable_step_cache, enable_step_cache
from tokensieve.step_cache import Calibrator, FirstBlockCache, MagCache, Schedule, TeaCache

pytestmark = pytest.mark.filterwarnings("error:every step is computed")


def img2img(model=None, **parts):
    return Host("flux", model, diffusers.FluxImg2ImgPipeline, **parts)


def generate(
    host, strength=1.0, seed=0, height=32, cancel_at=None, swap_at=None, guided=False, **options
):
    """One request on FLUX. It returns None if it is cancelled."""

    def callback(pipeline, step, timestep, tensors):
        if step == cancel_at:
            raise InterruptedError
        return {"prompt_embeds": noise(1, 5, 8, seed=9)} if step == swap_at else {}

    if isinstance(host.pipeline, diffusers.FluxImg2ImgPipeline):
        options |= {"image": torch.ones(1, 3, 32, 32), "strength": strength}
    batch = options.get("num_images_per_prompt", 1)
    options |= {"latents": noise(batch, height // 8, 8, seed=seed), "height": height}
    with contextlib.suppress(InterruptedError):
        return host(guided, callback_on_step_end=callback, **options)


class DDIM(diffusers.DDIMScheduler):
    """It has no `step_index` and no `begin_index`. These methods are what FLUX's pipelines call."""

    def set_timesteps(self, device=None, sigmas=None, mu=None):
        super().set_timesteps(len(sigmas), device)

    def set_begin_index(self, index):
        pass


REQUESTS = st.fixed_dictionaries(
    {
        "steps": st.integers(4, 9),
        "strength": st.sampled_from([1.0, 0.8, 0.5, 0.3]),
        "height": st.sampled_from([32, 64]),
        "seed": st.integers(0, 1),
        "guided": st.booleans(),
        "num_images_per_prompt": st.integers(1, 2),
        "pooled_prompt_embeds": st.integers(0, 9).map(lambda seed: noise(1, 8, seed=seed)),
        "cancel_at": st.none() | st.integers(0, 3),
        "swap_at": st.none() | st.integers(0, 3),
    }
)


@pytest.mark.long
@pytest.mark.parametrize("pipelines", ["one", "from_pipe", "two schedulers", "DDIM"])
@settings(max_examples=10)
@given(
    method=st.sampled_from(list(CACHES)),
    requests=st.lists(st.tuples(st.integers(0, 1), REQUESTS), min_size=3, max_size=4),
)
def test_each_request_gives_the_bits_of_a_fresh_cache(pipelines, method, requests):
    parts = lambda: {"scheduler": DDIM()} if pipelines == "DDIM" else {}  # noqa: E731
    first = img2img(**parts())
    hosts = [first, first if pipelines == "one" else Host("flux", first.model, **parts())]
    if pipelines == "from_pipe":
        hosts[1].pipeline = diffusers.FluxPipeline.from_pipe(first.pipeline)
        hosts[1].pipeline.set_progress_bar_config(disable=True)
    cache, other = CACHES[method](None), transformer("flux")
    for host in hosts:
        enable_step_cache(host.pipeline, cache)
    for index, request in requests:
        if (result := generate(hosts[index], **request)) is not None:
            alone = Host("flux", other, type(hosts[index].pipeline), **parts())
            enable_step_cache(alone.pipeline, fresh := CACHES[method](None))
            assert_same([result], [generate(alone, **request)])
            assert cache.report() == fresh.report()
            steps = [row.step for row in cache.report() if row.branch == 0]
            assert steps == list(range(alone.pipeline.num_timesteps))
            if request["swap_at"] is not None:
                assert request["swap_at"] + 1 not in cache.skipped_steps()
        assert "step" not in vars(hosts[index].pipeline.scheduler)


@pytest.mark.parametrize("enabled", ["pipeline", "transformer", "another pipeline"])
@pytest.mark.parametrize("method", CACHES)
def test_a_cancelled_request_does_not_leak_into_one_of_lower_strength(method, enabled):
    host = img2img()
    other = Host("flux", host.model)
    target = {"pipeline": host.pipeline, "transformer": host.model}.get(enabled, other.pipeline)
    enable_step_cache(target, cache := CACHES[method]())
    expected = generate(host, steps=2 * STEPS, strength=0.5)
    for cancelled in (host, other):
        generate(cancelled, cancel_at=0, seed=1)
        assert cache._latest.branches == {}
        assert_same([generate(host, steps=2 * STEPS, strength=0.5)], [expected])
    assert len(cache.skipped_steps()) > 2


def test_a_request_whose_traceback_is_still_held_does_not_reach_the_next():
    host = Host("sd3", scheduler=diffusers.DDIMScheduler())
    cache = enable_step_cache(host.pipeline, CACHES["forecast"]())
    expected = host()
    with pytest.raises(ZeroDivisionError) as held:
        host(callback_on_step_end=lambda _, step, *rest: {"": 1 / (step - 2)})
    residual = weakref.ref(cache._latest.branches[0].residuals[0])
    assert_same([host()], [expected])
    assert (residual(), "step" in vars(host.pipeline.scheduler)) == (None, False)
    assert held.tb is not None


@pytest.mark.parametrize("name", ["flux", "img2img", "sd3", "h3", "ltx2"])
def test_a_pipeline_needs_no_num_steps(name):
    host = img2img() if name == "img2img" else Host(name)
    enable_step_cache(host.pipeline, cache := MagCache([1.0], retention_ratio=0.25))
    for steps, skipped in [(8, [2, 3, 5, 6]), (4, [1, 2])]:
        generate(host, steps=steps, guided=True) if name == "img2img" else host(steps=steps)
        assert cache.skipped_steps() == skipped
        assert cache._latest.branches == {}


def test_the_first_call_needs_no_cache_and_leaves_a_short_request_alone():
    host, plain = img2img(), img2img()
    cache = enable_step_cache(host.pipeline)
    assert repr(cache) == "FirstBlockCache(threshold=0.2, min_steps=10)"
    cache.threshold = 9
    for request in ({"steps": 9}, {"steps": 18, "strength": 0.5}):
        assert_same([generate(host, **request)], [generate(plain, **request)])
        assert cache.report()[-1].reason == "min_steps"
    generate(host, steps=10)
    assert cache.skipped_steps() == [3, 4, 6, 7, 9]


TABLE = [1.0] * 7 + [2.0] + [1.0] * 2
UNLIMITED = {"max_skip_steps": None, "retention_ratio": 0, **AUTHORS}


@pytest.mark.filterwarnings("error:a request ran")
@pytest.mark.parametrize("num_steps", [None, 5, 10])
def test_magcache_reads_the_rows_of_the_steps_that_run(num_steps):
    host = img2img()
    enable_step_cache(host.pipeline, cache := MagCache(TABLE, num_steps=num_steps, **UNLIMITED))
    generate(host, steps=10, strength=0.5)
    assert cache.skipped_steps() == [1, 3, 4]


@pytest.mark.parametrize("knows_its_length", [True, False])
def test_a_pipeline_that_starts_late_without_a_begin_index(knows_its_length, monkeypatch):
    kind = diffusers.WanVideoToVideoPipeline
    if not knows_its_length:
        monkeypatch.delattr(kind, "num_timesteps")
    scheduler = diffusers.UniPCMultistepScheduler(use_flow_sigmas=True, flow_shift=3.0)
    host = Host("wan", kind=kind, scheduler=scheduler, vae=wan_vae())
    enable_step_cache(host.pipeline, cache := MagCache(TABLE, **UNLIMITED))
    request = host.request(steps=10, strength=0.5, latents=noise(1, 4, 1, 4, 4))
    del request["num_frames"]
    host.pipeline(**request)
    assert (scheduler.begin_index, cache.skipped_steps(1)) == (None, [1, 3, 4])


def test_a_calibration_on_image_to_image_lands_on_the_rows_that_it_measured():
    host, tables = img2img(), []
    for num_steps in (4, None):  # The scheduler's number takes the place of the first.
        calibrator = enable_step_cache(host.pipeline, Calibrator(num_steps=num_steps))
        generate(host, steps=8, strength=0.5)
        tables.append(calibrator.result().ratios)
    table = tables[0]
    assert (table[:5], len(table), tables[1]) == (((1,), *[(2,)] * 4), 8, table)
    with pytest.raises(ValueError, match="a schedule of 8 steps, got one of 6"):
        generate(host, steps=6)
    cache = enable_step_cache(host.pipeline, MagCache(table, **UNLIMITED))
    generate(host, steps=8, strength=0.5)
    assert cache.report()[1].error == pytest.approx(abs(1 - table[5][0]))


@pytest.mark.filterwarnings("error::FutureWarning")
def test_each_evaluation_of_a_second_order_solver_is_a_step():
    host = Host("sd3", scheduler=diffusers.FlowMatchHeunDiscreteScheduler())
    enable_step_cache(host.pipeline, cache := CACHES["tea"](None))
    host(steps=4)
    assert (len(cache.report()), cache.skipped_steps()) == (7, SKIPPED["tea"])


@pytest.mark.parametrize("guided", [False, True])
def test_a_scheduler_whose_step_was_replaced_is_counted_and_gets_it_back(guided):
    host = Host("flux")
    host.pipeline.scheduler.step = own = lambda v, t, x, **_: (x.sub_(0.1 * v),)
    enable_step_cache(host.pipeline, cache := CACHES["tea"](None))
    for _ in range(2):
        generate(host, guided=guided)
        assert cache.skipped_steps(int(guided)) == SKIPPED["tea"]
        assert host.pipeline.scheduler.step is own


@pytest.mark.parametrize("method", CACHES)
@pytest.mark.parametrize(
    "scheduler",
    [
        lambda: diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True),
        lambda: diffusers.DPMSolverMultistepScheduler(algorithm_type="sde-dpmsolver++"),
        diffusers.DDPMScheduler,
        diffusers.FlowMatchLCMScheduler,
    ],
    ids=["stochastic Euler", "SDE solver", "DDPM", "LCM"],
)
def test_under_fresh_noise_every_step_is_computed(scheduler, method):
    host = Host("sd3", scheduler=scheduler())
    expected = torch.manual_seed(0) and host(steps=4)
    cache = enable_step_cache(host.pipeline, CACHES[method](None))
    with pytest.warns(UserWarning, match="adds fresh noise") as seen:
        assert_same([torch.manual_seed(0) and host(steps=4)], [expected])
    assert sum("fresh noise" in str(each.message) for each in seen) == 1
    assert cache.report()[2].reason == "fresh noise"


def test_fresh_noise_that_only_an_argument_of_the_step_shows():
    class Churning(Polishing):
        options: ClassVar = {"eta": 1.0}

    pipeline = Churning(transformer("wan"), diffusers.DDIMScheduler())
    cache = enable_step_cache(pipeline, CACHES["forecast"]())
    with pytest.warns(UserWarning, match="this DDIMScheduler adds fresh noise"):
        pipeline(WINDOWS[0])
    assert cache.skipped_steps() == []


@torch.no_grad()
def denoise(model, windows, times, context=lambda step, window: None):
    """A bare loop over Wan, in which each step calls the model once for each window."""
    windows = list(windows)
    for step, time in enumerate(times):
        for index, x in enumerate(windows):
            with context(step, index) or contextlib.nullcontext():
                windows[index] = x - 0.1 * model(x, time[None], noise(1, 5, 8)).sample
    return windows


WINDOWS, TIMES = noise(3, 1, 4, 2, 4, 4), torch.linspace(990, 100, STEPS)


def told(model, **fields):
    return lambda step, window: model.cache_context("cond", step_index=step, **fields)


def test_a_bare_transformer_must_be_told_the_step():
    cache = enable_step_cache(model := transformer("wan"), CACHES["tea"](None))
    for context in (lambda *_: None, lambda *_: model.cache_context("cond")):
        with pytest.raises(ValueError, match=r"with cache\.request\(num_steps\):.*step_index="):
            denoise(model, WINDOWS[:1], TIMES, context)
    with pytest.warns(UserWarning, match="every step is computed, because this TeaCache"):
        computed = denoise(model, WINDOWS[:1], TIMES, told(model))
    assert_same(computed, denoise(transformer("wan"), WINDOWS[:1], TIMES))

    expected = denoise(model, WINDOWS[:1], TIMES, told(model, num_inference_steps=STEPS))
    assert cache.skipped_steps() == SKIPPED["tea"]
    with pytest.raises(IndexError), cache.request(STEPS):  # It is cancelled after three steps.
        denoise(model, WINDOWS[1:2], TIMES, lambda step, _: ([None] * 3)[step])
    with cache.request(STEPS):
        assert_same(denoise(model, WINDOWS[:1], TIMES), expected)


def test_an_engine_with_a_scheduler_that_it_does_not_step():
    class Engine(Windowed):
        def __call__(self):
            return denoise(self.transformer, WINDOWS[:1], TIMES)

    cache = enable_step_cache(engine := Engine(), CACHES["tea"](None))
    with pytest.raises(ValueError, match="never steps its scheduler must give"):
        engine()
    with cache.request(STEPS):
        engine()
    assert cache.skipped_steps() == SKIPPED["tea"]


@pytest.mark.parametrize("how", ["unnamed", "counted", "one name and the step", "own names"])
def test_windows_never_share_a_residual(how):
    cache = enable_step_cache(model := transformer("wan"), CACHES["first block"]())
    expected = [denoise(model, [x], TIMES, told(model))[0] for x in WINDOWS[:2]]
    if "step" in how:
        with pytest.raises(ValueError, match="called twice at step 1"):
            denoise(model, WINDOWS[:2], TIMES, told(model))
    elif how == "unnamed":
        with pytest.raises(ValueError, match="or give calls_per_step"), cache.request(STEPS):
            denoise(model, WINDOWS[:2], TIMES)
    else:
        named = lambda _, window: how == "own names" and model.cache_context(f"w{window}")  # noqa: E731
        with cache.request(STEPS, calls_per_step=1 + (how == "counted")):
            assert_same(denoise(model, WINDOWS[:2], TIMES, named), expected)
        assert cache.skipped_steps(1) == SKIPPED["first block"]


class Windowed:
    """A pipeline whose windows all belong to one step of its scheduler."""

    def __init__(self):
        self.transformer = transformer("wan")
        self.scheduler = diffusers.FlowMatchEulerDiscreteScheduler()

    def __call__(self, x, name):
        self.scheduler.set_timesteps(4)
        context = lambda *_: name and self.transformer.cache_context(name)  # noqa: E731
        for time in self.scheduler.timesteps:
            velocity = x - torch.stack(denoise(self.transformer, x, time[None], context))
            x = self.scheduler.step(velocity, time, x).prev_sample


@pytest.mark.parametrize("name", [None, "cond"])
@pytest.mark.parametrize("difference", [1, 0.01])
def test_windows_in_a_pipeline_are_refused(name, difference):
    enable_step_cache(pipeline := Windowed(), CACHES["first block"]())
    with pytest.raises(ValueError, match="called twice at step 0"):
        pipeline(WINDOWS[0] + difference * WINDOWS[1:], name)


@pytest.mark.parametrize("when", ["within a call", "between steps"])
def test_of_two_threads_neither_gets_the_others_residual(when):
    first = Host("flux")
    second = Host("flux", first.model)
    cache = enable_step_cache(first.pipeline, CACHES["first block"]())
    other = {"latents": noise(1, 4, 8)}
    expected, futures = [first(), second(**other)], []

    def intrude(*_):
        if threading.current_thread() is threading.main_thread() and not futures:
            futures.append(pool.submit(second, **other))
            futures[0].exception()

    with ThreadPoolExecutor(1) as pool:
        if when == "within a call":
            with first.model.x_embedder.register_forward_hook(intrude):
                assert_same([first()], expected[:1])
            with pytest.raises(RuntimeError, match="another thread is using this step cache"):
                futures[0].result()
        else:
            first(callback_on_step_end=lambda *_: intrude() or {})
            assert [row.reason for row in cache.report() if row.step == 1] == ["no residual"] * 2
            assert_same([futures[0].result()], expected[1:])
        assert_same([first(), pool.submit(second, **other).result()], expected)


def test_a_call_from_another_thread_does_not_get_a_loops_residual():
    cache = enable_step_cache(model := transformer("wan"), CACHES["first block"]())
    with cache.request(2), ThreadPoolExecutor(1) as pool:
        denoise(model, WINDOWS[:1], TIMES[:1])
        pool.submit(denoise, model, WINDOWS[1:2], TIMES[1:2]).result()
    assert cache.report()[1].reason == "no residual"


@pytest.mark.parametrize("has_run", [False, True])
def test_del_frees_the_weights_without_the_garbage_collector(has_run):
    model = transformer("wan")
    pipeline = Polishing(model, diffusers.FlowMatchEulerDiscreteScheduler())
    cache, weight = enable_step_cache(pipeline), weakref.ref(next(model.parameters()))
    gc.disable()
    try:
        if has_run:
            pipeline(WINDOWS[0])
        del model, pipeline
        assert (weight(), len(cache.report())) == (None, STEPS * has_run)
    finally:
        gc.enable()


@pytest.mark.long
@pytest.mark.parametrize("name", ["ltx", "wan"])
@pytest.mark.parametrize("how", ["in place", "wrapper", "forward"])
def test_a_cache_enabled_after_a_compiled_warm_up(how, name):
    plain, host, runs = Host(name), Host(name), []

    def compiler(graph, inputs):
        return lambda *arguments: (runs.append(1), graph(*arguments))[1]

    torch.compiler.reset()
    if how == "in place":
        host.model.compile(backend=compiler)
    elif how == "wrapper":
        host.pipeline.transformer = torch.compile(host.model, backend=compiler)
    else:
        host.model.forward = torch.compile(host.model.forward, backend=compiler)
    uncached = host(guided=False, steps=2)
    for method in ("first block", "tea"):
        enable_step_cache(plain.pipeline, CACHES[method]())
        enable_step_cache(host.pipeline, cache := CACHES[method]())
        runs.clear()
        assert_same([host(guided=False)], [plain(guided=False)])
        assert cache.skipped_steps() == SKIPPED[method]
        assert len(runs) >= len(host.blocks) * (STEPS - len(SKIPPED[method]))
    disable_step_cache(host.pipeline)
    assert_same([host(guided=False, steps=2)], [uncached])


@pytest.mark.long
def test_a_model_that_is_compiled_after_its_cache_was_enabled():
    host = Host("ltx")
    uncached = host(steps=4)
    torch.compiler.reset()
    enable_step_cache(host.pipeline, cache := Schedule([]))
    host.model.compile(backend="eager")
    host(steps=4)
    assert cache.skipped_steps() == [1, 2, 3]
    disable_step_cache(host.pipeline)
    assert_same([host(steps=4)], [uncached])


@pytest.mark.long
def test_a_full_graph_is_refused_with_the_remedy():
    host = Host("ltx")
    torch.compiler.reset()
    host.model.compile(backend="eager", fullgraph=True)
    uncached = host(steps=2)
    enable_step_cache(host.pipeline, Schedule([]))
    with pytest.raises(RuntimeError, match="or use compile_repeated_blocks"):
        host(steps=2)
    disable_step_cache(host.pipeline)
    assert_same([host(steps=2)], [uncached])


@pytest.mark.parametrize(
    ("preset", "config", "message"),
    [
        ("Wan2.2-T2V-A14B", {"in_channels": 36, "out_channels": 16}, "T2V.*takes an image"),
        ("Wan2.1-I2V-14B-480P", {}, "takes no image"),
        ("Wan2.1-T2V-14B", {"in_channels": 48, "out_channels": 48}, "16 latent channels"),
        ("Wan2.1-T2V-14B", {"_name_or_path": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"}, "is Wan2.1-T2V"),
        ("Wan2.1-T2V-14B", None, "this is a WanVACETransformer3DModel"),
    ],
)
def test_a_preset_warns_of_another_checkpoint(preset, config, message):
    model = transformer("vace" if config is None else "wan")
    model.register_to_config(**config or {})
    with pytest.warns(UserWarning, match=message):
        enable_step_cache(model, MagCache.for_model(preset))


def test_a_preset_warns_of_an_editing_pipeline():
    host = Host("flux", kind=diffusers.FluxKontextPipeline)
    with pytest.warns(UserWarning, match="FluxKontextPipeline runs another task's checkpoint"):
        enable_step_cache(host.pipeline, TeaCache.for_model("FLUX.1-dev"))


@pytest.mark.filterwarnings("error:the preset")
def test_a_preset_warns_of_another_shift_and_of_few_steps():
    host = Host("wan", shift=12.0)
    enable_step_cache(host.pipeline, MagCache.for_model("Wan-AI/Wan2.2-T2V-A14B-Diffusers"))
    host(guided=False, steps=10)
    with pytest.warns(UserWarning, match="this one has 4 steps"):
        host(guided=False, steps=4)
    host.pipeline.scheduler = diffusers.UniPCMultistepScheduler(use_flow_sigmas=True, flow_shift=3)
    with pytest.warns(UserWarning, match="with shift 12, and this one has 3"):
        host(guided=False, steps=10)

    host = img2img()  # Only a few steps run here, but the schedule is long.
    enable_step_cache(host.pipeline, MagCache.for_model("FLUX.1-dev"))
    generate(host, steps=28, strength=0.1)


def test_a_skipped_branch_frees_its_tensors_without_the_pipelines_help():
    host = Host("sd3")
    enable_step_cache(host.pipeline, cache := FirstBlockCache())
    calls = watch(host.model)
    host(skip_guidance_layers=[1], skip_layer_guidance_stop=0.3)
    assert (len(calls), cache._latest.branches) == (STEPS + 2, {})


def test_the_integration_uses_no_private_member_of_a_cache():
    caches = MagCache([1]), TeaCache([1]), FirstBlockCache(), Calibrator()
    private = {name for cache in caches for name in dir(cache) if not name.endswith("__")}
    private = {name for name in private if name.startswith("_")}
    used = {
        node.attr
        for file in (ROOT / "tokensieve/integrations/diffusers").glob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"
    }
    assert "_latest" in private
    assert not used & private


def preview(pipeline, step, timestep, tensors, at=(3, STEPS - 1)):
    """A callback that runs the transformer on another prompt, also after the last step."""
    if step in at:
        x, text, pooled = tensors["latents"], noise(1, 5, 8, seed=7), noise(1, 8, seed=7)
        ids = torch.zeros(x.shape[1], 3), torch.zeros(5, 3)
        pipeline.previews.append(pipeline.transformer(x, text, pooled, timestep[None], *ids).sample)
    return {}


class Previewer:
    @torch.no_grad()
    def __call__(self, *arguments):
        return preview(*arguments)


class PreviewModule(torch.nn.Module):
    forward = staticmethod(preview)


@pytest.mark.parametrize("enabled", ["pipeline", "model"])
@pytest.mark.parametrize(
    "callback", [preview, functools.partial(preview, at=[0, 4]), Previewer(), PreviewModule()]
)
def test_a_callback_that_calls_the_transformer_stays_out_of_the_request(callback, enabled):
    host = img2img()
    host.pipeline.previews = []
    request = {"image": torch.ones(1, 3, 32, 32), "latents": noise(1, 4, 8), "strength": 1.0}
    enable_step_cache(getattr(host, enabled), cache := CACHES["first block"]())
    expected, report = host(**request), str(cache.report())
    assert_same([host(**request, callback_on_step_end=callback)], [expected])
    assert (str(cache.report()), len(host.pipeline.previews)) == (report, 2)


@pytest.mark.parametrize("caller", ["callback", "hook", "own loop"])
def test_a_preview_pipeline_leaves_the_outer_request_alone(caller):
    host = Host("wan")
    other, calls = Host("wan", host.model), []
    cache = enable_step_cache(host.pipeline, CACHES["forecast"]())

    def run_preview(*_):
        calls.append(None)
        if len(calls) == 3:
            other(guided=False, steps=2)

    def run(extra):
        if caller == "own loop":
            with cache.request(STEPS):
                return denoise(host.model, WINDOWS[:1], TIMES, extra)[0]
        if caller == "callback":
            return host(callback_on_step_end=lambda *_: extra() or {})
        host.pipeline.progress_bar = lambda total: contextlib.nullcontext(
            SimpleNamespace(update=extra)
        )
        return host()

    expected, report = run(lambda *_: None), cache.report()
    assert_same([run(run_preview)], [expected])
    assert (cache.report(), len(calls)) == (report, STEPS)


def test_a_pipeline_with_a_cache_of_its_own_is_cached_within_another():
    outer, inner = Host("flux"), Host("wan")
    caches = [enable_step_cache(x.pipeline, CACHES["tea"](None)) for x in (outer, inner)]
    outer.pipeline.maybe_free_model_hooks = inner  # It runs at the end of the outer call.
    outer()
    assert [cache.skipped_steps() for cache in caches] == [SKIPPED["tea"]] * 2


def test_a_forward_hook_that_calls_the_transformer_stays_out_of_the_request():
    host, inner = img2img(), []
    request = {"image": torch.ones(1, 3, 32, 32), "latents": noise(1, 4, 8), "strength": 1.0}
    enable_step_cache(host.pipeline, cache := CACHES["first block"]())
    expected, report = host(**request), str(cache.report())

    def call_again(model, arguments, named, *_):
        inner.append(None)
        if len(inner) % 2:
            model(*arguments, **named | {"hidden_states": -named["hidden_states"]})

    with host.model.register_forward_hook(call_again, with_kwargs=True):
        assert_same([host(**request)], [expected])
    assert (str(cache.report()), len(inner) > 2) == (report, True)
    with (
        host.model.register_forward_pre_hook(call_again, with_kwargs=True),
        pytest.raises(RuntimeError, match="only after its last block has run"),
    ):
        host(**request)


@dataclasses.dataclass
class Polishing:
    """A pipeline that calls the model once more after its last step. It cannot be hashed."""

    transformer: object
    scheduler: object
    options: ClassVar = {}

    def __call__(self, x):
        self.scheduler.set_timesteps(STEPS)
        for time in self.scheduler.timesteps:
            velocity = x - denoise(self.transformer, [x], time[None])[0]
            x = self.scheduler.step(velocity, time, x, **self.options).prev_sample
        return x, denoise(self.transformer, [x], torch.zeros(1))[0]


def test_a_call_after_the_schedulers_last_step_is_computed():
    pipeline = Polishing(transformer("wan"), diffusers.FlowMatchEulerDiscreteScheduler())
    enable_step_cache(pipeline, cache := CACHES["tea"](None))
    x, polished = pipeline(WINDOWS[0])
    assert cache.skipped_steps() == SKIPPED["tea"]
    assert_same([polished], denoise(transformer("wan"), [x], torch.zeros(1)))


def test_a_pipeline_that_tells_the_step_keeps_its_count_after_a_reset():
    def reset(pipeline, step, *_):
        if step == 3:
            cache.reset()
        return {}

    host = Host("wan")
    enable_step_cache(host.pipeline, cache := CACHES["mag"]())
    host(callback_on_step_end=reset)
    assert cache.skipped_steps() == [5, 6]
