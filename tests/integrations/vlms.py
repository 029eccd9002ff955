"""transformers' real vision-language classes and processors, tiny and with random weights."""

import functools

import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from transformers.video_utils import VideoMetadata

from tokensieve.cli.prune import DEFAULT_MODEL

MARKERS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEXT = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "bos_token_id": None, "eos_token_id": None,
    "initializer_range": 0.2,  # Large enough that a wrong position shows in the logits.
}  # fmt: skip
VISION = {"depth": 2, "num_heads": 2, "patch_size": 8, "initializer_range": 0.2}
LATER_VISION = {**VISION, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
DEEPSTACK = {**LATER_VISION, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# The vision config, more of the text's, the processor, and the video processor.
QWENS = {
    "qwen2_vl": ({**VISION, "embed_dim": 16, "hidden_size": 32}, {}, "Qwen2VL", "Qwen2VL"),
    "qwen2_5_vl": (
        {**LATER_VISION, "window_size": 32, "fullatt_block_indexes": [1]},
        {},
        "Qwen2_5_VL",
        "Qwen2VL",
    ),
    "qwen3_vl": (DEEPSTACK, {"head_dim": 16}, "Qwen3VL", "Qwen3VL"),
    "qwen3_vl_moe": (DEEPSTACK, {"head_dim": 16, **EXPERTS}, "Qwen3VL", "Qwen3VL"),
}


@functools.cache
def load(kind):
    config, processor = _smolvlm() if kind == "smolvlm" else _qwen(kind)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.generation_config.pad_token_id = processor.tokenizer.pad_token_id
    return model, processor


def byte_tokenizer():
    vocabulary = {byte: index for index, byte in enumerate(sorted(ByteLevel.alphabet()))}
    return transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[])


def _smolvlm():
    """Views of 16 tokens, and images of up to 2×2 tiles."""
    processor = transformers.AutoProcessor.from_pretrained(DEFAULT_MODEL, image_seq_len=16)
    for part in (processor.image_processor, processor.video_processor):
        part.size, part.max_image_size = type(part.size)(longest_edge=64), {"longest_edge": 32}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.SmolVLMConfig(
        text_config={**TEXT, "model_type": "llama", "vocab_size": len(processor.tokenizer)},
        vision_config={**vision, "num_hidden_layers": 1, "image_size": 32, "patch_size": 4},
        image_token_id=processor.image_token_id,
        pad_token_id=2,
        scale_factor=2,
    )
    return config, processor


def _qwen(kind):
    vision, text, name, video_name = QWENS[kind]
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    sizes = {"patch_size": 8, "size": {"shortest_edge": 16**2, "longest_edge": 2**20}}
    processor = getattr(transformers, f"{name}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(**sizes),
        video_processor=getattr(transformers, f"{video_name}VideoProcessor")(**sizes),
        tokenizer=tokenizer,
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    names = (f"{role}_token_id" for role in ("vision_start", "vision_end", "image", "video"))
    config = transformers.AutoConfig.for_model(
        kind,
        text_config={**TEXT, **text, "vocab_size": len(tokenizer), "rope_parameters": rope},
        vision_config=vision,
        **dict(zip(names, tokenizer.convert_tokens_to_ids(MARKERS), strict=True)),
    )
    return config, processor


def media(word, seed):
    """For "image", or for a word such as "video4": 4 frames. The seed also sets the size."""
    size = 32 + 16 * (seed % 3), 64, 3
    shape = size if word == "image" else (int(word.removeprefix("video")), *size)
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def process(kind, *prompts, first_seed=0, **options):
    """In a prompt, the words that `media` knows stand for media."""
    processor = load(kind)[1]
    texts, rows, seed = [], [], first_seed
    for prompt in prompts:
        texts.append("")
        rows.append([])
        for word in prompt.split():
            if word.startswith(("image", "video")):
                rows[-1].append(media(word, seed))
                seed += 1
                token = getattr(processor, f"{word[:5]}_token")
                word = token if kind == "smolvlm" else f"{MARKERS[0]}{token}{MARKERS[1]}"
            texts[-1] += word

    images, videos = ([[x for x in row if x.ndim == n] for row in rows] for n in (3, 4))
    if any(images):
        options["images"] = images if kind == "smolvlm" else [x for row in images for x in row]
    if any(videos):
        flat = [x for row in videos for x in row]
        options["videos"] = videos if kind == "smolvlm" else flat
        options["video_metadata"] = [_timed(len(x)) for x in flat]
        options["do_sample_frames"] = False
    options = {"padding": True, "padding_side": "left", **options}
    inputs = dict(processor(text=texts, return_tensors="pt", **options))
    if kind == "smolvlm" and any(images) and any(videos):  # Its processor loses the images' pixels.
        views = [_views(processor, x) for row in rows for x in row]
        inputs["pixel_values"] = torch.cat(views, dim=1)
        del inputs["pixel_attention_mask"]
    return inputs


def _timed(frames):
    return VideoMetadata(frames, fps=0.5, duration=2 * frames, frames_indices=list(range(frames)))


def _views(processor, pixels):
    if pixels.ndim == 3:
        return processor.image_processor([[pixels]], return_tensors="pt")["pixel_values"]
    options = {"do_sample_frames": False, "return_tensors": "pt"}
    return processor.video_processor([pixels], **options)["pixel_values"]
