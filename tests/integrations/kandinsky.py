"""diffusers' real Kandinsky 6 classes, tiny and with random weights."""

import diffusers
import torch

from tokensieve.perf.data import seeded_normal

STEPS = 10
TINY = {
    "in_visual_dim": 4, "out_visual_dim": 4, "in_text_dim": 8, "in_text_dim2": 8, "time_dim": 16,
    "model_dim": 24, "ff_dim": 32, "num_text_blocks": 1, "num_visual_blocks": 3,
    "axes_dims": (4, 4, 4), "visual_cond": False,
}  # fmt: skip


def tiny6():
    torch.manual_seed(0)
    return diffusers.Kandinsky6Transformer3DModel(**TINY, model_dim_a=12).eval()


def pipeline_of(model):
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    pipeline = diffusers.Kandinsky6TI2VAPipeline(model, scheduler=scheduler, **absent)
    pipeline.set_progress_bar_config(disable=True)
    pipeline.check_inputs = lambda **_: None  # It asks for an audio VAE, even for latents.
    return pipeline


def generate(model, seed=0, steps=STEPS, pipeline=None, **options):
    """Kandinsky 6's own pipeline, from embeddings to latents."""
    pipeline, normal = pipeline or pipeline_of(model), seeded_normal("cpu")
    embeddings = {
        f"{side}{kind}prompt_embeds": normal(shape).to(model.device)
        for side in ("", "negative_")
        for kind, shape in (("", (1, 5, 8)), ("pooled_", (1, 8)))
    }
    result = pipeline(
        **embeddings, height=32, width=32, num_frames=5, num_inference_steps=steps,
        generator=torch.Generator().manual_seed(seed), output_type="latent", **options,
    )  # fmt: skip
    return [x for x in (result.frames, result.audio) if x is not None]
