"""Each check must catch a kernel written to fail it, and pass the corrected one."""

import math

import pytest
import torch
import triton
import triton.language as tl

from tokensieve.kernels import _device
from tokensieve.testing.interpreter import checked
from tokensieve.testing.memory import KernelFault
from tokensieve.testing.recorder import recording


@triton.jit
def copy(source_ptr, target_ptr, n, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(target_ptr + at, tl.load(source_ptr + at, mask=at < n))


@triton.jit
def touch(x_ptr, FIRST: tl.constexpr, SECOND: tl.constexpr):
    if tl.program_id(0) == 0:
        tl.store(x_ptr, 1.0) if FIRST == "store" else tl.load(x_ptr)
    else:
        tl.store(x_ptr, 2.0) if SECOND == "store" else tl.load(x_ptr)


@triton.jit
def reverse(x_ptr, BARRIER: tl.constexpr, THEN: tl.constexpr):
    at = tl.arange(0, 8)
    tl.store(x_ptr + at, at)
    if BARRIER:
        tl.debug_barrier()
    tl.store(x_ptr + 7 - at, at) if THEN == "store" else tl.load(x_ptr + 7 - at)


@triton.jit
def hand_over(x_ptr, ticket_ptr, BEFORE: tl.constexpr, ORDER: tl.constexpr, AFTER: tl.constexpr):
    tl.store(x_ptr + tl.program_id(0), 1.0)
    if BEFORE:
        tl.debug_barrier()
    ticket = tl.atomic_add(ticket_ptr, 1, sem=ORDER)
    if AFTER:
        tl.debug_barrier()
    if ticket == 3:
        tl.store(x_ptr + 4, tl.sum(tl.load(x_ptr + tl.arange(0, 4)), 0))


@triton.jit
def misbehave(x_ptr, HOW: tl.constexpr):
    at = tl.arange(0, 8)
    if HOW == "race":
        tl.store(x_ptr + at // 2, at)
    elif HOW == "atomic":
        tl.atomic_add(x_ptr, 1.0)
    elif HOW == "arithmetic":
        tl.store(x_ptr + at, tl.load(x_ptr + at) + tl.load(x_ptr + at))
    else:
        tl.store(x_ptr, tl.sum(tl.load(x_ptr + at), 0))


@triton.jit
def arrive(order_ptr, ticket_ptr):
    tl.store(order_ptr + tl.atomic_add(ticket_ptr, 1), tl.program_id(0))


@triton.jit
def square(x_ptr, out_ptr, PRECISION: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(x_ptr + at)
    tl.store(out_ptr + at, tl.dot(x, x, input_precision=PRECISION))


@triton.jit
def meet(counter_ptr):
    tl.atomic_add(counter_ptr, 1)
    while tl.atomic_add(counter_ptr, 0) < tl.num_programs(0):
        pass


@triton.jit
def hoard(x_ptr, N: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, N))
    tl.store(x_ptr + tl.arange(0, N), x - tl.sum(x, 0))


def counter():
    return torch.zeros(1, dtype=torch.int32)


@pytest.mark.interpreter
@pytest.mark.usefixtures("device")
class TestInterpreter:
    @pytest.mark.parametrize(
        ("source", "target", "message"),
        [
            (torch.zeros(7), torch.zeros(8), "load outside source_ptr"),
            (torch.zeros(8), torch.zeros(7), "store outside target_ptr"),
            (torch.zeros(16)[:7], torch.zeros(8), "load outside source_ptr"),
            (torch.zeros(8), torch.zeros(16)[::2], "store outside target_ptr"),
            (torch.zeros(0), torch.zeros(8), "load outside every argument"),
        ],
    )
    def test_bounds(self, source, target, message):
        with pytest.raises(KernelFault, match=f"copy: out of bounds: {message}"):
            copy[(1,)](source, target, 8, 8)

    @pytest.mark.parametrize("pair", [("store", "store"), ("store", "load"), ("load", "store")])
    def test_races_between_programs(self, pair):
        touch[(3,)](torch.zeros(1), "load", "load")
        with pytest.raises(KernelFault, match="race"):
            touch[(2,)](torch.zeros(1), *pair)

    @pytest.mark.parametrize("then", ["load", "store"])
    def test_barriers(self, then):
        reverse[(1,)](torch.zeros(8), True, then)
        with pytest.raises(KernelFault, match=f"no barrier between a store and a {then}"):
            reverse[(1,)](torch.zeros(8), False, then)

    @pytest.mark.parametrize(
        "flaw",
        [
            (False, "acq_rel", True),
            (True, "acq_rel", False),
            (True, "relaxed", True),
            (True, "acquire", True),
            (True, "release", True),
        ],
    )
    def test_the_last_program_may_read_only_what_was_released_to_it(self, flaw):
        x = torch.zeros(5)
        hand_over[(4,)](x, counter(), True, "acq_rel", True)
        assert x[4] == 4
        with pytest.raises(KernelFault, match="race"):
            hand_over[(4,)](x, counter(), *flaw)

    @pytest.mark.parametrize(
        ("how", "dtype", "message"),
        [
            ("race", torch.float32, "different values at one place"),
            ("atomic", torch.float32, "floating-point atomic"),
            ("arithmetic", torch.bfloat16, "bfloat16 arithmetic"),
            ("sum", torch.bfloat16, "bfloat16 arithmetic"),
        ],
    )
    def test_undefined_results(self, how, dtype, message):
        with pytest.raises(KernelFault, match=message):
            misbehave[(1,)](torch.zeros(8, dtype=dtype), how)

    def test_masked_lanes_and_fresh_tensors_hold_poison(self):
        with _device.enter(torch.device("cpu")):
            target = torch.empty(9)
        copy[(1,)](torch.ones(8), target, 6, 8)
        assert target.isnan().tolist() == [False] * 6 + [True] * 3

    def test_bfloat16_rounds_to_nearest_even(self):
        source = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1.006, math.inf])
        target = torch.zeros(4, dtype=torch.bfloat16)
        copy[(1,)](source, target, 4, 4)
        assert target.tolist() == [1, 1 + 2**-6, 1 + 2**-7, math.inf]

    def test_dot_has_a_gpus_precision(self):
        x, out = torch.eye(16) * (1 + 2**-12), torch.zeros(16, 16)
        square[(1,)](x, out, "tf32")
        assert out[0, 0] == 1
        square[(1,)](x, out, "ieee")
        assert out[0, 0] > 1
        square[(1,)](torch.eye(16, dtype=torch.bfloat16) * 3, out, "ieee")
        assert out[0, 0] == 9

    def test_tensor_cores_round_toward_zero(self):
        x, out = torch.zeros(16, 16), torch.zeros(16, 16)
        x[0, :2], x[1, 0] = torch.tensor([1, 2**-12]), 1.75 * 2**-12
        square[(1,)](x, out, "ieee")
        assert out[0, 0] == 1 + 2**-23
        square[(1,)](x, out, "tf32x3")
        assert out[0, 0] == 1
        square[(1,)](torch.eye(16) * (1 + 2**-12), out, "tf32x3")
        assert out[0, 0] == 1 + 2**-11


@pytest.mark.interpreter
def test_a_barrier_across_the_grid_needs_every_program_resident():
    with checked(resident=4):
        meet[(4,)](counter())
        with pytest.raises(KernelFault, match="meet: deadlock"):
            meet[(5,)](counter())


def built(element, shape):
    """What Triton makes of a block of this type and shape, or why it refuses."""
    try:
        block = tl.block_type(element, shape)
    except (TypeError, ValueError) as error:
        return repr(error)
    handle = object()
    tensor = tl.tensor(handle, block)
    assert (tensor.handle, tensor.type, tensor.dtype) == (handle, block, element)
    return repr([vars(block), tensor.shape, tensor.numel])


@pytest.mark.interpreter
def test_remembered_types_are_the_ones_triton_would_build():
    elements = [tl.int32, tl.uint32, tl.float16, tl.bfloat16, tl.pointer_type(tl.float16)]
    shapes = [[1], [8], [8.0], [tl.constexpr(8)], [2, 4], [4, 2], [8, 1], [3], [], [2**21]]
    cases = [(element, shape) for element in elements for shape in shapes] * 2
    expected = [built(*case) for case in cases]
    with checked():
        assert [built(*case) for case in cases] == expected


@pytest.mark.interpreter
def test_programs_are_shuffled_and_bytes_counted():
    order = torch.zeros(16, dtype=torch.int32)
    with checked() as traffic:
        arrive[(16,)](order, counter())
        copy[(1,)](torch.ones(8), torch.ones(8, dtype=torch.half), 6, 8)
    assert order.tolist() != sorted(order.tolist()) == list(range(16))
    assert (traffic[1].read["source_ptr"], traffic[1].written["target_ptr"]) == (24, 16)


def record(flaw):
    x = torch.empty(2**14, device="meta")
    with recording("sm_90") as result, _device.enter(x.device):
        hoard[(1, 2**16 if flaw == "grid" else 1)](x, 2**14 if flaw == "spill" else 64, num_warps=1)
        if flaw == "sync":
            x[0].item()
        elif flaw == "hidden launch":
            x.zero_()
        elif flaw == "host data":
            torch.tensor([1, 2])
        elif flaw == "recompile":
            hoard[(1,)](x, 128, num_warps=1)
    return result


def test_the_recorder_sees_what_a_launcher_does(compiler):
    clean = compiler(record, None)
    (launch,) = clean.launches
    assert (launch.kernel, launch.grid, launch.spilled, clean.torch_ops) == ("hoard", (1, 1), 0, [])
    assert launch.registers > 0
    assert "sm_90" in launch.assembly

    assert compiler(record, "spill").launches[0].spilled > 0
    assert compiler(record, "recompile").compiles == 2
    assert compiler(record, "hidden launch").torch_ops == ["zero_"]
    assert compiler(record, "host data").torch_ops == ["lift_fresh"]
    with pytest.raises(RuntimeError, match="meta"):
        compiler(record, "sync")
    with pytest.raises(ValueError, match="cannot launch the grid"):
        compiler(record, "grid")


@triton.jit
def sum_squares(x_ptr, total_ptr):
    x = tl.load(x_ptr + tl.arange(0, 32))
    tl.store(total_ptr, tl.sum(x * x))


def record_lone_squares(fuse):
    x = torch.empty(32, device="meta")
    with recording("sm_90") as result:
        sum_squares[(1,)](x, x, num_warps=1, enable_fp_fusion=fuse)
    return len(result.launches)


def test_a_sum_whose_copies_can_differ_between_threads_is_a_fault(compiler):
    assert compiler(record_lone_squares, False) == 1
    with pytest.raises(KernelFault, match="sum across threads"):
        compiler(record_lone_squares, True)
