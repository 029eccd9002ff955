"""`sweep`, and what a forecast is worth on the trained toy FLUX."""

import math
import re
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch

from tests.helpers import assert_same, randn
from tests.integrations.families import CACHES, STEPS, Host, wan_vae, watch
from tokensieve.integrations.diffusers import enable_step_cache, sweep
from tokensieve.integrations.diffusers._sweep.results import Run, Sweep
from tokensieve.perf.data import tiny_flux
from tokensieve.step_cache import Calibrator, MagCache, Schedule, TeaCache


@pytest.mark.long
@pytest.mark.parametrize(
    "steps",
    [
        [0, 1, 2, 3, 4, 6, 8, 11, 15, 20, 25, 31, 38, 46],
        [0, 1, 2, *range(4, 50, 3)],
        [0, *range(1, 50, 2)],
    ],
    ids=len,
)
def test_on_the_trained_flux_a_forecast_beats_the_last_residual_and_fewer_steps(steps):
    caches = [Schedule(steps, forecast=None), Schedule(steps)]
    last, linear = sweep(tiny_flux.pipeline(), caches, **tiny_flux.request()).runs
    assert linear.steps == last.steps == linear.rival.steps == len(steps)
    assert linear.psnr["image"] > max(last.psnr["image"], linear.rival.psnr["image"]) + 2


def test_the_training_script_learns_and_gives_weights_that_fit(monkeypatch):
    losses, mse = [], torch.nn.functional.mse_loss
    monkeypatch.setattr(
        tiny_flux.F, "mse_loss", lambda *pair: (losses.append(mse(*pair)), losses[-1])[1]
    )
    tiny_flux.pipeline().transformer.load_state_dict(tiny_flux.train(steps=30, batch=4))
    assert sum(losses[-5:]) < 0.8 * sum(losses[:5])


def psnr(result, exact, peak=None):
    peak = peak or exact.max() - exact.min()
    return float(10 * torch.log10(peak**2 / (result - exact).square().mean()))


def test_each_figure_is_that_of_the_users_own_request():
    host = Host("flux")
    results = sweep(
        host.pipeline, {"mine": CACHES["tea"](None)}, **host.request(), return_dict=False
    )
    exact, fewer = host(), host(steps=4)
    enable_step_cache(host.pipeline, CACHES["tea"]())
    (run,) = results.runs
    assert (run.name, run.steps, run.rival.steps, results.uncached.steps) == ("mine", 4, 4, STEPS)
    assert run.psnr == {"image": pytest.approx(psnr(host(), exact))}
    assert run.rival.psnr == {"image": pytest.approx(psnr(fewer, exact))}
    assert min(run.seconds, run.rival.seconds, results.uncached.seconds) > 0


def test_with_no_caches_it_tries_a_few_that_beat_fewer_steps():
    request = tiny_flux.request(2) | {"num_inference_steps": 20}
    runs = sweep(tiny_flux.pipeline(), **request).runs
    assert len({run.name for run in runs}) == 4
    assert all(run.psnr["image"] > run.rival.psnr["image"] for run in runs)


@pytest.mark.filterwarnings("ignore:every step is computed")
def test_it_counts_the_steps_of_a_scheduler_that_has_no_index():
    for scheduler, computed in [(diffusers.DDIMScheduler(), 3), (diffusers.DDPMScheduler(), 8)]:
        host = Host("sd3", scheduler=scheduler)
        (run,) = sweep(host.pipeline, [Schedule([1, 4])], **host.request()).runs
        assert (run.steps, run.rival.steps) == (computed, computed)


def test_a_run_that_fails_does_not_lose_the_others():
    """A scheduler with `shift_terminal` cannot run one step."""

    class Failing(Schedule):
        def begin(self, *_):
            raise MemoryError

    host = Host("sd3", scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift_terminal=0.1))
    caches = {"good": Schedule([1, 4]), "bad": Failing([]), "one step": Schedule([])}
    with pytest.warns(UserWarning, match="the sweep leaves out") as seen:
        results = sweep(host.pipeline, caches, **host.request(steps=5))
    messages = " ".join(str(each.message) for each in seen)
    assert re.search("out bad, .*MemoryError.*out the rival of one step", messages)
    good, alone = results.runs
    assert (good.rival.steps, alone.steps, alone.rival) == (3, 1, None)
    assert str(results).splitlines()[-1].split()[:3] == ["one", "step", "1"]


@pytest.mark.long
@pytest.mark.parametrize("steps", [12, 20, 28, pytest.param(50, marks=pytest.mark.long)])
def test_on_the_trained_flux_every_default_beats_fewer_steps(steps):
    pipeline, request = tiny_flux.pipeline(), tiny_flux.request() | {"num_inference_steps": steps}
    for run in default_runs(pipeline, request):
        assert run.psnr["image"] > run.rival.psnr["image"], run.name


def default_runs(pipeline, request):
    calibrator = enable_step_cache(pipeline, Calibrator())
    pipeline(**request | {"generator": torch.Generator().manual_seed(99)})
    table = calibrator.result()
    caches = [MagCache(table.ratios), TeaCache(table.coefficients), Schedule.widening()]
    return sweep(pipeline, [enable_step_cache(pipeline), *caches], **request).runs


def test_on_the_trained_flux_the_defaults_beat_fewer_steps_under_heun():
    class Heun(diffusers.FlowMatchHeunDiscreteScheduler):
        def set_timesteps(self, device=None, sigmas=None, mu=None):  # FLUX's pipeline gives sigmas.
            super().set_timesteps(len(sigmas), device)

    pipeline = tiny_flux.pipeline()
    pipeline.scheduler = Heun(shift=3.0)
    for run in default_runs(pipeline, tiny_flux.request(2) | {"num_inference_steps": 14}):
        assert run.psnr["image"] > run.rival.psnr["image"], run.name


@pytest.mark.parametrize("name", ["h3", "ltx2"])
def test_video_and_audio_are_judged_separately(name):
    host = Host(name)
    (run,) = sweep(host.pipeline, [Schedule([1, 4])], **host.request()).runs
    exact = host.pipeline(**host.request())
    enable_step_cache(host.pipeline, Schedule([1, 4]))
    cached = host.pipeline(**host.request())
    keys = ("latents", "audio_latents") if name == "h3" else ("frames", "audio")
    video, audio = (psnr(getattr(cached, key), getattr(exact, key)) for key in keys)
    assert run.psnr == pytest.approx({"video": video, "audio": audio})
    assert run.steps == run.rival.steps == 3


@pytest.mark.parametrize(("output_type", "peak"), [("pil", 255), ("np", 1), ("pt", 1)])
def test_the_peak_of_decoded_pictures_is_that_of_their_format(output_type, peak):
    host = Host("wan", vae=wan_vae())
    options = {"guided": False, "steps": 3, "num_frames": 1, "output_type": output_type}
    (run,) = sweep(host.pipeline, [Schedule([])], **host.request(**options)).runs
    exact = host(**options)
    enable_step_cache(host.pipeline, Schedule([]))
    pair = (torch.tensor(np.array(list(x[0]))).double() for x in (host(**options), exact))
    assert run.psnr == {"video": pytest.approx(psnr(*pair, peak))}


@pytest.mark.parametrize("how", ["strength", "sigmas", "heun", "default"])
def test_the_rival_runs_as_many_steps_as_the_cache_computed(how):
    kind = diffusers.FluxImg2ImgPipeline if how == "strength" else None
    heun = {"scheduler": diffusers.FlowMatchHeunDiscreteScheduler()} if how == "heun" else {}
    host = Host("sd3" if heun else "flux", kind=kind, **heun)
    request = host.request(guided=False, steps=12 if how == "strength" else 6)
    if how == "strength":
        request |= {"image": torch.ones(1, 3, 32, 32), "latents": randn(1, 4, 8), "strength": 0.6}
    elif how != "heun":
        del request["num_inference_steps"]
        request["sigmas"] = [1, 0.9, 0.7, 0.5, 0.3, 0.1] if how == "sigmas" else None
    runs = sweep(host.pipeline, [Schedule(range(n)) for n in (1, 4, 5, 99)], **request).runs
    assert [run.rival.steps for run in runs[:3]] == [1, 5 if heun else 4, 5]  # Heun's are odd.
    assert runs[3].psnr == runs[3].rival.psnr == {"image": math.inf}


@pytest.mark.filterwarnings("ignore:every step is computed")
@pytest.mark.parametrize("generator", [None, [torch.Generator().manual_seed(5)]])
def test_every_run_has_the_same_noise_and_uses_up_none_of_the_users(generator):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    host = Host("flux", scheduler=scheduler)
    generators = [torch.default_generator, *(generator or [])]
    request = host.request(guided=False, steps=3, generator=generator)
    before = [each.get_state() for each in generators]
    assert sweep(host.pipeline, [Schedule(range(3))], **request).runs[0].psnr["image"] == math.inf
    assert_same([each.get_state() for each in generators], before)


@pytest.mark.parametrize("has_cache", [False, True])
@pytest.mark.parametrize("fails_at", [None, 3, 18])
def test_the_pipeline_is_left_as_it_was_found(has_cache, fails_at):
    def fail(*_):
        if len(calls) == fails_at:
            raise KeyboardInterrupt

    host = Host("flux")
    if has_cache:
        enable_step_cache(host.pipeline, CACHES["mag"](None))
    expected, members = host(), list(host.model._modules)
    calls = watch(host.model)
    with host.model.x_embedder.register_forward_hook(fail):
        try:
            sweep(host.pipeline, [Schedule([1])], **host.request(guided=False))
        except KeyboardInterrupt:
            fails_at = None
    assert (fails_at, list(host.model._modules)) == (None, members)
    assert_same([host()], [expected])


@pytest.mark.long
def test_a_model_that_was_compiled_whole_is_one_graph_again_afterwards():
    def compiler(graph, inputs):
        return lambda *arguments: (runs.append(1), graph(*arguments))[1]

    host, runs = Host("ltx"), []
    torch.compiler.reset()
    host.model.compile(backend=compiler)
    assert sweep(host.pipeline, [Schedule([1])], **host.request()).runs[0].steps == 2
    runs.clear()
    host(steps=2)
    assert len(runs) == 2


@pytest.mark.parametrize(
    ("caches", "error", "message"),
    [
        (Schedule([]), TypeError, "caches must be a list or a dict"),
        ([], ValueError, "must not be empty"),
        ([Calibrator()], TypeError, "Schedule or TeaCache, got Calibrator"),
        ([Schedule([]), MagCache.for_model("Qwen-Image")], ValueError, "is for a QwenImage"),
    ],
)
def test_bad_caches_are_refused_before_any_run(caches, error, message):
    host = Host("flux")
    calls = watch(host.model)
    with pytest.raises(error, match=message):
        sweep(host.pipeline, caches, **host.request())
    with pytest.raises(TypeError, match="must be a diffusers pipeline, got FluxTransformer2DModel"):
        sweep(host.model, caches)
    assert not calls


RIVAL = Run("fewer steps", None, 10, 2.0, {"video": 25.0, "audio": 24.0})
FAST = Run("0.10", None, 10, 2.5, {"video": 40.0, "audio": 20.0}, RIVAL)
RESULTS = Sweep(
    Run("no cache", None, 50, 10.0, {"video": math.inf, "audio": math.inf}),
    (replace(FAST, name="$slow^", seconds=5.0, psnr={"video": 35.0, "audio": 30.0}), FAST),
)


def test_the_fastest_cache_must_reach_the_psnr_in_every_output():
    fastest = [RESULTS.fastest(psnr) for psnr in (20, 30, 31)]
    assert [run and run.name for run in fastest] == ["0.10", "$slow^", None]


def test_the_table_and_the_plot(tmp_path):
    header, _, uncached, _, fast = str(RESULTS).splitlines()
    assert "audio dB" in header
    assert uncached.split() == ["no", "cache", "50", "10.00", "inf", "inf"]
    assert fast.split() == ["0.10", "10", "2.50", "40.0", "20.0", "10", "2.00", "25.0", "24.0"]
    figure = RESULTS.plot(tmp_path / "sweep.png")
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert [axes.lines[1].get_xydata().tolist() for axes in figure.axes] == [
        [[2.5, 40]],
        [[2.5, 20]],
    ]
