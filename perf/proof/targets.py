"""The GPUs that kernels are compiled for when none is at hand."""

from typing import NamedTuple

from tokensieve.autotune import Gpu


class Target(NamedTuple):
    gpu: Gpu
    backend: str
    architecture: int | str
    warp_size: int
    shared_bytes: int
    """The most that one program may use."""


TARGETS = {
    "sm_80": Target(Gpu("absent A100", 108), "cuda", 80, 32, 166_912),
    "sm_90": Target(Gpu("absent H100", 132), "cuda", 90, 32, 232_448),
    "sm_100": Target(Gpu("absent B200", 148), "cuda", 100, 32, 232_448),
    "gfx942": Target(Gpu("absent MI300X", 304), "hip", "gfx942", 64, 65_536),
}
