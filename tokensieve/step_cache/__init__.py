"""Step caches let a diffusion transformer skip its blocks on some denoising steps.

A skipped step adds a residual, output − input, to its input. That residual is a linear forecast
from the last two that were computed. The caches differ in how they choose the steps:

- `Schedule` follows a list of steps that is fixed in advance.
- `FirstBlockCache` runs the first block, and decides from the change in that block's residual.
- `MagCache` (Ma et al., 2025) decides from a calibrated table.
- `TeaCache` (Liu et al., CVPR 2025) decides from the change in the first block's input.

The blocks may carry any number of tensors, called streams, such as video and audio. Each guidance
branch has its own state. Streams are float32, float16 or bfloat16 with any strides, and every
backend but Triton also takes float64. `backend="auto"` uses Triton for GPU tensors, and PyTorch
elsewhere.
"""

from tokensieve.step_cache._caches import MagCache, TeaCache
from tokensieve.step_cache._calibration import Calibration
from tokensieve.step_cache._calibrator import Calibrator
from tokensieve.step_cache._first_block import FirstBlockCache
from tokensieve.step_cache._kandinsky6 import KANDINSKY6_PRO_RATIOS
from tokensieve.step_cache._schedule import Schedule
from tokensieve.step_cache._streams import magnitude_ratio, relative_l1
from tokensieve.step_cache._velocity import VelocityCache

__all__ = [
    "KANDINSKY6_PRO_RATIOS",
    "Calibration",
    "Calibrator",
    "FirstBlockCache",
    "MagCache",
    "Schedule",
    "TeaCache",
    "VelocityCache",
    "magnitude_ratio",
    "relative_l1",
]
