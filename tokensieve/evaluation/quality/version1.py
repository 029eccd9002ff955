"""Show everything in a results file of version 1, which has distances and no right answers."""

from tokensieve.evaluation.quality.summary import Json
from tokensieve.perf.harness import results_file
from tokensieve.perf.output.report import table


def render(results: Json) -> str:
    """Return a table of the questions, and one with a row for each method on each question."""
    pairs = [{"number": n, **pair} for n, pair in enumerate(results["pairs"], 1)]
    variants = [{"number": pair["number"], **x} for pair in pairs for x in pair.pop("variants")]
    where = results_file.describe(results["environment"])
    title = f"## `{results['model']}`; transformers {results['transformers']}; {where}"
    return "\n\n".join([title, _table(pairs), _table(variants)])


def _table(records: list[Json]) -> str:
    keys = list(dict.fromkeys(key for record in records for key in record))
    return table(keys, [[_cell(record.get(key, "")) for key in keys] for record in records])


def _cell(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else " ".join(str(value).split())
