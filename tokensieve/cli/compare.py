"""Compare two saved runs of `bench`, and fail if a time or a static figure has regressed."""

import argparse
from pathlib import Path
from typing import Any

from tokensieve._console import CommandError, show
from tokensieve.perf.harness import compare, results_file
from tokensieve.perf.output import report

Json = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD.json", help="the earlier --json file")
    parser.add_argument("new", type=Path, metavar="NEW.json", help="the later one")


def run(arguments: argparse.Namespace) -> int:
    old, new = read(arguments.old), read(arguments.new)
    if compare.figures(new).times:
        require_same_machine(arguments.old, old, new, f"{arguments.new} on")
    return judge(arguments.old, old, new)


def read(path: Path) -> Json:
    try:
        with results_file.opened(path, "tokensieve.bench") as results:
            compare.machine(results["environment"])
            list(compare.changes(results, results))  # This raises if the file is damaged.
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise CommandError(f"cannot compare with {path}: {error}") from error
    return results


def require_same_machine(path: Path, old: Json, new: Json, the_new_one: str) -> None:
    """Refuse times from another machine. Static figures are the same on all of them."""
    before, now = (compare.machine(each["environment"]) for each in (old, new))
    if before != now and compare.figures(old).times:
        raise CommandError(
            f"cannot compare with {path}: it was measured on {before}, and {the_new_one} {now}"
        )


def judge(path: Path, old: Json, new: Json) -> int:
    """Show the comparison. Return 1 for a regression, or else 3 if a time is too noisy to tell."""
    changes, parts = list(compare.changes(old, new)), [f"## Against {path}"]
    before, now = (each["environment"]["triton"] for each in (old, new))
    if before != now:
        parts.append(f"Triton has changed from {before or 'absent'} to {now or 'absent'}.")
    if changes:
        parts.append(report.changes(changes))
    if unmatched := compare.unmatched(old, new):
        parts.append(report.table(["Algorithm", "Not compared", "Measured only"], unmatched))
    show("\n\n".join(parts))
    if not changes:
        raise CommandError(f"cannot compare with {path}: it shares no workload")
    verdicts = {change.regressed for change in changes}
    return 1 if True in verdicts else 3 if None in verdicts else 0
