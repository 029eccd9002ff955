"""The guide to adding a kernel works as written: against the built wheel, and in a checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.helpers import ROOT
from tests.test_docs import blocks

pytestmark = pytest.mark.long

SUITE = "my_package.suites:SUITE"
FILES = {re.match(r"# (\S+)", code)[1]: code for code in blocks("adding-a-kernel.md", "python")}
RUN, GUARD, MOVE, BY_NAME = blocks("adding-a-kernel.md", "sh")


def copy_checkout(folder):
    for name in ("autotune", "kernels", "perf", "reference", "tokensieve"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignore)
    for name in ("LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The `bin` folder of an environment with the built wheel. It borrows our dependencies."""
    folder = tmp_path_factory.mktemp("installed")
    copy_checkout(folder / "source")
    venv.create(folder / "venv")
    python = folder / "venv/bin/python"
    pip = sys.executable, "-m", "pip", "--quiet"
    subprocess.run([*pip, "wheel", "--no-deps", "./source"], cwd=folder, check=True)
    (wheel,) = folder.glob("*.whl")
    command = [*pip, "--python", python, "install", "--no-deps", "--force-reinstall", wheel]
    subprocess.run(command, check=True)
    shutil.rmtree(folder / "source")
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return python.parent


@pytest.fixture
def shell(installed, tmp_path):
    """Runs a script beside `my_package`, as a user with no GPU would, and returns its output."""
    (tmp_path / "my_package").mkdir()
    for name, code in FILES.items():
        if name.startswith("my_package/"):
            (tmp_path / name).write_text(code, "utf-8")
    environment = {
        k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "TRITON_INTERPRET")
    }
    environment |= {
        "PATH": f"{installed}:{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "",
        "TOKENSIEVE_CACHE_DIR": str(tmp_path / "cache"),
    }

    def run(script, code=0):
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        result = subprocess.run(["bash", "-ec", script], **options)
        assert result.returncode == code, result.stdout + result.stderr
        return result.stdout

    return run


def edit(file, old, new):
    assert old in file.read_text("utf-8")
    file.write_text(file.read_text("utf-8").replace(old, new), "utf-8")


def test_a_package_of_ones_own_is_checked_and_timed(shell, installed, tmp_path):
    assert str(installed.parent) in shell("python -c 'import tokensieve; print(tokensieve)'")
    output = shell("\n".join(line for line in RUN.splitlines() if "needs a GPU" not in line))
    assert "1 passed, 0 failed" in output
    assert re.search(r"8×512 torch.bfloat16 +\| torch.topk .*×", output)
    assert (tmp_path / "sizes.png").read_bytes().startswith(b"\x89PNG")
    edit(tmp_path / "my_package/kernels.py", "columns < length", "columns <= length")
    assert "out of bounds" in shell(f"tokensieve check {SUITE}", code=1)


def test_its_static_figures_catch_a_kernel_that_spills(shell, tmp_path):
    *_, measure, compare = GUARD.splitlines()
    assert shell(GUARD).endswith(" ok, 0 regressed, 0 too noisy\n")
    edit(tmp_path / "my_package/kernels.py", "fusion=False", "fusion=False, maxnreg=24")
    output = shell(f"{measure} > /dev/null; {compare}", code=1)
    assert re.search(r"spills of _ranks_kernel +\| 0 B .* REGRESSED", output)


TUNE = f"""
from tokensieve import cli
from tokensieve.perf.harness import meter
cli.tune._meter = meter.Rehearsal
assert cli.main(["tune", "{SUITE}", "--shape", "2x40"]) == 0
for options in (["{SUITE}", "--show"], ["evs", "--clear"], ["{SUITE}", "--clear"]):
    assert cli.main(["tune", *options]) == 0
"""


def test_it_is_tuned_and_has_a_gpu_report(shell, tmp_path):
    output = shell(f"python - <<'END'{TUNE}END")
    assert re.search(r"\| lowest\.ranks .* current.*\nRemoved 0 .*\nRemoved 1 ", output)

    assert "0 failed, 0 left" in shell(f"tokensieve gpu-report {SUITE} --rehearse")
    (folder,) = (path.parent for path in tmp_path.glob("gpu-report/*/units.json"))
    (workload,) = json.loads((folder / "bench.json").read_bytes())["algorithms"][SUITE]["workloads"]
    assert {"tokensieve", "torch.topk", "torch.compile"} < set(workload["timings"])
    assert "lowest.ranks" in (folder / "table.json").read_text("utf-8")

    edit(tmp_path / "my_package/kernels.py", "min(length, 64)", "min(length, 32)")
    output = shell(f"tokensieve gpu-report {SUITE} --rehearse --stage parity")
    assert output.startswith("1 units done")  # The edit has started a new report.


def test_once_added_to_tokensieve_it_passes_our_linters_and_can_be_vendored(shell, tmp_path):
    copy_checkout(tmp_path)
    (tmp_path / "tokensieve/lowest.py").write_text(FILES["tokensieve/lowest.py"], "utf-8")
    shell(MOVE)
    new = "my_package */lowest.py kernels/lowest perf/suites/lowest"
    ruff = f"{sys.executable} -m ruff"
    shell(f"{ruff} check {new}; {ruff} format --check {new}")
    assert "1 passed, 0 failed" in shell(BY_NAME.replace("tokensieve ", "python -m tokensieve "))

    program = "import sys, torch; sys.modules['tokensieve'] = None; from myengine import lowest"
    program += "; print(lowest.select(torch.tensor([[3.0, 1, 2]]), 2).tolist())"
    assert shell(f'python -c "{program}"') == "[[1, 2]]\n"
    assert "2 passed" in shell("python -m pytest --disable-plugin-autoload -q myengine")
