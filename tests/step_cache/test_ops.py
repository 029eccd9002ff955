"""The two distances, and the registered ops."""

import math

import pytest
import torch

from tokensieve.perf.harness.parity import ParityError
from tokensieve.perf.suites.step_cache import arguments, neighbours, verify, verify_pass
from tokensieve.step_cache import magnitude_ratio, relative_l1

X = torch.ones(2, 4)


def test_streams_are_pooled_and_not_averaged(device, backend):
    video, audio = torch.ones(9, 4, device=device), torch.ones(1, 4, device=device) * 2
    pairs = (video, None, audio * 11), [video, None, audio]
    assert relative_l1(*pairs, backend=backend).item() == pytest.approx(80 / 44)
    assert magnitude_ratio(*pairs, backend=backend).item() == 2


@pytest.mark.parametrize(
    ("now", "before", "distance", "ratio"),
    [
        (0, 0, math.nan, 1),
        (1, 0, math.inf, math.inf),
        (0, 1, 1, 0),
        (math.nan, 1, math.nan, math.nan),
    ],
)
def test_zeros_and_nan(device, backend, now, before, distance, ratio):
    pair = [
        torch.full((3, 5), value, dtype=torch.bfloat16, device=device) for value in (now, before)
    ]
    results = [op(*pair, backend=backend) for op in (relative_l1, magnitude_ratio)]
    assert {(x.shape, x.dtype, x.device) for x in results} == {((), torch.float32, pair[0].device)}
    assert [x.item() for x in results] == pytest.approx([distance, ratio], nan_ok=True)


def test_the_cpus_parts_add_up(monkeypatch):
    monkeypatch.setattr("tokensieve.reference.fast.step_cache.PART", 16)
    monkeypatch.setattr("tokensieve.reference.fast.step_cache.SMALL", 0)
    verify(
        *([x.mT.bfloat16() for x in side] for side in neighbours([(9, 7), (2, 0), (4, 4)])), "auto"
    )


def test_the_checker_refuses_a_wrong_bfloat16_forecast_on_a_cpu(monkeypatch):
    a, b = arguments("apply a forecast", *([x.bfloat16()] for (x,) in neighbours([(30, 8)])))
    verify_pass("apply a forecast", a, b, "auto")
    monkeypatch.setattr(torch, "lerp", lambda r2, r1, weight, out: out.copy_(r2.lerp(r1, -0.5)))
    with pytest.raises(ParityError):
        verify_pass("apply a forecast", a, b, "auto")


def test_float64_stays_float64_on_the_reference():
    assert relative_l1((X, X.double() + 1e-12), (X, X)).item() == pytest.approx(5e-13, rel=1e-3)


@pytest.mark.parametrize("op", [relative_l1, magnitude_ratio])
@pytest.mark.parametrize(
    ("current", "previous", "error", "message"),
    [
        (1.0, X, TypeError, "current must be a tensor or a tuple of them, got float"),
        ((), (), ValueError, "current must hold at least one tensor"),
        ((X, X), X, ValueError, "previous must have the shapes of current"),
        ((X, None), (None, X), ValueError, r"at the places of current, \[0\], got \[1\]"),
        (X, X[:1], ValueError, r"\[\[2, 4\]\], got \[\[1, 4\]\]"),
        (X, X.long(), TypeError, r"previous\[0\] must be float32"),
        (X.double(), X, TypeError, "float64 on the reference backend"),
        (X, X.to("meta"), ValueError, "cpu, got meta"),
        (X[0, 0], X[0, 0], ValueError, r"shape \[..., D\], got \[\]"),
        (X[:, :0], X[:, :0], ValueError, "at least 1 channel"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(
    monkeypatch, op, current, previous, error, message
):
    monkeypatch.delattr("tokensieve.kernels._device.enter")
    with pytest.raises(error, match=message):
        op(current, previous, backend="triton")
