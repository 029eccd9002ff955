"""The `tokensieve` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import re
from collections.abc import Sequence

import tokensieve
from tokensieve._console import CommandError, one_line, say
from tokensieve.cli import bench, check, compare, gpu_report, prune, quality, tune, vendor

# On a CPU, PyTorch raises a plain RuntimeError.
_LACK_OF_MEMORY = re.compile("out of memory|allocate memory|not enough memory|bad_alloc")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code.

    The code is 0 on success, 1 when a check fails, and 2 for bad input or a missing requirement.
    It is 3 if `gpu-report` has work left or a comparison is too noisy, and 130 after an interrupt.
    """
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except CommandError as error:
        say(one_line(f"tokensieve: {error}"))
        return 2
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _LACK_OF_MEMORY.search(str(error)):
            raise
        say("tokensieve: out of memory: use a smaller input or model, such as fewer frames")
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tokensieve", description=tokensieve.__doc__)
    parser.add_argument("--version", action="version", version=tokensieve.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (check, bench, compare, tune, gpu_report, prune, quality, vendor):
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
