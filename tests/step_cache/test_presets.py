"""The published presets, against their authors' rules written out with one counter of calls."""

import numpy as np
import pytest
import torch

from tests.step_cache.toy import request, rule_of
from tokensieve.step_cache import MagCache, TeaCache, _presets
from tokensieve.step_cache._conditioning import Conditioning
from tokensieve.step_cache._host import BlockPass
from tokensieve.step_cache._request import Timeline

PRESETS = _presets._file()["presets"]
X = torch.ones(1, 1)
pytestmark = pytest.mark.filterwarnings("ignore:the preset")  # Some requests are short.


def each(method):
    return [(model, variant) for model in PRESETS[method] for variant in PRESETS[method][model]]


def authors_skips(model, ratios, steps, switch, threshold, max_skip_steps, retention_ratio):
    table, r = np.array(ratios).reshape(len(ratios), -1), retention_ratio
    rows = np.round(np.arange(steps) * (len(table) - 1) / (steps - 1)).astype(int)
    width = table.shape[1]
    total, split = width * steps, width * switch
    sums, skipped = [[1, 0, 0] for _ in range(width)], [[] for _ in range(width)]
    for call, scale in enumerate(table[rows].flatten()):
        step, branch = divmod(call, width)
        warm = {
            "FLUX.1-dev": call < int(r * steps + 0.5),
            "Wan2.2-T2V-A14B": call < int(r * split)
            or split <= call <= split + r * (total - split),
            "Wan2.2-I2V-A14B": call < int(split + r * (total - split)),
        }.get(model, call < int(total * r))
        if warm:
            continue
        ratio, error, count = sums[branch]
        sums[branch] = ratio, error, count = (
            ratio * scale,
            error + abs(1 - ratio * scale),
            count + 1,
        )
        barred = model == "FLUX.1-dev" and rows[step] == 11
        if error < threshold and count <= max_skip_steps and not barred:
            skipped[branch].append(step)
        else:
            sums[branch] = 1, 0, 0
    return skipped


@pytest.mark.parametrize(("model", "variant"), each("MagCache"))
@pytest.mark.parametrize(("steps", "switch"), [(28, 14), (40, 26)])
def test_a_magcache_preset_skips_what_its_authors_skip(model, variant, steps, switch):
    experts = {"switch_step": switch} if "A14B" in model else {}
    cache = MagCache.for_model(model, num_steps=steps, variant=variant, **experts)
    arguments = PRESETS["MagCache"][model][variant]["arguments"]
    right = authors_skips(model, steps=steps, switch=switch, **arguments)
    opened = cache.open_request(Timeline(steps))
    for step, branch in np.ndindex(steps, len(right)):
        source = bool(experts) and step >= switch
        call = BlockPass(opened, step, branch, branch, source, Conditioning({}))
        cache.begin(call, (X,))
        cache.finish(call, X)
    assert [cache.skipped_steps(branch) for branch in range(len(right))] == right
    assert len(right[0]) > 3


def test_flux_rounds_its_retention_and_has_diffusers_table():
    from diffusers.hooks.mag_cache import FLUX_MAG_RATIOS

    preset = MagCache.for_model("FLUX.1-dev", num_steps=28, threshold=9, max_skip_steps=None)
    assert torch.tensor(rule_of(preset).table)[:, 0].equal(FLUX_MAG_RATIOS)
    plain = MagCache(FLUX_MAG_RATIOS, num_steps=28, threshold=9, retention_ratio=0.1)
    assert [step for step, _ in request(preset)[1]] == [0, 1, 2, 11]
    assert [step for step, _ in request(plain)[1]][:3] == [0, 1, 4]


@pytest.mark.parametrize(("model", "skips"), [("HunyuanVideo", True), ("Qwen-Image", False)])
def test_an_error_that_equals_the_threshold(model, skips):
    cache = MagCache.for_model(model, num_steps=50)
    error = abs(1 - rule_of(cache).table[10][0])
    request(cache := MagCache.for_model(model, num_steps=50, threshold=error))
    assert (10 in cache.skipped_steps()) == skips


@pytest.mark.parametrize(("model", "row"), [("Wan2.2-T2V-A14B", 26), ("Wan2.2-I2V-A14B", 15)])
def test_the_default_switch_is_at_the_dip_in_the_table(model, row):
    rule = rule_of(MagCache.for_model(model, num_steps=40))
    assert rule.switch_step == row == np.argmin(np.array(rule.table)[:30, 0])
    assert rule_of(MagCache.for_model(model, num_steps=79)).switch_step in (2 * row - 1, 2 * row)


@pytest.mark.parametrize(("model", "variant"), each("TeaCache"))
def test_a_teacache_preset_computes_its_authors_first_and_last_steps(model, variant):
    cache = TeaCache.for_model(model, num_steps=8, variant=variant, threshold=1e9)
    cache.coefficients = [1.0]  # Some polynomials are negative at this change of the signal.
    computed = [step for step, _ in request(cache)[1]]
    assert computed == ([0, 1, 2, 3, 4] if variant == "use_ret_steps" else [0, 7])


def test_teacache_for_flux_follows_the_published_polynomial():
    """At a change of 0.03 a step it gives 0.193, so three steps fit under 0.6."""
    request(cache := TeaCache.for_model("FLUX.1-dev", num_steps=10))
    assert cache.skipped_steps() == [1, 2, 3, 5, 6, 7]


def test_each_preset_has_its_source_and_licence():
    for method, models in PRESETS.items():
        for model, variant in each(method):
            assert {"repository", "commit", "file", "licence"} <= set(
                models[model][variant]["source"]
            )


@pytest.mark.parametrize(
    ("kind", "model", "options", "error", "message"),
    [
        (MagCache, "Wan", {}, ValueError, "no preset for 'Wan'.*Wan2.1-T2V-1.3B, .*Qwen-Image"),
        (TeaCache, "Qwen-Image", {}, ValueError, "comes with no fit"),
        (TeaCache, "LTX-Video-0.9.1", {}, ValueError, "ends after the output norm"),
        (MagCache, "HunyuanVideo", {"variant": "720"}, ValueError, "'height_720', 'height_544'"),
        (MagCache, "FLUX.1-dev", {"switch_step": 3}, ValueError, "is for two experts"),
        (MagCache, "Wan2.2-T2V-A14B", {"switch_step": 9}, ValueError, "from 0 to 8, got 9"),
        (TeaCache, "FLUX.1-dev", {"threshold": -1}, ValueError, "threshold must be from 0"),
        (TeaCache, None, {}, TypeError, "a checkpoint's name"),
    ],
)
def test_what_is_not_there_is_named(kind, model, options, error, message):
    with pytest.raises(error, match=message):
        kind.for_model(model, num_steps=8, **options)


@pytest.mark.parametrize("kind", [MagCache, TeaCache])
@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("black-forest-labs/FLUX.1-dev", "FLUX.1-dev"),
        ("Wan-AI/Wan2.1-I2V-14B-480P-Diffusers", "Wan2.1-I2V-14B-480P"),
        ("hunyuanvideo-community/HunyuanVideo", "HunyuanVideo"),
        ("/models/wan2.1-t2v-1.3b-diffusers/", "Wan2.1-T2V-1.3B"),
    ],
)
def test_a_name_on_the_hub_finds_its_preset(kind, name, model):
    cache = kind.for_model(name, threshold=0.5, forecast=None)
    assert (cache.preset, kind.for_model(model).forecast) == (
        kind.for_model(model).preset,
        "linear",
    )
    assert repr(cache) == f"{kind.__name__}.for_model({model!r}, threshold=0.5, forecast=None)"


@pytest.mark.parametrize("name", ["black-forest-labs/FLUX.1-schnell", "Qwen/Qwen-Image-Edit"])
def test_a_relative_on_the_hub_is_not_taken_for_the_presets_checkpoint(name):
    with pytest.raises(ValueError, match="has no preset for"):
        MagCache.for_model(name)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [MagCache, TeaCache])
def test_a_preset_warns_of_a_distilled_models_few_steps(kind):
    request(kind.for_model("FLUX.1-dev", num_steps=10))
    with pytest.warns(UserWarning, match="this one has 4 steps, as a distilled") as seen:
        request(kind.for_model("FLUX.1-dev", num_steps=4), branches=(0, 1))
    assert len(seen) == 1
