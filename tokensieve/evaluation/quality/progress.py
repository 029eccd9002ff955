"""The results of a run so far, and what a run can take over from one that was interrupted."""

from collections.abc import Sequence
from pathlib import Path

from tokensieve.evaluation.quality.summary import Json
from tokensieve.perf.harness import results_file

FORMAT = "tokensieve.quality"
ANSWERS, TIMES = PARTS = "pairs", "times"


class Progress:
    """A run has two parts, the answers and the times, with a record for each question."""

    def __init__(self, header: Json, planned: dict[str, Sequence[Json]]) -> None:
        """`planned` describes the questions of each part, in order."""
        self._header, self._planned = header, planned
        self._records: dict[str, dict[int, Json]] = {part: {} for part in PARTS}
        self._spare: dict[str, list[Json]] = {part: [] for part in PARTS}

    def resume(self, file: Path) -> bool:
        """Take over the file's records if it was run with the same options, and say if any serve.

        Any other file may be replaced, except an unfinished run's, which raises a ValueError.
        """
        try:
            earlier = results_file.load(file, FORMAT)
        except (OSError, ValueError):
            return False
        if earlier["version"] != self._header["version"]:
            return False
        with results_file.opened(file, FORMAT):
            ours, theirs = _options(self._header), _options(earlier)
            changed = [name for name in ours if ours[name] != theirs.get(name)]
            if not changed:
                self._take(earlier)
            is_finished = earlier["finished"]
        if changed and not is_finished:
            raise ValueError(
                f"{file} holds an unfinished run that differs in its {changed[0]}. Delete it, or "
                "write to another file"
            )
        return any(self._records.values())

    def missing(self, part: str) -> list[int]:
        """Return the places in the plan of the questions that have no record yet."""
        return [x for x in range(len(self._planned[part])) if x not in self._records[part]]

    def add(self, part: str, place: int, measured: Json) -> None:
        # A resumed run may have another commit or number of threads, so each record has its own.
        where = {"environment": self._header["environment"]}
        self._records[part][place] = self._planned[part][place] | where | measured

    @property
    def results(self) -> Json:
        parts = {part: [x[place] for place in sorted(x)] for part, x in self._records.items()}
        finished = not any(map(self.missing, PARTS))
        return self._header | {"finished": finished, **parts, "spare": self._spare}

    def _take(self, earlier: Json) -> None:
        """Records of questions that are not asked now stay in the file, as spare ones."""
        for part in PARTS:
            self._spare[part] = spare = [*earlier[part], *earlier["spare"][part]]
            for place, planned in enumerate(self._planned[part]):
                if record := next((x for x in spare if planned.items() <= x.items()), None):
                    self._records[part][place] = record
                    spare.remove(record)


def _options(results: Json) -> Json:
    """Return everything that must agree for two runs' records to stand in one table."""
    environment = results["environment"]
    return {
        "model": results["model"],
        **results["run"],
        "version of transformers": results["transformers"],
        "version of tokensieve": environment["tokensieve"],
        "device": environment["gpu"] or environment["cpu"],
    }
