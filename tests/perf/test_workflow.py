"""What the CI needs of its checkout, and what the tests need of a GPU machine."""

import shutil
import subprocess

import pytest
import yaml

from tests.helpers import ROOT, python


def test_the_job_that_installs_from_git_fetches_the_history():
    jobs = yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_bytes())["jobs"]
    (steps,) = (job["steps"] for job in jobs.values() if {"run": ".ci/run"} in job["steps"])
    assert steps[0]["with"] == {"fetch-depth": 0}


def test_the_install_test_refuses_a_shallow_clone(tmp_path):
    shutil.copytree(ROOT / ".ci", tmp_path / "whole/.ci")
    script = """
        git -C whole init -q && git -C whole add .
        git -C whole -c user.name=test -c user.email=test@example.com commit -qm one
        git clone -q --depth 1 "file://$PWD/whole" shallow && shallow/.ci/test-install
    """
    result = subprocess.run(["bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "run git fetch --unshallow" in result.stderr) == (2, True)


@pytest.mark.long
def test_every_test_module_collects_without_the_extras(tmp_path):
    hidden = dict.fromkeys(["av", "diffusers", "kernels", "omnivoice", "pillow_heif"])
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update({hidden})")
    result = python("-m", "pytest", "--collect-only", "-qq", "-rs", PYTHONPATH=str(tmp_path))
    assert (result.returncode, "needs av" in result.stdout) == (0, True), result.stdout[-2000:]
