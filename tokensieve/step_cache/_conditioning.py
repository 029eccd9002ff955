"""This module notices when a call's conditioning differs from that of its branch's last call."""

import weakref
from collections.abc import Container, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Conditioning:
    """This remembers nested inputs. Of the `switches`, it notes only whether they are all zeros.

    A tensor from inference mode does not show that it was written to. So it is copied and compared
    where that adds no stall, which is on a CPU, or if the cache `syncs` anyway.
    """

    def __init__(
        self, inputs: Mapping[str, Any], switches: Container[str] = (), syncs: bool = False
    ) -> None:
        self._leaves = {
            path: _Seen(x, path[0] in switches, syncs) if isinstance(x, Tensor) else x
            for path, x in leaves(inputs)
        }

    def __reduce__(self) -> Any:
        return type(self), ({},)  # A copy of the cache is given other tensors.

    def change_from(self, earlier: "Conditioning") -> str | None:
        """Return the name of an input that differs. Only new tensors cost a sync, one for all."""
        differs = {}
        for path in earlier._leaves | self._leaves:
            now, before = self._leaves.get(path), earlier._leaves.get(path)
            if isinstance(now, _Seen) and isinstance(before, _Seen):
                result = now.differs_from(before)
            else:
                result = now != before if isinstance(now, Number | str) else now is not before
            if isinstance(result, Tensor):
                differs[path] = result
            elif result:
                return str(path[0])
        if not differs:
            return None
        device = next(iter(differs.values())).device
        results = torch.stack([x.to(device) for x in differs.values()]).tolist()
        return next((path[0] for path, x in zip(differs, results, strict=True) if x), None)


class _Seen:
    """This is a tensor at the time of a call. A switch can be large, so it is not kept alive."""

    def __init__(self, tensor: Tensor, is_switch: bool, syncs: bool) -> None:
        self._tensor, self._form = weakref.ref(tensor), (tensor.shape, tensor.dtype, tensor.device)
        self._is_copy = tensor.is_inference() and (syncs or tensor.is_cpu)
        kept = tensor.any() if is_switch else tensor.clone() if self._is_copy else tensor.detach()
        self._value, self._versions = kept, (_version(tensor), _version(kept))

    def differs_from(self, earlier: "_Seen") -> bool | Tensor:
        now, before = self._value, earlier._value
        if self._form != earlier._form or _version(before) != earlier._versions[1]:
            return True
        is_plain = type(now) is type(before) is Tensor  # A DTensor has no address of its own.
        is_view = is_plain and len({(x.data_ptr(), x.stride()) for x in (now, before)}) == 1
        is_same = is_view or self._tensor() is earlier._tensor() is not None
        if is_same and self._versions == earlier._versions and not self._is_copy:
            return False
        return (now != before).any()


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each entry of nested dicts, lists and tuples, with the keys that lead to it."""
    if isinstance(value, Mapping | list | tuple):
        for key, entry in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(entry, (*path, key))
    else:
        yield path, value.tobytes().hex() if isinstance(value, np.ndarray) else value


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version
