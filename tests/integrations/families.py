"""diffusers' real transformers and pipelines, tiny and with random weights."""

import inspect
from typing import NamedTuple

import diffusers
import torch

from tokensieve.perf.data import seeded_normal

STEPS = 8
HEADS = {"num_attention_heads": 2, "attention_head_dim": 12}
AXES = (4, 4, 4)


class Tiny(NamedTuple):
    transformer: str
    config: dict
    pipeline: str
    prompt: dict
    """The shape of each embedding, and of each mask."""
    guidance: str
    size: dict
    blocks: tuple


_TEXT, _POOLED = {"prompt_embeds": (1, 5, 8)}, {"pooled_prompt_embeds": (1, 8)}
_MASK = {"prompt_attention_mask": (1, 5)}
_BOTH = "transformer_blocks", "single_transformer_blocks"
TINY = {
    "wan": Tiny(
        "WanTransformer3DModel",
        {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 16, "ffn_dim": 16,
         "num_layers": 3, "rope_max_seq_len": 16},
        "WanPipeline", _TEXT, "guidance_scale", {"width": 32, "num_frames": 5}, ("blocks",),
    ),
    "flux": Tiny(
        "FluxTransformer2DModel",
        {"in_channels": 8, "num_layers": 2, "num_single_layers": 1, "joint_attention_dim": 8,
         "pooled_projection_dim": 8, "axes_dims_rope": AXES},
        "FluxPipeline", _TEXT | _POOLED, "true_cfg_scale", {"width": 32}, _BOTH,
    ),
    "hunyuan": Tiny(
        "HunyuanVideoTransformer3DModel",
        {"in_channels": 4, "out_channels": 4, "num_layers": 1, "num_single_layers": 2,
         "num_refiner_layers": 1, "text_embed_dim": 8, "pooled_projection_dim": 8,
         "rope_axes_dim": AXES},
        "HunyuanVideoPipeline", _TEXT | _POOLED | _MASK, "true_cfg_scale",
        {"width": 32, "num_frames": 5}, _BOTH,
    ),
    "qwen": Tiny(
        "QwenImageTransformer2DModel",
        {"in_channels": 8, "out_channels": 2, "num_layers": 3, "joint_attention_dim": 8,
         "axes_dims_rope": AXES},
        "QwenImagePipeline", _TEXT | {"prompt_embeds_mask": (1, 5)}, "true_cfg_scale",
        {"width": 32}, ("transformer_blocks",),
    ),
    "ltx": Tiny(
        "LTXVideoTransformer3DModel",
        {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 24, "num_layers": 3,
         "caption_channels": 8},
        "LTXPipeline", _TEXT | _MASK, "guidance_scale", {"width": 64, "num_frames": 9},
        ("transformer_blocks",),
    ),
}  # fmt: skip


def transformer(name, seed=0, **config):
    torch.manual_seed(seed)
    tiny = TINY[name]
    return getattr(diffusers, tiny.transformer)(**HEADS | tiny.config | config).eval()


class Host:
    """A family's own pipeline, from embeddings to latents."""

    def __init__(self, name, model=None, kind=None, shift=3.0, **parts):
        self.name, self.tiny = name, TINY[name]
        self.model = transformer(name) if model is None else model
        kind = kind or getattr(diffusers, self.tiny.pipeline)
        needed = [n for n, p in inspect.signature(kind).parameters.items() if p.default is p.empty]
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
        given = {"transformer": self.model, "scheduler": scheduler, **parts}
        self.pipeline = kind(**dict.fromkeys(needed) | given)
        self.pipeline.set_progress_bar_config(disable=True)

    @property
    def blocks(self):
        return [block for name in self.tiny.blocks for block in getattr(self.model, name)]

    def __call__(self, guided=True, steps=STEPS, height=32, **options):
        normal = seeded_normal("cpu")
        prompts = {
            side + name: torch.ones(shape).long() if "mask" in name else normal(shape).to(dtype)
            for dtype in [self.model.dtype]
            for side in ["", "negative_"][: 1 + guided]
            for name, shape in self.tiny.prompt.items()
        }
        return self.pipeline(
            **prompts | self.tiny.size | {self.tiny.guidance: 3.0 if guided else 1.0} | options,
            height=height, num_inference_steps=steps, generator=torch.Generator().manual_seed(0),
            output_type="latent", return_dict=False,
        )[0]  # fmt: skip


def watch(module, pre=False):
    """A list that gains an entry for each call: its arguments, or its result."""
    calls = []
    if pre:
        module.register_forward_pre_hook(
            lambda _, args, kwargs: calls.append((*args, *kwargs.values())), with_kwargs=True
        )
    else:
        module.register_forward_hook(lambda _, arguments, result: calls.append(result))
    return calls


def signals_of(cache):
    """A list that gains the signal of each of the cache's calls."""
    signals, skips = [], cache._skips
    cache._skips = lambda *arguments: (signals.append(arguments[-1]), skips(*arguments))[1]
    return signals
