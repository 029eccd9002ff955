"""One call of a transformer, with stand-ins where its loop looks for the blocks.

The loop stays the model's own, so whatever it does between blocks, such as adding ControlNet
samples, is part of the residual. The blocks stay registered, so their weights, hooks and compiled
code are untouched, and a skipped one is not even fetched by offloading.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tokensieve.integrations.diffusers import _signals
from tokensieve.integrations.diffusers._families import Family, blocks_of
from tokensieve.integrations.diffusers._signals import Run, Streams
from tokensieve.step_cache import FirstBlockCache
from tokensieve.step_cache._base import Call, StepCache


class Forward:
    """It takes its stand-ins away at the last block. If that is never reached, call `close`."""

    def __init__(
        self, model: Any, family: Family, cache: StepCache, step: int, branch: int
    ) -> None:
        self._model, self._family, self._cache = model, family, cache
        self._step, self._branch = step, branch
        self._call: Call | None = None
        self._embedding: list[Tensor] = []
        self._hook: RemovableHandle | None = None
        self.is_open = True

    def open(self) -> None:
        model, family, preset = self._model, self._family, self._cache._preset
        last = len(blocks_of(model, family)) - 1
        index = iter(range(last + 1))
        for name in family.blocks:
            blocks = model._modules[name]
            vars(model)[name] = [_StandIn(self, block, next(index) == last) for block in blocks]
        if family._embeddings and needs_signal(self._cache):
            name = (preset and preset.signal) or next(iter(family._embeddings))
            path, output = family._embeddings[name]
            self._hook = model.get_submodule(path).register_forward_hook(
                lambda _, arguments, result: self._embedding.append(result[output])
            )

    def close(self) -> None:
        for name in self._family.blocks:
            vars(self._model).pop(name, None)
        if self._hook is not None:
            self._hook.remove()
        self._call, self._embedding, self._hook, self.is_open = None, [], None, False

    @torch.compiler.disable(recursive=False)
    def through(
        self, block: nn.Module, is_last: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """What the model gets from a block. While skipping, that is its input, until the last."""
        family, result = self._family, None
        streams = {name: kwargs.get(name) for name in family.streams}
        streams |= zip(family.streams, args, strict=False)
        if self._call is None:
            run = functools.partial(_run, family, args, kwargs)
            self._call, result = self._begin(block, run, streams)
        if result is None and not self._call.skips:
            result = block(*args, **kwargs)
        if result is not None:
            streams = self._returned(result)
        if is_last:
            streams |= self._finish(self._call, streams)
        results = tuple(streams[name] for name in family.returns)
        return results if len(results) > 1 else results[0]

    @torch.compiler.disable
    def _begin(self, block: nn.Module, run: Run, streams: Streams) -> tuple[Call, Any]:
        """The cache's decision, and the first block's result if deciding took that."""
        family, result = self._family, None
        signal: Any = self._embedding or None
        if isinstance(self._cache, FirstBlockCache):
            signal = _copied(self._cached(streams))
            result = run(block, streams)
            streams = self._returned(result)
        elif family.attention and needs_signal(self._cache):
            copies = dict(zip(streams, _copied(list(streams.values())), strict=True))
            if _signals.can_stop_early(block, family):
                signal = _signals.probe(block, family, run, copies)
            else:
                with _signals.tapped(block, family.attention) as signal:
                    result = run(block, streams)
                streams = copies
        where = self._step, self._branch
        return self._cache._begin(self._cached(streams), *where, signal, id(self._model)), result

    @torch.compiler.disable
    def _finish(self, call: Call, streams: Streams) -> Streams:
        outputs = self._cache._finish(call, self._cached(streams))
        self.close()
        return dict(zip(self._family.cached, outputs, strict=True))

    def _cached(self, streams: Streams) -> list[Any]:
        return [streams[name] for name in self._family.cached]

    def _returned(self, result: Any) -> Streams:
        names = self._family.returns
        results = result if isinstance(result, tuple | list) else [result]
        if len(results) != len(names) or (len(names) == 1 and results is result):
            raise ValueError(
                f"by its family a block returns {' and '.join(names)}, "
                f"but it returned a {type(result).__name__} of {len(results)}"
            )
        return dict(zip(names, results, strict=True))


class _StandIn:
    """A block, to the model's loop."""

    def __init__(self, forward: Forward, block: nn.Module, is_last: bool) -> None:
        self._stands_for = forward, block, is_last

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward, block, is_last = self._stands_for
        return forward.through(block, is_last, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stands_for[1], name)


def needs_signal(cache: StepCache) -> bool:
    return cache._reads_signal and not isinstance(cache, FirstBlockCache)


def _run(
    family: Family,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    block: Callable[..., Any],
    streams: Streams,
) -> Any:
    first = [streams[name] for name in family.streams[: len(args)]]
    by_name = {name: streams.get(name, value) for name, value in kwargs.items()}
    return block(*first, *args[len(first) :], **by_name)


def _copied(streams: list[Any]) -> list[Any]:
    """A block may work in place."""
    return [None if x is None else x.clone() for x in streams]
