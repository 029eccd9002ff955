"""`tokensieve vendor`: every algorithm's copy works without tokensieve, and beside it."""

import ast
import errno
import importlib
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton

from kernels import get_local_kernel  # noqa: TID251
from tests.helpers import ROOT, assert_same, python, randn, unmask_options
from tests.plans.driver import heard, is_planned, listening, warm
from tests.test_docs import blocks
from tests.test_package import imports
from tokensieve import evs
from tokensieve.cli import main
from tokensieve.kernels import _device
from tokensieve.perf.harness import static, suite

ALGORITHMS = suite.algorithms()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds a copy of each algorithm, as `mine.NAME`."""
    folder = tmp_path_factory.mktemp("vendored")
    for algorithm in ALGORITHMS:
        assert main(["vendor", algorithm, str(folder / "mine" / algorithm)]) == 0
    for name in ("mine/__init__.py", "pytest.ini"):
        (folder / name).touch()
    return folder


def imported(folder, name):
    with mock.patch.object(sys, "path", [str(folder), *sys.path]):
        return importlib.import_module(f"mine.{name}")


def pytest_without_tokensieve(*arguments):
    program = "import sys, pytest; sys.modules['tokensieve'] = None; sys.exit(pytest.main())"
    result = python("-c", program, "--disable-plugin-autoload", "-rp", *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.long
def test_each_copys_parity_test_runs_without_tokensieve(folder):
    output = pytest_without_tokensieve(folder, "-k", "small_input")
    for algorithm in ALGORITHMS:
        assert f"mine/{algorithm}/tests/test_parity.py::test_a_small_input" in output


@pytest.mark.long
def test_a_build_for_the_hub_passes_its_whole_parity_test_and_still_loads(tmp_path):
    main(["vendor", "evs", str(tmp_path), "--hub"])
    assert "test_a_case[real tokens" in pytest_without_tokensieve(*tmp_path.rglob("test_parity.py"))
    assert get_local_kernel(tmp_path).select


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_copy_has_the_data_of_its_cases_and_passes_them_in_pytorch(folder, algorithm):
    cases = imported(folder, f"{algorithm}.tests.perf.suites.{algorithm}").SUITE.cases
    assert [case.name for case in cases] == [case.name for case in suite.load(algorithm).cases]
    with mock.patch.object(torch.ops, "tokensieve", None):
        for case in cases:
            if not case.needs_gpu:
                case.run(torch.device("cpu"), "auto")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_copy_has_what_the_algorithm_imports_and_no_more(folder, algorithm):
    copy = folder / "mine" / algorithm
    assert (copy / "LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()
    assert (copy / "reference" / f"{algorithm}.py").exists()
    assert {x.name for x in copy.glob("kernels/[a-z]*")} - {"guard.py"} == {algorithm}
    assert not {"perf", "cli", "integrations", *ALGORITHMS} - {algorithm} & {
        x.stem for x in copy.iterdir()
    }
    for file in copy.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "tokensieve" not in ast.unparse(node)
                assert "tests" in file.relative_to(copy).parts or ".tests" not in ast.unparse(node)
    original = importlib.import_module(f"tokensieve.{algorithm}")
    assert imported(folder, algorithm).__all__ == original.__all__


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_copy_needs_only_torch_triton_and_numpy(folder, algorithm):
    copy = folder / "mine" / algorithm
    for file in copy.rglob("*.py"):
        allowed = {"torch", "triton", "numpy", *sys.stdlib_module_names}
        if "tests" not in file.relative_to(copy).parts:
            names = {name.partition(".")[0] for name in imports(file)}
            assert names <= allowed, file


def test_a_copy_registers_no_op_and_has_the_tuned_tables(folder):
    before = torch._C._dispatch_get_all_op_names()
    main(["vendor", "vidcom2", str(folder / "mine/another")])
    assert imported(folder, "another.autotune.store").shipped()
    assert torch._C._dispatch_get_all_op_names() == before


def test_a_copy_checks_its_arguments_and_works_under_torch_compile(folder):
    copy, tokens = imported(folder, "evs"), randn(3, 4, 8)
    with pytest.raises(ValueError, match="q must be a fraction"):
        copy.select(tokens, 2)
    compiled = torch.compile(lambda x: copy.select(x + 1, 0.5), backend="aot_eager")
    assert_same(compiled(tokens), evs.select(tokens + 1, 0.5))


def launches_beside_the_original(folder, algorithm):
    """For each small workload: whether each got a plan, and the grids that each launched."""
    definitions = (
        suite.load(algorithm),
        imported(folder, f"{algorithm}.tests.perf.suites.{algorithm}").SUITE,
    )
    found = [], []
    with listening() as patches:
        patches.replace(imported(folder, f"{algorithm}.kernels._device"), "enter", _device.enter)
        for definition, notes in zip(definitions, found, strict=True):
            for workload in definition.small():
                call = warm(static.uninitialised_call(definition, workload))
                notes.append((is_planned(call), [launch.grid for launch in heard(call)[0]]))
    return found


@pytest.mark.long
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_copy_has_plans_wherever_the_original_does(compiler, folder, algorithm):
    original, copy = compiler(launches_beside_the_original, folder, algorithm)
    assert copy == original
    assert any(planned for planned, _ in copy)


def check_planned_write(folder):
    copy, canvas = imported(folder, "unmask"), torch.empty(1, 2, 3, dtype=torch.int64)
    logits, options = torch.empty(1, 2, 3, 9), unmask_options("cpu", step_index=1, mask_id=8)

    def call():
        copy.step(canvas, logits, logits, backend="triton", **options)

    with listening() as patches:
        patches.replace(imported(folder, "unmask.kernels._device"), "enter", _device.enter)
        before = (warm(call), canvas._version)[1]
        assert is_planned(call)
        assert canvas._version > before
    assert copy.why_plans_are_off() is None
    assert imported(folder, "unmask.kernels._plans._triton")._lock is triton._tokensieve_plans_lock


def test_a_copys_plan_marks_a_tensor_that_it_writes(compiler, folder):
    compiler(check_planned_write, folder)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_hugging_face_kernels_loads_the_hub_layout(tmp_path, caplog, algorithm):
    assert main(["vendor", algorithm, str(tmp_path / "my-kernels"), "--hub"]) == 0
    loaded = get_local_kernel(tmp_path / "my-kernels")
    assert not caplog.records  # It warns of a digest that is missing, and raises on a wrong one.
    assert all(hasattr(loaded, name) for name in loaded.__all__)
    assert importlib.import_module(f".kernels.{algorithm}", loaded.__name__)


def test_the_hub_layout_launches_its_kernels(tmp_path, device):
    main(["vendor", "evs", str(tmp_path), "--hub"])
    loaded, tokens = get_local_kernel(tmp_path), randn(3, 4, 8).to(device)
    assert_same(loaded.select(tokens, 0.5, backend="triton"), evs.select(tokens, 0.5))


def test_the_pages_commands_and_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for line in "".join(blocks("vendoring.md", "sh")).splitlines():
        if line.startswith("tokensieve "):
            assert main(shlex.split(line)[1:]) == 0
    for code in blocks("vendoring.md", "python"):
        (tmp_path / "example.py").write_text(code, "utf-8")
        assert runpy.run_path("example.py", {"tokens": randn(8, 64, 16)})["selection"].mask.any()


@pytest.mark.parametrize(
    ("algorithm", "name", "message"),
    [
        ("evs", "used", "used is not empty"),
        ("evs", "used/.notes", "cannot import a folder called '.notes'"),
        ("evs", "file", "File exists"),
        ("evs", "file/below", "Not a directory"),
        ("evs", "my-evs", "cannot import a folder called 'my-evs'; try 'evs'"),
        ("evs", "import", "cannot import a folder called 'import'"),
        ("evs2", "new", "unknown algorithm 'evs2'; choose from"),
    ],
)
def test_a_refusal_changes_nothing(tmp_path, capsys, algorithm, name, message):
    (tmp_path / "used").mkdir()
    for file in ("used/.notes", "file"):
        (tmp_path / file).write_text("mine")
    assert main(["vendor", algorithm, str(tmp_path / name)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {x.name: x.is_dir() or x.read_text() for x in tmp_path.rglob("*")} == {
        "used": True, ".notes": "mine", "file": "mine",
    }  # fmt: skip


def test_a_full_disk_leaves_no_half_of_a_copy(tmp_path, capsys, monkeypatch):
    write, room = Path.write_bytes, iter(range(30))

    def write_bytes(path, content):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    assert main(["vendor", "evs", str(tmp_path / "evs")]) == 2
    assert "No space left on device" in capsys.readouterr().err
    assert not list((tmp_path / "evs").iterdir())
