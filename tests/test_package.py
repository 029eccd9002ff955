"""The layers, and what importing costs."""

import ast
import inspect
import re
import tomllib
from importlib import import_module

import pytest

from tests.helpers import ROOT, python
from tokensieve.perf.harness import suite


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("files", "forbidden"),
    [
        ("reference/*.py", r"triton|numpy|tokensieve\.(?!reference)|tokensieve\.reference\.fast"),
        ("reference/fast/*.py", r"triton|tokensieve\.(?!reference|_torch)"),
        ("autotune/**/*.py", r"tokensieve\.(?!autotune|_files)"),
        ("kernels/**/*.py", r"tokensieve\.(?!autotune|kernels)"),
        ("tokensieve/testing/*.py", r"tokensieve\.(?!autotune|kernels|testing|_torch)"),
        ("tokensieve/integrations/**/*.py", r"tokensieve\.(cli|perf|testing)"),
        ("tokensieve/integrations/*.py", r"tokensieve\.evaluation"),
        ("tokensieve/integrations/[!l]*/**/*.py", r"tokensieve\.evaluation"),  # All but lmms_eval.
        ("perf/**/*.py", r"tokensieve\.(cli|evaluation)"),
        ("tokensieve/evaluation/**/*.py", r"tokensieve\.cli"),
    ],
)
def test_layers(files, forbidden):
    names = {name for path in ROOT.glob(files) for name in imports(path)}
    assert names
    assert not [name for name in names if re.match(forbidden, name)]


@pytest.mark.parametrize("algorithm", suite.algorithms())
def test_each_kernel_function_has_its_references_signature(algorithm):
    kernels, reference = (
        import_module(f"tokensieve.{p}.{algorithm}") for p in ("kernels", "reference")
    )
    functions = inspect.getmembers(kernels, lambda f: inspect.getmodule(f) is kernels)
    functions += [(name, getattr(kernels, name)) for name in getattr(kernels, "__all__", ())]
    assert functions
    for name, function in (pair for pair in functions if not pair[0].startswith("_")):
        twin = getattr(reference, name)
        assert inspect.signature(function).parameters == inspect.signature(twin).parameters


def test_every_folder_is_packaged():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = ("autotune", "kernels", "perf", "reference", "tokensieve")
    found = {
        x.parent.relative_to(ROOT).parts for name in folders for x in (ROOT / name).rglob("*.py")
    }
    names = {".".join(parts).removeprefix("tokensieve.") for parts in found}
    assert names <= {name.removeprefix("tokensieve.") for name in listed}


def test_the_cpu_path_imports_neither_triton_nor_an_extra():
    result = python(
        "-c",
        "import sys, torch, tokensieve, tokensieve.cli, tokensieve.integrations.vllm\n"
        "tokensieve.vidcom2.select(torch.randn(2, 4, 8), 0.5)\n"
        "tokensieve.cdpruner.select(torch.randn(4, 8), None, 2)\n"
        "extras = {'transformers', 'diffusers', 'av', 'PIL', 'torchvision', 'vllm'}\n"
        "print({'triton', *extras} & set(sys.modules))",
    )
    assert result.stdout == "set()\n", result.stderr
