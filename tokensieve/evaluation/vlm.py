"""Load any model that `prune_inputs` takes, and prepare its inputs for a photo or a clip."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors import SafetensorError
from transformers.video_utils import VideoMetadata

from tokensieve._console import CommandError
from tokensieve.evaluation.media.video import Clip
from tokensieve.evaluation.quality.scoring import THINK
from tokensieve.integrations.transformers._families import registry

AS_GIVEN = {"do_sample_frames": False, "input_data_format": "channels_last"}
"""The processor's keywords for frames that `pixels_of` returns."""


class VisionLanguageModel:
    """A model and its processor. The weights load only when `model` is first read."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        self.name, self.device, self.dtype = name, device, dtype
        if name.startswith((".", os.sep)) and not os.path.isdir(name):
            raise CommandError(f"cannot load {name}: no such folder")
        transformers.logging.set_verbosity_error()
        with self._loading():
            self.config = transformers.AutoConfig.from_pretrained(name)
        try:
            registry.require_version(self.config.model_type)
        except KeyError:
            raise CommandError(
                f"--model must be of a family that prune_inputs takes, and {name} is "
                f"{self.config.model_type}"
            ) from None
        except RuntimeError as error:
            raise CommandError(str(error)) from error
        with self._loading():
            self.processor = transformers.AutoProcessor.from_pretrained(name)

    @cached_property
    def model(self) -> Any:
        with self._loading():
            loader = transformers.AutoModelForImageTextToText
            return loader.from_pretrained(self.name, dtype=self.dtype).to(self.device).eval()

    @property
    def takes_video(self) -> bool:
        return hasattr(self.processor, "video_processor")

    def require_askable(self, media: Clip | Image.Image, question: str, most_tokens: int) -> None:
        """Refuse what the model cannot take. Of a clip, this reads only the size and the times."""
        is_video = isinstance(media, Clip)
        if is_video and not self.takes_video:
            raise CommandError(f"{self.name} takes no video")
        for name in ("image_token", "video_token", "boi_token"):
            if (token := getattr(self.processor, name, None)) and str(token) in question:
                raise CommandError(
                    f"the question must not contain {token}, which the model reserves"
                )
        try:
            tokens = self.count_tokens(media, question)
        except ValueError as error:
            raise CommandError(f"the model's processor refuses it: {error}") from error
        room = max(self.config.get_text_config().max_position_embeddings - most_tokens, 0)
        if tokens > room:  # Most models would answer anyway, and badly.
            remedy = "lower --frames" if is_video else "shorten the question or shrink the photo"
            raise CommandError(
                f"the prompt needs {tokens:,} tokens and the model takes {room:,}: {remedy}"
            )

    def count_tokens(self, media: Clip | Image.Image, question: str) -> int:
        """A clip goes through the processor on the meta device, so its length costs nothing."""
        if not isinstance(media, Clip):
            return int(self.process(media, question)["input_ids"].shape[1])
        clip = long_enough(media, self.processor)
        (width, height), device = clip.frames[0].size, "meta"
        if self.config.model_type == "llava_next_video":  # It reads the pixels, and has one size.
            width, height, device = 2, 2, "cpu"
        pixels = torch.zeros(len(clip.frames), height, width, 3, dtype=torch.uint8, device=device)
        inputs = self._processed(question, "video", _video_arguments(clip, pixels))
        return int(inputs["input_ids"].shape[1])

    def process(
        self, media: Clip | Image.Image | None, question: str, scale: float = 1
    ) -> dict[str, Any]:
        """Return the processor's output on the device. `scale` shrinks a photo's two sides."""
        kind, arguments = None, {}
        if isinstance(media, Clip):
            clip = long_enough(media, self.processor)
            kind, arguments = "video", _video_arguments(clip, pixels_of(clip))
        elif media is not None:
            kind, arguments = "image", self._image_arguments(media, scale)
        return dict(self._processed(question, kind, arguments).to(self.device))

    def decode(self, ids: list[int]) -> str:
        """If the chat template opens the model's reasoning, the reply gets that tag too."""
        opening = THINK if self._prompt("?", None).rstrip().endswith(THINK) else ""
        return opening + str(self.processor.decode(ids, skip_special_tokens=True)).strip()

    def _prompt(self, question: str, kind: str | None) -> str:
        content = [*([{"type": kind}] if kind else []), {"type": "text", "text": question}]
        chat = [{"role": "user", "content": content}]
        return str(self.processor.apply_chat_template(chat, add_generation_prompt=True))

    def _processed(self, question: str, kind: str | None, arguments: dict[str, Any]) -> Any:
        text = self._prompt(question, kind)
        start = self.processor.tokenizer.bos_token  # Some templates write it, and some do not.
        special = not (start and text.startswith(start))
        return self.processor(
            text=[text], add_special_tokens=special, return_tensors="pt", **arguments
        )

    def _image_arguments(self, photo: Image.Image, scale: float) -> dict[str, Any]:
        """Some processors would enlarge a smaller photo again, so they are told of fewer tiles."""
        images, fewer = self.processor.image_processor, dict[str, Any]()
        if scale < 1 and hasattr(images, "max_image_size"):  # SmolVLM2 and Idefics3.
            fewer = {"size": {"longest_edge": round(images.size["longest_edge"] * scale)}}
        elif scale < 1 and hasattr(images, "max_patches"):  # InternVL.
            fewer = {"max_patches": max(1, round(images.max_patches * scale**2))}
        elif scale < 1:
            photo = photo.reduce(round(1 / scale))
            if hasattr(images, "merge_size"):  # The Qwens and GLM-4V limit the number of pixels.
                least, most = images.size["shortest_edge"], images.size["longest_edge"]
                most = max(round(most * scale**2), least)
                fewer = {"size": {"shortest_edge": least, "longest_edge": most}}
        return {"images": [photo], **fewer}

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            raise CommandError(f"cannot load {self.name}: {str(error).splitlines()[0]}") from error


def usual_dtype(device: torch.device) -> torch.dtype:
    is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_native else torch.float32


def long_enough(clip: Clip, processor: Any) -> Clip:
    """The Qwens and GLM-4V read frames in pairs, and most refuse a single one, so repeat it."""
    lacking = getattr(processor.video_processor, "temporal_patch_size", 1) - len(clip.frames)
    frames, times = clip.frames + clip.frames[-1:] * lacking, clip.times + clip.times[-1:] * lacking
    return Clip(frames, times, clip.seconds)


def pixels_of(clip: Clip) -> Any:
    """Return the frames as one `[T, H, W, 3]` array."""
    return np.stack([np.asarray(frame) for frame in clip.frames])


def metadata_of(clip: Clip) -> VideoMetadata:
    # The processor takes times as frame numbers over a rate, so count in milliseconds.
    return VideoMetadata(
        total_num_frames=round(clip.seconds * 1000),
        fps=1000,
        duration=clip.seconds,
        frames_indices=[round(time * 1000) for time in clip.times],
    )


def _video_arguments(clip: Clip, pixels: Any) -> dict[str, Any]:
    return {"videos": [[pixels]], "video_metadata": [metadata_of(clip)], **AS_GIVEN}
