"""The GPUs that kernels are compiled for when none is at hand."""

from typing import NamedTuple

from tokensieve.autotune import Gpu


class Target(NamedTuple):
    gpu: Gpu
    backend: str
    architecture: int | str
    warp_size: int


TARGETS = {
    "sm_75": Target(Gpu("absent T4", 40, 65_536, "ieee", tensor_cores=False), "cuda", 75, 32),
    "sm_80": Target(Gpu("absent A100", 108, 166_912), "cuda", 80, 32),
    "sm_90": Target(Gpu("absent H100", 132, 232_448), "cuda", 90, 32),
    "sm_100": Target(Gpu("absent B200", 148, 232_448), "cuda", 100, 32),
    "gfx942": Target(Gpu("absent MI300X", 304, 65_536, "ieee"), "hip", "gfx942", 64),
}
