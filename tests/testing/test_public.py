"""`tokensieve.testing` on kernels that are not ours, and the example of its page."""

import shlex

import pytest
import torch
import triton
import triton.language as tl
import yaml
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.helpers import python
from tests.test_docs import blocks
from tokensieve import cli, testing


def run_the_example(folder, command, fixed):
    (example,) = blocks("testing.md", "python")
    if fixed:
        example = example.replace("tl.load(x_ptr + at)", "tl.load(x_ptr + at, mask=at < n)")
    setting, _, name = command.split()
    (folder / name).write_text(example, "utf-8")
    options = "--disable-plugin-autoload", "-p", "no:cacheprovider", "-q"
    return python("-m", "pytest", *options, folder / name, **dict([setting.split("=")])).stdout


def test_the_example_catches_its_missing_mask(tmp_path):
    interpreted, _ = blocks("testing.md", "sh")[0].splitlines()
    output = run_the_example(tmp_path, interpreted, fixed=False)
    assert blocks("testing.md", "text")[0] in output
    assert "1 failed, 1 skipped" in output


@pytest.mark.long
@pytest.mark.parametrize("command", blocks("testing.md", "sh")[0].splitlines())
def test_the_example_passes_with_the_mask(tmp_path, command):
    assert "1 passed, 1 skipped" in run_the_example(tmp_path, command, fixed=True)


def test_the_pages_job_runs_a_valid_command():
    (job,) = yaml.safe_load(*blocks("testing.md", "yaml"))["jobs"].values()
    (command,) = (step["run"] for step in job["steps"] if "tokensieve" in step.get("run", ""))
    assert cli._parser().parse_args(shlex.split(command)[1:]).require_gpu


@triton.autotune([triton.Config({"BLOCK": n}) for n in (32, 64)], ["n"], reset_to_zero=["total"])
@triton.jit
def add_up(x, total, n, BLOCK: tl.constexpr):
    """It has no mask, so it is right only if BLOCK divides n."""
    tl.atomic_add(total, tl.sum(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))))


def total_of(n):
    total = torch.zeros(1)
    add_up[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](torch.ones(n), total, n)
    return total


@pytest.mark.interpreter
def test_every_config_of_an_autotuned_kernel_is_checked():
    with testing.checked_interpreter(allow_float_atomics=True):
        assert total_of(128) == 128
        with pytest.raises(testing.KernelFault, match="add_up: out of bounds: load outside x"):
            total_of(96)
    assert not add_up.cache


@pytest.mark.interpreter
def test_float_atomics_are_a_fault_by_default_and_fresh_tensors_hold_nan():
    with testing.checked_interpreter():
        assert torch.empty(3).isnan().all()
        with pytest.raises(testing.KernelFault, match="floating-point atomic"):
            total_of(128)
    assert not torch.get_deterministic_debug_mode()


@pytest.mark.interpreter
def test_the_innermost_of_nested_blocks_applies_and_finds_no_false_race():
    with testing.checked_interpreter():
        with testing.checked_interpreter(seed=1, allow_float_atomics=True):
            assert total_of(128) == 128
            with pytest.raises(testing.KernelFault, match="out of bounds"):
                total_of(96)
        with pytest.raises(testing.KernelFault, match="floating-point atomic"):
            total_of(128)


@triton.jit
def copy_tile(source, target):
    target.store([0, 0], source.load([0, 0]))


@triton.jit
def describe_and_copy(x, out, rows):
    source = tl.make_tensor_descriptor(x, [rows, 8], [8, 1], [16, 16])
    copy_tile(source, tl.make_tensor_descriptor(out, [rows, 8], [8, 1], [16, 16]))


def copy_by_descriptor(made_on, x, rows, programs=1):
    out = torch.empty_like(x)
    if made_on == "device":
        describe_and_copy[(programs,)](x, out, rows)
    else:
        copy_tile[(programs,)](
            *(TensorDescriptor(t, [rows, 8], [8, 1], [16, 16]) for t in (x, out))
        )
    return out


@pytest.mark.interpreter
@pytest.mark.parametrize("made_on", ["device", "host"])
def test_tensor_descriptors_run_and_are_checked(made_on):
    x = torch.randn(8, 8)
    with testing.checked_interpreter():
        assert torch.equal(copy_by_descriptor(made_on, x, rows=8), x)
        with pytest.raises(testing.KernelFault, match="out of bounds: load outside"):
            copy_by_descriptor(made_on, x, rows=9)
        with pytest.raises(testing.KernelFault, match="race: store"):
            copy_by_descriptor(made_on, x, rows=8, programs=2)


@pytest.mark.interpreter
def test_a_reinterpreted_tensor_is_in_bounds():
    total = torch.zeros(1)
    with testing.checked_interpreter(allow_float_atomics=True):
        add_up[(1,)](triton.reinterpret(torch.ones(64).view(torch.int32), tl.float32), total, 64)
    assert total == 32


def compile_descriptors():
    with testing.compile_only() as launches:
        for made_on in ("device", "host"):
            copy_by_descriptor(made_on, torch.empty(8, 8), rows=8)
    return ["cp.async.bulk.tensor" in launch.assembly for launch in launches]


def test_tensor_descriptors_compile(compiler):
    assert compiler(compile_descriptors) == [True, True]


@triton.jit
def hoard(x, N: tl.constexpr):
    values = tl.load(x + tl.arange(0, N))
    tl.store(x + tl.arange(0, N), values / tl.sum(values * values))


def compile_some():
    with testing.compile_only() as launches:
        total_of(128)
        hoard[(1,)](torch.empty(2**14), 2**14, num_warps=1)
        hoard[(1,)](torch.empty(32), 32, num_warps=1)  # Our own rule on sums would refuse this.
    with pytest.raises(RuntimeError, match="set TRITON_INTERPRET=1"), testing.checked_interpreter():
        pass
    return launches


def test_compiling_reports_each_launch_with_its_registers_and_spills(compiler):
    *tuned, large, small = compiler(compile_some)
    assert [(each.kernel, each.grid) for each in tuned] == [("add_up", (n,)) for n in (4, 2, 4)]
    assert large.spilled > small.spilled == 0
    assert large.registers > small.registers > 0
    assert ".target sm_90" in small.assembly


@pytest.mark.interpreter
def test_a_wrong_target_or_mode_is_named():
    with pytest.raises(ValueError, match=r"one of .*sm_90.*'H100'"), testing.compile_only("H100"):
        pass
    with pytest.raises(RuntimeError, match="under TRITON_INTERPRET=1"), testing.compile_only():
        pass
