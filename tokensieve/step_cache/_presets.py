"""This module looks up the published tables and polynomials, which are in `presets.json`."""

import functools
import json
import warnings
from collections.abc import Iterable
from importlib import resources
from typing import Any, NamedTuple

FEWEST_STEPS = 10
"""A distilled model takes fewer steps. Neither the presets nor the default cache suit it."""
AUTHORS: dict[str, Any] = {"MagCache": {"last_steps": 0}, "TeaCache": {"max_skip_steps": None}}
"""These arguments take off the limits that the constructors add to the authors' rules."""


class Preset(NamedTuple):
    """This holds one checkpoint's published settings, and what they were calibrated on."""

    model: str
    transformer: str
    """The name of the model's class in diffusers."""
    arguments: dict[str, Any]
    """The arguments of the cache's constructor."""
    rule: dict[str, Any]
    """The ways in which the authors' rule differs from the constructor's."""
    signal: str | None
    """The tensor that the polynomial was fitted to."""
    takes_image: bool | None
    """Whether the checkpoint takes an image beside the noise, if its config shows that."""
    latent_channels: int | None
    """The width of the latents, where checkpoints of one class differ in it."""
    shift: float | None
    """The scheduler's shift during the calibration, where there is a source for it."""

    def warn(self, misfit: str) -> None:
        warnings.warn(
            f"the preset {self.model} may skip the wrong steps, because {misfit}. Calibrate a "
            "table for your model, or use FirstBlockCache or Schedule.widening()",
            stacklevel=2,
        )

    def check_length(self, steps: int) -> None:
        if steps < FEWEST_STEPS:
            self.warn(
                f"it is for a schedule of dozens of steps, and this one has {steps} steps, as a "
                "distilled model's does"
            )


def find(method: str, model: str, variant: str | None) -> Preset:
    """Return a model's preset. Without a `variant`, it is the model's first."""
    if not isinstance(model, str):
        raise TypeError(f"model must be a checkpoint's name, got {type(model).__name__}")
    published, left_out = _file()["presets"][method], _file()["left_out"][method]
    if (name := _match(model, published)) is None:
        reason = f" {left_out[known]}" if (known := _match(model, left_out)) else ""
        raise ValueError(
            f"{method} has no preset for {model!r}.{reason} The known models are "
            f"{', '.join(published)}. For another, use a Calibrator or FirstBlockCache"
        )
    variants = list(published[name])
    if variant not in (None, *variants):
        raise ValueError(f"variant must be one of {variants} for {name}, got {variant!r}")
    entry, checkpoint = published[name][variant or variants[0]], _file()["checkpoints"][name]
    return Preset(
        name,
        entry["transformer"],
        AUTHORS[method] | entry["arguments"],
        entry["rule"],
        entry.get("signal"),
        checkpoint.get("takes_image"),
        checkpoint.get("latent_channels"),
        checkpoint.get("shift"),
    )


def known_checkpoint(model: str) -> str | None:
    """Return the presets' name for a name on the Hub or for a folder, if they know it."""
    return _match(model, _file()["checkpoints"])


def _match(model: str, names: Iterable[str]) -> str | None:
    """A name on the Hub has its owner in front, and a converted checkpoint has a suffix."""
    wanted = model.rstrip("/").rpartition("/")[2].lower().removesuffix("-diffusers")
    return next((name for name in names if name.lower() == wanted), None)


@functools.cache
def _file() -> Any:
    return json.loads(resources.files(__package__).joinpath("presets.json").read_bytes())
