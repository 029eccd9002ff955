"""The way of one call of a cached transformer.

`attachment` receives the call. `requests` finds its request, step and branch, from what `pipelines`
reads of the pipeline. `forward` then runs the transformer with its blocks behind the cache.
"""
