"""OmniVoice's real classes, tiny and with random weights."""

import torch
import transformers
from omnivoice import OmniVoice, OmniVoiceConfig
from omnivoice.utils.duration import RuleDurationEstimator

from tests.integrations.vlms import byte_tokenizer


def tiny(codebooks=8, classes=1025, kind=OmniVoice):
    torch.manual_seed(0)
    llm = transformers.Qwen3Config(
        vocab_size=1025, hidden_size=32, intermediate_size=16, num_hidden_layers=2,
        num_attention_heads=2, num_key_value_heads=1, head_dim=8, initializer_range=0.3,
    )  # fmt: skip
    config = OmniVoiceConfig(
        audio_vocab_size=classes, audio_mask_id=classes - 1, num_audio_codebook=codebooks,
        llm_config=llm, initializer_range=0.3,
    )  # fmt: skip
    model = kind(config).eval()
    model.text_tokenizer = byte_tokenizer()
    return model


def with_codec(model):
    """So that `generate` runs from text to a waveform."""
    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.HiggsAudioV2TokenizerConfig(
        acoustic_model_config={
            "encoder_hidden_size": 2,
            "decoder_hidden_size": 32,
            "hidden_size": 8,
        },
        semantic_model_config={**small, "intermediate_size": 16, "conv_dim": [4] * 7},
        target_bandwidths=[6],
        initializer_range=0.2,
    )
    model.audio_tokenizer = transformers.HiggsAudioV2TokenizerModel(config).eval()
    model.sampling_rate, model.duration_estimator = config.sample_rate, RuleDurationEstimator()
    return model
