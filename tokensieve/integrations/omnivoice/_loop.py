"""OmniVoice's decoding loop, over tensors that stay in place so that a graph can replay it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokensieve import unmask
from tokensieve._ops import Backend
from tokensieve.integrations.omnivoice._graphs import Graphs

LENGTH_STEP = 64

Prompt = dict[str, Tensor]
"""`input_ids` `[1, C, S]`, which end with the masked target, and `audio_mask` `[1, S]`."""


class Settings(NamedTuple):
    """The options of `unmask.step` that hold for a whole request."""

    mask_id: int
    guidance_scale: float
    class_temperature: float
    layer_penalty_factor: float
    position_temperature: float
    backend: Backend


def decode(
    model: Any,
    prompts: Sequence[Prompt],
    lengths: Sequence[int],
    schedules: Sequence[Sequence[int]],
    settings: Settings,
    graphs: Graphs | None,
) -> list[Tensor]:
    """Return each request's `[C, length]` tokens. With `graphs`, steps are padded and replayed."""
    first, count = prompts[0]["input_ids"], len(prompts)
    size = max(prompt["input_ids"].shape[-1] for prompt in prompts)
    frames = max(lengths)
    if graphs is not None:
        count, size = bucket(count, 1), bucket(size, LENGTH_STEP)
        frames = size

    def make() -> Batch:
        shape = count, first.shape[1], size, frames
        return Batch(model, shape, first.device, settings, padded=graphs is not None)

    def run(batch: Batch, step: Callable[[], None]) -> list[Tensor]:
        for progress in batch.load(prompts, lengths, schedules):
            batch.progress.copy_(progress)
            step()
        return [row[:, :n].clone() for row, n in zip(batch.canvas, lengths, strict=False)]

    if graphs is None:
        batch = make()
        return run(batch, batch)
    with torch.no_grad(), graphs.borrow(model, (count, size, settings), make) as borrowed:
        return run(*borrowed)


def bucket(size: int, least_step: int) -> int:
    """Round `size` up to one of four steps in each doubling, so under a quarter is padding."""
    step = max(least_step, 2 ** size.bit_length() // 8)
    return -(-size // step) * step


class Batch:
    """This holds the model's input for B requests, as B conditional and B unconditional rows.

    A conditional row is a prompt followed by its target, which is the audio tokens to generate. An
    unconditional row is the target alone. Those rows serve as the canvas, so a step has only to
    copy them to the ends of the prompts. A row with no request has length 0, as all do until
    `load`.
    """

    def __init__(
        self,
        model: Any,
        shape: tuple[int, int, int, int],
        device: torch.device,
        settings: Settings,
        padded: bool,
    ) -> None:
        self._model, self._settings = model, settings
        count, codebooks, size, frames = shape
        # As in OmniVoice's own batch, only the targets' padding sees itself, unless we add more.
        self._first_to_see_itself = 0 if padded else count
        with torch.inference_mode(False):  # A later request may come from outside that mode.
            self._ids = torch.zeros(2 * count, codebooks, size, dtype=torch.int64, device=device)
            self._is_audio = self._ids.new_zeros(2 * count, size, dtype=torch.bool)
            self._sees = self._is_audio.new_ones(2 * count, 1, size, size)
            self._is_target = self._is_audio.new_zeros(count, 1, size)
            self._frames = self._ids.new_zeros(count, 1, size)
            self._lengths, self._offsets, self._seeds = self._ids.new_zeros(3, count)
            self.progress = self._ids.new_zeros(2, count)
            """Each row's step, and how many cells it reveals there."""
            self._prompts, self.canvas = self._ids[:count], self._ids[count:, :, :frames]

    def load(
        self, prompts: Sequence[Prompt], lengths: Sequence[int], schedules: Sequence[Sequence[int]]
    ) -> Tensor:
        """Load these requests, and return each step's index and reveal counts, for `progress`."""
        ids, count = self._ids, len(self.canvas)
        sizes, spare = [p["input_ids"].shape[-1] for p in prompts], [0] * (count - len(prompts))
        ends = ids.new_tensor([*sizes, *spare, *lengths, *spare])
        place = torch.arange(ids.shape[-1], device=ids.device)
        used = place < ends[:, None]

        ids.fill_(self._settings.mask_id)
        self._is_audio.copy_(used)
        for row, (prompt, size) in enumerate(zip(prompts, sizes, strict=True)):
            ids[row, :, :size] = prompt["input_ids"]
            self._is_audio[row, :size] = prompt["audio_mask"]
        torch.logical_and(used[:, None, :, None], used[:, None, None, :], out=self._sees)
        self._sees[self._first_to_see_itself :].diagonal(dim1=2, dim2=3).fill_(True)

        self._lengths.copy_(ends[count:])
        self._offsets.copy_(ends[:count] - ends[count:])
        frame = place - self._offsets[:, None]
        self._is_target[:, 0] = (frame >= 0) & used[:count]
        self._frames[:, 0] = frame.clamp(0, max(lengths) - 1)
        self._seeds[: len(prompts)] = torch.randint(2**62, (len(prompts),), device=ids.device)
        steps = enumerate(zip(*schedules, strict=True))
        return ids.new_tensor([[[index] * count, [*counts, *spare]] for index, counts in steps])

    def __call__(self) -> None:
        """Run one step. It reads nothing from the host, and never waits for the device."""
        inputs = {
            "input_ids": self._ids,
            "audio_mask": self._is_audio,
            "attention_mask": self._sees,
        }
        c_logits, u_logits = self._model(**inputs).logits.to(self._ids.device).chunk(2)
        step_index, counts = self.progress
        unmask.step(
            self.canvas, c_logits, u_logits, reveal_counts=counts, seeds=self._seeds,
            step_index=step_index, lengths=self._lengths, c_offsets=self._offsets,
            **self._settings._asdict(),
        )  # fmt: skip
        targets = self.canvas.gather(2, self._frames.expand_as(self._prompts))
        torch.where(self._is_target, targets, self._prompts, out=self._prompts)
