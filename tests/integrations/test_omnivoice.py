"""The fused step in a real OmniVoice, tiny and with random weights."""

import copy
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omnivoice import OmniVoice, OmniVoiceGenerationConfig
from omnivoice.models.omnivoice import GenerationTask

from tests.helpers import assert_same, chi_square_p, python
from tests.integrations.voices import tiny, with_codec
from tokensieve import unmask
from tokensieve.integrations.omnivoice import disable_fused_step, enable_fused_step

GREEDY = {"class_temperature": 0.0, "position_temperature": 0.0, "num_step": 4}


@torch.inference_mode()
def decode(model, lengths=(5, 2, 3), **options):
    """The second request clones a voice."""
    count, config = len(lengths), model.config
    voice = torch.arange(config.num_audio_codebook * 3).view(-1, 3) % config.audio_mask_id
    task = GenerationTask(
        batch_size=count,
        texts=["Hi. " * (1 + row % 3) for row in range(count)],
        target_lens=list(lengths),
        langs=["en"] * count,
        instructs=[None] * count,
        ref_texts=["Me." if row == 1 else None for row in range(count)],
        ref_audio_tokens=[voice if row == 1 else None for row in range(count)],
        ref_rms=[None] * count,
    )
    return model._generate_iterative(task, OmniVoiceGenerationConfig(**{**GREEDY, **options}))


def test_it_gives_omnivoices_tokens_in_one_call_a_step(device, backend, monkeypatch):
    model, calls, step = tiny().to(device), [], unmask.step
    expected = decode(model)
    assert len(torch.cat(expected, 1).unique()) > 20
    monkeypatch.setattr(unmask, "step", lambda *a, **k: calls.append(step(*a, **k)))
    enable_fused_step(model, backend=backend)
    assert_same(decode(model), expected)
    assert len(calls) == GREEDY["num_step"]


def test_generate_gives_the_same_audio_for_a_short_text_and_a_chunked_one():
    model = with_codec(tiny())
    options = {"audio_chunk_threshold": 0.5, "audio_chunk_duration": 0.3, **GREEDY}
    request = {"text": ["Hi.", "One part. And another. A third."], "duration": [0.2, 0.8]}
    expected = model.generate(**request, **options, postprocess_output=False)
    enable_fused_step(model)
    model._predict_tokens_with_scoring = None
    actual = model.generate(**request, **options, postprocess_output=False)
    assert all(audio.std() > 0 for audio in expected)
    assert_same(map(torch.tensor, actual), map(torch.tensor, expected))


@settings(max_examples=15)
@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=4),
    num_step=st.integers(1, 12),
    guidance_scale=st.sampled_from([0, 0.5, 2.0]),
    layer_penalty_factor=st.sampled_from([0.0, 5.0]),
    t_shift=st.sampled_from([0.1, 1.0, 3.0]),
    denoise=st.booleans(),
    position_temperature=st.sampled_from([0.0, -1.0]),
)
def test_the_model_is_given_the_same_inputs_at_every_step(lengths, **options):
    model, seen = tiny(3, 33), []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(copy.deepcopy(kwargs)), with_kwargs=True
    )
    expected = decode(model, lengths, **options)
    enable_fused_step(model)
    assert_same(decode(model, lengths, **options), expected)
    steps = options["num_step"]
    torch.testing.assert_close(seen[steps:], seen[:steps], rtol=0, atol=0)


def test_sampling_follows_the_global_seed_and_omnivoices_distribution():
    model = tiny(1, 41)
    options = {"class_temperature": 3.0, "position_temperature": 5.0, "num_step": 1}
    logits = []
    predict = model._predict_tokens_with_scoring
    model._predict_tokens_with_scoring = lambda *a: logits.append(a[:2]) or predict(*a)
    decode(model, [1], **options)
    del model._predict_tokens_with_scoring
    c, u = (branch.flatten()[:40] for branch in logits[0])
    top = (3 * c - 2 * u).topk(5)
    weights = torch.zeros(41).scatter(0, top.indices, (top.values / 3).softmax(0))

    enable_fused_step(model)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(torch.cat(decode(model, [1] * 300, **options)[::3]))  # These are alike.
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])
    assert chi_square_p(torch.cat(runs[1:]), weights) > 1e-3


def test_it_can_be_applied_twice_and_undone():
    model, other = tiny(2, 9), tiny(2, 9)
    compiled, before = torch.compile(model), dict(vars(model))
    enable_fused_step(model)
    enable_fused_step(compiled)
    assert other._generate_iterative.__func__ is OmniVoice._generate_iterative
    assert copy.deepcopy(model)._generate_iterative.model is not model
    disable_fused_step(model)
    disable_fused_step(model)
    assert vars(model) == before

    model._generate_iterative = patch = functools.partial(OmniVoice._generate_iterative, model)
    enable_fused_step(model)
    disable_fused_step(model)
    assert model._generate_iterative is patch


def test_bad_arguments():
    class Own(OmniVoice):
        def _predict_tokens_with_scoring(self, c_logits, u_logits, gen_config):
            pass

    with pytest.raises(TypeError, match="model must be an OmniVoice, got Linear"):
        enable_fused_step(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="backend must be"):
        enable_fused_step(tiny(1, 3), backend="gpu")
    with pytest.raises(TypeError, match="Own overrides _predict_tokens_with_scoring"):
        enable_fused_step(tiny(1, 3, Own))


@pytest.mark.parametrize(
    ("in_class", "name"),
    [
        (True, "_generate_iterative"),
        (True, "_predict_tokens_with_scoring"),
        (False, "_predict_tokens_with_scoring"),
    ],
)
def test_a_patch_that_would_be_bypassed_is_refused(monkeypatch, in_class, name):
    model = tiny(1, 3)
    patch = functools.wraps(getattr(OmniVoice, name))(lambda *arguments: None)
    monkeypatch.setattr(OmniVoice if in_class else model, name, patch)
    with pytest.raises(TypeError, match=f"this OmniVoice overrides {name}"):
        enable_fused_step(model)


def test_another_loop_is_refused_by_its_version(monkeypatch):
    model = tiny(1, 3)
    for loop, message in [
        (lambda self, task: None, "_generate_iterative differs"),
        (lambda self, task, gen_config: gen_config.fade_duration, "it reads fade_duration"),
    ]:
        monkeypatch.setattr(OmniVoice, "_generate_iterative", loop)
        with pytest.raises(RuntimeError, match=rf"OmniVoice [\d.]+ is not that of .*{message}"):
            enable_fused_step(model)
    assert "_generate_iterative" not in vars(model)


def test_the_parity_checks_can_import_the_loop_without_omnivoice():
    program = (
        "import sys; sys.modules['omnivoice'] = None; import tokensieve.integrations.omnivoice"
    )
    assert python("-c", f"{program}._loop").returncode == 0
