"""Bad arguments are refused before a launch or a write."""

import math

import pytest
import torch

from tokensieve import text_diffusion

X, TOKENS, ROWS = torch.zeros(2, 4, 10), torch.full((2, 4), 9), torch.ones(2, dtype=torch.int64)
GOOD = {
    "tokens": TOKENS, "logits": X, "mask_id": 9, "seeds": ROWS, "step_index": 0,
    "u_logits": X, "guidance_scale": 1,
}  # fmt: skip
BAD = [
    ("tokens", TOKENS[0], ValueError, r"shape \[B, L\], got \[4\]"),
    ("tokens", TOKENS.float(), TypeError, "int64 or int32"),
    ("tokens", TOKENS.flatten().unfold(0, 4, 2)[:2], ValueError, "must not share memory"),
    ("tokens", TOKENS[:1].expand(65_536, 4), ValueError, "65,535 rows"),
    ("logits", X[:, :3], ValueError, r"\[2, 4, V\] to match tokens, got \[2, 3, 10\]"),
    ("logits", X[..., :1], ValueError, "2 to 1,048,576 classes, got 1"),
    ("logits", X.long(), TypeError, "float32, float16 or bfloat16"),
    ("logits", X.to("meta"), ValueError, "cpu, got meta"),
    ("u_logits", None, TypeError, "None only if guidance_scale is 0"),
    ("u_logits", X[..., :9], ValueError, "must match logits"),
    ("u_logits", X.half(), TypeError, "torch.float32, as logits is"),
    ("mask_id", 10, ValueError, "from 0 to 9, got 10"),
    ("seeds", 3, TypeError, r"tensor \[B\], got 3"),
    ("seeds", ROWS[:1], ValueError, r"shape \[2\]"),
    ("step_index", -1, ValueError, "got -1"),
    ("step_index", 2**31, ValueError, "got 2,147,483,648"),
    ("reveal_counts", 1.5, TypeError, "integer, got 1.5"),
    ("reveal_counts", ROWS[:1], ValueError, r"shape \[2\]"),
    ("threshold", math.nan, ValueError, "got nan"),
    ("temperature", -1, ValueError, "got -1"),
    ("temperature", torch.ones(1), ValueError, r"shape \[2\].* got \[1\]"),
    ("threshold", ROWS.bool(), TypeError, "got torch.bool"),
    ("edit_threshold", torch.ones(2, 4), ValueError, r"shape \[B\]"),
    ("guidance_scale", torch.ones(2, device="meta"), ValueError, "cpu, got meta"),
    ("top_k", 0, ValueError, "at least 1, got 0"),
    ("top_p", 90, ValueError, r"in \[0, 1\], got 90"),
    ("always_cut", 1, TypeError, "True or False, got 1"),
    ("score", "prob", ValueError, "one of 'probability', .* got 'prob'"),
    ("guidance_scale", "1", TypeError, "a number, got '1'"),
    ("edit_threshold", True, TypeError, "a number, got True"),
    ("editable", TOKENS, TypeError, "bool, got torch.int64"),
    ("editable", TOKENS[:1].bool(), ValueError, r"shape of tokens, \[2, 4\]"),
]


@pytest.mark.parametrize(("name", "value", "error", "message"), BAD)
def test_a_bad_argument_changes_nothing(monkeypatch, backend, name, value, error, message):
    monkeypatch.delattr("tokensieve.kernels._device.enter")
    with pytest.raises(error, match=f"^{name} .*{message}"):
        text_diffusion.step(**{**GOOD, name: value}, backend=backend)
    assert (TOKENS == 9).all()
