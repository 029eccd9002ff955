"""The published tables and polynomials. `presets.json` has them, each with its source."""

import functools
import json
from importlib import resources
from typing import Any, NamedTuple


class Preset(NamedTuple):
    model: str
    transformer: str
    """The class in diffusers that it is for."""
    arguments: dict[str, Any]
    """Those of the cache's constructor."""
    rule: dict[str, Any]
    """Where its authors' rule is not the constructor's."""
    signal: str | None
    """What its polynomial was fitted to."""


def find(method: str, model: str, variant: str | None) -> Preset:
    """With no `variant`, the model's first."""
    if not isinstance(model, str):
        raise TypeError(f"model must be a checkpoint's name, got {type(model).__name__}")
    published, left_out = _file()["presets"][method], _file()["left_out"][method]
    if model not in published:
        reason = f" {left_out[model]}" if model in left_out else ""
        raise ValueError(
            f"{method} has no preset for {model!r}.{reason} The known models are "
            f"{', '.join(published)}. For another, use a Calibrator or FirstBlockCache"
        )
    variants = list(published[model])
    if variant not in (None, *variants):
        raise ValueError(f"variant must be one of {variants} for {model}, got {variant!r}")
    entry = published[model][variant or variants[0]]
    return Preset(
        model, entry["transformer"], entry["arguments"], entry["rule"], entry.get("signal")
    )


@functools.cache
def _file() -> Any:
    return json.loads(resources.files(__package__).joinpath("presets.json").read_bytes())
