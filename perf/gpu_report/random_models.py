"""Build real vision-language models with random weights, and make up videos for them.

It needs only transformers: no download, no processor and no decoder of media.
"""

import copy
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

Json = dict[str, Any]

_QUESTION = list(range(1000, 1020))


class Model(NamedTuple):
    config: Json
    """The arguments of `AutoConfig.for_model` that differ from the defaults."""
    frames: int
    side: int
    """A frame's height and width, in pixels."""
    prompt: Callable[[Any, Tensor], Json]
    """Given the config and a video, it returns what the model's processor would."""
    smaller: Json
    """The changes to the config that leave a model small enough for a rehearsal."""

    def in_miniature(self) -> "Model":
        parts = {name: self.config[name] | part for name, part in self.smaller.items()}
        return self._replace(config=self.config | parts, frames=8, side=self.side // 2)

    def build(self, device: torch.device) -> Any:
        transformers = importlib.import_module("transformers")
        config = transformers.AutoConfig.for_model(**copy.deepcopy(self.config))
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        torch.manual_seed(0)
        with device:
            return transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()

    def inputs(self, model: Any, seed: int) -> Json:
        """Return a prompt with one video and a question, on the model's device."""
        inputs = self.prompt(model.config, video(self.frames, self.side, seed, model.device))
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        return {name: x.to(model.device) for name, x in inputs.items()}


def video(frames: int, side: int, seed: int, device: torch.device) -> Tensor:
    """Return `[T, 3, side, side]` values in [0, 1], from a still camera with a little noise.

    One object crosses the scene. The seed decides both pictures, and the object's size and path.
    """
    generator = torch.Generator().manual_seed(seed)

    def picture(size: int) -> Tensor:
        layers = (torch.rand(1, 3, n, n, generator=generator).to(device) for n in (4, 16, 64))
        coarse, middle, fine = (interpolate(x, size, mode="bilinear")[0] for x in layers)
        return 0.6 * coarse + 0.3 * middle + 0.1 * fine

    size = int(torch.randint(side // 6, side // 3, (), generator=generator))
    start, end = torch.rand(2, 2, generator=generator) * (side - size)
    path = start.lerp(end, torch.linspace(0, 1, frames)[:, None]).long().tolist()
    clip, thing = picture(side).repeat(frames, 1, 1, 1), picture(size)
    for frame, (y, x) in zip(clip, path, strict=True):
        frame[:, y : y + size, x : x + size] = thing
    noise = torch.randn(
        clip.shape, generator=torch.Generator(device).manual_seed(seed), device=device
    )
    return (clip + noise / 255).clamp(0, 1)


def _qwen_prompt(config: Any, clip: Tensor) -> Json:
    """A row of pixels is a patch of two frames, and the four patches of a token are adjacent."""
    steps, tokens = len(clip) // 2, clip.shape[-1] // 28
    patches = ((clip - 0.45) / 0.27).view(steps, 2, 3, tokens, 2, 14, tokens, 2, 14)
    placeholders = [config.video_token_id] * (steps * tokens**2)
    ids = torch.tensor(
        [[config.vision_start_token_id, *placeholders, config.vision_end_token_id, *_QUESTION]]
    )
    return {
        "input_ids": ids,
        "mm_token_type_ids": 2 * (ids == config.video_token_id),
        "pixel_values_videos": patches.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(-1, 1176),
        "video_grid_thw": torch.tensor([[steps, 2 * tokens, 2 * tokens]]),
        "second_per_grid_ts": torch.ones(1),
    }


def _smolvlm_prompt(config: Any, clip: Tensor) -> Json:
    """Each frame follows the caption "Frame from 00:00:", and lies between two markers."""
    caption, marker, label = [198, 9967, 429, 216, 32, 32, 42, 32, 32, 42], 49_189, 49_152
    tokens = (clip.shape[-1] // config.vision_config.patch_size // config.scale_factor) ** 2
    frame = [*caption, marker, label, *[config.image_token_id] * tokens, marker]
    return {
        "input_ids": torch.tensor([frame * len(clip) + _QUESTION]),
        "pixel_values": (2 * clip - 1)[None],
    }


_NARROW = {"hidden_size": 128, "intermediate_size": 16, "num_hidden_layers": 2}
_ONE_HEAD = {**_NARROW, "num_attention_heads": 1, "num_key_value_heads": 1}

MODELS = {
    "Qwen2.5-VL-7B": Model(
        config={
            "model_type": "qwen2_5_vl",
            "text_config": {
                "hidden_size": 3584,
                "intermediate_size": 18_944,
                "num_hidden_layers": 28,
                "num_attention_heads": 28,
                "num_key_value_heads": 4,
                "vocab_size": 152_064,
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": 1e6,
                    "mrope_section": [16, 24, 24],
                },
            },
            "vision_config": {"hidden_size": 1280, "out_hidden_size": 3584, "tokens_per_second": 2},
        },
        frames=64,
        side=392,
        prompt=_qwen_prompt,
        smaller={
            "text_config": _ONE_HEAD,
            "vision_config": {
                "hidden_size": 32,
                "num_heads": 2,
                "depth": 2,
                "fullatt_block_indexes": [1],
                "out_hidden_size": 128,
            },
        },
    ),
    "SmolVLM2-256M": Model(
        config={
            "model_type": "smolvlm",
            "image_token_id": 49_190,
            "pad_token_id": 2,
            "scale_factor": 4,
            "text_config": {
                "model_type": "llama",
                "hidden_size": 576,
                "intermediate_size": 1536,
                "num_hidden_layers": 30,
                "num_attention_heads": 9,
                "num_key_value_heads": 3,
                "vocab_size": 49_280,
                "max_position_embeddings": 8192,
            },
            "vision_config": {
                "hidden_size": 768,
                "num_attention_heads": 12,
                "image_size": 512,
                "patch_size": 16,
            },
        },
        frames=32,
        side=512,
        prompt=_smolvlm_prompt,
        smaller={
            "text_config": _ONE_HEAD,
            "vision_config": {**_NARROW, "num_attention_heads": 2, "image_size": 256},
        },
    ),
}
