"""The plugin in a real vLLM, through its own loader. `make test-vllm` installs one."""

import importlib.util
import inspect
import itertools
import random
import sys
from importlib.metadata import entry_points, version
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.helpers import bunny, python, randn
from tokensieve import _ops, evs, vidcom2
from tokensieve.integrations import vllm as plugin
from tokensieve.integrations._imports import when_imported
from tokensieve.testing.recorder import recording

MODULES = {
    name: f"vllm.model_executor.models.{name}"
    for name in ("qwen3_vl", "qwen2_5_vl", "nano_nemotron_vl")
}
HAS_VLLM = importlib.util.find_spec("vllm") is not None
if HAS_VLLM and tuple(map(int, version("vllm").split(".")[:2])) >= (0, 36):
    MODULES["nemotron_shortcut"] = "vllm.models.nemotron_shortcut.nvidia.vision"
OURS = {"evs": evs, "vidcom2": vidcom2}
# Each place where a model of vLLM's has a mask function: its module, its prefix and its method.
SITES = [("qwen3_vl", "vidcom2_", "vidcom2"), *((model, "", "evs") for model in MODULES)]
needs_vllm = pytest.mark.skipif(not HAS_VLLM, reason="make test-vllm")


@pytest.fixture
def load(monkeypatch):
    """Starts vLLM's plugins as a new process with these variables would, and gives a model."""
    from vllm import plugins

    def load(model="qwen3_vl", **environment):
        for name in ("TOKENSIEVE_VLLM", "VLLM_PLUGINS"):
            monkeypatch.delenv(name, raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(plugins, "plugins_loaded", False)
        plugins.load_general_plugins()
        return importlib.import_module(MODULES[model])

    yield load
    plugin.disable_evs()
    plugin.disable_vidcom2()


def theirs(method):
    return importlib.import_module(f"vllm.multimodal.video_prune.{method}")


def test_the_entry_point_needs_no_vllm_until_it_is_asked(monkeypatch):
    (entry,) = entry_points(group="vllm.general_plugins", name="tokensieve")
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setenv("TOKENSIEVE_VLLM", "0")
    entry.load()()
    plugin.disable_vidcom2()
    monkeypatch.setenv("TOKENSIEVE_VLLM", "yes")
    with pytest.raises(ValueError, match="TOKENSIEVE_VLLM must be 0 or 1, got 'yes'"):
        entry.load()()
    monkeypatch.setenv("TOKENSIEVE_VLLM", "1")
    with pytest.raises(ImportError, match="pip install vllm"):
        entry.load()()


def test_a_module_is_patched_as_its_import_ends(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "late_host.py").write_text("value = 1\n")
    seen = []
    with mock.patch.dict(sys.modules), mock.patch.object(sys, "meta_path", [*sys.meta_path]):
        when_imported("late_host", lambda module: seen.append(module.value))
        assert (seen, "late_host" in sys.modules) == ([], False)
        module = importlib.import_module("late_host")
        assert (seen, module.__loader__.get_source("late_host")) == ([1], "value = 1\n")
        when_imported("late_host", seen.append)
        assert seen == [1, module]


FRESH = f"""
import sys, vllm.plugins
before = set(sys.modules)
import tokensieve.integrations.vllm as plugin; plugin._load()
print([name for name in set(sys.modules) - before if name.startswith(("vllm", "triton"))])
vllm.plugins.load_general_plugins()
for model, prefix, _ in {SITES}:
    host = __import__({MODULES}[model], fromlist=["*"])
    print("by", getattr(host, prefix + "compute_retention_mask").__module__.split(".")[0])
"""


@needs_vllm
@pytest.mark.parametrize(("switch", "package"), [("", "vllm"), ("1", "tokensieve")])
def test_a_fresh_process_imports_nothing_early(switch, package):
    """vLLM 0.32's attention, imported before the config is made, has no graph break points."""
    result = python("-c", FRESH, TOKENSIEVE_VLLM=switch)
    lines = result.stdout.splitlines()
    assert "[]" in lines, result.stdout + result.stderr
    assert [line for line in lines if line.startswith("by ")] == [f"by {package}"] * len(SITES), (
        result.stderr
    )
    assert (result.stdout + result.stderr).count("tokensieve computes") == len(SITES) * bool(switch)


@needs_vllm
@pytest.mark.parametrize("model", MODULES)
@pytest.mark.parametrize(
    ("environment", "on"),
    [
        ({}, False),
        ({"TOKENSIEVE_VLLM": "0", "VLLM_PLUGINS": "tokensieve"}, False),
        ({"TOKENSIEVE_VLLM": "1", "VLLM_PLUGINS": "other"}, False),
        ({"TOKENSIEVE_VLLM": "1"}, True),
        ({"VLLM_PLUGINS": "other,tokensieve"}, True),
    ],
)
def test_it_changes_only_the_masks_and_only_when_asked(load, model, environment, on):
    before = dict(vars(load(model)))
    load(model, **environment)
    host = load(model, **environment)
    assert {name: now for name in before if (now := getattr(host, name)) is not before[name]} == {
        f"{prefix}compute_retention_mask": OURS[method].compute_retention_mask
        for where, prefix, method in SITES
        if on and where == model
    }
    plugin.disable_evs()
    plugin.disable_vidcom2()
    assert vars(host) == before


@needs_vllm
def test_each_method_has_its_own_switch(load):
    host = load()

    def owners():
        masks = host.compute_retention_mask, host.vidcom2_compute_retention_mask
        return [mask.__module__.split(".")[0] for mask in masks]

    plugin.enable_vidcom2()
    assert owners() == ["vllm", "tokensieve"]
    plugin.enable_evs()
    plugin.disable_vidcom2()
    assert owners() == ["tokensieve", "vllm"]


@needs_vllm
@pytest.mark.parametrize(("model", "prefix", "method"), SITES)
def test_masks_fill_vllms_placeholders(load, model, prefix, method):
    mask_of = getattr(load(model, TOKENSIEVE_VLLM="1"), f"{prefix}compute_retention_mask")
    sizes = itertools.product([1, 2, 3, 10, 33], [(2, 2), (2, 6), (14, 14), (20, 20), (6, 34)])
    for (frames, (height, width)), q in itertools.product(
        sizes, [0.0, 0.01, 0.1, 0.3, 0.5, 0.55, 0.7, 0.75, 0.8, 0.9, 0.95, 0.999]
    ):
        per_frame = height * width // 4
        embeds = randn(frames * per_frame + 3, 24).bfloat16()[3:]
        mask = mask_of(embeds, [frames, height, width], spatial_merge_size=2, q=q)
        assert mask.shape == (len(embeds),)
        assert mask.sum() == theirs(method).compute_retained_tokens_count(per_frame, frames, q)


@needs_vllm
@pytest.mark.parametrize("method", OURS)
@pytest.mark.parametrize("q", [0.25, 0.5, 0.7, 0.9])
def test_masks_equal_vllms_on_real_tokens(device, backend, method, q):
    arguments = bunny(frames=4).flatten(0, 1).to(device), [4, 16, 16], 2, q
    ours = OURS[method].compute_retention_mask(*arguments, backend=backend)
    assert torch.equal(ours, theirs(method).compute_retention_mask(*arguments))


def qwen_step(host, videos, method):
    class Videos(dict):
        timestamps = [[0.0] * len(video) for video in videos]  # noqa: RUF012

    model = SimpleNamespace(
        config=SimpleNamespace(vision_config=SimpleNamespace(tokens_per_second=2)),
        visual=SimpleNamespace(spatial_merge_size=2),
        is_multimodal_pruning_enabled=True,
        video_pruning_method=method,
        video_pruning_rate=0.5,
        _create_final_video_embeddings=lambda video_embeddings, **_: video_embeddings,
    )
    grids = torch.tensor([[len(video), 16, 16] for video in videos])
    owner = getattr(host, "Qwen3VLForConditionalGeneration", None)
    step = (owner or host.Qwen2_5_VLForConditionalGeneration)._postprocess_video_embeds_evs
    inputs = Videos(video_grid_thw=grids, second_per_grid_ts=torch.ones(len(videos)))
    # vLLM uploads positions from pinned memory, which needs a GPU.
    with mock.patch.object(host, "async_tensor_h2d", torch.Tensor.to, create=True):
        return step(model, [video.flatten(0, 1) for video in videos], inputs)


def nemotron_step(host, videos, method):
    model = SimpleNamespace(
        config=SimpleNamespace(downsample_ratio=0.5, patch_size=1),
        video_temporal_patch_size=1,
        video_pruning_rate=0.5,
        _process_image_input=lambda _: [video.flatten(0, 1) for video in videos],
        _create_final_video_embeddings=lambda embeddings, *_, **__: embeddings,
    )
    frames = torch.tensor([len(video) for video in videos])
    inputs = {
        "pixel_values_flat": torch.empty(frames.sum(), 3, 16, 16),
        "num_patches": frames,
        "frames_indices": torch.arange(frames.sum()),
        "frame_duration_ms": torch.ones(len(videos)),
    }
    return host.NemotronH_Nano_VL_V2._process_video_input(model, inputs)


def shortcut_step(host, videos, method):
    def embed(ids):
        return torch.zeros(len(ids), videos[0].shape[-1])

    def on_the_host(values, device, dtype=None):
        return torch.as_tensor(values, dtype=dtype)

    tokenizer = SimpleNamespace(encode=lambda text, **_: [1] * len(text))
    model = SimpleNamespace(
        config=SimpleNamespace(vision_config=SimpleNamespace(patch_size=1), spatial_merge_size=2),
        video_temporal_patch_size=1,
        video_pruning_rate=0.5,
        language_model=SimpleNamespace(embed_input_ids=embed),
        _evs_processor=SimpleNamespace(
            tokenizer=tokenizer, image_break_token_id=2, image_end_token_id=3
        ),
    )
    step = host.NemotronShortcutForConditionalGeneration._prune_video
    with mock.patch.object(host, "async_tensor_h2d", on_the_host):
        return [step(model, x.flatten(0, 1), (16, 16), torch.arange(len(x)) / 2) for x in videos]


@needs_vllm
def test_the_plugin_knows_every_caller_of_a_mask_function():
    root = Path(importlib.util.find_spec("vllm").origin).parent
    callers = {
        ".".join(file.relative_to(root.parent).with_suffix("").parts)
        for file in root.rglob("*.py")
        if b"compute_retention_mask" in file.read_bytes() and file.parent.name != "video_prune"
    }
    assert callers == set(MODULES.values()) <= set(plugin._EVS_MODELS)


@needs_vllm
@pytest.mark.parametrize(("model", "method"), [(model, method) for model, _, method in SITES])
def test_each_models_own_pruning_step_calls_it(load, model, method):
    def prune(host, videos):
        steps = {"nano_nemotron_vl": nemotron_step, "nemotron_shortcut": shortcut_step}
        step = steps.get(model, qwen_step)
        return torch.cat(step(host, videos.split([3, 5]), method))

    clean, spoiled = bunny(frames=8), bunny(frames=8)
    spoiled[1, 0, 0] = torch.nan
    expected, without = prune(load(model), clean), prune(load(model), spoiled)
    host = load(model, TOKENSIEVE_VLLM="1")
    assert torch.equal(prune(host, clean), expected)
    ours = prune(host, spoiled)  # A NaN tells the two apart.
    assert (ours.shape, bool(ours.isfinite().all())) == (expected.shape, True)
    assert not torch.equal(ours, without)


@needs_vllm
@pytest.mark.parametrize(("prefix", "method"), [("vidcom2_", "vidcom2"), ("", "evs")])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("compute_retention_mask", None, "is not in vllm.model_executor"),
        ("compute_retention_mask", lambda embeds: None, r"takes \['embeds'\]"),
        ("compute_retained_tokens_count", lambda p, t, q: 1, "keeps another number"),
    ],
)
def test_another_interface_is_refused_by_its_version(
    load, monkeypatch, prefix, method, name, value, message
):
    other, version = load("qwen2_5_vl"), sys.modules["vllm"].__version__
    host = load() if prefix else load("nano_nemotron_vl")
    if value is None:
        monkeypatch.delattr(host, prefix + name)
    else:
        monkeypatch.setattr(host, prefix + name, value)
    with pytest.raises(RuntimeError, match=f"that of {version} {message}"):
        getattr(plugin, f"enable_{method}")()
    assert other.compute_retention_mask is theirs("evs").compute_retention_mask  # Not half on.


@needs_vllm
@pytest.mark.parametrize(
    ("name", "method", "width"),
    [("Qwen3VL", "vidcom2", 4 * 4096), ("Qwen2_5_VL", "evs", 8192), ("Qwen2_5_VL", None, None)],
)
def test_a_worker_warms_the_method_that_it_serves(load, monkeypatch, tmp_path, name, method, width):
    import transformers
    from vllm.config import ModelConfig
    from vllm.v1.worker import gpu_worker

    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    architectures = [f"{name}ForConditionalGeneration"]
    getattr(transformers, f"{name}Config")(architectures=architectures).save_pretrained(tmp_path)
    pruning = {"video_pruning_method": method, "video_pruning_rate": 0.75} if method else {}
    config = ModelConfig(str(tmp_path), skip_tokenizer_init=True, dtype="bfloat16", **pruning)
    assert "kernel_warmup(self)" in inspect.getsource(gpu_worker.Worker)

    calls = []
    monkeypatch.setattr(gpu_worker, "kernel_warmup", lambda worker: calls.append("vLLM's own"))
    monkeypatch.setattr(_ops, "uses_triton", lambda *_: True)
    for key, module in OURS.items():
        note = lambda x, q, key=key: calls.append((key, x.shape[-1], x.dtype, q))  # noqa: E731
        monkeypatch.setattr(module, "select", note)
    load(TOKENSIEVE_VLLM="1")
    gpu_worker.kernel_warmup(SimpleNamespace(model_config=config, device=torch.device("cpu")))
    ours = [(method, width, torch.bfloat16, 0.75)] if method else []
    assert list(dict.fromkeys(calls)) == ["vLLM's own", *ours]
    assert calls.count("vLLM's own") == 1


def kernels_compiled_late(method, width):
    """Those that videos of many sizes need, and the warm-up has not compiled."""
    model = SimpleNamespace(
        multimodal_config=SimpleNamespace(get_video_pruning_spec=lambda: (method, 0.75)),
        hf_config=None,
        get_hidden_size=lambda: width,
        dtype=torch.bfloat16,
    )
    pick = random.Random(0).randint
    sizes = [(1, 1), (1, 4), (2, 196), (768, 130), (16, 2500), (384, 768)]
    sizes += [(pick(1, 2 ** pick(1, 8)), pick(1, 2 ** pick(4, 11))) for _ in range(100)]
    embeds = torch.empty(2**19 + 1, width, dtype=model.dtype)  # Its pages are never touched.
    with mock.patch.object(_ops, "uses_triton", return_value=True):
        with recording("sm_90") as warm, mock.patch.object(plugin, "_enabled", {method}):
            plugin._warm_up(model, embeds.device)
        with recording("sm_90") as served:
            for frames, per_frame in sizes:
                video = embeds[1:][: frames * per_frame]
                OURS[method].compute_retention_mask(video, (frames, per_frame, 1), 1, 0.75)
    assert len(served.launches) > len(sizes)
    ready = {launch.variant for launch in warm.launches}
    return {launch.kernel for launch in served.launches if launch.variant not in ready}


@pytest.mark.long
@pytest.mark.parametrize("method", OURS)
def test_no_request_compiles_after_the_warm_up(compiler, method):
    assert compiler(kernels_compiled_late, method, 3584) == set()
