"""Patch reuse's two decisions. Each is one launch and one read of its input, with no host sync.

The functions have the signatures of those in `tokensieve.reference.patch_reuse`. They assume that
their input is valid and not empty.
"""

from tokensieve.kernels.patch_reuse._pixels import select
from tokensieve.kernels.patch_reuse._spreading import spread

__all__ = ["select", "spread"]
