"""SmolVLM2, split at the point where its visual tokens can be pruned."""

import os
import statistics
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.video_utils import VideoMetadata

from tokensieve.cli._common import CommandError, say
from tokensieve.cli._video import Clip
from tokensieve.perf.timing import synchronize

MAX_NEW_TOKENS = 128
OLDEST_TRANSFORMERS = (5, 27)


@dataclass(frozen=True)
class Prompt:
    """L tokens, of which N stand for the photo or video."""

    ids: Tensor
    """`[L]`."""
    positions: Tensor
    """`[L]`. Pruning keeps the original ones: the model reads a patch's place from them."""
    is_visual: Tensor
    """`[L]` bool."""
    visual: Tensor
    """`[N, D]`."""

    def __len__(self) -> int:
        return len(self.ids)

    def keep(self, mask: Tensor) -> "Prompt":
        """The prompt without the visual tokens that are false in `mask`."""
        stays = (~self.is_visual).masked_scatter(self.is_visual, mask)
        visual = self.visual[mask.flatten()]
        return Prompt(self.ids[stays], self.positions[stays], self.is_visual[stays], visual)

    def model_inputs(self) -> dict[str, Any]:
        encoded = BaseModelOutputWithPooling(pooler_output=[self.visual])
        return {
            "input_ids": self.ids[None],
            "position_ids": self.positions[None],
            "attention_mask": torch.ones_like(self.ids)[None],
            "mm_encoder_outputs": {"image": encoded},
        }


class Encoding(NamedTuple):
    prompt: Prompt
    tokens: Tensor
    """`[T, P, D]`: a video's frames, or a photo's tiles row by row and then its global view."""
    text: Tensor
    """`[M, D]`: the input embeddings of the prompt's tokens outside the vision regions."""
    columns: int
    """The tiles in a row. 0 for a video, and for a photo that the processor does not split."""


class SmolVLM:
    def __init__(self, name: str, device: torch.device) -> None:
        if tuple(map(int, transformers.__version__.split(".")[:2])) < OLDEST_TRANSFORMERS:
            needed = ".".join(map(str, OLDEST_TRANSFORMERS))
            raise CommandError(
                f"prune needs transformers {needed} or later, got {transformers.__version__}"
            )
        if name.startswith((".", os.sep)) and not os.path.isdir(name):
            raise CommandError(f"cannot load {name}: no such folder")
        transformers.logging.set_verbosity_error()
        on_gpu = device.type == "cuda"
        dtype = torch.bfloat16 if on_gpu and torch.cuda.is_bf16_supported() else torch.float32
        try:
            kind = transformers.AutoConfig.from_pretrained(name).model_type
            if kind != "smolvlm":
                raise CommandError(f"--model must be a SmolVLM2 model, and {name} is {kind}")
            self.processor = transformers.AutoProcessor.from_pretrained(name)
            model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
        except (OSError, ValueError, SafetensorError) as error:
            raise CommandError(f"cannot load {name}: {str(error).splitlines()[0]}") from error
        self.model, self.device = model.to(device).eval(), device

    @torch.inference_mode()
    def encode(self, media: Clip | Image.Image, question: str) -> Encoding:
        photo = isinstance(media, Image.Image)
        part, remedy = ("tile", "shorten --ask") if photo else ("frame", "lower --frames")
        if isinstance(media, Clip):
            self._require_room(len(media.frames) * self.processor.image_seq_len, remedy)
        inputs = self._process(media, question).to(self.device)
        ids = inputs["input_ids"][0]
        self._require_room(len(ids), remedy)

        parts, count = [], inputs["pixel_values"].shape[1]
        for index in range(count):
            say(f"Encoding {part} {index + 1} of {count}")
            pixels = (
                inputs[k][:, index : index + 1] for k in ("pixel_values", "pixel_attention_mask")
            )
            parts.append(self.model.get_image_features(*pixels).pooler_output[0])
        tokens = torch.stack(parts)
        positions = torch.arange(len(ids), device=self.device)
        is_visual = ids == self.model.config.image_token_id
        prompt = Prompt(ids, positions, is_visual, tokens.flatten(0, 1))

        in_vision = self._vision_regions(prompt, photo)
        text = self.model.get_input_embeddings()(ids[~in_vision])
        # The processor tells how it tiled the photo only through the markers in the prompt.
        columns = self.processor.decode(ids[in_vision]).count("<row_1_col_")
        return Encoding(prompt, tokens, text, columns)

    @torch.inference_mode()
    def prefill_seconds(self, prompt: Prompt) -> float:
        """The median of three passes of the language model, after one to warm up."""
        seconds = []
        for _ in range(4):
            start = time.perf_counter()
            self.model(**prompt.model_inputs(), logits_to_keep=1)
            synchronize(self.device)
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds[1:])

    @torch.inference_mode()
    def answer(self, prompt: Prompt) -> str:
        output = self.model.generate(
            **prompt.model_inputs(), max_new_tokens=MAX_NEW_TOKENS, do_sample=False
        )
        new = output[0, len(prompt) :]
        text = str(self.processor.decode(new, skip_special_tokens=True)).strip()
        return f"{text} [cut at {MAX_NEW_TOKENS} tokens]" if len(new) == MAX_NEW_TOKENS else text

    def _vision_regions(self, prompt: Prompt, photo: bool) -> Tensor:
        """`[L]` bool: the photo or each frame, from its opening marker to its closing one."""
        marker = self.processor.tokenizer.convert_tokens_to_ids(self.processor.fake_image_token)
        end = int(prompt.positions[prompt.is_visual][-1]) + 2  # The question may quote a marker.
        markers = (prompt.ids[:end] == marker).nonzero().flatten()
        inside = torch.zeros_like(prompt.is_visual)
        for first, last in (markers[[0, -1]] if photo else markers).view(-1, 2).tolist():
            inside[first : last + 1] = True
        return inside

    def _require_room(self, tokens: int, remedy: str) -> None:
        room = self.model.config.text_config.max_position_embeddings - MAX_NEW_TOKENS
        if tokens > room:
            raise CommandError(
                f"the prompt needs {tokens:,} tokens or more and the model takes {room:,}: {remedy}"
            )

    def _process(self, media: Clip | Image.Image, question: str) -> Any:
        for token in (self.processor.image_token, self.processor.video_token):
            if token in question:
                raise CommandError(f"--ask must not contain {token}, which the model reserves")
        kind = "video" if isinstance(media, Clip) else "image"
        content = [{"type": kind}, {"type": "text", "text": question}]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        pixels = _video_arguments(media) if isinstance(media, Clip) else {"images": [media]}
        return self.processor(text=[text], return_tensors="pt", **pixels)


def _video_arguments(clip: Clip) -> dict[str, Any]:
    # The processor takes times as frame numbers over a rate, so count in milliseconds.
    metadata = VideoMetadata(
        total_num_frames=round(clip.seconds * 1000),
        fps=1000,
        duration=clip.seconds,
        frames_indices=[round(time * 1000) for time in clip.times],
    )
    return {
        "videos": [np.stack([np.asarray(frame) for frame in clip.frames])],
        "video_metadata": [metadata],
        "do_sample_frames": False,
        "input_data_format": "channels_last",
    }
