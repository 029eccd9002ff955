"""SmolVLM2, split at the point where its video tokens can be pruned."""

import os
import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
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
    """L tokens, of which N stand for the video."""

    ids: Tensor
    """`[L]`."""
    positions: Tensor
    """`[L]`. Pruning keeps the original ones: the model reads a patch's place from them."""
    is_video: Tensor
    """`[L]` bool."""
    video: Tensor
    """`[N, D]`."""

    def __len__(self) -> int:
        return len(self.ids)

    def keep(self, mask: Tensor) -> "Prompt":
        """The prompt without the video tokens that are false in `mask`."""
        stays = (~self.is_video).masked_scatter(self.is_video, mask)
        video = self.video[mask.flatten()]
        return Prompt(self.ids[stays], self.positions[stays], self.is_video[stays], video)

    def model_inputs(self) -> dict[str, Any]:
        return {
            "input_ids": self.ids[None],
            "position_ids": self.positions[None],
            "attention_mask": torch.ones_like(self.ids)[None],
            "mm_encoder_outputs": {"image": BaseModelOutputWithPooling(pooler_output=[self.video])},
        }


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
    def encode(self, clip: Clip, question: str) -> tuple[Prompt, Tensor]:
        """The whole prompt, and its video tokens as `[T, P, D]`."""
        self._require_room(len(clip.frames) * self.processor.image_seq_len)
        inputs = self._process(clip, question).to(self.device)
        ids = inputs["input_ids"][0]
        self._require_room(len(ids))

        frames = []
        for index in range(len(clip.frames)):
            say(f"Encoding frame {index + 1} of {len(clip.frames)}")
            pixels = (
                inputs[k][:, index : index + 1] for k in ("pixel_values", "pixel_attention_mask")
            )
            frames.append(self.model.get_image_features(*pixels).pooler_output[0])
        tokens = torch.stack(frames)
        positions = torch.arange(len(ids), device=self.device)
        is_video = ids == self.model.config.image_token_id
        return Prompt(ids, positions, is_video, tokens.flatten(0, 1)), tokens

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

    def _require_room(self, tokens: int) -> None:
        room = self.model.config.text_config.max_position_embeddings - MAX_NEW_TOKENS
        if tokens > room:
            raise CommandError(
                f"the prompt needs {tokens:,} tokens or more and the model takes {room:,}: "
                "lower --frames"
            )

    def _process(self, clip: Clip, question: str) -> Any:
        for token in (self.processor.image_token, self.processor.video_token):
            if token in question:
                raise CommandError(f"--ask must not contain {token}, which the model reserves")
        content = [{"type": "video"}, {"type": "text", "text": question}]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        # The processor takes times as frame numbers over a rate, so count in milliseconds.
        metadata = VideoMetadata(
            total_num_frames=round(clip.seconds * 1000),
            fps=1000,
            duration=clip.seconds,
            frames_indices=[round(time * 1000) for time in clip.times],
        )
        return self.processor(
            text=[text],
            videos=[np.stack([np.asarray(frame) for frame in clip.frames])],
            video_metadata=[metadata],
            do_sample_frames=False,
            input_data_format="channels_last",
            return_tensors="pt",
        )
