import contextlib
import gc
import os
import subprocess
import sys
from pathlib import Path

import torch

from tokensieve.perf import data

ROOT = Path(__file__).parents[1]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def bunny(frames=16, per_frame=64, channels=576):
    """A float32 copy of part of the real tokens."""
    return data.load("features.pt")["bunny"][:frames, :per_frame, :channels].float().contiguous()


def astronaut(tokens=1088, channels=576, device="cpu"):
    """float32 copies of part of the photo's real tokens, and of the question's."""
    features = data.load("features.pt")
    parts = features["astronaut"][:tokens, :channels], features["question"][:, :channels]
    return tuple(part.float().contiguous().to(device) for part in parts)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def relaid(tensor, order, gap):
    """The same values, with the dimensions stored in `order` and `gap` elements between entries."""
    stored = tensor.permute(order)
    padded = stored.new_zeros(*stored.shape, 1 + gap)
    padded[..., -1] = stored
    return padded[..., -1].permute(torch.tensor(order).argsort().tolist())


def assert_same(actual, expected):
    for left, right in zip(actual, expected, strict=True):
        torch.testing.assert_close(left.cpu(), right.cpu(), rtol=0, atol=0)


def assert_ignores_global_modes(run, device):
    expected = run()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.autocast(device.type):
            assert_same(run(), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@contextlib.contextmanager
def without_collection():
    """Within this, only reference counts free anything."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def python(*arguments, **environment):
    """Run Python as a user with no GPU would, who has not asked for the interpreter."""
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("TRITON_INTERPRET", "PYTEST_"))
    }
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**inherited, "CUDA_VISIBLE_DEVICES": "", **environment},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )


def chi_square_p(outcomes, weights):
    """Pearson's p-value for outcomes 0, 1, ... with probabilities in proportion to `weights`."""
    seen = outcomes.flatten().cpu().bincount(minlength=len(weights)).double()
    expected = weights.double().cpu() / weights.sum().item() * seen.sum()
    possible = expected > 0
    if seen[~possible].any():
        return 0.0
    statistic = ((seen - expected)[possible] ** 2 / expected[possible]).sum()
    return float(torch.special.gammaincc((possible.sum().double() - 1) / 2, statistic / 2))


def unmask_options(device, rows=1, **options):
    """Keywords for `unmask.step`, with lists as tensors. By default, every cell is revealed."""
    defaults = {"reveal_counts": [2**40] * rows, "seeds": list(range(rows)), "step_index": 0}
    return {
        name: torch.tensor(value, device=device) if isinstance(value, list) else value
        for name, value in {**defaults, **options}.items()
    }
