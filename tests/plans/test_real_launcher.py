"""A plan gives CUDA the same bytes as the ordinary launch, through Triton's own C launcher."""

import shutil

import pytest

from tests.helpers import python
from tests.plans.test_launches import OPS

# These pass tuples, floats, None, and a varying integer.
FEW = ["step_cache_l1_sums", "unmask_step"]


@pytest.mark.long
@pytest.mark.interpreter  # Where there is a GPU, the real libcuda is loaded already.
@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize(
    "names",
    [FEW, pytest.param([*OPS], marks=[pytest.mark.long, pytest.mark.slow])],
    ids=["few", "all"],
)
def test_plans_through_the_real_launcher(tmp_path, names):
    result = python("-m", "tests.plans.real_launcher", tmp_path, *names)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.splitlines() == names
