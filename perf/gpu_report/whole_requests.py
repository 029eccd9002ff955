"""Time the first token of whole requests, unpruned and with each option of `prune_inputs`."""

import functools
import importlib.metadata
import importlib.util
import statistics
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tokensieve.perf.gpu_report.random_models import MODELS, Model
from tokensieve.perf.harness import timing
from tokensieve.perf.harness.meter import Meter
from tokensieve.perf.harness.suite import OURS, PLAIN, UNPRUNED

Json = dict[str, Any]

OPTIONS: list[tuple[str, Json]] = [
    ("patch_reuse", {"reuse": 0.08}),
    ("vidcom2", {"method": "vidcom2", "q": 0.75}),
    ("patch_merge", {"merge": 0.875}),
    ("patch_merge", {"reuse": 0.08, "merge": 0.875, "method": "vidcom2", "q": 0.75}),
    *((name, {"method": name, "q": 0.75}) for name in ("evs", "cdpruner", "divprune")),
]
"""Each follows the algorithm under which it is reported. PixelPrune skips nothing in a video."""
WARM_UPS, VIDEOS = 2, 5


def is_possible() -> bool:
    return importlib.util.find_spec("transformers") is not None


def listed(algorithms: Sequence[str]) -> list[tuple[str, str]]:
    """Return each request's algorithm and name. Those of one model are adjacent."""
    return [(algorithm, name) for algorithm, name, *_ in _requests() if algorithm in algorithms]


@torch.inference_mode()
def measure(name: str, meter: Meter, miniature: bool) -> Json:
    """Time one request on new videos, in turns with the two ways to answer it unpruned.

    `UNPRUNED` differs from `PLAIN` in that it attends to all of an encoder's windows in one call,
    as ours does. So the ratio to it is the gain from skipping alone.
    """
    from tokensieve.integrations.transformers._options import Settings

    model_name, options = next(x[2:] for x in _requests() if x[1] == name)
    kind, model = _built(model_name, meter.device, miniature)
    ours, whole = (Settings.checked(**each).for_timing(model) for each in (options, {}))
    results = []

    def prune(inputs: Json) -> Any:
        results.append(ours.run(model, inputs))
        return results[-1]

    def first_token(prepare: Any, inputs: Json) -> None:
        model.generate(**prepare(inputs), max_new_tokens=1, do_sample=False)

    contenders = {OURS: prune, UNPRUNED: functools.partial(whole.run, model), PLAIN: dict}
    seconds: dict[str, list[float]] = {contender: [] for contender in contenders}
    warm_ups, videos = (1, 2) if miniature else (WARM_UPS, VIDEOS)
    for turn in range(warm_ups + videos):
        # Another request's videos would have prepared this one's shapes, so each has its own.
        inputs = kind.inputs(model, seed=zlib.crc32(f"{name} {turn}".encode()))
        for contender, prepare in contenders.items():
            seconds[contender].append(
                timing.eager_seconds(first_token, (prepare, inputs), meter.device)
            )
    masks = torch.stack([result.masks[0] for result in results[warm_ups:]])
    return {
        "name": name,
        "video": f"{kind.frames}×{kind.side}×{kind.side}",
        "transformers": importlib.metadata.version("transformers"),
        "patches": round(statistics.mean(result.computed for result in results[warm_ups:]), 4),
        "tokens": round(float(masks.float().mean()), 4),
        "timings": {x: {"eager": meter.summary(each[warm_ups:])} for x, each in seconds.items()},
    }


def _requests() -> Iterator[tuple[str, str, str, Json]]:
    for model in MODELS:
        for algorithm, options in OPTIONS:
            written = ", ".join(f"{key}={value}" for key, value in options.items())
            yield algorithm, f"{model}, {written}", model, options


@functools.lru_cache(1)
def _built(name: str, device: torch.device, miniature: bool) -> tuple[Model, Any]:
    kind = MODELS[name].in_miniature() if miniature else MODELS[name]
    return kind, kind.build(device)
