"""The parity checks and the benchmarks, their data, and their results.

A `Suite` describes an op to `tokensieve check`, `bench`, `tune` and `gpu-report`. Ours are in
`suites`, and `harness` runs them. A suite in another package needs only the names that are exported
here. The modules of this package are internal.
"""

from tokensieve.perf.harness.parity import (
    ParityError,
    require_close,
    require_equal,
    require_smallest,
)
from tokensieve.perf.harness.streams import cases as stream_cases
from tokensieve.perf.harness.suite import Case, Goal, Suite, Workload

__all__ = [
    "Case",
    "Goal",
    "ParityError",
    "Suite",
    "Workload",
    "require_close",
    "require_equal",
    "require_smallest",
    "stream_cases",
]
