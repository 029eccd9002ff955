"""What reaches Triton's driver. These run in the `compiler` process."""

from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from torch.utils._pytree import tree_flatten

from tokensieve._torch import tensors_in
from tokensieve.kernels import _plans
from tokensieve.testing import recorder

LAUNCHES, ALLOCATIONS = [], []  # A compiled kernel keeps its launcher, so these outlive a test.


class Launch(NamedTuple):
    grid: tuple
    stream: object
    code: tuple
    parameters: tuple


def _launch(x, y, z, stream, function, metadata, _for_hooks, _enter, _leave, *parameters):
    LAUNCHES.append(Launch((x, y, z), stream, (function, metadata), parameters))


def _pretend_to_compile(function, key, signature, device, *_):
    """Triton has specialised the launch by now, and `key` says how."""
    kernel = object.__new__(triton.compiler.CompiledKernel)
    target = triton.runtime.driver.active.get_current_target()
    vars(kernel).update(
        name=function.__name__, function=(function.__name__, key), packed_metadata=(), src=None,
        module=None, metadata=SimpleNamespace(target=target), _run=_launch, _init_handles=lambda: 0,
    )  # fmt: skip
    function.device_caches[device][0][key] = kernel
    return kernel


@contextmanager
def listening(target="sm_90", compiles=False):
    """An idle driver that notes launches. Its own name keeps its kernels from other tests."""
    target, empty = recorder.TARGETS[target], torch.empty_strided
    gpu = target.gpu._replace(name=f"{target.gpu.name}, heard, {compiles=}")

    def allocate(*args, **kwargs):
        ALLOCATIONS.append(empty(*args, **kwargs))
        return ALLOCATIONS[-1]

    with recorder.idle_driver(target._replace(gpu=gpu)) as patches:
        patches.replace(recorder._Driver, "launcher_cls", lambda *_: _launch)
        patches.replace(torch, "empty_strided", allocate)
        if not compiles:
            patches.replace(triton.JITFunction, "_do_compile", _pretend_to_compile)
        yield patches
    LAUNCHES.clear()
    ALLOCATIONS.clear()


def heard(call):
    """The launches of a call, and its result."""
    LAUNCHES.clear()
    ALLOCATIONS.clear()
    result = call()
    return LAUNCHES.copy(), result


def from_a_plan(launches):
    """A plan passes addresses, where the ordinary launch passes tensors."""
    return bool(launches) and not tensors_in([launch.parameters for launch in launches])


def is_planned(call):
    return from_a_plan(heard(call)[0])


def warm(call):
    """Enough for a plan, also where only the op beneath the public function can have one."""
    for _ in range(2):
        call()
    return call


def compare(call, inputs):
    """The next `call()` must pass and return what an unplanned one does. Was it planned?"""
    with _plans.suspended():
        expected, expected_result = heard(call)
    actual, result = heard(call)
    assert expected
    assert [launch[:3] for launch in actual] == [launch[:3] for launch in expected]
    if not from_a_plan(actual):
        return False

    places = _Places(inputs)
    for ours, theirs in zip(actual, expected, strict=True):
        places.match_parameters(ours.parameters, theirs.parameters)
    (ours, form), (theirs, expected_form) = tree_flatten(result), tree_flatten(expected_result)
    assert form == expected_form
    for x, y in zip(ours, theirs, strict=True):
        assert (x.shape, x.stride(), x.dtype) == (y.shape, y.stride(), y.dtype)
        assert x.untyped_storage().nbytes() == y.untyped_storage().nbytes()
        assert (x is y) == any(y is each for each in tensors_in(inputs))
        places.match(x.data_ptr(), y)
    places.assert_apart()
    return True


class _Places:
    """Where a plan put each of the ordinary call's allocations."""

    def __init__(self, inputs):
        self.inputs = {x.untyped_storage().data_ptr() for x in tensors_in(inputs)}
        self.blocks = {}

    def match_parameters(self, ours, theirs):
        if isinstance(theirs, tuple):
            for pair in zip(ours, theirs, strict=True):
                self.match_parameters(*pair)
        elif isinstance(theirs, torch.Tensor):
            self.match(ours, theirs)
        else:
            assert (type(ours), repr(ours)) == (type(theirs), repr(theirs))

    def match(self, address, tensor):
        storage = tensor.untyped_storage()
        if address != tensor.data_ptr():  # Or else it is an input, or in Ref2VA's noise cache.
            assert storage.data_ptr() not in self.inputs
            start = address - (tensor.data_ptr() - storage.data_ptr())
            block = start, start + storage.nbytes()
            assert self.blocks.setdefault(storage.data_ptr(), block) == block

    def assert_apart(self):
        owned = [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in ALLOCATIONS]
        reached = 0
        for start, end in sorted(self.blocks.values()):
            assert start % 16 == 0
            assert start >= reached
            assert any(first <= start and end <= last for first, last in owned)
            reached = end
