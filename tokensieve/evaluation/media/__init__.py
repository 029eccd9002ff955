"""The readers of the files that `prune` takes. They need the `prune` extra."""
