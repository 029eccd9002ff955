"""Answer one question with or without pruning, and time each stage on the way."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokensieve.cli._vlm import VisionLanguageModel
from tokensieve.integrations.transformers import PrunedInputs
from tokensieve.integrations.transformers._options import Settings
from tokensieve.integrations.transformers._result.assembly import Prompts
from tokensieve.perf.harness.timing import synchronize

MAX_NEW_TOKENS = 128


class Request(NamedTuple):
    """What one request gave, with its times in seconds."""

    prompts: Prompts
    pruned: PrunedInputs
    text: str
    tokens: int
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
    vlm: VisionLanguageModel,
    inputs: Mapping[str, Any],
    settings: Settings,
    same_encoding: Request | None = None,
    most_tokens: int | None = None,
) -> Request:
    """Answer greedily. An earlier request may lend its encoder's output, along with its time."""
    model, clock = vlm.model, _Clock(vlm.device)
    settings, most_tokens = settings.for_timing(model), most_tokens or MAX_NEW_TOKENS
    start = clock.now()
    prompts = same_encoding.prompts if same_encoding else settings.encode(model, inputs)
    encoded = clock.now()
    pruned = settings.prune(prompts)
    chosen = clock.now()
    output = model.generate(
        **pruned, max_new_tokens=most_tokens, do_sample=False, num_beams=1, streamer=clock
    )
    new = output[0, pruned.input_ids.shape[1] :].tolist()
    cut = f" [cut at {MAX_NEW_TOKENS} tokens]" if len(new) == MAX_NEW_TOKENS else ""
    return Request(
        prompts,
        pruned,
        vlm.decode(new) + cut,
        len(new),
        encoding=same_encoding.encoding if same_encoding else encoded - start,
        choosing=chosen - encoded,
        prefill=clock.times[1] - chosen,
        answering=clock.times[-1] - chosen,
    )
