"""The last step of a request, in which the model reads a pruned prompt.

`switch` stands in for `generate`, and `whole_prompt` shows the caller their own prompt meanwhile.
`pruned_cache` lets a cache keep the `record` of what was pruned, so that later calls go on from it.
"""
