"""Measure what step caches gain and cost. `run` makes the requests, and `results` shows them."""
