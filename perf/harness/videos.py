"""Workloads for the methods that prune a video, whose arguments are `(tokens, q)`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tokensieve import _validate
from tokensieve.perf.harness.suite import ORIGINAL, Goal, Workload, dtype_name


class Videos(NamedTuple):
    synthetic: Callable[[tuple[int, ...], torch.device], Tensor]
    reads: int
    """How many times the method must read its input."""

    def workload(
        self, shape: tuple[int, ...], dtype: torch.dtype, *goals: Goal, on_cpu: bool = False
    ) -> Workload:
        size = math.prod(shape) * dtype.itemsize
        return Workload(
            name=f"{'×'.join(map(str, shape))} {dtype_name(dtype)}",
            make=lambda device: (self.synthetic(shape, device).to(dtype), 0.75),
            input_bytes=size,
            floor_bytes=self.reads * size,
            goals=(*goals, Goal("CPU", "eager", ORIGINAL, 1)) if on_cpu else goals,
            on_cpu=on_cpu,
        )

    def given(self, tokens: Tensor, q: float = 0.75) -> list[Workload]:
        _validate.tensor("tokens", tokens, "[T, P, D]")
        return [self.workload(tokens.shape, tokens.dtype).on(tokens, q)]
