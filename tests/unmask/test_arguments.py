"""Bad arguments are refused before a launch, a write or a draw."""

import math

import pytest
import torch

from tokensieve import unmask

X = torch.zeros(2, 3, 4, 10)
CANVAS, ROWS = torch.full((2, 3, 4), 9), torch.ones(2, dtype=torch.int64)
GENERATOR = torch.Generator()

GOOD = {
    "step": {
        "tokens": CANVAS, "c_logits": X, "u_logits": X, "mask_id": 9, "reveal_counts": ROWS,
        "seeds": ROWS, "step_index": 0,
    },
    "predict_tokens_with_scoring": {
        "c_logits": X, "u_logits": X, "audio_mask_id": 9, "guidance_scale": 2,
        "class_temperature": 1, "generator": GENERATOR,
    },
    "apply_reveal": {
        "tokens": CANVAS, "pred_tokens": CANVAS * 0, "scores": X[..., 0], "reveal_count": 1,
        "audio_mask_id": 9, "layer_penalty_factor": 5, "position_temperature": 5,
        "generator": GENERATOR,
    },
}  # fmt: skip


def huge(*shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype).expand(shape)


BAD = {
    "step": [
        ("tokens", CANVAS[0], ValueError, r"shape \[B, C, T\], got \[3, 4\]"),
        ("tokens", CANVAS.float(), TypeError, "int64 or int32, got torch.float32"),
        ("tokens", CANVAS[:1].expand(2, 3, 4), ValueError, "must not share memory"),
        ("tokens", huge(65_536, 1, 1, dtype=torch.int64), ValueError, "65,535 rows"),
        ("tokens", huge(1, 2, 2**29 + 1, dtype=torch.int64), ValueError, "1,073,741,824 cells"),
        ("c_logits", X[:1], ValueError, r"\[2, 3, 4 or more, V\].* got \[1, 3, 4, 10\]"),
        ("c_logits", X[:, :2], ValueError, "to match tokens"),
        ("c_logits", X[..., :1], ValueError, "2 to 1,048,576 classes, got 1"),
        ("c_logits", huge(2, 3, 4, 2**20 + 1), ValueError, "classes, got 1,048,577"),
        ("c_logits", X.to("meta"), ValueError, "cpu, got meta"),
        ("u_logits", X[:, :, :3], ValueError, "4 or more"),
        ("u_logits", X[..., :9], ValueError, "must match c_logits"),
        ("u_logits", X.half(), TypeError, "torch.float32, as c_logits is, got torch.float16"),
        ("u_logits", None, TypeError, "None only if guidance_scale is 0"),
        ("mask_id", 10, ValueError, "from 0 to 9, got 10"),
        ("mask_id", -1, ValueError, "from 0 to 9, got -1"),
        ("reveal_counts", 3, TypeError, r"tensor \[B\], got 3"),
        ("reveal_counts", ROWS[:1], ValueError, r"shape \[2\].* got \[1\]"),
        ("seeds", None, TypeError, "got None"),
        ("seeds", ROWS.to("meta"), ValueError, "cpu, got meta"),
        ("step_index", -1, ValueError, "got -1"),
        ("step_index", 1.0, TypeError, "integer, got 1.0"),
        ("step_index", torch.tensor(1.0), TypeError, "int64 or int32"),
        ("step_index", ROWS[:1], ValueError, r"shape \[2\]"),
        ("lengths", [4, 4], TypeError, "got list"),
        ("c_offsets", ROWS.float(), TypeError, "int64 or int32"),
        ("u_offsets", ROWS[None], ValueError, r"shape \[B\]"),
        ("guidance_scale", math.nan, ValueError, "got nan"),
        ("class_temperature", -0.1, ValueError, "from 0 to .* got -0.1"),
        ("position_temperature", -1, ValueError, "from 0 to .* got -1"),
        ("position_temperature", math.inf, ValueError, "got inf"),
        ("layer_penalty_factor", "5", TypeError, "a number, got '5'"),
        ("guidance_scale", torch.ones(3), ValueError, r"shape \[2\].* got \[3\]"),
        ("class_temperature", torch.ones(2, 1), ValueError, r"shape \[B\], got \[2, 1\]"),
        ("class_temperature", torch.tensor(-1.0), ValueError, "got -1"),
        ("layer_penalty_factor", ROWS.bool(), TypeError, "got torch.bool"),
        ("layer_penalty_factor", [5, 5], TypeError, "got list"),
        ("position_temperature", torch.ones(2, device="meta"), ValueError, "cpu, got meta"),
        ("top_k_ratio", 0, ValueError, r"\(0, 1\], got 0"),
        ("top_k_ratio", 10, ValueError, r"\(0, 1\], got 10"),
        ("top_k_ratio", math.nan, ValueError, r"\(0, 1\], got nan"),
    ],
    "predict_tokens_with_scoring": [
        ("c_logits", X.long(), TypeError, "float32, float16 or bfloat16"),
        ("c_logits", X[0], ValueError, r"shape \[B, C, T, V\]"),
        ("u_logits", X[:, :, :1], ValueError, "must match c_logits"),
        ("u_logits", X.to("meta"), ValueError, "cpu, got meta"),
        ("audio_mask_id", 10, ValueError, "from 0 to 9, got 10"),
        ("class_temperature", -1, ValueError, "got -1"),
        ("generator", 42, TypeError, "torch.Generator or None, got int"),
    ],
    "apply_reveal": [
        ("pred_tokens", CANVAS[:1], ValueError, r"\[2, 3, 4\], got \[1, 3, 4\]"),
        ("pred_tokens", X[..., 0], TypeError, "int64 or int32"),
        ("scores", X[:, :, :2, 0], ValueError, "shape of tokens"),
        ("reveal_count", 1.5, TypeError, "integer, got 1.5"),
        ("audio_mask_id", -1, ValueError, "got -1"),
        ("position_temperature", -1, ValueError, "got -1"),
    ],
}


@pytest.mark.parametrize(
    ("function", "name", "value", "error", "message"),
    [(function, *case) for function, cases in BAD.items() for case in cases],
)
def test_a_bad_argument_changes_nothing(
    monkeypatch, backend, function, name, value, error, message
):
    monkeypatch.delattr("tokensieve.kernels._device.enter")
    state = GENERATOR.get_state()
    with pytest.raises(error, match=f"^{name} .*{message}"):
        getattr(unmask, function)(**{**GOOD[function], name: value}, backend=backend)
    assert (CANVAS == 9).all()
    assert torch.equal(GENERATOR.get_state(), state)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (unmask.get_time_steps, (0, 0.1), "num_step must be at least 1, got 0"),
        (unmask.get_time_steps, (8, 0.1, 0, 2), r"t_end must be a fraction in \[0, 1\]"),
        (unmask.build_reveal_schedule, (5, 8, 0, 0.1), "num_step must be at least 1, got 0"),
        (unmask.build_reveal_schedule, (-1, 8, 4, 0.1), "target_len must be at least 0"),
        (unmask.build_reveal_schedule, (5, 0, 4, 0.1), "num_codebook must be at least 1"),
        (unmask.build_reveal_schedule, (5, 8, 4, 0), "t_shift must be from 1e-06"),
    ],
)
def test_a_bad_schedule_is_refused(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
