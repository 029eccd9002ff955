"""When plans are made, dropped and passed over, and what they hold."""

import functools
import gc
import os
import threading
import tracemalloc
import weakref
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import triton
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import python, randn, unmask_options
from tests.plans import driver
from tests.plans.driver import heard, is_planned, listening, warm
from tests.plans.test_launches import bound, check, plain
from tokensieve import cdpruner, step_cache, unmask, vidcom2
from tokensieve.autotune import TUNABLES, tuner
from tokensieve.kernels import _device, _plans
from tokensieve.kernels.vidcom2._channels import _mark_kernel
from tokensieve.testing import recorder

BODIES = {}


def _run(name):
    with listening() as patches:
        BODIES[name](patches)


def on_the_driver(body):
    """A test whose body runs in the compiling process, and gets the driver's patches."""
    BODIES[body.__name__] = body
    return lambda compiler: compiler(_run, body.__name__)


def step_call(index, canvas=None, **options):
    canvas = torch.empty(1, 2, 3, dtype=torch.int64) if canvas is None else canvas
    options = unmask_options("cpu", **{"step_index": index, "mask_id": 8, **options})
    return bound(unmask.step, canvas, torch.empty(1, 2, 3, 9), torch.empty(1, 2, 3, 9), **options)


@on_the_driver
def test_a_plan_is_made_when_a_key_returns(patches):
    call = plain("vidcom2_select")
    assert [is_planned(call) for _ in range(3)] == [False, True, True]


@on_the_driver
def test_one_plan_serves_every_step_and_count(patches):
    warm(step_call(5))
    assert all(check(step_call(index)) for index in (1, 2, 16, 17, 2**31 - 1))
    assert len(_plans._cache.plans) == 1
    assert check(warm(step_call(0)))

    canvas, scores = torch.empty(1, 2, 3, dtype=torch.int64), torch.empty(1, 2, 3)
    calls = [bound(unmask.apply_reveal, canvas, canvas + 0, scores, n, 8, 5.0, 0.0) for n in (4, 1)]
    warm(calls[0])
    assert check(calls[1])


@on_the_driver
def test_a_value_that_is_specialised_on_or_computed_with_is_not_passed_through(patches):
    def as_a_stride(tokens, count):
        _mark_kernel[(1,)](tokens, count, 1, tokens, D=4, BLOCK=32)

    def halved(tokens, count):
        _mark_kernel[(1,)](tokens, 1, count // 2, tokens, D=4, BLOCK=32)

    for launcher in (as_a_stride, halved):
        call = functools.partial(_plans.planned(launcher, "count"), torch.empty(4), 5)
        assert not is_planned(warm(call))


@on_the_driver
def test_noise_is_drawn_once_in_each_call(patches):
    logits = torch.empty(1, 2, 3, 9)
    call = bound(unmask.predict_tokens_with_scoring, logits, None, 8, 0.0, 1.0)
    torch.manual_seed(0)
    assert [is_planned(call) for _ in range(3)] == [False, True, True]
    after = torch.get_rng_state()
    torch.manual_seed(0)
    for _ in range(3):
        torch.rand(logits.shape)
    assert torch.equal(after, torch.get_rng_state())


@on_the_driver
def test_what_a_plan_could_not_repeat_takes_the_ordinary_path(patches):
    x = torch.empty(4, 4, 4, 4, 4)[::2, ::2, ::2, ::2]
    for call in (
        bound(cdpruner.select, [torch.empty(5, 8), torch.empty(7, 8)], None, 2),
        bound(step_cache.relative_l1, x, x),  # Too many strides, so the launcher copies it.
    ):
        assert not check(warm(call))
    with listening("gfx942"):
        assert not check(warm(plain("vidcom2_select")))
    with listening(), mock.patch.object(triton, "__version__", "3.10.0"):
        assert not check(warm(plain("vidcom2_select")))
    with listening(), mock.patch.dict(os.environ, TOKENSIEVE_PLANS="0"):
        assert not check(warm(plain("vidcom2_select")))


@on_the_driver
def test_values_that_live_in_a_tensor_are_read_in_each_call(patches):
    size, tokens = torch.tensor([2, 4, 6]), torch.empty(12, 8)
    call = warm(bound(vidcom2.compute_retention_mask, tokens, size, 2, 0.5))
    size.copy_(torch.tensor([3, 4, 4]))
    check(call)
    assert heard(call)[0][-2].grid == (3, 1, 1)


@on_the_driver
def test_a_pending_negation_is_resolved_and_a_meta_tensor_launches_nothing(patches):
    x = torch.ones(4, 8)
    warm(bound(step_cache.relative_l1, x, x + 1))
    negated = torch._neg_view(x)
    launches, _ = heard(warm(bound(step_cache.relative_l1, negated, x + 1)))
    assert launches[0].parameters[0] != (x.data_ptr(),)
    assert not heard(warm(bound(step_cache.relative_l1, x.to("meta"), x.to("meta"))))[0]


@on_the_driver
def test_a_bad_argument_is_refused_straight_after_a_good_call(patches):
    tokens = torch.empty(3, 5, 16)
    good = [bound(vidcom2.select, tokens, 0), bound(cdpruner.select, tokens, None, 1), step_call(1)]
    bad = [
        bound(vidcom2.select, tokens, False),
        bound(vidcom2.select, tokens, float("nan")),
        bound(vidcom2.select, tokens.int(), 0),
        bound(vidcom2.select, tokens.to_sparse(), 0),
        functools.partial(vidcom2.select, tokens, 0, backend="cuda"),
        *(bound(cdpruner.select, tokens, None, keep) for keep in (True, 1.0, 6)),
        bound(cdpruner.select, tokens, None, 1, negate=0),
        *map(step_call, (-1, 2**31, True, 1.0, None)),
        step_call(1, seeds=torch.empty(1, dtype=torch.int64, device="meta")),
        step_call(1, torch.empty(1, 1, 3, dtype=torch.int64).expand(1, 2, 3)),
    ]

    def refusal(call):
        with pytest.raises((TypeError, ValueError)) as caught:
            heard(call)
        assert not driver.LAUNCHES
        return repr(caught.value)

    with _plans.suspended():
        expected = list(map(refusal, bad))
    assert all(is_planned(warm(call)) for call in good)
    for _ in range(3):
        assert list(map(refusal, bad)) == expected


@on_the_driver
def test_a_changed_config_takes_effect_on_the_next_call(patches):
    call = warm(plain("step_cache_snapshot"))
    [(kernel, key)] = tuner.sites(call)  # The tuner sees the lookups of a planned call.
    assert kernel is TUNABLES["step_cache.combine"]

    def tile():
        tiles = {heard(call)[0][0].parameters[-1] for _ in range(3)}
        assert is_planned(call)
        return tiles

    default = kernel(*key)
    with kernel.override(TILE=256):
        assert tile() == {256}
    assert tile() == {default["TILE"]}
    with kernel.pinned(key, {**default, "TILE": 512}):
        assert tile() == {512}
    assert tile() == {default["TILE"]}
    kernel.remember(key, {**default, "TILE": 128})
    assert tile() == {128}
    kernel.remember(key, default)


@on_the_driver
def test_a_plan_that_is_made_while_a_config_changes_is_dropped(patches):
    @patches.around(_plans, "_make_plan")
    def make(original, call):
        plan = original(call)
        _plans.forget()
        return plan

    warm(plain("vidcom2_select"))
    assert not _plans._cache.plans


@on_the_driver
def test_the_stream_is_read_and_the_device_entered_in_each_call(patches):
    state = {"stream": 1, "inside": None}
    gpu = _device.enter(None).enter_result

    @contextmanager
    def enter(device):
        state["inside"] = device
        yield gpu
        state["inside"] = None

    patches.replace(_device, "enter", enter)
    patches.replace(recorder._Driver, "get_current_stream", lambda *_: tuple(state.values()))
    call = warm(plain("vidcom2_select"))
    state["stream"] = 2
    assert is_planned(call)
    assert {launch.stream for launch in heard(call)[0]} == {(2, torch.device("cpu"))}


@on_the_driver
def test_threads_launch_on_their_own_streams_while_others_make_plans(patches):
    patches.replace(recorder._Driver, "get_current_stream", lambda *_: threading.get_ident())
    inputs, barrier = {}, threading.Barrier(4)

    def work():
        mine = inputs[threading.get_ident()] = torch.empty(64, 8)
        barrier.wait()
        for rows in [*range(1, 41)] * 3:
            step_cache.relative_l1(mine[:rows], mine[:rows], backend="triton")
        barrier.wait()

    def switch(frame, *_):  # At every call, another thread gets a chance.
        if "_plans" in frame.f_code.co_filename:
            os.sched_yield()

    threads = [threading.Thread(target=work) for _ in range(4)]
    threading.setprofile(switch)
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    threading.setprofile(None)
    for thread, mine in inputs.items():
        launches = [launch for launch in driver.LAUNCHES if launch.stream == thread]
        firsts = [launch.parameters[0][0] for launch in launches[::2]]
        addresses = [x if isinstance(x, int) else x.data_ptr() for x in firsts]
        assert addresses == [mine.data_ptr()] * 120
    assert len(driver.LAUNCHES) == 4 * 120 * 2


@on_the_driver
def test_a_plan_holds_no_tensor(patches):
    call = warm(plain("unmask_step"))
    assert is_planned(call)
    tensors = [*driver.tensors_in((call.args, call.keywords))]
    gc.disable()  # Nor does a cycle, which would keep a user's memory until the next collection.
    try:
        _plans.forget()
        warm(call)
        alive = [weakref.ref(x) for x in (*tensors, *driver.ALLOCATIONS)]
        heard(lambda: None)
        del call, tensors
        assert [x() for x in alive] == [None] * len(alive)
    finally:
        gc.enable()


@pytest.mark.long
@on_the_driver
def test_ten_thousand_shapes_leave_memory_bounded(patches):
    x = torch.empty(10_000)

    def sweep(lengths):
        for n in lengths:
            assert is_planned(warm(bound(step_cache._streams.snapshot, [x[:n]])))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    sweep(range(1, 6_001))
    tracemalloc.start()
    full, later = sweep(range(6_001, 8_001)), sweep(range(8_001, 10_001))
    tracemalloc.stop()
    assert len(_plans._cache.plans) == _plans.MOST_PLANS
    assert len(_plans._cache.first_calls) == _plans.MOST_FIRST_CALLS
    assert later < 1.05 * full < 2**23


@on_the_driver
def test_whatever_watches_ops_still_sees_ours(patches):
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    class Dispatches(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, *args, **kwargs):
            seen.append(func)
            return super().__torch_function__(func, *args, **kwargs)

    x = torch.empty(3, 5, 16)
    for mode, tokens in ((Functions, x), (Dispatches, x), (nullcontext, x.as_subclass(Subclass))):
        call = warm(bound(vidcom2.select, tokens, 0.5))
        seen.clear()
        with mode():
            call()
        assert seen.count(torch.ops.tokensieve.vidcom2_select.default) == 1

    call = warm(bound(vidcom2.select, x, 0.5))
    with torch.profiler.profile() as profile:
        assert is_planned(call)
    assert "tokensieve::vidcom2_select" in {event.name for event in profile.events()}


def count_recorded_launches():
    with recorder.recording("sm_90") as record:
        warm(warm(plain("step_cache_snapshot")))
    return len(record.launches)


def test_a_recording_sees_every_call(compiler):
    assert compiler(count_recorded_launches) == 4


@on_the_driver
def test_tritons_hooks_get_the_ordinary_launch(patches):
    call, runtime = warm(plain("vidcom2_select")), triton.knobs.runtime
    for chain in (runtime.launch_enter_hook, runtime.launch_exit_hook):
        chain.add(print)
        assert not is_planned(call)
        chain.remove(print)
        assert is_planned(call)
    with runtime.scope():
        runtime.launch_enter_hook = print
        assert not is_planned(call)


@on_the_driver
def test_no_plan_is_made_of_tritons_debug_kernels(patches):
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.debug = True
        call = warm(plain("vidcom2_select"))
    assert check(call)


@on_the_driver
def test_with_torch_functions_disabled_each_call_launches_once(patches):
    call = step_call(1)
    with torch.profiler.profile():  # Only the op beneath gets a plan.
        warm(call)
    with torch._C.DisableTorchFunction():
        assert [len(heard(call)[0]) for _ in range(3)] == [2] * 3


@on_the_driver
def test_dynamo_never_traces_a_plan(patches):
    """It gives up on a frame that has once raised, and still traces those that it calls."""
    patches.replace(_plans, "describe", None)
    planned = _plans.planned(torch.neg)
    torch._dynamo.eval_frame.skip_code(planned.__code__)
    assert torch.compile(planned, backend="eager")(torch.ones(1)) == -1


def test_the_reference_needs_no_usable_triton():
    program = (
        "import sys, types, torch, tokensieve\n"
        "for stand_in in (None, types.ModuleType('triton')):\n"
        "    sys.modules['triton'] = stand_in\n"
        "    for _ in range(3): tokensieve.vidcom2.select(torch.ones(2, 4, 8), 0.5)"
    )
    result = python("-c", program)
    assert result.returncode == 0, result.stderr


@on_the_driver
def test_a_compiled_function_launches_from_a_plan(patches):
    call = warm(plain("vidcom2_select"))
    compiled = torch.compile(vidcom2.select, fullgraph=True, backend="aot_eager")
    assert check(warm(functools.partial(compiled, *call.args, **call.keywords)))


def assert_raises_the_version(backend, device):
    canvas = torch.full((1, 2, 3), 8, device=device)
    logits, options = randn(1, 2, 3, 9).to(device), unmask_options(device, step_index=1)
    for call in (
        lambda: unmask.step(canvas, logits, -logits, mask_id=8, backend=backend, **options),
        lambda: unmask.apply_reveal(
            canvas, canvas * 0, logits[..., 0], 1, 8, 0, 0, backend=backend
        ),
    ):
        for _ in range(3):
            before = canvas._version
            call()
            assert canvas._version > before
    assert logits._version == 0


def test_an_op_that_writes_in_place_raises_the_version(device, backend):
    assert_raises_the_version(backend, device)


@on_the_driver
def test_so_does_its_plan_and_an_inference_tensor_needs_none(patches):
    assert_raises_the_version("triton", "cpu")
    with torch.inference_mode():
        call = warm(step_call(1))
    assert is_planned(call)
