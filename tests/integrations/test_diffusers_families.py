"""Step caches on every built-in family but Kandinsky, through their real pipelines."""

import functools
from types import SimpleNamespace

import accelerate
import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers.hooks import apply_group_offloading
from torch.distributed.fsdp import fully_shard

from tests.helpers import assert_same, randn
from tests.integrations.families import (
    CACHES,
    MAG,
    PARA_ATTENTION,
    RATIOS,
    SKIPPED,
    STEPS,
    TINY,
    Host,
    signals_of,
    transformer,
    watch,
)
from tokensieve.integrations.diffusers import Family, disable_step_cache, enable_step_cache
from tokensieve.step_cache import Calibrator, FirstBlockCache, MagCache, Schedule, TeaCache

THRESHOLDS = {"wan": 0.2, "flux": 0.3, "hunyuan": 0.2, "qwen": 0.3, "ltx": 0.1}
"""At these, FirstBlockCache skips some steps of the families that diffusers' own caches serve."""
pytestmark = pytest.mark.filterwarnings("ignore:the preset")  # These requests are short.


@pytest.fixture(params=TINY)
def host(request):
    return Host(request.param)


@functools.cache
def expected(name, method=None, **options):
    """From a model and a cache that have done nothing else."""
    host = Host(name)
    if method:
        enable_step_cache(host.pipeline, CACHES[method]())
    return host(**options)


@pytest.mark.parametrize("host", THRESHOLDS, indirect=True)
def test_magcache_gives_the_bits_of_diffusers_own(host):
    config = diffusers.MagCacheConfig(mag_ratios=RATIOS, num_inference_steps=STEPS, **MAG)
    host.model.enable_cache(config)
    assert_same([host()], [expected(host.name, "mag")])
    assert not torch.equal(expected(host.name, "mag"), expected(host.name))


@pytest.mark.parametrize("host", THRESHOLDS, indirect=True)
def test_first_block_cache_gives_the_bits_of_diffusers_own(host):
    threshold = THRESHOLDS[host.name]
    enable_step_cache(
        host.pipeline, cache := FirstBlockCache(threshold=threshold, **PARA_ATTENTION)
    )
    ours = host()
    assert 0 < len(cache.skipped_steps()) < STEPS - 2
    disable_step_cache(host.pipeline)
    host.model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=threshold))
    assert_same([ours], [host()])


def test_a_cache_that_never_skips_gives_the_bits_of_no_cache(host):
    options = {"guided": False, "steps": 3}
    for cache in (
        MagCache([1], num_steps=3, threshold=0),
        TeaCache([0], num_steps=3, threshold=0),
        FirstBlockCache(threshold=0),
        Schedule.widening(),
        calibrator := Calibrator(num_steps=3),
    ):
        enable_step_cache(host.pipeline, cache)
        assert_same([host(**options)], [expected(host.name, **options)])
    assert calibrator.result().coefficients


@pytest.mark.long
@pytest.mark.parametrize("method", CACHES)
def test_guidance_off_then_on_at_another_size_and_then_no_cache(host, method):
    enable_step_cache(host.pipeline, cache := CACHES[method]())
    first, last = watch(host.blocks[0]), watch(host.blocks[-1])
    host(guided=False, height=64)
    assert (cache.skipped_steps(0), cache.skipped_steps(1)) == (SKIPPED[method], [])
    assert len(last) == STEPS - len(SKIPPED[method])
    assert len(first) == (STEPS if method == "first block" else len(last))

    assert_same([host()], [expected(host.name, method)])
    assert cache.skipped_steps(1) == ([] if host.tiny.batches_guidance else SKIPPED[method])
    disable_step_cache(host.pipeline)
    options = {"guided": False, "steps": 3}
    assert_same([host(**options)], [expected(host.name, **options)])


@pytest.mark.parametrize("managed", [False, True])
@pytest.mark.parametrize(
    ("name", "variant", "source"),
    [
        ("wan", "default", lambda model: (watch(model.condition_embedder), 0)),
        ("wan", "use_ret_steps", lambda model: (watch(model.condition_embedder), 1)),
        ("flux", None, lambda model: (watch(model.transformer_blocks[0].norm1), 0)),
        ("hunyuan", None, lambda model: (watch(model.transformer_blocks[0].norm1), 0)),
        ("qwen", None, lambda model: (watch(model.transformer_blocks[0].attn, pre=True), 0)),
        ("ltx", None, lambda model: (watch(model.transformer_blocks[0].attn1, pre=True), 0)),
        ("vace", None, lambda model: (watch(model.condition_embedder), 0)),
        ("flux2", None, lambda model: (watch(model.transformer_blocks[0].attn, pre=True), 0)),
        ("sd3", None, lambda model: (watch(model.transformer_blocks[0].norm1), 0)),
        ("z-image", None, lambda model: (watch(model.layers[0].attention, pre=True), 0)),
        ("hunyuan 1.5", None, lambda model: (watch(model.transformer_blocks[0].norm1), 0)),
    ],
)
def test_each_signal_is_the_tensor_that_its_authors_compare(name, variant, source, managed):
    plain, host = Host(name), Host(name)
    calls, index = source(plain.model)
    plain(steps=2)
    cache = TeaCache([1], num_steps=2)
    if variant:
        cache = TeaCache.for_model("Wan2.1-T2V-14B", num_steps=2, variant=variant)
    if managed:
        watch(host.blocks[0], pre=True)
    signals = signals_of(cache)
    enable_step_cache(host.pipeline, cache)
    host(steps=2)
    assert_same([x for (x,) in signals], [call[index] for call in calls])


def test_the_signal_costs_a_skipped_step_no_attention():
    host = Host("flux")
    calls = watch(host.blocks[0].attn.to_q)
    enable_step_cache(host.pipeline, CACHES["tea"]())
    host(guided=False)
    assert len(calls) == STEPS - len(SKIPPED["tea"])


def to_disk(host, folder):
    """Between its own calls, a block's weights are uninitialised memory."""
    cpu = torch.device("cpu")
    apply_group_offloading(
        host.model, cpu, cpu, "block_level", num_blocks_per_group=1, offload_to_disk_path=folder
    )


OFFLOADS = {
    "model": lambda host, _: (
        accelerate.cpu_offload_with_hook(
            host.model, "cpu"
        )  # A modular pipeline has no such method.
        if host.name == "h3"
        else host.pipeline.enable_model_cpu_offload(device="cpu")
    ),
    "sequential": lambda host, _: [
        accelerate.cpu_offload(part, torch.device("cpu"))
        for part in host.pipeline.components.values()
        if isinstance(part, torch.nn.Module)
    ],
    "disk": to_disk,
}


@pytest.mark.parametrize(
    ("offload", "method"),
    [
        ("disk", "tea"),
        pytest.param("disk", "first block", marks=pytest.mark.long),
        pytest.param("model", "mag", marks=pytest.mark.long),
        pytest.param("sequential", "tea", marks=pytest.mark.long),
    ],
)
def test_offloading_changes_no_result(host, offload, method, tmp_path):
    enable_step_cache(host.pipeline, CACHES[method]())
    OFFLOADS[offload](host, str(tmp_path))
    # Weights that are read from a file give other last bits, with no cache as well.
    exactly = {} if offload == "disk" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(host(), expected(host.name, method), **exactly)


@pytest.mark.long
def test_blocks_that_fsdp_shards(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        host, mesh = Host("flux"), dist.init_device_mesh("cpu", (1,))
        for module in (*host.blocks, host.model):
            fully_shard(module, mesh=mesh)
        for method, make in CACHES.items():
            enable_step_cache(host.pipeline, make())
            assert_same([host()], [expected("flux", method)])
    finally:
        dist.destroy_process_group()


@pytest.mark.long
def test_compiled_blocks_stay_compiled_and_compile_once(host):
    graphs, runs = [], []

    def compiler(graph, inputs):
        graphs.append(graph)
        return lambda *arguments: (runs.append(1), graph(*arguments))[1]

    torch.compiler.reset()
    if host.model._repeated_blocks:
        host.model.compile_repeated_blocks(backend=compiler, fullgraph=True)
    else:
        for block in host.blocks:
            block.compile(backend=compiler, fullgraph=True)
    host(steps=2)  # MiniMax-H3's first step has one time for video and audio, and later ones two.
    count = len(graphs)
    for method, make in CACHES.items():
        runs.clear()
        enable_step_cache(host.pipeline, make())
        assert_same([host()], [expected(host.name, method)])
        assert len(runs) >= len(host.blocks) * (STEPS - len(SKIPPED[method]))
    assert len(graphs) == count

    # Now the signal must come out of the compiled code, which is traced with its hooks.
    host.blocks[0].register_forward_pre_hook(lambda *_: None)
    enable_step_cache(host.pipeline, CACHES["tea"]())
    assert_same([host()], [expected(host.name, "tea")])
    assert len(graphs) <= count + 2


@pytest.mark.long
def test_a_transformer_that_is_compiled_whole_is_still_cached():
    host = Host("ltx")
    torch.compiler.reset()
    host.pipeline.transformer = torch.compile(host.model, backend="eager")
    enable_step_cache(host.pipeline, CACHES["tea"]())
    assert_same([host()], [expected("ltx", "tea")])


@pytest.mark.parametrize("method", CACHES)
@pytest.mark.parametrize("name", ["flux", "qwen"])
@torch.no_grad()
def test_controlnet_samples_are_added_once_on_a_skipped_step(name, method):
    """With the same inputs at every step, reusing a residual is exact."""
    host = Host(name)
    with (
        torch.no_grad(),
        host.model.register_forward_pre_hook(
            lambda _, args, kwargs: inputs.update(kwargs), with_kwargs=True
        ),
    ):
        inputs = {}
        host(guided=False, steps=1)
    samples = {"controlnet_block_samples": list(randn(2, 1, 4, 24))}
    if name == "flux":
        samples["controlnet_single_block_samples"] = [randn(1, 4, 24)]
    right = host.model(**inputs, **samples)
    assert not torch.allclose(right[0], host.model(**inputs)[0], atol=0.01)
    enable_step_cache(host.model, cache := CACHES[method]())
    for step in range(3):
        with host.model.cache_context("cond", step_index=step):
            torch.testing.assert_close(host.model(**inputs, **samples), right)
    assert cache.skipped_steps()[-1] == 2


class NoContext(diffusers.WanPipeline):
    """Like the video-to-video and image-to-video pipelines, it does not tell the step."""

    def __call__(self, **options):
        for model in filter(None, (self.transformer, self.transformer_2)):
            model.cache_context = lambda *_, **__: torch.no_grad()
        return super().__call__(**options)


def two_experts(kind=None, **options):
    second = transformer("wan", seed=1)
    return Host("wan", kind=kind, transformer_2=second, boundary_ratio=0.6, **options), second


@pytest.mark.parametrize("kind", [None, NoContext])
@pytest.mark.parametrize("method", CACHES)
def test_the_second_expert_goes_on_counting_and_starts_by_computing(method, kind):
    host, second = two_experts(kind)
    calls, computed = watch(second), watch(second.blocks[-1])
    enable_step_cache(host.pipeline, cache := CACHES[method]())
    host()
    assert len(calls) == 2 * (STEPS - 5)
    skipped = {
        "mag": [2, 3, 6, 7],
        "tea": [1, 2, 4, 6],
        "first block": [1, 2, 4, 6, 7],
        "forecast": [2, 3, 6, 7],
    }[method]
    assert cache.skipped_steps(0) == cache.skipped_steps(1) == skipped
    assert len(computed) == len(calls) - 2 * sum(step > 5 for step in skipped)
    disable_step_cache(host.pipeline)
    host(steps=3)  # With a cache on either, it would warn or skip.
    assert cache.skipped_steps(0) == skipped


def test_a_preset_takes_the_experts_switch_from_the_pipeline():
    host, _ = two_experts()
    settings = {"num_steps": STEPS, "threshold": 9, "max_skip_steps": None}
    for switch_step, skipped in [(None, [6, 7]), (2, [2, 3, 4, 6, 7])]:
        cache = MagCache.for_model("Wan2.2-I2V-A14B", switch_step=switch_step, **settings)
        enable_step_cache(host.pipeline, cache)
        host()
        assert cache.skipped_steps(1) == skipped


def test_a_timestep_for_each_token_and_no_context():
    results = []
    for kind in (None, NoContext):
        host = Host("wan", kind=kind, expand_timesteps=True)
        host.model.register_forward_pre_hook(  # The first token is given, as an image's are.
            lambda _, args, kwargs: kwargs["timestep"][:, 0].zero_().tolist() and None,
            with_kwargs=True,
        )
        enable_step_cache(host.pipeline, cache := CACHES["tea"]())
        results.append(host())
        assert cache.skipped_steps(1) == SKIPPED["tea"]
    assert_same(results[:1], results[1:])


@pytest.mark.filterwarnings("error:a request ran")
@pytest.mark.parametrize(
    ("name", "kind", "options", "branch"),
    [
        ("ltx", "LTXImageToVideoPipeline", {"height": 64, "latents": randn(1, 8, 4)}, 0),
        (
            "flux",
            "FluxImg2ImgPipeline",
            {"image": torch.ones(1, 3, 32, 32), "latents": randn(1, 4, 8), "steps": 2 * STEPS},
            1,
        ),
    ],
    ids=["a timestep for each token", "no context, and half of the steps"],
)
def test_pipelines_that_start_from_an_image(name, kind, options, branch):
    host = Host(name, kind=getattr(diffusers, kind))
    enable_step_cache(host.pipeline, cache := CACHES["tea"]())
    host(**options, **({"strength": 0.5} if name == "flux" else {}))
    assert cache.skipped_steps(branch) == SKIPPED["tea"]


@pytest.mark.filterwarnings("error:a request ran")
def test_a_bfloat16_schedule_whose_first_timesteps_are_equal():
    host = Host("flux", transformer("flux").bfloat16(), shift=100.0)
    times = watch(host.model.time_text_embed, pre=True)
    enable_step_cache(host.pipeline, cache := TeaCache([1], num_steps=12, threshold=99))
    cache.max_skip_steps = None
    host(steps=12)
    assert times[0][0] == times[4][0] != times[-1][0]
    assert cache.skipped_steps(0) == cache.skipped_steps(1) == list(range(1, 11))


class InPlace(torch.nn.Module):
    gain = 2

    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Identity()

    def forward(self, x, text, time):
        return text + 1, x.add_(self.mix(x.mul_(self.gain) * time) + text)


class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(InPlace() for _ in range(3))

    def forward(self, latents, t, depth=3):
        x, text = latents.clone(), torch.ones(1)
        for layer in self.layers[:depth]:
            text, x = layer(x, text=text, time=t * layer.gain)
        return x


OWN = {"streams": ["x", "text"], "returns": ["text", "x"], "cached": "x", "timestep": "t"}


@pytest.mark.parametrize("managed", [False, True])
@pytest.mark.parametrize("method", CACHES)
def test_a_transformer_of_ones_own(method, managed):
    model, plain, x = Own(), Own(), randn(3, 4)
    if managed:
        watch(model.layers[0], pre=True)
    enable_step_cache(
        model, cache := CACHES[method](), family=Family("layers", attention="mix", **OWN)
    )
    with cache.request(STEPS):
        for step, t in enumerate(torch.linspace(1, 0.1, STEPS)):
            result, right = model(x + step, t), plain(x + step, t)
            if step not in SKIPPED[method]:
                assert_same([result], [right])
                residual = right - (x + step)
            elif method in ("mag", "tea"):
                assert_same([result], [x + step + residual])
    assert cache.skipped_steps() == SKIPPED[method]
    with cache.request(STEPS), pytest.raises(RuntimeError, match="did not call the last of its"):
        model(x, t + 1, depth=2)
    assert isinstance(model.layers, torch.nn.ModuleList)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"blocks": 3}, TypeError, "blocks must be a name or a list"),
        ({"blocks": []}, ValueError, "blocks must not be empty"),
        ({"returns": "x"}, ValueError, "returns must be an order of"),
        ({"cached": "y"}, ValueError, "cached must be among"),
        ({"blocks": "stack"}, ValueError, "no ModuleList named 'stack'"),
        ({"timestep": "time"}, ValueError, "no parameter 'time'"),
        ({"streams": ["text", "x"]}, ValueError, r"take \('text', 'x'\) first"),
        ({"joined": "x"}, ValueError, "joined must be an order of"),
        ({"rows": "t", "cached": ()}, ValueError, "rows is for one cached stream"),
        ({"rows": "indices"}, ValueError, "no parameter 'indices'"),
        ({"skip_layers": "skip"}, ValueError, "no parameter 'skip'"),
        ({"control_blocks": "hints"}, ValueError, "no ModuleList named 'hints'"),
        ({"control_blocks": "layers"}, ValueError, "no entry '' for control_layers"),
        ({"separately": "yes"}, TypeError, "separately must be True or False"),
        ({"varying": "hint"}, ValueError, "no parameter 'hint'"),
        ({"attention": "attn"}, ValueError, "no submodule 'attn'"),
        ({"attention": ()}, ValueError, "TeaCache needs a signal"),
        ({"streams": "x", "returns": "x"}, ValueError, "returns x, but it returned a tuple of 2"),
    ],
)
def test_a_wrong_family_is_named(change, error, message):
    def use(model):
        family = Family(**{"blocks": "layers", "attention": "mix", **OWN, **change})
        with enable_step_cache(model, CACHES["tea"](), family=family).request(2):
            model(torch.ones(1, 1), torch.ones(1))

    with pytest.raises(error, match=message):
        use(Own())


def test_what_cannot_be_cached_rightly_is_refused():
    wan, flux = transformer("wan", num_layers=1), transformer("flux")
    with pytest.raises(ValueError, match=r"FLUX\.1-dev is for a FluxTransformer2DModel, got a Wan"):
        enable_step_cache(wan, MagCache.for_model("FLUX.1-dev", num_steps=28))
    with pytest.raises(ValueError, match="two or more blocks"):
        enable_step_cache(wan, FirstBlockCache())
    with pytest.raises(ValueError, match="compares the timestep_embedding"):
        enable_step_cache(
            Own(),
            TeaCache.for_model("Wan2.1-T2V-14B", num_steps=50),
            family=Family("layers", attention="mix", **OWN),
        )
    wan._parallel_config = flux._parallel_config = SimpleNamespace(context_parallel_config=True)
    with pytest.raises(ValueError, match=r"splits the tokens .* within its first block"):
        enable_step_cache(wan, CACHES["mag"]())
    with pytest.raises(ValueError, match="give TeaCache the process group"):
        enable_step_cache(flux, CACHES["tea"]())
    enable_step_cache(flux, CACHES["mag"]())
