"""Every config that tuning tries first compiles for sm_90, and passes parity.

By default it is a seeded sample. `make test-candidates` takes all.
"""

import os
import random

import pytest
import torch

from tokensieve.autotune import TUNABLES, tuner
from tokensieve.perf.harness import candidates, static, suite
from tokensieve.testing.interpreter import checked
from tokensieve.testing.recorder import without_launches
from tokensieve.testing.targets import TARGETS

H100 = TARGETS["sm_90"].gpu
ALL = [each for algorithm in suite.algorithms() for each in candidates.listed(algorithm)]
CHOSEN = ALL if os.environ.get("ALL_CANDIDATES") else random.Random(0).sample(ALL, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "candidate", CHOSEN, ids=lambda c: f"{c.kernel}, {c.variant}, {c.workload}"
)
def test_a_candidate(compiler, candidate):
    assert compiler(candidates.compile_for, candidate)
    if torch.cuda.is_available():
        assert candidates.verify(candidate, torch.device("cuda"))
    else:
        with checked(H100):
            assert candidates.verify(candidate, torch.device("cpu"))


@pytest.mark.parametrize("algorithm", suite.algorithms())
def test_production_and_custom_shapes_reach_every_kernel_that_has_a_choice(algorithm):
    definition = suite.load(algorithm)
    with without_launches(H100):
        calls = [static.uninitialised_call(definition, workload) for workload in definition.small()]
        custom = {site.tunable.name for call in calls for site in tuner.sites(call)}
    with_choice = {n for n, each in TUNABLES.items() if n.startswith(algorithm) and each._knobs}
    assert (
        custom
        >= with_choice
        == {c.kernel for c in ALL if c.algorithm == algorithm and c.variant != "default"}
    )
