"""Turn a user's `--shape`, or `--input` and `--set`, into workloads for the other commands."""

import argparse
import ast
import importlib
import importlib.util
import inspect
import pickle
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokensieve import _torch
from tokensieve._console import CommandError, say
from tokensieve.perf.harness import bench, static, suite
from tokensieve.perf.harness.parity import ParityError
from tokensieve.perf.harness.suite import Suite, Workload

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_ADVICE = "Save one tensor, or a plain dict of tensors, with torch.save"
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def add_arguments(parser: argparse.ArgumentParser, *, shape: bool, tensors: bool) -> None:
    sources = " or ".join(["--shape"] * shape + ["--input"] * tensors)
    parser.set_defaults(shape=None, input=None, set=None, sources=sources)
    if shape:
        parser.add_argument(
            "--shape",
            action="append",
            help="use this shape of one algorithm, such as 64x256x4096; may be repeated",
        )
    if tensors:
        parser.add_argument(
            "--input",
            action="append",
            type=Path,
            metavar="FILE",
            help="use your tensors: .pt, .safetensors or .npy; may be repeated",
        )
        parser.add_argument(
            "--set",
            action="append",
            metavar="NAME=VALUE",
            help="another argument for --input, such as q=0.5; may be repeated",
        )
    default = "; a shape's default is bfloat16" if shape else ""
    parser.add_argument("--dtype", choices=DTYPES, help=f"the dtype for {sources}{default}")


def is_asked_for(arguments: argparse.Namespace, algorithms: list[str]) -> bool:
    """Return whether the user gave a case, and refuse the options that do not go together."""
    if arguments.shape and arguments.input:
        raise CommandError("--shape and --input do not go together")
    if arguments.set and not arguments.input:
        raise CommandError("--set needs --input")
    if not (arguments.shape or arguments.input):
        if arguments.dtype:
            raise CommandError(f"--dtype needs {arguments.sources}")
        return False
    if len(algorithms) != 1:
        raise CommandError(
            f"--{'shape' if arguments.shape else 'input'} needs exactly one algorithm"
        )
    return True


def workloads(
    arguments: argparse.Namespace, algorithm: str, device: torch.device
) -> list[Workload]:
    """Return workloads that the kernels accept. They have no goals, and run on any device."""
    definition, found = suite.load(algorithm), list[Workload]()
    for path in arguments.input or [None]:
        try:
            new = (
                _given(arguments, path, definition, device)
                if path
                else shaped(arguments, algorithm)
            )
            for workload in new:
                if not suite.is_external(algorithm):  # Only a registered op takes meta tensors.
                    blank = static.blank(workload.make(torch.device("meta")), "meta")
                    definition.op(*blank, backend="triton")
                if not workload.input_bytes:
                    raise ValueError("it is empty")
            found += _with_a_verdict(new, definition, device) if path else new
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            hint = "; --dtype converts it" if "got torch.float64" in str(error) else ""
            source = path or "that shape"
            raise CommandError(f"{algorithm} cannot take {source}: {error}{hint}") from error
    return [replace(workload, goals=(), on_cpu=True) for workload in found]


def shaped(arguments: argparse.Namespace, algorithm: str) -> list[Workload]:
    definition, found = suite.load(algorithm), list[Workload]()
    if definition.shaped is None:
        raise CommandError(f"--shape needs a suite with `shaped`, and {algorithm} has none")
    for text in arguments.shape:
        sizes = re.split("[x×,]", text.lower())
        if len(sizes) != len(definition.dimensions.split("x")) or not all(
            size.strip().isdecimal() and int(size) > 0 for size in sizes
        ):
            raise CommandError(f"--shape for {algorithm} is {definition.dimensions}, got {text!r}")
        dtype = DTYPES[arguments.dtype or "bfloat16"]
        found += _numbered(definition.shaped(tuple(map(int, sizes)), dtype))
    return found


def _numbered(found: Sequence[Workload]) -> list[Workload]:
    return [replace(workload, curve=place) for place, workload in enumerate(found, start=1)]


def _given(
    arguments: argparse.Namespace, path: Path, definition: Suite, device: torch.device
) -> list[Workload]:
    def placed(tensor: Tensor) -> Any:
        if tensor.ndim == 0:  # A number, in a format that holds only tensors.
            return tensor.item()
        dtype = DTYPES.get(arguments.dtype) if tensor.is_floating_point() else None
        if dtype and tensor.ndim == 1:  # A vector of weights or statistics keeps its precision.
            dtype = torch.float32 if tensor.dtype == torch.float64 else None
        return tensor.detach().to(device, dtype)

    if definition.given is None:
        raise CommandError("--input needs a suite with `given`, and this one has none")
    settings: dict[str, Any] = {}
    for name, value in map(_setting, arguments.set or ()):
        if settings.setdefault(name, value) != value:
            raise CommandError(f"--set gives {name} two values, {settings[name]!r} and {value!r}")
    named = _named(_torch.map_tensors(placed, _read(path)), definition.given, settings)
    # A file's name may hold bytes that are not text.
    label = ", ".join([str(path), *(arguments.set or ())]).encode(errors="replace").decode()
    return _numbered([replace(x, name=f"{label}: {x.name}") for x in definition.given(**named)])


def _with_a_verdict(
    found: list[Workload], definition: Suite, device: torch.device
) -> list[Workload]:
    """Leave out the workloads on whose values even plain PyTorch fails the parity rule.

    A failure there would say nothing about the kernels. If none is left, raise ValueError.
    """
    left, reason = [], ""
    for workload in found:
        try:
            if extremes := _extremes(workload.make(device)):
                definition.verify(*workload.make(device), backend="reference")
            left.append(workload)
        except ParityError:
            reason = f"it holds {extremes}, on which PyTorch's own result fails the check too"
            if len(found) > 1:
                say(f"Warning: {workload.name} is left out, because {reason}")
    if not left:
        raise ValueError(f"{reason}. Give a part of the input without them")
    return left


def _extremes(arguments: Any) -> str:
    """Name the kinds of value in the tensors that can make a result undefined in float32."""
    kinds: dict[str, None] = {}
    for x in _torch.tensors_in(arguments):
        if x.is_floating_point() and x.numel() and x.ndim:
            rows, highest = x.abs().amax(-1).float(), min(torch.finfo(x.dtype).max / 4, 1e15)
            holds = {
                "NaNs": rows.isnan(),
                "infinities": rows.isinf(),
                "rows of zeros": rows == 0,
                "values that may underflow": (rows > 0) & (rows < 1e-15),
                "values that may overflow": (rows > highest) & rows.isfinite(),
            }
            kinds |= {kind: None for kind, where in holds.items() if where.any()}
    return " and ".join(kinds)


def _named(
    content: Any, given: Callable[..., Sequence[Workload]], settings: dict[str, Any]
) -> dict[str, Any]:
    """Return the arguments of `given`. A lone tensor is the first, whatever the file calls it."""
    parameters = inspect.signature(given).parameters.values()
    names = [each.name for each in parameters if each.kind != each.VAR_KEYWORD]
    if isinstance(content, dict) and len(content) == 1 and not set(content) & set(names):
        (content,) = content.values()
    named = (content if isinstance(content, dict) else {names[0]: content}) | settings
    takes_any = len(names) < len(parameters)
    if names[0] not in named or not (takes_any or set(named) <= set(names)):
        wanted = ", ".join([*names, *["the op's options"] * takes_any])
        raise ValueError(
            f"it needs {names[0]} and takes {wanted}, got {', '.join(map(str, named)) or 'nothing'}"
        )
    return named


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = map(str.strip, text.partition("="))
    if not (name and equals):
        raise CommandError(f"--set takes NAME=VALUE, got {text!r}")
    try:
        return name, _WORDS[value.lower()] if value.lower() in _WORDS else ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return name, value


def _read(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix not in (".pt", ".pth", ".safetensors", ".npy"):
        raise CommandError(f"--input must end in .pt, .safetensors or .npy, got {path}")
    if suffix == ".safetensors" and importlib.util.find_spec("safetensors") is None:
        raise CommandError(f"reading {path} needs a package: pip install safetensors")
    try:
        if suffix == ".safetensors":
            return importlib.import_module("safetensors.torch").load_file(path)
        if suffix == ".npy":
            return torch.from_numpy(np.load(path, allow_pickle=False))
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Each reader has errors of its own for a damaged file.
        raise CommandError(f"cannot read {path}: {_cause(path, error)}. {_ADVICE}") from error


def _cause(path: Path, error: Exception) -> str:
    if not isinstance(error, pickle.UnpicklingError):
        return bench.one_line(error).rstrip(".")
    # The error's own text advises turning the guard off, so it is not passed on.
    with suppress(ValueError, RuntimeError, pickle.UnpicklingError):
        if names := sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path)):
            return f"it holds more than tensors, and loading {', '.join(names)} could run code"
    return "it is damaged, or holds more than tensors and plain values"
