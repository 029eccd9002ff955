"""The second step of a request, which runs the vision encoder, also called the vision tower.

`run` calls the encoder, and finds each image's or video's features, which `feature_rows` reads in
place. `skipping` decides from the pixels which patches are computed, by patch reuse, merging or
PixelPrune. For that, `tracks` compares each view with the one before, and `dense_print` finds the
views that must not merge. `patch_cache` holds a stream's `memory`.
`tower` calls any tower on `twins` of its modules, so that `blocks` runs it on those patches and on
the ones that a change spreads to. `row_table`, `updates` and `merging` serve `blocks`, and
`tower_kinds` has the few facts in which the towers differ.
"""
