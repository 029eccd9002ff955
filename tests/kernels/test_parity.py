"""Every case of `tokensieve check`, the slow ones included, on each backend."""

import pytest

from tokensieve.perf.harness import suite

MARKS = {"816 of 1,088 with rank 576": [pytest.mark.long, pytest.mark.slow]}
CASES = [
    pytest.param(
        case,
        id=f"{algorithm}: {case.name}",
        marks=pytest.mark.gpu if case.needs_gpu else MARKS.get(case.name, ()),
    )
    for algorithm in suite.algorithms()
    for case in suite.load(algorithm).cases
]


@pytest.mark.parametrize("case", CASES)
def test_parity(case, device, backend):
    if case.needs_gpu and backend == "reference":
        pytest.skip("a promise of the Triton backend")
    assert case.run(device, backend)
