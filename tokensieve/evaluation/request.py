"""Answer one question with or without pruning, and time each stage on the way."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokensieve.integrations.transformers import PrunedInputs
from tokensieve.integrations.transformers._options import Settings
from tokensieve.integrations.transformers._result.assembly import Prompts
from tokensieve.perf.harness.timing import synchronize


class Request(NamedTuple):
    """What one request gave, with its times in seconds."""

    prompts: Prompts
    pruned: PrunedInputs
    ids: list[int]
    """The answer."""
    encoding: float
    choosing: float
    prefill: float
    answering: float
    """The time that `generate` took, which includes the prefill."""

    @property
    def first_token(self) -> float:
        return self.encoding + self.choosing + self.prefill


@dataclass
class _Clock:
    """A streamer that notes when each thing reaches it: first the prompt, and then each token."""

    device: torch.device
    times: list[float] = field(default_factory=list)

    def now(self) -> float:
        synchronize(self.device)
        return time.perf_counter()

    def put(self, ids: Tensor) -> None:
        self.times.append(self.now())

    def end(self) -> None:
        pass


@torch.inference_mode()
def answer(
    model: Any,
    inputs: Mapping[str, Any],
    settings: Settings,
    most_tokens: int,
    same_encoding: Request | None = None,
) -> Request:
    """Answer greedily. An earlier request may lend its encoder's output, along with its time."""
    clock, settings = _Clock(model.device), settings.for_timing(model)
    start = clock.now()
    prompts = same_encoding.prompts if same_encoding else settings.encode(model, inputs)
    encoded = clock.now()
    pruned = settings.prune(prompts)
    chosen = clock.now()
    output = model.generate(
        **pruned, max_new_tokens=most_tokens, do_sample=False, num_beams=1, streamer=clock
    )
    return Request(
        prompts,
        pruned,
        output[0, pruned.input_ids.shape[1] :].tolist(),
        encoding=same_encoding.encoding if same_encoding else encoded - start,
        choosing=chosen - encoded,
        prefill=clock.times[1] - chosen,
        answering=clock.times[-1] - chosen,
    )


def warm_up(model: Any, inputs: Mapping[str, Any], settings: Settings) -> None:
    """Answer inputs of the same sizes, whose pixels are shifted across the patches' borders.

    Other patches are then skipped, so this prepares nothing that depends on the content.
    """
    pixels = {name: x for name, x in inputs.items() if name.startswith("pixel_values")}
    shifted = {name: x.roll(x.shape[-1] // 2 + 5) for name, x in pixels.items()}
    answer(model, {**inputs, **shifted}, settings, 2)
