"""This module runs one call of a transformer, with stand-ins where its loop looks for the blocks.

The loop stays the model's own, so whatever it does between blocks, such as adding ControlNet
samples, is part of the residual. The blocks stay registered, so their weights, hooks and compiled
code are untouched, and offloading does not even fetch a block that is skipped.
"""

import functools
import itertools
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tokensieve.integrations.diffusers._calls.pipelines import config_of
from tokensieve.integrations.diffusers._models import families, signals
from tokensieve.integrations.diffusers._models.families import Family, blocks_of, parameters
from tokensieve.integrations.diffusers._models.signals import Streams
from tokensieve.step_cache._base import StepCache
from tokensieve.step_cache._host import BlockPass

Role = Literal["control", "inner", "last"]

NO_FULL_GRAPH = (
    "a step cache decides between the blocks, so compile the transformer without fullgraph=True, "
    "or use compile_repeated_blocks(fullgraph=True)"
)


class Forward:
    """This puts the stand-ins in place, and takes them away again at the last block.

    If that block is never reached, call `close`.
    """

    def __init__(
        self, model: Any, family: Family, cache: StepCache, inputs: dict[str, Any], call: BlockPass
    ) -> None:
        self._model, self._family, self._cache = model, family, cache
        self._call, call.separately = call, family.separately
        if cache.signal_kind:
            call.references = family._references(inputs)
        self._running = families.running_blocks(model, family, inputs)
        self._rows: list[Tensor] = [inputs[name] for name in family.rows if len(inputs[name])]
        self._lengths: list[int] = []
        """The number of tokens in each of the family's `joined` streams."""
        self._first_result: Any = None
        """What the first block returned, if the decision took running it."""
        self._embedding: Tensor | None = None
        self._hook: RemovableHandle | None = None
        self.is_open, self.was_entered = True, False
        self._stand_in()

    @torch.compiler.disable
    def close(self) -> None:
        for name in (*self._family.blocks, *self._family.control_blocks):
            vars(self._model).pop(name, None)
        if self._hook is not None:
            self._hook.remove()
        self._first_result = self._embedding = self._hook = None
        self._call.streams = ()
        self.is_open = False

    def _stand_in(self) -> None:
        model, family, cache = self._model, self._family, self._cache
        if family._embeddings and cache.signal_kind == "modulated input":
            name = (cache.preset and cache.preset.signal) or next(iter(family._embeddings))
            path, output = family._embeddings[name]
            self._hook = model.get_submodule(path).register_forward_hook(
                lambda _, arguments, result: setattr(self, "_embedding", result[output])
            )
        last = self._running[-1]
        roles: Any = ("last" if i == last else "inner" for i in itertools.count())
        for name in family.blocks:
            vars(model)[name] = [_StandIn(self, x, next(roles)) for x in model._modules[name]]
        # A hint that is added after the last block is outside the residual, so it is always needed.
        if family.control_blocks and last not in config_of(model, family.control_layers):
            for name in family.control_blocks:
                vars(model)[name] = [_StandIn(self, x, "control") for x in model._modules[name]]

    @torch.compiler.disable(recursive=False, reason=NO_FULL_GRAPH)
    def through(
        self, block: nn.Module, role: Role, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Return what the model gets from a block. A skipped block hands on its input."""
        call = self._call
        if not self.was_entered:
            self._begin(block, role, args, kwargs)
        if role == "control":
            return self._no_hint(call) if call.skips else block(*args, **kwargs)
        result, self._first_result = self._first_result, None
        if result is None and not call.skips:
            result = block(*args, **kwargs)
        if role == "last":
            return self._finish(args, kwargs, result)
        return self._hand_on(args, kwargs) if result is None else result

    @torch.compiler.disable
    def _begin(
        self, block: nn.Module, role: Role, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Have the cache decide, at the first block or at the first control block before it."""
        family, kind, self.was_entered = self._family, self._cache.signal_kind, True
        if role == "control":
            given = dict(zip(parameters(block), args, strict=False)) | kwargs
            block = blocks_of(self._model, family)[self._running[0]]
            args, kwargs = (), {name: given[name] for name in parameters(block) if name in given}
        streams, run = self._given(args, kwargs), functools.partial(_run, family, args, kwargs)
        self._lengths = [streams[name].shape[1] for name in family.joined]

        signal: Any = self._embedding
        if kind == "first block":
            signal = self._cached(streams) if self._rows else _copied(self._cached(streams))
            self._first_result = run(block, streams)
            streams = self._returned(self._first_result)
        elif kind and family.attention:
            copies = dict(zip(streams, _copied(list(streams.values())), strict=True))
            if signals.can_stop_early(block, family):
                signal = signals.probe(block, family, run, copies)
            else:
                with signals.tapped(block, family.attention) as signal:
                    self._first_result = run(block, streams)
                streams = copies
            signal = self._by_rows(signal)
        self._cache.begin(self._call, self._cached(streams), signal)

    @torch.compiler.disable
    def _finish(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        call, streams = self._call, self._given(args, kwargs)
        is_joined = self._is_joined(streams)
        if call.skips:
            streams = self._split(streams[self._family.streams[0]]) if is_joined else streams
            result = self._as_result(self._replaced(streams, self._cache.finish(call)), is_joined)
        else:
            streams = self._split(result) if is_joined else self._returned(result)
            self._cache.finish(call, self._cached(streams))
        self.close()
        return result

    @torch.compiler.disable
    def _hand_on(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        streams = self._given(args, kwargs)
        if self._is_joined(streams):
            return streams[self._family.streams[0]]
        return self._as_result(streams, False)

    @torch.compiler.disable
    def _no_hint(self, call: BlockPass) -> tuple[Tensor, Tensor]:
        zero = next(x for x in call.streams if x is not None).new_zeros(())
        return zero, zero

    def _given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Streams:
        names = self._family.streams
        return {name: kwargs.get(name) for name in names} | dict(zip(names, args, strict=False))

    def _returned(self, result: Any) -> Streams:
        names = self._family.returns
        results = result if isinstance(result, tuple | list) else [result]
        if len(results) != len(names) or (len(names) == 1 and results is result):
            raise ValueError(
                f"by its family a block returns {' and '.join(names)}, "
                f"but it returned a {type(result).__name__} of {len(results)}"
            )
        return dict(zip(names, results, strict=True))

    def _as_result(self, streams: Streams, is_joined: bool) -> Any:
        if is_joined:
            return torch.cat([streams[name] for name in self._family.joined], 1)
        results = tuple(streams[name] for name in self._family.returns)
        return results if len(results) > 1 else results[0]

    def _is_joined(self, streams: Streams) -> bool:
        return bool(self._family.joined) and streams[self._family.streams[-1]] is None

    def _split(self, joined: Tensor) -> Streams:
        return dict(zip(self._family.joined, joined.split(self._lengths, 1), strict=True))

    def _cached(self, streams: Streams) -> list[Any]:
        """Return the tensors whose residuals the cache keeps."""
        return self._by_rows([streams[name] for name in self._family.cached])

    def _by_rows(self, tensors: list[Any]) -> list[Any]:
        """Copy each group of rows out of a packed sequence. Other families' tensors stay whole."""
        if not self._rows:
            return tensors
        return [x.index_select(1, rows.to(x.device)) for x in tensors for rows in self._rows]

    def _replaced(self, streams: Streams, outputs: tuple[Any, ...]) -> Streams:
        """Put `outputs` in the places that `_cached` takes its tensors from."""
        if self._rows:
            packed = streams[self._family.cached[0]].to(outputs[0].dtype, copy=True)
            for rows, output in zip(self._rows, outputs, strict=True):
                packed.index_copy_(1, rows.to(packed.device), output)
            outputs = (packed,)
        return streams | dict(zip(self._family.cached, outputs, strict=True))


class _StandIn:
    """To the model's loop, this is a block."""

    def __init__(self, forward: Forward, block: nn.Module, role: Role) -> None:
        self._stands_for = forward, block, role

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward, block, role = self._stands_for
        return forward.through(block, role, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stands_for[1], name)


def _run(
    family: Family, args: tuple[Any, ...], kwargs: dict[str, Any], block: Any, streams: Streams
) -> Any:
    first = [streams[name] for name in family.streams[: len(args)]]
    by_name = {name: streams.get(name, value) for name, value in kwargs.items()}
    return block(*first, *args[len(first) :], **by_name)


def _copied(streams: list[Any]) -> list[Any]:
    """Return copies, because a block may work in place."""
    return [None if x is None else x.clone() for x in streams]
