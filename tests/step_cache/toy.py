"""A two-stream model whose residuals tell the step, branch and request that made them."""

import torch

from tokensieve.step_cache._request import Timeline


def rule_of(cache):
    return cache._rule(Timeline(cache.num_steps))


def request(cache, steps=None, branches=(0,), tokens=3, tag=0, device="cpu", signal=None):
    """By (step, branch): the outputs. Also the calls that ran the blocks."""
    outputs, computed = {}, []
    for step in range(cache.num_steps) if steps is None else steps:
        for branch in branches:
            mark = 1000.0 * tag + 100 * branch + step

            def blocks(video, audio, call=(step, branch), mark=mark):
                computed.append(call)
                return video + mark, audio - mark

            streams = tuple(torch.full(s, 2.0 * step, device=device) for s in [(tokens, 4), (2, 2)])
            level = 1.03**step if signal is None else signal(step)
            outputs[step, branch] = cache.run(
                blocks, streams, step=step, branch=branch, signal=torch.full_like(streams[0], level)
            )
    return outputs, computed


def assert_own_residuals(outputs, computed, tag=0):
    """Each call added what its own branch last computed, in this request, to each stream."""
    for (step, branch), (video, audio) in outputs.items():
        latest = max(s for s, b in computed if b == branch and s <= step)
        mark = 1000 * tag + 100 * branch + latest
        assert (video.unique().tolist(), audio.unique().tolist()) == (
            [2 * step + mark],
            [2 * step - mark],
        )
