"""Choose whether Triton interprets or compiles, which it decides once in each process.

Importing this module imports no Triton.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor


def set_interpreter(on: bool) -> None:
    """Choose Triton's mode for this process. It must come before Triton's first import."""
    if "triton" in sys.modules:
        from tokensieve.kernels import _device

        if on != _device.INTERPRETING:
            raise RuntimeError(f"Triton is already imported: set TRITON_INTERPRET={on:d} earlier")
    os.environ["TRITON_INTERPRET"] = f"{on:d}"


def worker(*, interpreter: bool) -> ProcessPoolExecutor:
    """Return a pool of one new process, in which Triton either interprets or compiles."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, initializer=set_interpreter, initargs=(interpreter,))
