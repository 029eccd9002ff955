"""Fused Triton kernels for the steps that decide what a multimodal model may skip."""

from tokensieve import (
    cdpruner,
    divprune,
    evs,
    patch_attention,
    patch_merge,
    patch_reuse,
    pixelprune,
    ref2va,
    step_cache,
    text_diffusion,
    unmask,
    vidcom2,
)

__all__ = [
    "cdpruner",
    "divprune",
    "evs",
    "patch_attention",
    "patch_merge",
    "patch_reuse",
    "pixelprune",
    "ref2va",
    "step_cache",
    "text_diffusion",
    "unmask",
    "vidcom2",
]
__version__ = "0.1.0"
