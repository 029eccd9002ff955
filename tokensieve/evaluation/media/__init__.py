"""The readers of photos and videos, for `prune`, `quality` and lmms-eval."""
