"""Real tokens, and the outputs that the original implementations gave. Credits: README.md."""

import functools
from pathlib import Path
from typing import Any

import torch

FOLDER = Path(__file__).parent


@functools.cache
def load(name: str) -> Any:
    """A bundled `.pt` file. Callers share the result, so they must not change it."""
    return torch.load(FOLDER / name, weights_only=True)
