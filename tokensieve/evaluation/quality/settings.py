"""The settings that are compared: the unpruned model, its rivals with no library, and ours."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

UNPRUNED, NO_PICTURE = "unpruned", "no picture"
OwnMethods = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class Setting:
    method: str
    """The name of its row in the tables."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The keywords for `prune_inputs`. Without any, the model gets the processor's output."""
    share: float = 1
    """The share of a video's frames, or of an image's width and height, that the model is shown."""

    @property
    def q(self) -> float:
        return float(self.options.get("q", 0))


def for_videos(
    qs: Sequence[float], reuse: Mapping[str, float], merge: float, own: OwnMethods
) -> list[Setting]:
    """`reuse` has the keywords of patch reuse."""
    methods: dict[str, Mapping[str, Any]] = {
        "EVS": {"method": "evs"},
        "EVS, keep_last": {"method": "evs", "keep_last": True},
        "reuse and VidCom2": {"method": "vidcom2", **reuse},
    }
    whole = Setting("reuse", reuse), Setting("merge", {"merge": merge})
    return [*_without_a_library("frames"), *whole, *_with_a_budget(qs, methods, own)]


def for_images(
    qs: Sequence[float], threshold: float, merge: float, own: OwnMethods
) -> list[Setting]:
    options = {"method": "pixelprune", "threshold": threshold}
    return [
        *_without_a_library("resolution"),
        Setting("merge", {"merge": merge}),
        Setting("merge at 1/2 of the resolution", {"merge": merge}, share=1 / 2),
        Setting("PixelPrune", options),
        Setting("PixelPrune, keep_last", options | {"keep_last": True}),
        *_with_a_budget(qs, {}, own),
    ]


def _without_a_library(what: str) -> list[Setting]:
    return [
        Setting(UNPRUNED),
        Setting(NO_PICTURE, share=0),
        Setting(f"1/2 of the {what}", share=1 / 2),
        Setting(f"1/4 of the {what}", share=1 / 4),
    ]


def _with_a_budget(
    qs: Sequence[float], more: Mapping[str, Mapping[str, Any]], own: OwnMethods
) -> list[Setting]:
    methods: dict[str, Mapping[str, Any]] = {
        "random": {"method": "random"},
        "random, keep_last": {"method": "random", "keep_last": True},
        "uniform": {"method": "uniform"},
        "VidCom2": {"method": "vidcom2"},
        "CDPruner": {"method": "cdpruner"},
        "DivPrune": {"method": "divprune"},
        **more,
        **{name: {"method": method} for name, method in own.items()},
    }
    return [Setting(name, {**options, "q": q}) for q in qs for name, options in methods.items()]
