"""Plans are a layer on top: every op works without them, and the commands say when they are off."""

import ast
import inspect
import os
import re
import sys
import traceback
from unittest import mock

import pytest
import torch
import triton

from tests.helpers import ROOT, python
from tests.plans.driver import is_planned, listening, warm
from tests.plans.test_launches import plain
from tokensieve import evs, vidcom2
from tokensieve.kernels import _plans
from tokensieve.kernels._plans import _torch

PRIVATE = re.compile(r"torch(\.\w+)*\._(?!_)")


def names_in(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_two_modules_hold_the_private_names_of_torch():
    folders = ("autotune", "kernels", "perf", "reference", "tokensieve")
    files = {file.resolve() for folder in folders for file in (ROOT / folder).rglob("*.py")}
    users = {file for file in files if any(map(PRIVATE.match, names_in(file)))}
    assert users == {ROOT.resolve() / x / "_torch.py" for x in ("kernels/_plans", "tokensieve")}


# The name is absent while tokensieve is imported. torch itself needs some of them afterwards.
RENAMED = """
import sys, torch, triton
for name in {names}:
    owner, _, attribute = name.rpartition(".")
    for module in [module for module in sys.modules if module.startswith("tokensieve")]:
        sys.modules.pop(module)
    value = eval(name)
    delattr(eval(owner), attribute)
    from tokensieve import _registry, evs
    from tokensieve.kernels import _plans
    setattr(eval(owner), attribute, value)
    keys, describe = [], _plans.describe
    _plans.describe = lambda *arguments: keys.append(1) or describe(*arguments)
    kept = [len(evs.select(torch.randn(2, 4, 8), 0.5).indices) for _ in range(3)]
    print(name, kept, bool(keys), _plans.why_off())
    _registry._LIBRARY._destroy()
"""
FRAMES = "torch._C._dynamo.eval_frame"
FOR_PLANS = [
    f"{FRAMES}.set_eval_frame",
    "torch._C._is_torch_function_mode_enabled",
    "torch._C._is_torch_function_all_disabled",
    "torch._C._len_torch_dispatch_stack",
    "torch._C._are_functorch_transforms_active",
    "torch._C._is_tracing",
    "torch._C.DisableTorchFunction",
    "torch.autograd.profiler._is_profiler_enabled",
]
FOR_COMPILING = [f"{FRAMES}._FrameAction", f"{FRAMES}.set_code_exec_strategy"]


@pytest.mark.long
def test_a_renamed_name_costs_at_most_the_plans():
    result = python("-c", RENAMED.format(names=FOR_PLANS + FOR_COMPILING))
    assert result.returncode == 0, result.stderr
    lines = dict(line.split(" ", 1) for line in result.stdout.splitlines())
    for name in FOR_PLANS:
        assert lines[name].startswith("[4, 4, 4] False torch "), lines[name]
        assert name.rpartition(".")[2] in lines[name]
    assert [lines[name] for name in FOR_COMPILING] == ["[4, 4, 4] True None"] * 2


OBSTACLES = {
    "TOKENSIEVE_PLANS is Off": lambda: mock.patch.dict(os.environ, TOKENSIEVE_PLANS="Off"),
    "and this is 3.10.0": lambda: mock.patch.object(triton, "__version__", "3.10.0"),
    "AMD": lambda: mock.patch.object(torch.version, "hip", "7.0"),
}


def reason_with(obstacle):
    with listening():
        assert is_planned(warm(plain("evs_select")))
        assert _plans.why_off() is None
    with listening(), OBSTACLES[obstacle](), mock.patch.object(_plans, "describe", None):
        assert not is_planned(warm(plain("evs_select")))  # Building a key would raise.
        return _plans.why_off()


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_when_plans_are_off_no_key_is_built_and_the_reason_is_known(compiler, obstacle):
    assert obstacle in compiler(reason_with, obstacle)


def test_a_planner_that_cannot_be_imported_is_a_reason(monkeypatch):
    monkeypatch.setattr(_plans, "_cache", _plans._Cache())
    monkeypatch.delattr(_plans, "_replay", raising=False)
    monkeypatch.setitem(sys.modules, f"{_plans.__name__}._replay", None)
    assert re.search(r"cannot be imported \(ModuleNotFoundError: .*_replay", _plans.why_off())


def test_a_traceback_shows_each_function_under_its_own_name():
    from tokensieve.kernels import _device

    with mock.patch.object(_device, "enter", side_effect=OSError), pytest.raises(OSError) as caught:  # noqa: PT011
        evs.select(torch.ones(2, 4, 8), 0.5, backend="triton")
    codes = [frame.f_code for frame, _ in traceback.walk_tb(caught.tb)]
    ours = [code for code in codes if re.search("/(tokensieve|kernels)/", code.co_filename)]
    ours = [code for code in ours if "site-packages" not in code.co_filename]
    assert [code.co_name for code in ours].count("select") == 2  # The op's, and the launcher's.
    assert all(f"def {code.co_name}(" in inspect.getsource(code) for code in ours)


def test_compiling_one_op_makes_no_size_of_another_dynamic():
    """The wrappers have one name, and Dynamo must still tell them apart."""
    sizes = []

    def backend(graph, inputs):
        sizes.extend(x for x in inputs if not isinstance(x, torch.Tensor))
        return graph

    torch.compiler.reset()
    for frames, op in enumerate((evs.select, vidcom2.select), start=2):
        torch.compile(op, backend=backend, fullgraph=True)(torch.ones(frames, 4, 8), 0.5)
    assert (sizes, _torch.PROBLEM) == ([], None)
