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
from tokensieve.integrations.transformers._families import registry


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

    def reserved_in(self, question: str) -> str | None:
        """Return a placeholder for media that the question contains, if there is one."""
        names = ("image_token", "video_token", "boi_token")
        tokens = (str(token) for name in names if (token := getattr(self.processor, name, None)))
        return next((token for token in tokens if token in question), None)

    def process(
        self, media: Clip | Image.Image | None, question: str, scale: float = 1
    ) -> dict[str, Any]:
        """Return the processor's output on the device. `scale` shrinks a photo's two sides."""
        content, pixels = [{"type": "text", "text": question}], {}
        if isinstance(media, Clip):
            content, pixels = [{"type": "video"}, *content], _video_arguments(media)
        elif media is not None:
            content, pixels = [{"type": "image"}, *content], self._image_arguments(media, scale)
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        start = self.processor.tokenizer.bos_token  # Some templates write it, and some do not.
        special = not (start and text.startswith(start))
        inputs = self.processor(
            text=[text], add_special_tokens=special, return_tensors="pt", **pixels
        )
        return dict(inputs.to(self.device))

    def decode(self, ids: list[int]) -> str:
        return str(self.processor.decode(ids, skip_special_tokens=True)).strip()

    def _image_arguments(self, photo: Image.Image, scale: float) -> dict[str, Any]:
        """Some processors would enlarge a smaller photo again, so they are told of fewer tiles."""
        images, fewer = self.processor.image_processor, dict[str, Any]()
        if scale < 1 and hasattr(images, "max_image_size"):  # SmolVLM2 and Idefics3.
            fewer = {"size": {"longest_edge": round(images.size["longest_edge"] * scale)}}
        elif scale < 1 and hasattr(images, "max_patches"):  # InternVL.
            fewer = {"max_patches": max(1, round(images.max_patches * scale**2))}
        elif scale < 1:
            photo = photo.reduce(round(1 / scale))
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


def _video_arguments(clip: Clip) -> dict[str, Any]:
    # The processor takes times as frame numbers over a rate, so count in milliseconds.
    metadata = VideoMetadata(
        total_num_frames=round(clip.seconds * 1000),
        fps=1000,
        duration=clip.seconds,
        frames_indices=[round(time * 1000) for time in clip.times],
    )
    return {
        "videos": [[np.stack([np.asarray(frame) for frame in clip.frames])]],
        "video_metadata": [metadata],
        "do_sample_frames": False,
        "input_data_format": "channels_last",
    }
