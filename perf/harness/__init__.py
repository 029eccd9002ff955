"""What runs the suites: `check`, `bench` and `tune`, with their clocks and results files."""
