"""A request with its own settings gets, in any batch, the bits that it gets alone."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import DTYPES, assert_same, relaid, unmask_options
from tests.unmask.test_kernels import tiny_blocks
from tokensieve import unmask
from tokensieve.kernels import _plans
from tokensieve.kernels import unmask as kernels
from tokensieve.perf.harness.parity import ParityError
from tokensieve.perf.suites.unmask import logits
from tokensieve.perf.suites.unmask.parity import verify_step
from tokensieve.reference import unmask as reference
from tokensieve.testing.interpreter import checked

CHOICES = {
    "guidance_scale": [0, 2, 0.3, -1.5],
    "class_temperature": [0, 0.7, 30, 1e-30],
    "layer_penalty_factor": [5, 0, -0.1],
    "position_temperature": [0, 5, 0.3],
}


def run(c, u, backend, **options):
    """Return the canvas after one step, and the confidence of the cells that were ranked."""
    canvas, seen = torch.full(c.shape[:3], 1, device=c.device), []
    options = unmask_options(c.device, len(c), **{"reveal_counts": [2] * len(c), **options})
    module, name, position = (
        (kernels, "reveal", 3) if backend == "triton" or (c.is_cuda and backend == "auto")
        else (reference, "seeded_ranks", 0)
    )  # fmt: skip
    real = getattr(module, name)
    with pytest.MonkeyPatch.context() as patch, _plans.suspended():
        patch.setattr(module, name, lambda *given: seen.append(given[position]) or real(*given))
        unmask.step(canvas, c, u, mask_id=1, top_k_ratio=0.5, backend=backend, **options)
    return canvas, *seen


@settings(max_examples=5)
@given(data=st.data())
def test_a_request_gets_the_bits_that_it_gets_alone(device, backend, data):
    vocabulary, dtype = (data.draw(st.sampled_from(x)) for x in ([33, 2, 16], DTYPES))
    c, u = (x.to(dtype) / 4 for x in logits((3, 2, 2, vocabulary), device))
    c[:, 0, 0, 0] = data.draw(st.sampled_from([0, -math.inf, math.nan, math.inf]))
    u = relaid(u, data.draw(st.permutations(range(4))), 1)
    options = {
        name: data.draw(st.lists(st.sampled_from(values), min_size=3, max_size=3, unique=True))
        for name, values in CHOICES.items()
    }
    for name in data.draw(st.sets(st.sampled_from(list(CHOICES)), max_size=3)):
        options[name] = options[name][0]
    u[torch.tensor(options["guidance_scale"], device=device) == 0] = math.nan
    with tiny_blocks():
        together = run(c, u, backend, **options)
        for row in range(3):
            own = {k: v[row] if isinstance(v, list) else v for k, v in options.items()}
            alone = run(c[row, None], u[row, None], backend, seeds=[row], **own)
            assert_same([x[row, None] for x in together], alone)


@pytest.mark.parametrize("name", CHOICES)
def test_settings_on_the_device_are_clamped(device, backend, name):
    c, u = (x.round() for x in logits((5, 2, 2, 9), device))
    wild = [math.nan, math.inf, -math.inf, -1, 1e-35]
    tame = [0, 1e30, 0, 0, 1e-30] if "temperature" in name else [0, 1e30, -1e30, -1, 1e-35]
    assert_same(*(run(c, u, backend, **{name: values}) for values in (wild, tame)))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64, torch.int64, torch.int32])
def test_settings_may_have_any_real_dtype_and_stride(device, backend, dtype):
    c, u = (x / 9 for x in logits((2, 2, 2, 9), device))
    table = torch.tensor([[2, 0, 5, 0], [0, 3, 1, 4]], dtype=dtype, device=device)
    columns = dict(zip(CHOICES, table.requires_grad_(dtype.is_floating_point).T, strict=True))
    lists = {name: column.float().tolist() for name, column in columns.items()}
    assert_same(run(c, u, backend, **columns), run(c, u, backend, **lists))


def test_a_tensor_of_scales_needs_unconditional_logits():
    with pytest.raises(TypeError, match="None only if guidance_scale is 0, got a tensor"):
        run(torch.zeros(2, 1, 1, 3), None, "auto", guidance_scale=[0, 0])


@pytest.mark.interpreter
def test_each_cell_is_read_by_one_launch_and_unguided_rows_skip_u():
    c, u = (x.clone() for x in logits((3, 1, 2, 1025)))
    with checked() as traffic:
        run(c, u, "triton", guidance_scale=[2, 0, 0], class_temperature=[0, 1, 0])
    rows_read = [
        [launch.read.get(name, 0) // c[0].nbytes for name in ("c.logits", "u.logits")]
        for launch in traffic
    ]
    assert rows_read == [[2, 1], [1, 0], [0, 0]]


def test_the_checker_refuses_a_batch_that_mixes_up_its_requests(monkeypatch):
    def first_for_all(*arguments, step=unmask.step, guidance_scale, **options):
        scale = torch.as_tensor(guidance_scale).flatten()[0]
        return step(*arguments, guidance_scale=scale, **options)

    options = unmask_options("cpu", 2, mask_id=8, guidance_scale=[9, 0], backend="auto")
    arguments = torch.full((2, 4, 9), 8), *logits((2, 4, 9, 9))
    assert verify_step(*arguments, **options).startswith("2 requests")
    monkeypatch.setattr(unmask, "step", first_for_all)
    with pytest.raises(ParityError, match="request 1 in the batch"):
        verify_step(*arguments, **options)
