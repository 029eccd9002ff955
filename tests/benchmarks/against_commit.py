"""Time CDPruner's CPU path against that of an earlier commit, on one thread and on two.

    python -m tests.benchmarks.against_commit 2b3a726

Each version runs in a process of its own, with both torch's and NumPy's threads set, and the two
take turns. The exit status is 1 if a case misses the speedup that it needs over commit 2b3a726.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate

from tokensieve import cdpruner
from tokensieve.perf import data

ROOT = Path(__file__).parents[2]
TURN_SECONDS, TURNS = 0.1, 5
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def real(name):
    return data.load("features.pt")[name].float()


def on_real_tokens(tokens, keep):
    return partial(cdpruner.select, tokens, real("question"), keep)


def on_the_photos_matrix(n, keep):
    tokens = real("astronaut")[:n]
    unit, r = torch.nn.functional.normalize(tokens), cdpruner.relevance(tokens, real("question"))
    return partial(cdpruner.greedy_map, unit @ unit.T * (1 + r.outer(r)) / 2, keep)


def on_gaussian_tokens(n, channels, keep):
    normal = data.seeded_normal("cpu")
    return partial(cdpruner.select, normal(n, channels), normal(32, channels), keep)


CASES = {
    "select, 1088→272, the photo": (2.2, lambda: on_real_tokens(real("astronaut"), 272)),
    "select, 64→16, a frame": (2, lambda: on_real_tokens(real("bunny")[0], 16)),
    "greedy_map, 576→64": (3.5, lambda: on_the_photos_matrix(576, 64)),
    "greedy_map, 1088→272": (3.5, lambda: on_the_photos_matrix(1088, 272)),
    "select, 576→64, D=4096": (1, lambda: on_gaussian_tokens(576, 4096, 64)),
    "select, 4096→1024, D=3584": (1, lambda: on_gaussian_tokens(4096, 3584, 1024)),
}


def serve():
    """For each case that is named on standard input, print one turn's median time in seconds."""
    calls = {}
    for name in map(str.strip, sys.stdin):
        if name not in calls:
            calls[name] = CASES[name][1]()
            calls[name]()
        times = []
        while sum(times) < TURN_SECONDS:
            start = time.perf_counter()
            calls[name]()
            times.append(time.perf_counter() - start)
        time.sleep(0.03)  # Idle threads spin for a while, which would slow the other version.
        print(statistics.median(times), flush=True)


def compare(old, threads):
    """Yield a row of the table for each case."""
    settings = os.environ | dict.fromkeys(THREAD_VARIABLES, str(threads)) | {"PYTHONUTF8": "1"}
    with ExitStack() as stack:
        command = [sys.executable, "-c", f"import runpy; runpy.run_path({__file__!r})['serve']()"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
        versions = [
            stack.enter_context(subprocess.Popen(command, cwd=folder, env=settings, **pipes))
            for folder in (old, ROOT)
        ]

        def turn(version, name):
            print(name, file=version.stdin, flush=True)
            return 1e3 * float(version.stdout.readline())

        for name, (needed, _) in CASES.items():
            turns = [[turn(version, name) for version in versions] for _ in range(TURNS)]
            before, now = map(statistics.median, zip(*turns, strict=True))
            yield name, threads, before, now, before / now, needed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    archive = subprocess.check_output(["git", "archive", parser.parse_args().commit], cwd=ROOT)
    with tempfile.TemporaryDirectory() as old:
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        rows = [row for threads in (1, 2) for row in compare(old, threads)]
    headers = "Case", "Threads", "Before (ms)", "Now (ms)", "Speedup", "Needed"
    print(tabulate(rows, headers, "github", floatfmt=".2f"))
    return any(speedup < needed for *_, speedup, needed in rows)


if __name__ == "__main__":
    sys.exit(main())
