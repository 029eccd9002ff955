"""Workloads, parity checks and benchmarks. An algorithm's module here holds its `SUITE`."""
