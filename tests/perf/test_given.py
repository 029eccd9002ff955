"""Every suite takes a user's own tensors."""

import pytest
import torch

from tokensieve.perf.harness import static, suite

CPU = torch.device("cpu")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize(
    ("algorithm", "first", "others", "name"),
    [
        ("vidcom2", normal(2, 5, 8), {"q": 0.5}, "2×5×8 float32"),
        ("cdpruner", normal(9, 8), {}, "9→3, D=8 float32, no prompt"),
        (
            "cdpruner",
            normal(2, 9, 8),
            {"text": normal(3, 8), "keep": 4, "negate": True, "relevance_weight": 1},
            "2×(9→4), D=8 float32",
        ),
        (
            "unmask",
            normal(2, 2, 5, 7),
            {"u_logits": normal(2, 2, 5, 7).flip(2), "reveal_counts": 3, "step_index": [1, 2]},
            "2×2×5×7 float32, greedy",
        ),
        (
            "unmask",
            normal(2, 2, 5, 7),
            {"class_temperature": [0, 0.5], "lengths": [9, 2]},
            "2×2×5×7 float32, mixed",
        ),
        ("ref2va", normal(1, 4, 1, 2, 2), {"latents_std": [2, 3]}, "visual 1×2×2 float32"),
        ("ref2va", normal(2, 3, 5), {}, "audio 2×3×5 float32"),
        ("ref2va", normal(1, 2, 2, 3).to(torch.uint8), {}, "pixels 1×2×2 uint8"),
        ("step_cache", [normal(2, 3, 4), normal(6)], {}, "relative_l1, 6×4 + 1×6 float32"),
    ],
)
def test_all_contenders_take_what_a_user_gives(algorithm, first, others, name):
    definition = suite.load(algorithm)
    workloads = definition.given(first, **others)
    assert workloads[0].name == name
    for workload in workloads:
        arguments = workload.make(CPU)
        definition.op(*static.blank(arguments, "meta"), backend="triton")
        assert definition.verify(*arguments, backend="auto")
        for call in (definition.op, definition.reference, definition.original()[1]):
            call(*arguments)


def test_a_users_canvas_is_restored_and_its_options_are_used():
    definition, canvas = suite.load("unmask"), torch.tensor([[[0, 3, 0, 0]]])
    (workload,) = definition.given(normal(1, 1, 4, 5), tokens=canvas, mask_id=0, reveal_counts=2)
    arguments, results = workload.make(CPU), []
    for call in (definition.op, definition.reference):
        workload.reset(*arguments)
        assert canvas.tolist() == [[[0, 3, 0, 0]]]
        call(*arguments)
        results.append(canvas.tolist())
    assert (results[0], int((canvas == 0).sum())) == (results[1], 1)
    workload.reset(*arguments)
    definition.original()[1](*arguments)
    assert int((canvas == 0).sum()) == 1
