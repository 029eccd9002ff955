"""What every op promises of its inputs, of global modes, of `torch.compile` and of its backend."""

import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import tokensieve
from tests.contracts import uses
from tests.helpers import assert_same
from tokensieve.kernels import _plans

each_algorithm = pytest.mark.parametrize("algorithm", tokensieve.__all__)
# These functions of `reference` touch no tensor, and serve every backend.
SHARED = {"count_left", "fraction_for", "is_used", "no_autocast", "retained_count"}


def call(algorithm, inputs, backend, wrap=lambda function: function):
    torch.manual_seed(0)  # The unmask step's drop-ins draw their noise with PyTorch.
    return wrap(uses.USES[algorithm][1])(*inputs, backend=backend)


def inputs_of(algorithm, device, size=0):
    return uses.USES[algorithm][0](size, device)


def tensors_in(inputs):
    return [x for x in inputs if isinstance(x, torch.Tensor)]


@each_algorithm
def test_inputs_are_detached_and_left_alone_and_global_modes_change_nothing(
    device, backend, algorithm
):
    inputs = inputs_of(algorithm, device)
    for x in tensors_in(inputs):
        x.requires_grad_(x.is_floating_point())
    expected = call(algorithm, inputs, backend)
    assert not any(x.requires_grad for x in expected)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.autocast(device.type):
            assert_same(call(algorithm, inputs, backend), expected)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(tensors_in(inputs), tensors_in(inputs_of(algorithm, device)))
    with torch.device("meta"):
        assert_same(call(algorithm, inputs, backend), expected)


class Calls(TorchDispatchMode):
    """Notes the calls of our ops, with copies of their arguments from before the call."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace == "tokensieve":
            self.made.append((op, tree_map_only(torch.Tensor, torch.clone, arguments)))
        return op(*arguments, **options or {})


@each_algorithm
def test_every_op_passes_opcheck(device, backend, algorithm):
    inputs = inputs_of(algorithm, device)
    with Calls() as calls:
        call(algorithm, inputs, backend)
        if algorithm == "step_cache":
            uses.passes_of_a_step_cache(*inputs, backend=backend)
    own = {op for op in _plans.OPS if op.name().startswith(f"tokensieve::{algorithm}_")}
    assert {op for op, _ in calls.made} == own
    for op, arguments in calls.made:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.long
@each_algorithm
@pytest.mark.parametrize("dynamic", [False, True])
def test_every_function_traces_into_one_graph(device, backend, algorithm, dynamic):
    torch.compiler.reset()
    traced = torch.compile(fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for size in (0, 1):
        inputs = inputs_of(algorithm, device, size)
        assert_same(call(algorithm, inputs, backend, traced), call(algorithm, inputs, backend))


def with_the_reference_watched(algorithm, inputs, backend):
    """Return the results, and the names of the functions of `reference` that ran for them."""
    ran = set()

    def watch(frame, event, _):
        if frame.f_globals.get("__name__", "").startswith("tokensieve.reference"):
            ran.add(frame.f_code.co_qualname.partition(".")[0])

    before = sys.gettrace()
    sys.settrace(watch)
    try:
        return call(algorithm, inputs, backend), ran - SHARED
    finally:
        sys.settrace(before)


@each_algorithm
def test_the_triton_path_never_calls_the_reference(device, algorithm):
    inputs = inputs_of(algorithm, device)
    expected, ran = with_the_reference_watched(algorithm, inputs, "reference")
    assert ran
    for backend in ("triton", "auto") if device.type == "cuda" else ("triton",):
        found, ran = with_the_reference_watched(algorithm, inputs, backend)
        assert not ran
        torch.testing.assert_close(list(found), list(expected))
