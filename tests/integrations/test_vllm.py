"""The plugin in a real vLLM, through its own loader. `make test-vllm` installs one."""

import importlib.util
import itertools
import sys
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest
import torch

from tests.helpers import bunny, python, randn
from tokensieve import vidcom2
from tokensieve.integrations.vllm import disable_vidcom2, enable_vidcom2

HOST = "vllm.model_executor.models.qwen3_vl"
needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="make test-vllm")


@pytest.fixture
def load(monkeypatch):
    """Starts vLLM's plugins as a new process with these variables would, and gives its Qwen3-VL."""
    from vllm import plugins

    def load(**environment):
        for name in ("TOKENSIEVE_VLLM", "VLLM_PLUGINS"):
            monkeypatch.delenv(name, raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(plugins, "plugins_loaded", False)
        plugins.load_general_plugins()
        return importlib.import_module(HOST)

    yield load
    disable_vidcom2()


@pytest.fixture
def theirs():
    return importlib.import_module("vllm.multimodal.video_prune.vidcom2")


def test_the_entry_point_needs_no_vllm_until_it_is_asked(monkeypatch):
    (entry,) = entry_points(group="vllm.general_plugins", name="tokensieve")
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setenv("TOKENSIEVE_VLLM", "0")
    entry.load()()
    disable_vidcom2()
    monkeypatch.setenv("TOKENSIEVE_VLLM", "yes")
    with pytest.raises(ValueError, match="TOKENSIEVE_VLLM must be 0 or 1, got 'yes'"):
        entry.load()()
    monkeypatch.setenv("TOKENSIEVE_VLLM", "1")
    with pytest.raises(ImportError, match=r'pip install "\.\[vllm\]"'):
        entry.load()()


@needs_vllm
@pytest.mark.parametrize(("switch", "package"), [("", "vllm"), ("1", "tokensieve")])
def test_a_fresh_process(switch, package):
    program = (
        "import sys, vllm.plugins; vllm.plugins.load_general_plugins()\n"
        f"early = '{HOST}' in sys.modules; import {HOST} as host\n"
        "print(early, host.vidcom2_compute_retention_mask.__module__.split('.')[0])"
    )
    result = python("-c", program, TOKENSIEVE_VLLM=switch)
    assert result.stdout.endswith(f"{bool(switch)} {package}\n"), result.stderr
    assert ("tokensieve computes" in result.stdout + result.stderr) == bool(switch)


@needs_vllm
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
def test_it_changes_one_name_and_only_when_asked(load, theirs, environment, on):
    before = dict(vars(load()))
    load(**environment)
    host = load(**environment)
    changed = {name for name, value in before.items() if getattr(host, name) is not value}
    assert changed == ({"vidcom2_compute_retention_mask"} if on else set())
    assert host.vidcom2_compute_retention_mask is (vidcom2 if on else theirs).compute_retention_mask
    disable_vidcom2()
    assert vars(host) == before


@needs_vllm
def test_masks_fill_vllms_placeholders(load):
    host = load(TOKENSIEVE_VLLM="1")
    sizes = itertools.product([1, 2, 3, 10, 33], [(2, 2), (2, 6), (14, 14), (20, 20), (6, 34)])
    for (frames, (height, width)), q in itertools.product(
        sizes, [0.0, 0.01, 0.1, 0.3, 0.5, 0.55, 0.7, 0.75, 0.8, 0.9, 0.95, 0.999]
    ):
        per_frame = height * width // 4
        embeds = randn(frames * per_frame + 3, 24).bfloat16()[3:]
        mask = host.vidcom2_compute_retention_mask(
            embeds, [frames, height, width], spatial_merge_size=2, q=q
        )
        assert mask.shape == (len(embeds),)
        assert mask.sum() == host.vidcom2_compute_retained_tokens_count(per_frame, frames, q)


@needs_vllm
@pytest.mark.parametrize("q", [0.25, 0.5, 0.75, 0.9])
def test_masks_equal_vllms_on_real_tokens(theirs, device, backend, q):
    arguments = bunny(frames=4).flatten(0, 1).to(device), [4, 16, 16], 2, q
    ours = vidcom2.compute_retention_mask(*arguments, backend=backend)
    assert torch.equal(ours, theirs.compute_retention_mask(*arguments))


@needs_vllm
def test_qwen3_vls_own_pruning_step_calls_it(load):
    class Videos(dict):
        timestamps = [[0.0] * 3, [0.0] * 5]  # noqa: RUF012

    def prune(host, videos):
        model = SimpleNamespace(
            visual=SimpleNamespace(spatial_merge_size=2),
            is_multimodal_pruning_enabled=True,
            video_pruning_method="vidcom2",
            video_pruning_rate=0.75,
            _create_final_video_embeddings=lambda video_embeddings, **_: video_embeddings,
        )
        grids = Videos(video_grid_thw=torch.tensor([[3, 16, 16], [5, 16, 16]]))
        step = host.Qwen3VLForConditionalGeneration._postprocess_video_embeds_evs
        return torch.cat(step(model, videos.flatten(0, 1).split([3 * 64, 5 * 64]), grids))

    clean, spoiled = bunny(frames=8), bunny(frames=8)
    spoiled[1, 0, 0] = torch.nan
    expected, without = prune(load(), clean), prune(load(), spoiled)
    host = load(TOKENSIEVE_VLLM="1")
    assert torch.equal(prune(host, clean), expected)
    ours = prune(host, spoiled)  # A NaN tells the two apart.
    assert (ours.shape, bool(ours.isfinite().all())) == (expected.shape, True)
    assert not torch.equal(ours, without)


@needs_vllm
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("vidcom2_compute_retention_mask", None, "is not in vllm.model_executor"),
        ("vidcom2_compute_retention_mask", lambda embeds: None, r"takes \['embeds'\]"),
        ("vidcom2_compute_retained_tokens_count", lambda p, t, q: 1, "keeps another number"),
    ],
)
def test_another_interface_is_refused_by_its_version(load, monkeypatch, name, value, message):
    host, version = load(), sys.modules["vllm"].__version__
    if value is None:
        monkeypatch.delattr(host, name)
    else:
        monkeypatch.setattr(host, name, value)
    with pytest.raises(RuntimeError, match=f"that of {version} {message}"):
        enable_vidcom2()
