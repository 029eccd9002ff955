"""Step caches for diffusion transformers with any number of residual streams.

On some steps the blocks are skipped, and their last residual, output − input, is reused. MagCache
(Ma et al., 2025) decides from a calibrated table, and TeaCache (Liu et al., CVPR 2025) from the
change in a signal. FirstBlockCache runs the first block, and decides from the change in its
residual. Each guidance branch has its own state.

`backend="auto"` is Triton for GPU tensors and PyTorch elsewhere. Streams are float32,
float16 or bfloat16 with any strides, and the reference also takes float64.
"""

from tokensieve.step_cache._caches import MagCache, TeaCache
from tokensieve.step_cache._calibration import Calibration
from tokensieve.step_cache._calibrator import Calibrator
from tokensieve.step_cache._first_block import FirstBlockCache
from tokensieve.step_cache._kandinsky6 import KANDINSKY6_PRO_RATIOS
from tokensieve.step_cache._streams import magnitude_ratio, relative_l1
from tokensieve.step_cache._velocity import VelocityCache

__all__ = [
    "KANDINSKY6_PRO_RATIOS",
    "Calibration",
    "Calibrator",
    "FirstBlockCache",
    "MagCache",
    "TeaCache",
    "VelocityCache",
    "magnitude_ratio",
    "relative_l1",
]
