"""The unmask checker refuses wrong results."""

import pytest
import torch

from tests.helpers import unmask_options
from tokensieve.perf.harness.parity import ParityError
from tokensieve.perf.suites.unmask import logits
from tokensieve.perf.suites.unmask.parity import require_confidence, require_tokens, verify_step
from tokensieve.reference import unmask as reference


def judge(monkeypatch, changes=lambda _: {}, then=lambda canvas: None):
    """`changes` alters the arguments with which the reference's `step` runs."""
    names = reference.step.__code__.co_varnames

    def faulty(*values):
        arguments = dict(zip(names, values, strict=False))
        reference.step(**{**arguments, **changes(arguments)})
        then(arguments["tokens"])

    monkeypatch.setattr("tokensieve.unmask._step", lambda *values: faulty(*values[:-1]))
    canvas = torch.full((2, 4, 20), 99)
    canvas[0, 0, 0] = 7
    options = unmask_options("cpu", 2, reveal_counts=[30, 9], lengths=[20, 11], class_temperature=2)
    c, u = (x / 4 for x in logits((2, 4, 20, 100)))
    return verify_step(canvas, c, u, backend="reference", mask_id=99, **options)


def test_a_right_result_passes(monkeypatch):
    assert judge(monkeypatch).startswith("123 tokens, 39 reveals")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda a: {"top_k": 11}, "outside the top 10"),
        (lambda a: {"top_k": 9}, "did not win the draw"),
        (lambda a: {"step_index": 1}, "did not win the draw"),
        (lambda a: {"guidance_scale": 1.8}, "tokens"),
        (lambda a: {"lengths": None}, "cells that were not masked"),
        (lambda a: {"lengths": a["lengths"] - 1}, "are the mask"),
        (lambda a: {"reveal_counts": a["reveal_counts"] + 1}, "reveals per row"),
        (lambda a: {"layer_penalty_factor": 4.0}, "a cell was left"),
        (lambda a: {"position_temperature": 0.0}, "a cell was left"),
    ],
)
def test_a_wrong_step_fails(monkeypatch, changes, message):
    with pytest.raises(ParityError, match=message):
        judge(monkeypatch, changes)


def test_an_overwritten_cell_fails(monkeypatch):
    with pytest.raises(ParityError, match="cells that were not masked"):
        judge(monkeypatch, then=lambda canvas: canvas[0, 0, 0].add_(1))


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([0, 0], None),
        ([1, 0], None),
        ([2, 0], "top 1"),
        ([3, 0], "probability 0"),
        ([0, 1], "empty"),
    ],
)
def test_only_a_near_tie_excuses_a_greedy_token(tokens, message):
    log_probs = torch.full((2, 5), -torch.inf, dtype=torch.float64)
    log_probs[0, :3] = torch.tensor([-1, -1 - 1e-6, -1 - 1e-3])
    if message is None:
        require_tokens(torch.tensor(tokens), log_probs, 4, 2)
    else:
        with pytest.raises(ParityError, match=message):
            require_tokens(torch.tensor(tokens), log_probs, 4, 2)


@pytest.mark.parametrize("wrong", [[-1e-5, -torch.inf], [torch.nan, -torch.inf], [0, torch.nan]])
def test_a_wrong_confidence_fails(wrong):
    right = torch.tensor([0, -torch.inf])
    assert require_confidence(right - 1e-7, right, right.double()) < 2e-7
    with pytest.raises(ParityError):
        require_confidence(torch.tensor(wrong), right, right.double())
