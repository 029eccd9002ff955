"""Send plans through Triton's own C launcher, to a stand-in for libcuda that notes each launch.

The other tests replace that launcher, though a plan depends on its signature. Triton finds libcuda
once in a process, so `test_real_launcher.py` runs this as a program. It needs gcc, and no GPU. Its
arguments are a folder for the stand-in, and then names from `OPS`.
"""

import ctypes
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.nvidia.driver import CudaDriver

from tests.plans.test_launches import plain
from tokensieve._torch import tensors_in
from tokensieve.kernels import _device, _plans
from tokensieve.testing._patching import Patches
from tokensieve.testing.targets import TARGETS

# Attribute 97 is a device's shared memory and 75 its major version. Error 201 is "no context".
LIBCUDA = r"""
#include <stdint.h>
static __thread void *context;
static uintptr_t modules;
void (*on_launch)(void *, void *, void **);
int cuCtxGetCurrent(void **c) { *c = context; return 0; }
int cuCtxSetCurrent(void *c) { context = c; return 0; }
int cuDevicePrimaryCtxRetain(void **c, int d) { *c = (void *)1; return 0; }
int cuDeviceGet(int *d, int i) { *d = i; return 0; }
int cuDeviceGetAttribute(int *v, int a, int d) {
  *v = a == 97 ? 232448 : a == 75 ? 9 : 0;
  return 0;
}
int cuModuleLoadData(void **m, void *code) { *m = (void *)++modules; return 0; }
int cuModuleGetFunction(void **f, void *m, char *name) { *f = m; return 0; }
int cuFuncGetAttribute(int *v, int a, void *f) { *v = a == 0 ? 1024 : 0; return 0; }
int cuPointerGetAttribute(uint64_t *v, int a, uint64_t p) { *v = p; return 0; }
int cuGetErrorString(int e, char **s) { *s = "an error of the stand-in"; return 0; }
int cuDriverGetVersion(int *v) { *v = 13000; return 0; }
int cuLaunchKernelEx(void *config, void *f, void **parameters, void **extra) {
  if (!context) return 201;
  on_launch(config, f, parameters);
  return 0;
}
"""
IDLE = """cuCtxGetDevice cuCtxGetLimit cuCtxSetLimit cuDeviceGetCount cuFuncSetAttribute
cuFuncSetCacheConfig cuInit cuModuleUnload cuStreamIsCapturing"""
SIDE_STREAM = 0x7F00DEADBEE0


class Launch(NamedTuple):
    function: int
    dimensions: bytes
    """The grid, the block and the size of the shared memory."""
    stream: int
    parameters: list
    """Each parameter's value, and whether it is a pointer."""


def load_libcuda(folder):
    library = folder / "libcuda.so.1"
    source = LIBCUDA + "".join(f"int {name}() {{ return 0; }}\n" for name in IDLE.split())
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(command, input=source.encode(), check=True)
    (folder / "libcuda.so").symlink_to(library)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


class Listener:
    """Makes Triton's real driver active, and notes what it passes to `cuLaunchKernelEx`."""

    def __init__(self, libcuda, patches):
        self.stream, self._launches, self._ordinary, self._layouts = 0, [], [], {}
        driver = CudaDriver()
        driver.get_current_device, driver.get_device_capability = lambda: 0, lambda _: (9, 0)
        driver.get_current_stream = lambda _: self.stream
        triton.runtime.driver.set_active(driver)
        patches.replace(_device, "enter", lambda _: nullcontext(TARGETS["sm_90"].gpu))

        pointer = ctypes.c_void_p
        self._hook = ctypes.CFUNCTYPE(None, pointer, pointer, ctypes.POINTER(pointer))(self._note)
        pointer.in_dll(libcuda, "on_launch").value = ctypes.cast(self._hook, pointer).value

        @patches.around(triton.compiler.CompiledKernel, "_init_handles")
        def load(original, kernel):
            original(kernel)
            entry = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.S)[1]
            found = re.findall(r"\.param \.[usfb](\d+)(.*)", entry)
            self._layouts[kernel.function] = [(int(n) // 8, ".ptr" in rest) for n, rest in found]

        @patches.around(triton.JITFunction, "run")
        def run(original, *args, **kwargs):
            self._ordinary.append((args, kwargs))  # While these live, no address is used again.
            return original(*args, **kwargs)

    def _note(self, config, function, addresses):
        def number(address, size):
            return int.from_bytes(ctypes.string_at(address, size), "little")

        layout = enumerate(self._layouts[function])
        parameters = [(number(addresses[i], size), is_pointer) for i, (size, is_pointer) in layout]
        dimensions, stream = ctypes.string_at(config, 28), number(config + 32, 8)
        self._launches.append(Launch(function, dimensions, stream, parameters))

    def listen(self, call):
        """Return the launches of a call, and whether they all came from a plan."""
        self._launches, self._ordinary = [], []
        call()
        return self._launches, not self._ordinary


def check(listener, call):
    listener.stream = 0
    for _ in range(3):
        call()
    listener.stream = SIDE_STREAM
    if type(call.keywords.get("step_index")) is int:
        call.keywords["step_index"] = 48
    with _plans.suspended():
        expected, _ = listener.listen(call)
    with ThreadPoolExecutor(1) as thread:  # A new thread has no CUDA context yet.
        actual, is_planned = thread.submit(listener.listen, call).result()
    assert is_planned
    assert {launch.stream for launch in actual} == {SIDE_STREAM}

    inputs, scratch = {0, *(x.data_ptr() for x in tensors_in((call.args, call.keywords)))}, {}
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours[:3] == theirs[:3]
        for (x, _), (y, is_pointer) in zip(ours.parameters, theirs.parameters, strict=True):
            if is_pointer and y not in inputs:
                assert (scratch.setdefault(y, x), x % 16) == (x, y % 16)
            else:
                assert x == y
    assert len(set(scratch.values())) == len(scratch)


if __name__ == "__main__":
    with Patches() as patches:
        listener = Listener(load_libcuda(Path(sys.argv[1])), patches)
        for name in sys.argv[2:]:
            print(name, flush=True)
            check(listener, plain(name))
