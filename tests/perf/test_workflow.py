"""What the CI needs of its checkout."""

import shutil
import subprocess

import yaml

from tests.helpers import ROOT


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
