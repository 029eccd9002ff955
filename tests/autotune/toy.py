"""A kernel whose time and correctness the tests decide."""

import torch

from tokensieve.autotune import Gpu, Tunable, tuner

GPU = Gpu("toy", 4, 65_536)


def heuristic(gpu, dtype, size):
    return {"BLOCK": size, "STAGES": 1, "num_warps": 4}


def fresh(name="toy.kernel", knobs=("BLOCK", "STAGES")):
    """As a new process would have it."""
    return Tunable(name, heuristic, knobs, {"BLOCK": (16, 1024)})


def look_up(size=64, gpu=GPU, dtype=torch.half, **options):
    return fresh(**options)(gpu, dtype, size)


def tune(kernel, size=64, cost=None, check=id, rejected=print, **options):
    """By default, a block of twice the size is fastest."""
    cost = cost or (lambda config: 1e4 / min(config["BLOCK"], 2 * size))

    def run():
        return kernel(GPU, torch.half, size)

    return tuner.tune(run, lambda: check(run()), lambda: cost(run()), rejected, **options)
