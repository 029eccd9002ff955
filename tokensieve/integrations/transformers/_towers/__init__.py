"""Run a model's vision encoder, also called its vision tower, on a subset of the patches.

`skipping` decides from the pixels which patches are computed, by patch reuse or by PixelPrune.
`base` calls any tower so that `_blocks` runs its blocks on those patches, and on those that a
change spreads to. `kinds` adds the few facts in which the towers differ.
"""
