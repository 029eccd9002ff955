"""OmniVoice's whole step in a CUDA graph. With no GPU, a replay calls the captured work again."""

import copy
import gc
import weakref
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import accelerate
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import assert_same, without_collection
from tests.integrations.test_omnivoice import decode
from tests.integrations.voices import tiny
from tokensieve.integrations import omnivoice
from tokensieve.integrations.omnivoice import _graphs, _loop, disable_fused_step, enable_fused_step
from tokensieve.perf.suites.unmask import whole_step

SAMPLED = {"class_temperature": 1.0, "position_temperature": 5.0}


@pytest.fixture
def captures(monkeypatch):
    """The pool that each capture was given."""
    pools = []

    def capture(work, pool):
        pools.append(pool)
        own = pool or object()
        work()
        return SimpleNamespace(replay=work, pool=lambda: own)

    capturer = SimpleNamespace(capture=capture, wait=lambda: None)
    monkeypatch.setattr(_graphs, "_Capturer", lambda device: capturer)
    for module in (_graphs, omnivoice):
        monkeypatch.setattr(module, "require_capturable", lambda model: None)
    return pools


def seeded(model, lengths, **options):
    torch.manual_seed(1)
    return decode(model, lengths, **options)


def assert_decodes_as_the_plain_loop(model, lengths, **options):
    plain = copy.deepcopy(model)
    enable_fused_step(plain)
    assert_same(seeded(model, lengths, **options), seeded(plain, lengths, **options))


@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_padding_and_earlier_requests_change_no_token(captures, options):
    model, shapes = tiny(3, 33), set()
    enable_fused_step(model, cuda_graph=True)
    for lengths in ([9, 2, 3, 1, 4, 4, 2, 7, 5], [1, 2, 3, 4, 5, 6, 7, 8, 9, 3], [3] * 9):
        assert_decodes_as_the_plain_loop(model, lengths, **options)
    assert len(captures) == 1
    model.register_forward_hook(lambda *call: shapes.add(call[2].logits.shape))
    decode(model, [3] * 9)
    assert {(rows, size % 64) for rows, _, size, _ in shapes} == {(20, 0)}


def test_the_suites_case_passes_and_sees_a_graph_that_stands_still(captures, monkeypatch):
    cpu = torch.device("cpu")
    assert whole_step.graph_equals_the_plain_loop(cpu, "auto")
    assert len(captures) == 4
    still = SimpleNamespace(replay=lambda: None)
    monkeypatch.setattr(_graphs._Capturer(cpu), "capture", lambda *_: still)
    with pytest.raises(AssertionError, match="call 0's tokens"):
        whole_step.graph_equals_the_plain_loop(cpu, "auto")


def test_graphs_are_bounded_share_a_pool_and_go_all_together(captures, monkeypatch):
    monkeypatch.setattr(omnivoice, "Graphs", lambda: _graphs.Graphs(most=2))
    model, counts = tiny(1, 5), []
    enable_fused_step(model, cuda_graph=True)
    for guidance in (1, 2, 1, 3, 1, 3):
        decode(model, [2], guidance_scale=guidance, num_step=guidance)
        counts.append(len(captures))
    assert counts == [1, 2, 2, 3, 4, 4]
    assert [pool is None for pool in captures] == [True, False, True, False]
    assert captures[1] is not captures[3]


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_del_frees_the_weights_at_once(captures, cuda_graph):
    model = tiny()
    enable_fused_step(model, cuda_graph=cuda_graph)
    decode(model, [5])
    weight = weakref.ref(next(model.parameters()))
    with without_collection():
        del model
        assert weight() is None


def test_a_capture_that_fails_takes_the_other_graphs_with_it(captures):
    graphs, model = _graphs.Graphs(), torch.nn.Identity()

    def borrow(key, work):
        with graphs.borrow(model, key, lambda: work):
            pass

    borrow("good", lambda: None)
    with pytest.raises(ZeroDivisionError):
        borrow("bad", lambda: 1 / 0)
    borrow("good", lambda: None)
    assert [pool is None for pool in captures] == [True, False, True]


CHANGES = {
    "moved": lambda model: model.double(),
    "replaced": lambda model: model.load_state_dict(tiny(1, 5).state_dict(), assign=True),
    "a module": lambda model: setattr(model.llm.layers[0], "mlp", torch.nn.Identity()),
    "a hook": lambda model: model.llm.register_forward_hook(lambda *_: None),
    "a scale": lambda model: setattr(model.llm.layers[0].self_attn, "scaling", 0.1),
    "training": lambda model: model.train(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_captured_again(captures, change):
    model = tiny(1, 5)
    enable_fused_step(model, cuda_graph=True)
    decode(model, [2])
    model.load_state_dict(tiny(1, 5).state_dict())  # In place, which a graph sees.
    decode(model, [2])
    assert captures == [None]
    CHANGES[change](model)
    decode(model, [2])
    assert captures == [None, None]


def test_a_graph_from_inference_mode_serves_a_call_outside_it(captures):
    model = tiny(1, 5)
    enable_fused_step(model, cuda_graph=True)
    assert_same(decode(model), decode.__wrapped__(model))
    assert len(captures) == 1


@pytest.mark.parametrize("fails", [False, True])
def test_a_capture_warms_up_outside_and_holds_off_the_collector(monkeypatch, fails):
    cuda, events = mock.MagicMock(), []
    cuda.graph().__enter__.side_effect = lambda: events.append("begin")
    cuda.graph().__exit__.return_value = cuda.stream().__exit__.return_value = False
    for name in ("CUDAGraph", "Stream", "current_stream", "graph", "stream"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))

    def work():
        events.append(gc.isenabled())
        if fails and "begin" in events:
            raise RuntimeError("a sync")

    refusal = pytest.raises(RuntimeError, match="cannot capture the model: a sync")
    with refusal if fails else nullcontext():
        _graphs._Capturer(torch.device("cuda")).capture(work, None)
    assert [*events, gc.isenabled()] == [True, "begin", False, True]


def test_a_step_neither_syncs_nor_uploads():
    class NoUploads(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op is not torch.ops.aten.lift_fresh.default or not args[0].numel()
            return op(*args, **kwargs or {})

    meta, settings = torch.device("meta"), _loop.Settings(32, 2.0, 1.0, 5.0, 5.0, "reference")
    batch = _loop.Batch(tiny(3, 33).to(meta), (2, 3, 64, 64), meta, settings, padded=True)
    with NoUploads():
        batch()


@given(st.integers(1, 5000), st.sampled_from([1, 64]))
def test_buckets_pad_little(size, step):
    padded = _loop.bucket(size, step)
    assert size <= padded < size + max(step, size / 4 + 1e-9)
    assert _loop.bucket(padded, step) == padded


def test_a_model_that_cannot_be_captured_is_refused():
    model = tiny(1, 3)
    with pytest.raises(ValueError, match=r"on one GPU: llm\..* is on cpu"):
        enable_fused_step(model, cuda_graph=True)
    with pytest.raises(TypeError, match="cuda_graph must be True or False, got 'yes'"):
        enable_fused_step(model, cuda_graph="yes")
    accelerate.cpu_offload(model.llm, torch.device("cpu"))
    with pytest.raises(ValueError, match=r"cannot capture an offloaded model, as llm\."):
        enable_fused_step(model, cuda_graph=True)
    model.llm.set_attn_implementation("eager")
    with pytest.raises(ValueError, match="needs attn_implementation='sdpa', got 'eager'"):
        enable_fused_step(model, cuda_graph=True)
    assert "_generate_iterative" not in vars(model)


@pytest.mark.gpu
def test_a_real_capture():
    model = tiny(3, 33).cuda()
    enable_fused_step(model, cuda_graph=True)
    for lengths in ([5, 2, 3], [4, 4, 1], [70]):
        assert_decodes_as_the_plain_loop(model, lengths, **SAMPLED)
    with pytest.raises(ValueError, match="is on cpu"):
        decode(model.cpu())
    disable_fused_step(model)
