"""Check OmniVoice's whole step in a CUDA graph, using a small model with OmniVoice's interface."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from tokensieve import unmask
from tokensieve._ops import Backend
from tokensieve.integrations.omnivoice import _loop
from tokensieve.integrations.omnivoice._graphs import Graphs
from tokensieve.perf import data
from tokensieve.perf.harness.parity import require_equal

CODEBOOKS, CLASSES, STEPS = 2, 33, 4


class _Model(nn.Module):
    """A model whose logits depend on every token that a position attends to, with no rounding."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.table = nn.Parameter(data.seeded_normal(device)(101, CLASSES) * 3, requires_grad=False)

    def forward(self, input_ids: Tensor, audio_mask: Tensor, attention_mask: Tensor) -> Any:
        seen = (attention_mask * (input_ids + audio_mask[:, None])[:, :, None]).sum(-1)
        place = torch.arange(input_ids.shape[-1], device=input_ids.device)
        rows = torch.arange(len(self.table), device=input_ids.device)
        one_hot = ((seen + 7 * place) % len(rows))[..., None] == rows
        return SimpleNamespace(logits=one_hot.float() @ self.table)  # So that cuBLAS is captured.


def graph_equals_the_plain_loop(device: torch.device, backend: Backend) -> str:
    """Require that decoding from graphs gives the same tokens as decoding without them.

    The calls need three different graphs, but only two may be kept. One graph is used a second
    time, and before the last call the model gets new weights.
    """
    model, graphs = _Model(device), Graphs(most=2)
    settings = _loop.Settings(CLASSES - 1, 2.0, 1.0, 5.0, 5.0, backend)
    for call, lengths in enumerate([[70], [5, 3], [2, 9], [1, 2, 3], [4, 4, 4]]):
        torch.cuda.empty_cache()
        if call == 4:
            model.table = nn.Parameter(model.table.flip(0), requires_grad=False)
        prompts = [_prompt(3 + row, length, device) for row, length in enumerate(lengths)]
        schedules = [unmask.build_reveal_schedule(n, CODEBOOKS, STEPS, 1.0) for n in lengths]
        results = []
        for choice in (graphs, None):
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                results.append(_loop.decode(model, prompts, lengths, schedules, settings, choice))
        for replayed, plain in zip(*results, strict=True):
            require_equal(f"call {call}'s tokens", replayed, plain)
    return "5 calls equal the plain loop"


def _prompt(text: int, frames: int, device: torch.device) -> _loop.Prompt:
    place = torch.arange(text + frames, device=device)
    ids = place.where(place < text, CLASSES - 1).expand(1, CODEBOOKS, -1)
    return {"input_ids": ids, "audio_mask": (place >= text)[None]}
