"""This module gets TeaCache's signal by running the model's own code, not a copy of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tokensieve.integrations.diffusers._models.families import Family

Streams = dict[str, Any]
"""The streams by name. An absent one is None."""
RunBlock = Callable[[Callable[..., Any], Streams], Any]
"""This calls a block with the given streams, and with the other arguments that the model gave."""


class _Reached(Exception):
    """This leaves a block as soon as its signal is known."""


def can_stop_early(block: nn.Module, family: Family) -> bool:
    """Return whether no hook or wrapper stands on the way to the block's attention.

    Offloading and FSDP bring a block's weights from a hook or a wrapper, and take them away after.
    Such a block must be called in the ordinary way, and run to its end.
    """
    for path in family.attention:
        modules: list[Any] = [block]
        for name in path.split("."):
            modules.append(modules[-1]._modules.get(name))
            if modules[-1] is None:  # A wrapper passes the name on.
                return False
        for module in modules:
            wrapped = getattr(module.forward, "__func__", None) is not type(module).forward
            if wrapped or module._forward_pre_hooks:
                return False
    return True


def probe(block: nn.Module, family: Family, run: RunBlock, streams: Streams) -> list[Tensor]:
    """Return the attention's inputs, by running the block only as far as the attention."""
    trials, count = [streams], len(family.attention)
    if family._takes_streams_alone:  # Or the first attention would run on the way to the second.
        absent = dict.fromkeys(streams)
        trials, count = [absent | {name: x} for name, x in streams.items() if x is not None], 1
    signal = []
    for trial in trials:
        with tapped(block, family.attention, count, family.separately) as seen, suppress(_Reached):
            run(block.forward, trial)
        signal += seen
    return signal


@contextmanager
def tapped(
    block: nn.Module, paths: Sequence[str], stop_at: int = 0, bypass: bool = False
) -> Iterator[list[Tensor]]:
    """Gather the first input of each of these submodules, and leave the block at input `stop_at`.

    With `bypass`, the submodules return that input and compute nothing. This function replaces
    their `forward`, because compiled code notices that and would miss a new hook.
    """
    seen: list[Tensor] = []
    modules = {module: vars(module).get("forward") for module in map(block.get_submodule, paths)}
    try:
        for module in modules:
            module.forward = _Tap(None if bypass else module.forward, seen, stop_at).forward
        yield seen
    finally:
        for module, own in modules.items():
            vars(module).pop("forward", None)
            if own is not None:
                module.forward = own


@dataclass
class _Tap:
    """This is an object because a partial's arguments would recompile the block at every call."""

    inner: Callable[..., Any] | None
    seen: list[Tensor]
    stop_at: int

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        self.seen.append(args[0] if args else next(iter(kwargs.values())))
        if len(self.seen) == self.stop_at:
            raise _Reached
        return self.seen[-1] if self.inner is None else self.inner(*args, **kwargs)
