"""Launch configs. A launcher asks here for a config and launches a plain `@triton.jit` kernel.

A lookup never benchmarks. A config depends only on the GPU, the kernel, the dtype and the
power-of-two buckets of the sizes, so equal GPUs choose equal configs and give equal bits.
"""

from tokensieve.autotune._lookup import Config, Gpu, Tunable, bucket

__all__ = ["Config", "Gpu", "Tunable", "bucket"]
