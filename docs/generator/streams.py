"""Measure a screen agent's turns on SmolVLM2, for `docs/streams.md`.

`python -m docs.generator.streams chat` times a conversation beside plain transformers with its
key-value cache. `python -m docs.generator.streams alone` reads 100 screenshots one at a time.
"""

import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from random import Random
from typing import Any

import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from tokensieve.evaluation.quality.drawing import FIELDS
from tokensieve.evaluation.quality.questions import Question
from tokensieve.integrations.transformers import PatchCache, enable_pruning

NAME = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
ONE_TILE, TILED = (512, 512), (1280, 720)
NAMES = ("name", "city", "job", "room number")


def screenshots(size: tuple[int, int]) -> Iterator[tuple[Image.Image, Question]]:
    """Yield a form in which one field, chosen at random, gets a new value each time."""
    random, (width, height) = Random(0), size
    values = {name: random.choice(FIELDS[name].split()) for name in NAMES}
    while True:
        name = random.choice(NAMES)
        values[name] = random.choice([x for x in FIELDS[name].split() if x != values[name]])
        picture = Image.new("RGB", size, "white")
        draw, font = ImageDraw.Draw(picture), ImageFont.load_default(24)
        draw.rectangle((0, 0, width, 40), fill="navy")
        for line, (label, value) in enumerate(values.items(), 1):
            draw.text((90, line * height // 5), f"{label.capitalize()}: {value}", "black", font)
        text = f"What is the {name} on the form? Answer briefly."
        yield picture, Question(None, text, (values[name],))  # type: ignore[arg-type]


class Side:
    """One way to answer, with its own conversation and its own record of the turns."""

    def __init__(self, generate: Any, processor: Any) -> None:
        self.generate, self.processor = generate, processor
        self.messages, self.cache = list[dict[str, Any]](), transformers.DynamicCache()
        self.seconds, self.right = list[float](), 0

    def ask(self, picture: Image.Image, question: Question) -> None:
        content = [{"type": "image", "image": picture}, {"type": "text", "text": question.text}]
        self.messages.append({"role": "user", "content": content})
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = self.processor.apply_chat_template(
            self.messages, add_generation_prompt=True, **options
        )
        for name in ("pixel_values", "pixel_attention_mask"):  # Plain transformers needs this.
            inputs[name] = inputs[name][:, -2 * inputs[name].shape[1] // (len(self.messages) + 1) :]
        times = [time.perf_counter()]

        def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter())
            return scores

        output = self.generate(
            **inputs, cache=self.cache, max_new_tokens=12, logits_processor=[note]
        )
        new = output[0, inputs["input_ids"].shape[1] :]
        reply = self.processor.decode(new, skip_special_tokens=True).strip()
        self.messages.append({"role": "assistant", "content": [{"type": "text", "text": reply}]})
        self.seconds.append(times[1] - times[0])
        self.right += bool(question.is_right(reply))


def compare(model: Any, size: tuple[int, int], turns: int, is_chat: bool) -> None:
    """The two sides take turns, so that a drift in the machine's speed affects them equally."""
    options = {"size": {"longest_edge": 512}} if size == ONE_TILE else {}
    processor, patches = transformers.AutoProcessor.from_pretrained(NAME, **options), PatchCache()
    plain = Side(partial(type(model).generate, model), processor)
    ours, held = Side(partial(model.generate, patch_cache=patches), processor), []
    for picture, question in islice(screenshots(size), turns):
        for side in (plain, ours):
            if not is_chat:
                side.messages, side.cache = [], transformers.DynamicCache()
            side.ask(picture, question)
        held.append(round(patches.nbytes / 2**20))
    print(
        f"{size[0]}×{size[1]}, {turns} turns. MiB held: {held[0]}, {held[turns // 2]}, {held[-1]}"
    )
    for name, side in (("plain", plain), ("ours", ours)):
        first, *later = side.seconds
        early, late = map(statistics.median, (later[: turns // 2], later[turns // 2 :]))
        print(
            f"{name}: {side.right} right. First turn {first:.2f} s. Later turns "
            f"{statistics.median(later):.2f} s ({early:.2f} s early, {late:.2f} s late)"
        )
    gains = [x / y for x, y in zip(plain.seconds[1:], ours.seconds[1:], strict=True)]
    print(
        f"gain {statistics.median(gains):.1f}× ({min(gains):.1f} to {max(gains):.1f})", flush=True
    )


if __name__ == "__main__":
    smolvlm = transformers.AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)
    enable_pruning(smolvlm, method=None)  # Only a call with a PatchCache skips anything.
    if sys.argv[1] == "chat":
        compare(smolvlm, ONE_TILE, 9, is_chat=True)
        compare(smolvlm, TILED, 5, is_chat=True)
    else:
        compare(smolvlm, ONE_TILE, 100, is_chat=False)
