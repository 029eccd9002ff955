"""transformers' real vision-language classes and processors, tiny and with random weights."""

import functools

import numpy as np
import pytest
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
HYBRID_VISION = {**LATER_VISION, "num_position_embeddings": 16}
HYBRID = {
    "head_dim": 64, "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "linear_num_key_heads": 2, "linear_num_value_heads": 2,
}  # fmt: skip
GRID_SIZES = {"patch_size": 8, "size": {"shortest_edge": 16**2, "longest_edge": 2**20}}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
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
    "qwen3_5": (HYBRID_VISION, HYBRID, "Qwen3VL", "Qwen3VL"),
    "qwen3_5_moe": (
        HYBRID_VISION,
        {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 16},
        "Qwen3VL",
        "Qwen3VL",
    ),
}
LLAVAS = {
    "llava": "Llava",
    "llava_next": "LlavaNext",
    "llava_next_video": "LlavaNextVideo",
    "llava_onevision": "LlavaOnevision",
}
GLM_MARKERS = {
    "image": "<|image|>", "video": "<|video|>",
    "image_start": "<|begin_of_image|>", "image_end": "<|end_of_image|>",
    "video_start": "<|begin_of_video|>", "video_end": "<|end_of_video|>",
}  # fmt: skip
VIT = {
    "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2,
    "image_size": 32, "patch_size": 8,
}  # fmt: skip
SQUARE = {"height": 32, "width": 32}
WINDOW = 256  # Gemma's.

OFTEN = ["smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]
KINDS = [
    *OFTEN, "qwen3_5", "qwen3_5_moe", *LLAVAS, "internvl", "gemma3", "glm4v", "glm4v_moe",
    "idefics3",
]  # fmt: skip
NO_VIDEO = ("llava", "llava_next", "gemma3", "idefics3")
REFUSED = {"5.17.": ("qwen3_vl", "gemma3"), "5.18.": ("gemma3",)}
ONE_VIDEO_LENGTH = ("llava_next_video", "llava_onevision", "internvl")


def kinds(names=KINDS, quick=KINDS):
    """As parameters of a test. Those not in `quick` are long."""
    too_old = pytest.mark.skip("refused on this transformers")
    marks = {name: [] if name in quick else [pytest.mark.long] for name in names}
    for name in names:
        if name == "smolvlm":
            marks[name].append(pytest.mark.model)
        if name.startswith(REFUSED.get(transformers.__version__[:5], ())):
            marks[name].append(too_old)
    return [pytest.param(name, marks=marks[name]) for name in names]


@functools.cache
def load(kind):
    others = {"smolvlm": _smolvlm, "idefics3": _idefics, "internvl": _internvl, "gemma3": _gemma}
    if kind in others:
        config, processor = others[kind]()
    else:
        config, processor = (_qwen if kind in QWENS else _llava if kind in LLAVAS else _glm)(kind)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.generation_config.pad_token_id = processor.tokenizer.pad_token_id
    # A random model would also say placeholders.
    model.generation_config.suppress_tokens = list(processor.tokenizer.added_tokens_decoder)
    if kind == "gemma3":  # It starts as zeros, which would make all patches alike.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    # Linear attention subtracts running sums of its log-decay. With the random decay these reach
    # thousands, and their last bit shows in the logits. A slow one also remembers far tokens.
    for name, parameter in model.named_parameters():
        if name.endswith("linear_attn.A_log"):
            torch.nn.init.constant_(parameter, -3)
    return model, processor


def byte_tokenizer():
    return transformers.Qwen2Tokenizer(vocab=_bytes(), merges=[])


def _bytes():
    return {byte: index for index, byte in enumerate(sorted(ByteLevel.alphabet()))}


def _tokenizer(vocabulary=None, merges=(), **special):
    return transformers.Qwen2Tokenizer(
        vocab=vocabulary or _bytes(), merges=list(merges), extra_special_tokens=special
    )


def _text(tokenizer, model_type, **more):
    return {**TEXT, "model_type": model_type, "vocab_size": len(tokenizer), **more}


def _smolvlm():
    """Views of 16 tokens, and images of up to 2×2 tiles."""
    processor = transformers.AutoProcessor.from_pretrained(DEFAULT_MODEL, image_seq_len=16)
    for part in (processor.image_processor, processor.video_processor):
        part.size, part.max_image_size = type(part.size)(longest_edge=64), {"longest_edge": 32}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.SmolVLMConfig(
        text_config={**TEXT, "model_type": "llama", "vocab_size": len(processor.tokenizer)},
        vision_config={**vision, "num_hidden_layers": 2, "image_size": 32, "patch_size": 4},
        image_token_id=processor.image_token_id,
        pad_token_id=2,
        scale_factor=2,
    )
    return config, processor


def _qwen(kind):
    vision, text, name, video_name = QWENS[kind]
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    processor = getattr(transformers, f"{name}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(**GRID_SIZES),
        video_processor=getattr(transformers, f"{video_name}VideoProcessor")(**GRID_SIZES),
        tokenizer=tokenizer,
    )
    names = (f"{role}_token_id" for role in ("vision_start", "vision_end", "image", "video"))
    config = transformers.AutoConfig.for_model(
        kind,
        text_config={**TEXT, **text, "vocab_size": len(tokenizer), "rope_parameters": dict(MROPE)},
        vision_config=vision,
        **dict(zip(names, tokenizer.convert_tokens_to_ids(MARKERS), strict=True)),
    )
    return config, processor


def _idefics():
    """As SmolVLM2, but with labels of many tokens, as in Idefics3-8B."""
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessor(**sizes), byte_tokenizer(), image_seq_len=16
    )
    config = transformers.Idefics3Config(
        text_config=_text(processor.tokenizer, "llama"),
        vision_config={**VIT, "patch_size": 4},
        image_token_id=processor.image_token_id,
        pad_token_id=processor.tokenizer.pad_token_id,
    )
    return config, processor


def _llava(kind):
    """Views of 4×4 patches, in grids of up to 2×2 views, and frames of 2×2 tokens."""
    name, tokenizer = LLAVAS[kind], _tokenizer(image_token="<image>", video_token="<video>")
    grids = {} if kind == "llava" else {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]}
    if kind == "llava_onevision":  # At most 2 views' worth, so that large grids are resampled.
        sizes, tower = {"size": SQUARE}, "siglip_vision_model"
        shared = {"vision_feature_select_strategy": "full", "vision_aspect_ratio": "anyres_max_2"}
        parts = {"num_image_tokens": 16}
    else:
        sizes, tower = {"size": {"shortest_edge": 32}, "crop_size": SQUARE}, "clip_vision_model"
        shared = {"vision_feature_select_strategy": "default"}
        parts = {"patch_size": 8, "num_additional_image_tokens": 1}
    images = getattr(transformers, f"{name.removesuffix('Video')}ImageProcessor")
    tokens = {"image_token_index": tokenizer.image_token_id}
    if kind not in NO_VIDEO:
        parts["video_processor"] = getattr(transformers, f"{name}VideoProcessor")(**sizes)
        tokens["video_token_index"] = tokenizer.video_token_id
    processor = getattr(transformers, f"{name}Processor")(
        image_processor=images(**sizes, **grids), tokenizer=tokenizer, **parts, **shared
    )
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=_text(tokenizer, "llama"),
        vision_config={**VIT, "model_type": tower},
        **tokens | grids | shared,
    )
    return config, processor


def _internvl():
    """Tiles of 16 tokens. Like its bytes, the word "Frame" has the id that it has for Qwen."""
    pieces = ["Fr", "Fra", "Fram", *(f"unused{index}" for index in range(259, 4369)), "Frame"]
    merges = [("F", "r"), ("Fr", "a"), ("Fra", "m"), ("Fram", "e")]
    return internvl(
        {piece: index for index, piece in enumerate(pieces, start=256)}, merges, "qwen2"
    )


def internvl(pieces, merges, language_model):
    tokenizer = _tokenizer(
        _bytes() | pieces,
        merges,
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    processor = transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessor(size=SQUARE, max_patches=2),
        tokenizer,
        transformers.InternVLVideoProcessor(size=SQUARE),
        image_seq_length=16,
    )
    config = transformers.InternVLConfig(
        text_config=_text(tokenizer, language_model),
        vision_config={**VIT, "patch_size": 4},
        image_token_id=processor.image_token_id,
        image_seq_length=16,
    )
    return config, processor


def _gemma():
    tokenizer = _tokenizer(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    images = transformers.Gemma3ImageProcessor(size=SQUARE)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
    config = transformers.Gemma3Config(
        text_config=_text(
            tokenizer, "gemma3_text", head_dim=16, query_pre_attn_scalar=16, **layers
        ),
        vision_config=VIT,
        mm_tokens_per_image=16,
        tie_word_embeddings=False,
        **{
            f"{x}_token_index": getattr(tokenizer, f"{x}_token_id") for x in ("boi", "eoi", "image")
        },
    )
    return config, transformers.Gemma3Processor(images, tokenizer, image_seq_length=16)


def _glm(kind):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(GLM_MARKERS.values()), special_tokens=True)
    processor = transformers.Glm4vProcessor(
        transformers.Glm4vImageProcessor(**GRID_SIZES),
        tokenizer,
        transformers.Glm4vVideoProcessor(**GRID_SIZES),
    )
    text = {
        "vocab_size": len(tokenizer),
        "rope_parameters": {**MROPE, "partial_rotary_factor": 1.0},
    }
    if kind == "glm4v_moe":
        text |= {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = transformers.AutoConfig.for_model(
        kind,
        text_config={**TEXT, **text},
        vision_config={**LATER_VISION, "image_size": 32},
        **{f"{x}_token_id": tokenizer.convert_tokens_to_ids(y) for x, y in GLM_MARKERS.items()},
    )
    return config, processor


def media(word, seed):
    """For "image", or for a word such as "video4": 4 frames. The seed also sets the size."""
    size = 32 + 16 * (seed % 3), 64, 3
    shape = size if word == "image" else (int(word.removeprefix("video")), *size)
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def process(kind, *prompts, first_seed=0, media=media, **options):
    """In a prompt, the words that `media` knows stand for media.

    A model that takes no video gets an image for it, and some get all their videos at 4 frames.
    """
    processor = load(kind)[1]
    texts, rows, seed = [], [], first_seed
    for prompt in prompts:
        texts.append("")
        rows.append([])
        for word in prompt.split():
            if word.startswith(("image", "video")):
                if word != "image" and kind in (*NO_VIDEO, *ONE_VIDEO_LENGTH):
                    word = "image" if kind in NO_VIDEO else "video4"
                rows[-1].append(media(word, seed))
                seed += 1
                word = _placeholder(kind, word[:5])
            texts[-1] += word

    images, videos = ([[x for x in row if x.ndim == n] for row in rows] for n in (3, 4))
    if any(images):
        nested = kind in ("smolvlm", "idefics3", "gemma3", "llava_onevision")
        options["images"] = images if nested else [x for row in images for x in row]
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


def _placeholder(kind, modality):
    token = getattr(load(kind)[1], f"{modality}_token")
    if kind.startswith("glm"):
        return GLM_MARKERS[f"{modality}_start"] + token + GLM_MARKERS[f"{modality}_end"]
    return f"{MARKERS[0]}{token}{MARKERS[1]}" if kind in QWENS else token


def _timed(frames):
    return VideoMetadata(frames, fps=0.5, duration=2 * frames, frames_indices=list(range(frames)))


def _views(processor, pixels):
    if pixels.ndim == 3:
        return processor.image_processor([[pixels]], return_tensors="pt")["pixel_values"]
    options = {"do_sample_frames": False, "return_tensors": "pt"}
    return processor.video_processor([pixels], **options)["pixel_values"]
