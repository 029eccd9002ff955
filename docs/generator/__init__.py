"""Write the tables and plots of the docs from the results in `perf/results`, for `make docs`."""
