"""Every case of `tokensieve check`, the slow ones included, on both backends."""

import pytest

from tokensieve.perf.harness import suite

LONG = {"816 of 1,088 with rank 576"}
CASES = [
    pytest.param(
        case,
        id=f"{algorithm}: {case.name}",
        marks=[pytest.mark.gpu] * case.needs_gpu + [pytest.mark.long] * (case.name in LONG),
    )
    for algorithm in suite.algorithms()
    for case in suite.load(algorithm).cases
]


@pytest.mark.parametrize("case", CASES)
def test_parity(case, device, backend):
    if case.needs_gpu and backend == "reference":
        pytest.skip("a promise of the Triton backend")
    assert case.run(device, backend)
