"""Kernels run on the GPU if there is one, and otherwise in the checked interpreter."""

import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.helpers import ROOT
from tokensieve.perf.harness.check import kernels_on
from tokensieve.testing import processes

# So that no test reads or writes the cache of whoever runs it.
CACHE = tempfile.TemporaryDirectory(prefix="tokensieve-tests-")
os.environ.update(TOKENSIEVE_CACHE_DIR=CACHE.name, TOKENSIEVE_IGNORE_CACHE="")

EXTRAS = {"av", "diffusers", "omnivoice", "pillow_heif"}
HAS_GPU = torch.cuda.is_available()
processes.set_interpreter(not HAS_GPU)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


class Module(pytest.Module):
    """A GPU machine may lack the extras, so a module that imports one is skipped there."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            name = getattr(error.__cause__, "name", None)
            missing = isinstance(error.__cause__, ModuleNotFoundError) and name in EXTRAS
            if missing or name == "kernels":  # Without Hugging Face's, Python finds our folder.
                pytest.skip(f"needs {name}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


# `make test ALG=...` selects by name. These files are about algorithms that they do not name.
ABOUT = {
    "test_block_refinement": ["text_diffusion"],
    "test_diffusers": ["step_cache"],
    "test_omnivoice": ["unmask"],
    "test_transformers_encoder": ["patch_attention", "patch_reuse", "pixelprune"],
    "test_transformers_merging": ["patch_attention", "patch_merge"],
    "test_transformers_streams": ["patch_attention", "patch_reuse"],
}


def pytest_itemcollected(item):
    for prefix, algorithms in ABOUT.items():
        if item.path.name.startswith(prefix):
            item.extra_keyword_matches.update(algorithms)
    item.extra_keyword_matches.add(item.name.replace("-", "_"))  # As in "patch-merge.md".
    # Compiling is slow, so `make test` does it for Hopper alone.
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "compiler" in item.fixturenames and parameters.get("target", "sm_90") != "sm_90":
        item.add_marker("long")


def pytest_runtest_setup(item):
    # Otherwise each process draws its own seed, and a test could fail by chance.
    (torch if HAS_GPU else torch.default_generator).manual_seed(0)
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and HAS_GPU:
        pytest.skip("needs the interpreter: run with CUDA_VISIBLE_DEVICES=''")


@pytest.fixture
def device():
    """Where the Triton backend runs during this test."""
    device = torch.device("cuda" if HAS_GPU else "cpu")
    with kernels_on(device):
        yield device


def pytest_generate_tests(metafunc):
    """`backend` is each implementation. Off a GPU, `auto` is a third one where it is tuned."""
    marks = [str(mark.args[0]) for mark in metafunc.definition.iter_markers("parametrize")]
    if "backend" in metafunc.fixturenames and not any("backend" in names for names in marks):
        folder = metafunc.definition.path.parent.name
        tuned = (
            folder in ("kernels", "contracts")
            or (ROOT / "reference" / "fast" / f"{folder}.py").exists()
        )
        third = ["auto"] if tuned and not HAS_GPU else []
        metafunc.parametrize("backend", ["reference", "triton", *third])


@pytest.fixture(scope="session")
def compiler():
    """Calls a module-level function in a process where Triton compiles."""
    with processes.worker(interpreter=False) as worker:
        yield lambda function, *arguments: worker.submit(function, *arguments).result()
