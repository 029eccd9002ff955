"""One suite for each algorithm: its parity cases and rule, workloads, and eager original."""
