"""A row with its own settings gets, in any batch, the bits that it gets alone."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import DTYPES, assert_same, relaid
from tests.text_diffusion.test_ops import run
from tokensieve import text_diffusion
from tokensieve.perf.harness.parity import ParityError
from tokensieve.perf.suites.text_diffusion import logits
from tokensieve.perf.suites.text_diffusion.parity import verify_step
from tokensieve.perf.suites.unmask.parity import with_tensors

CHOICES = {
    "temperature": [0, 0.7, 1.3, 1e-30],
    "guidance_scale": [0, 2, -0.3],
    "threshold": [None, 0.2, -1],
    "edit_threshold": [None, 0.1, 0.9],
}


def step(x, backend, **options):
    """Return the tokens and the fields of the step. Each row has two masks and a token."""
    tokens, result = run(
        x, backend, [[1, 0, 1]] * len(x), mask_id=1, **with_tensors(options, x.device)
    )
    return tokens, *result


@settings(max_examples=6)
@given(data=st.data())
def test_a_row_gets_the_bits_that_it_gets_alone(device, backend, data):
    vocabulary, dtype = (data.draw(st.sampled_from(x)) for x in ([70, 2, 9], DTYPES))
    c, u = logits((2, 3, 3, vocabulary), device).to(dtype)
    c[:, 0, 0] = data.draw(st.sampled_from([0, -math.inf, math.nan, math.inf]))
    u = relaid(u, data.draw(st.permutations(range(3))), 1)
    rule = {
        "top_k": st.sampled_from([4, None]),
        "top_p": st.sampled_from([None, 0.6]),
        "always_cut": st.booleans(),
        "score": st.sampled_from(["probability", "untempered", "margin", "entropy"]),
    }
    options = data.draw(st.fixed_dictionaries(rule)) | {
        name: data.draw(st.lists(st.sampled_from(values), min_size=3, max_size=3, unique=True))
        for name, values in CHOICES.items()
    }
    for name in data.draw(st.sets(st.sampled_from(list(CHOICES)), max_size=3)):
        options[name] = options[name][0]
    u[torch.tensor(options["guidance_scale"], device=device) == 0] = math.nan
    batch = {
        name: [math.inf if x is None else x for x in value] if isinstance(value, list) else value
        for name, value in options.items()
    }
    together = step(c, backend, u_logits=u, **batch)
    for row in range(3):
        own = {k: v[row] if isinstance(v, list) else v for k, v in options.items()}
        alone = step(c[row, None], backend, u_logits=u[row, None], seeds=[row], **own)
        assert_same([x[row, None] for x in together], alone)


@pytest.mark.parametrize(
    ("name", "tame"),
    [
        ("temperature", [0, 1e30, 0, 1e-30]),
        ("guidance_scale", [0, 1e30, -1e30, 1e-35]),
        ("threshold", [None, None, -1e30, 1e-35]),
        ("edit_threshold", [None, None, -1e30, 1e-35]),
    ],
)
def test_settings_on_the_device_are_clamped(device, backend, name, tame):
    c, u = logits((2, 4, 3, 9), device).round()
    wild = step(c, backend, u_logits=u, **{name: [math.nan, math.inf, -math.inf, 1e-35]})
    for row, value in enumerate(tame):
        alone = step(c[row, None], backend, u_logits=u[row, None], seeds=[row], **{name: value})
        assert_same([x[row, None] for x in wild], alone)


def test_the_checker_refuses_a_batch_that_mixes_up_its_rows(monkeypatch):
    def first_for_all(*arguments, step=text_diffusion.step, temperature, **options):
        return step(*arguments, temperature=torch.as_tensor(temperature).flatten()[0], **options)

    options = {"mask_id": 8, "seeds": [0, 1], "step_index": 0, "temperature": [0, 2]}
    arguments, options = (torch.full((2, 4), 8), logits((2, 4, 9))), with_tensors(options, "cpu")
    assert verify_step(*arguments, backend="auto", **options).startswith("2 rows")
    monkeypatch.setattr(text_diffusion, "step", first_for_all)
    with pytest.raises(ParityError, match=r"row 1's .* in the batch"):
        verify_step(*arguments, backend="auto", **options)
