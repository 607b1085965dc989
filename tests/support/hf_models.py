"""Tiny random models whose `generate` is not the usual one, each with the arguments of a call."""

import functools

import torch

from tests.support.hf import transformers as tf

LAYER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
LAYER |= {"num_attention_heads": 2, "num_key_value_heads": 2}
WINDOW = 40  # the frames that the Whisper below hears at once


def seeded(build):
    @functools.cache
    @functools.wraps(build)
    def cached():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            model, arguments = build()
        return model.eval(), arguments

    return cached


@seeded
def mllama():
    """Its embedding has the ids 12 to 19, which its head lacks."""
    config = tf.MllamaTextConfig(
        vocab_size=12, cross_attention_layers=[], pad_token_id=0, bos_token_id=2, eos_token_id=1,
        **LAYER,
    )  # fmt: skip
    return tf.MllamaForCausalLM(config), {"max_new_tokens": 1}


@seeded
def whisper():
    """Three clips: of one window, of over three, and of two."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{k}": n for k, n in sizes.items() for side in ("encoder", "decoder")}
    config = tf.WhisperConfig(
        vocab_size=60, num_mel_bins=4, d_model=16, max_source_positions=WINDOW // 2,
        max_target_positions=32, pad_token_id=30, eos_token_id=30, bos_token_id=30,
        decoder_start_token_id=31, begin_suppress_tokens=[30], init_std=0.3, **sizes,
    )  # fmt: skip
    model = tf.WhisperForConditionalGeneration(config)
    vars(model.generation_config).update(
        no_timestamps_token_id=38, prev_sot_token_id=36, max_initial_timestamp_index=2,
        is_multilingual=False, suppress_tokens=[*range(31, 38), *range(42, 60)],
        _from_model_config=False,
    )  # fmt: skip
    frames = torch.tensor([WINDOW, 3 * WINDOW + 10, 2 * WINDOW])
    return model, {
        "input_features": torch.randn(3, 4, WINDOW).repeat(1, 1, 4),  # all windows sound alike
        "attention_mask": (torch.arange(4 * WINDOW) < frames[:, None]).long(),
        "return_timestamps": True,
        "max_new_tokens": 5,
        # Without a second timestamp, each window is heard to its end.
        "sequence_bias": {(token,): -30.0 for token in (30, 39, 40, 41)},
    }


@seeded
def csm():
    part = LAYER | {"head_dim": 8, "num_codebooks": 3, "vocab_size": 24, "initializer_range": 0.3}
    codec = LAYER | {"model_type": "mimi", "head_dim": 8, "num_filters": 2, "codebook_size": 32}
    codec |= {"codebook_dim": 16, "vector_quantization_hidden_dimension": 16}
    config = tf.CsmConfig(
        text_vocab_size=40, pad_token_id=0, bos_token_id=1, codebook_pad_token_id=23,
        audio_token_id=38, audio_eos_token_id=39,
        depth_decoder_config=part | {"backbone_hidden_size": 16},
        codec_config=codec | {"num_quantizers": 3, "upsample_groups": 16}, **part,
    )  # fmt: skip
    ids = torch.tensor([[30, 4, 9, 33, 5, 6]])
    arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return tf.CsmForConditionalGeneration(config), arguments


@seeded
def dia():
    decoder = LAYER | {"head_dim": 8, "cross_head_dim": 8, "cross_hidden_size": 16}
    decoder |= {"cross_num_attention_heads": 2, "cross_num_key_value_heads": 2}
    decoder |= {"vocab_size": 20, "num_channels": 2, "initializer_range": 0.3}
    decoder |= {"eos_token_id": 17, "pad_token_id": 18, "bos_token_id": 19}
    config = tf.DiaConfig(
        encoder_config=LAYER | {"head_dim": 8, "vocab_size": 20},
        decoder_config=decoder,
        delay_pattern=[0, 1],
    )
    arguments = {"input_ids": torch.tensor([[3, 4, 5], [6, 7, 8]]), "guidance_scale": 2.0}
    model = tf.DiaForConditionalGeneration(config)
    model.generation_config.top_k = 10
    return model, arguments | {"max_new_tokens": 6}


@seeded
def musicgen():
    config = tf.MusicgenDecoderConfig(
        vocab_size=20, hidden_size=16, ffn_dim=16, num_hidden_layers=1, num_attention_heads=2,
        num_codebooks=2, pad_token_id=20, bos_token_id=20, initializer_factor=0.3,
    )  # fmt: skip
    model = tf.MusicgenForCausalLM(config)
    model.generation_config.update(**model.generation_config._get_default_generation_params())
    model.generation_config.decoder_start_token_id = 20
    return model, {"input_ids": torch.full((4, 1), 20), "max_new_tokens": 6}


@seeded
def blip():
    """Its `generate` calls that of its text decoder."""
    layer = {name: size for name, size in LAYER.items() if name != "num_key_value_heads"}
    text = {"vocab_size": 30, "bos_token_id": 2, "sep_token_id": 1, "initializer_range": 0.3}
    config = tf.BlipConfig(
        text_config=layer | text, vision_config=layer | {"image_size": 8, "patch_size": 4}
    )
    arguments = {"pixel_values": torch.randn(2, 3, 8, 8), "max_new_tokens": 6}
    return tf.BlipForConditionalGeneration(config), arguments
