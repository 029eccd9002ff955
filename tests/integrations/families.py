"""diffusers' real transformers and pipelines, tiny and with random weights."""

import inspect
from types import SimpleNamespace
from typing import NamedTuple

import diffusers
import torch

from tokensieve.perf.data import seeded_normal
from tokensieve.step_cache import FirstBlockCache, MagCache, Schedule, TeaCache

STEPS = 8
HEADS = {"num_attention_heads": 2, "attention_head_dim": 12}
AXES = (4, 4, 4)

RATIOS = [1.0, 1.02, 1.01, 0.99, 1.2, 1.01, 0.98, 0.97]
MAG = {"threshold": 0.1, "max_skip_steps": 2, "retention_ratio": 0.25}
AUTHORS = {"last_steps": 0, "forecast": None}
"""These arguments give MagCache its authors' rule, and the next ones FirstBlockCache."""
PARA_ATTENTION = {"max_skip_steps": None, "warmup_steps": 0, "forecast": None}
TWO_IN_THREE = {"threshold": 1e9, "max_skip_steps": 2, "forecast": None}
CACHES = {
    "mag": lambda steps=STEPS: MagCache(RATIOS, num_steps=steps, **MAG, **AUTHORS),
    "tea": lambda steps=STEPS: TeaCache([1, 0], num_steps=steps, **TWO_IN_THREE),
    "first block": lambda steps=None: FirstBlockCache(warmup_steps=0, **TWO_IN_THREE),
    "forecast": lambda steps=None: Schedule([1, 4]),
}
SKIPPED = {
    "mag": [2, 3, 5, 6],
    "tea": [1, 2, 4, 5],
    "first block": [1, 2, 4, 5, 7],
    "forecast": [2, 3, 5, 6, 7],
}


class Tiny(NamedTuple):
    transformer: str
    config: dict
    pipeline: str
    prompt: dict
    """The shape of each embedding, and of each mask."""
    guidance: str
    size: dict
    blocks: tuple
    batches_guidance: bool = False
    """Whether the prompt and the negative prompt share one call."""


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
        ("transformer_blocks",), True,
    ),
    "flux2": Tiny(
        "Flux2Transformer2DModel",
        {"in_channels": 8, "num_layers": 1, "num_single_layers": 2, "joint_attention_dim": 8,
         "axes_dims_rope": (2, 2, 4, 4), "guidance_embeds": False},
        "Flux2KleinPipeline", _TEXT, "guidance_scale", {"width": 32}, _BOTH,
    ),
    "z-image": Tiny(
        "ZImageTransformer2DModel",
        {"in_channels": 4, "dim": 24, "n_layers": 3, "n_refiner_layers": 1, "n_heads": 2,
         "n_kv_heads": 2, "cap_feat_dim": 8, "axes_dims": AXES, "axes_lens": [128, 32, 32]},
        "ZImagePipeline", _TEXT, "guidance_scale", {"width": 32}, ("layers",), True,
    ),
    "sd3": Tiny(
        "SD3Transformer2DModel",
        {"in_channels": 4, "out_channels": 4, "num_layers": 3, "joint_attention_dim": 8,
         "caption_projection_dim": 24, "pooled_projection_dim": 8, "pos_embed_max_size": 8},
        "StableDiffusion3Pipeline", _TEXT | _POOLED, "guidance_scale", {"width": 32},
        ("transformer_blocks",), True,
    ),
    "vace": Tiny(
        "WanVACETransformer3DModel",
        {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 16, "ffn_dim": 16,
         "num_layers": 3, "rope_max_seq_len": 16, "vace_layers": [0, 1], "vace_in_channels": 72},
        "WanVACEPipeline", _TEXT, "guidance_scale", {"width": 32, "num_frames": 1}, ("blocks",),
    ),
    "hunyuan 1.5": Tiny(
        "HunyuanVideo15Transformer3DModel",
        {"in_channels": 9, "out_channels": 4, "num_layers": 3, "num_refiner_layers": 1,
         "text_embed_dim": 8, "text_embed_2_dim": 8, "image_embed_dim": 8, "rope_axes_dim": AXES},
        "HunyuanVideo15Pipeline",
        _TEXT | {"prompt_embeds_mask": (1, 5), "prompt_embeds_2": (1, 3, 8),
                 "prompt_embeds_mask_2": (1, 3)},
        "", {"width": 32, "num_frames": 5}, ("transformer_blocks",),
    ),
    "ltx2": Tiny(
        "LTX2VideoTransformer3DModel",
        {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 24, "num_layers": 3,
         "caption_channels": 8, "audio_in_channels": 4, "audio_out_channels": 4,
         "audio_num_attention_heads": 2, "audio_attention_head_dim": 4,
         "audio_cross_attention_dim": 8, "perturbed_attn": True},
        "LTX2Pipeline", _TEXT | _MASK, "guidance_scale",
        {"width": 64, "num_frames": 9, "stg_scale": 0, "modality_scale": 1, "audio_stg_scale": 0,
         "audio_modality_scale": 1, "audio_guidance_scale": None},
        ("transformer_blocks",), True,
    ),
    "h3": Tiny(  # It is distilled, so it has no guidance.
        "MiniMaxH3Transformer3DModel",
        {"hidden_size": 24, "num_layers": 3, "num_refiner_layers": 1, "ffn_dim": 16, "text_dim": 8,
         "freq_dim": 8, "time_embed_hidden_dim": 16, "time_embed_dim": 8, "rope_freq_dim": 2},
        "MiniMaxH3CoreDenoiseStep", _TEXT, "", {"width": 32, "num_frames": 124},
        ("transformer_blocks",), True,
    ),
}  # fmt: skip


def transformer(name, seed=0, **config):
    torch.manual_seed(seed)
    tiny = TINY[name]
    heads = {} if name == "z-image" else HEADS
    return getattr(diffusers, tiny.transformer)(**heads | tiny.config | config).eval()


def wan_vae():
    torch.manual_seed(0)
    statistics = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    return diffusers.AutoencoderKLWan(3, z_dim=4, dim_mult=[1] * 4, num_res_blocks=0, **statistics)


class _Connectors(diffusers.ModelMixin):
    """Stands for LTX-2's text connectors, and gives the same text to the video and the audio."""

    def __init__(self):
        super().__init__()
        self.projection = torch.nn.Linear(1, 1)  # The pipeline reads the device from a weight.

    def forward(self, text, mask, **_):
        return text, text, mask


def _around_the_loop(name):
    """The few numbers that a pipeline reads from its other models, even to return latents."""
    plain = {"latents_mean": torch.zeros(4), "latents_std": torch.ones(4)}
    config = SimpleNamespace(scaling_factor=1, batch_norm_eps=0, mel_bins=8, latent_channels=2)
    norm = SimpleNamespace(running_mean=torch.zeros(8), running_var=torch.ones(8))
    vae = SimpleNamespace(config=config, bn=norm, **plain)
    return {
        "flux2": {"vae": vae},
        "hunyuan 1.5": {"vision_num_semantic_tokens": 2},
        "ltx2": {"vae": vae, "audio_vae": vae, "connectors": _Connectors()},
    }.get(name, {})


def _hunyuan_parts():
    vae = diffusers.ModelMixin()
    vae.config, vae.projection = SimpleNamespace(latent_channels=4), torch.nn.Linear(1, 1)
    vae.temporal_compression_ratio, vae.spatial_compression_ratio = 4, 16
    return {"vae": vae, "guider": diffusers.ClassifierFreeGuidance(3.0)}


PARTS = {"vace": lambda: {"vae": wan_vae()}, "hunyuan 1.5": _hunyuan_parts}


def h3_pipeline(blocks="MiniMaxH3CoreDenoiseStep", **transformers):
    from diffusers.modular_pipelines.minimax_h3 import modular_blocks_minimax_h3

    pipeline = getattr(modular_blocks_minimax_h3, blocks)().init_pipeline()
    scheduler, audio_scheduler = (diffusers.MiniMaxH3Scheduler(shift) for shift in (12.0, 3.0))
    pipeline.update_components(scheduler=scheduler, audio_scheduler=audio_scheduler, **transformers)
    return pipeline


class Host:
    """A family's own pipeline, from embeddings to latents."""

    def __init__(self, name, model=None, kind=None, shift=3.0, **parts):
        self.name, self.tiny = name, TINY[name]
        self.model = transformer(name) if model is None else model
        if name == "h3":
            transformers = {"transformer_ref" if kind else "transformer": self.model}
            self.pipeline = h3_pipeline(kind or self.tiny.pipeline, **transformers)
        else:
            kind = kind or getattr(diffusers, self.tiny.pipeline)
            parameters = inspect.signature(kind).parameters
            needed = dict.fromkeys(n for n, p in parameters.items() if p.default is p.empty)
            scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
            given = {"transformer": self.model, "scheduler": scheduler, **parts}
            self.pipeline = kind(**needed | PARTS.get(name, dict)() | given)
            vars(self.pipeline).update(_around_the_loop(name))
        self.pipeline.set_progress_bar_config(disable=True)

    @property
    def blocks(self):
        return [block for name in self.tiny.blocks for block in getattr(self.model, name)]

    def request(self, guided=True, steps=STEPS, height=32, **options):
        """The pipeline's arguments for a request that runs `steps` steps."""
        normal, name = seeded_normal("cpu"), self.name
        call = {
            side + key: torch.ones(shape).long() if "mask" in key else normal(shape).to(dtype)
            for dtype in [self.model.dtype]
            for side in ["", "negative_"][: 1 + (guided and name != "h3")]
            for key, shape in self.tiny.prompt.items()
        }
        if name == "z-image":
            call = {key: list(embeddings) for key, embeddings in call.items()}
        if name == "hunyuan 1.5":
            self.pipeline.guider.enable() if guided else self.pipeline.guider.disable()
        if self.tiny.guidance:
            call[self.tiny.guidance] = 3.0 if guided else float(name != "z-image")
        if name == "h3":  # Its num_inference_steps counts the final, clean time too.
            call, steps = call | {"text_token_tags": torch.ones(5).long()}, steps + 1
        else:
            call["output_type"] = "latent"
        call |= {"height": height, "generator": torch.Generator().manual_seed(0)}
        return call | self.tiny.size | {"num_inference_steps": steps} | options

    def __call__(self, *arguments, **options):
        """The latents. Those of video and audio are flattened and joined."""
        result = self.pipeline(**self.request(*arguments, **options))
        if self.name == "h3":
            result = result.latents, result.audio_latents
        return torch.cat([x.flatten() for x in result[:]]) if len(result) > 1 else result[0]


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


def first_call(host, **options):
    """The positional and keyword arguments with which the pipeline first calls its transformer."""
    calls = []
    with host.model.register_forward_pre_hook(
        lambda _, *call: calls.append(call), with_kwargs=True
    ):
        host(guided=False, steps=1, **options)
    return calls[0]


@torch.no_grad()
def call_at(model, step, args, kwargs):
    """Not every model has `cache_context`, so this does what it does."""
    with diffusers.CacheMixin.cache_context(model, "cond", step_index=step):
        return model(*args, **kwargs)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def signals_of(cache):
    """A list that gains the signal of each of the cache's calls."""
    signals, decide = [], cache._decide
    cache._decide = lambda *arguments: (signals.append(arguments[-1]), decide(*arguments))[1]
    return signals
