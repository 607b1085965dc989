"""transformers' generation configs."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from decoding.formats.common import (
    Fields,
    json_object,
    refuse_unknown,
    without_nulls,
    zero_top_p_is_greedy,
)


class _GenerationConfig(BaseModel):
    """The settings of transformers that have a counterpart here, each at its neutral value."""

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    eos_token_id: int | list[int] = []
    bad_words_ids: list[list[int]] = []
    suppress_tokens: list[int] = []
    sequence_bias: list[tuple[tuple[int, ...], float]] | dict[tuple[int, ...], float] = []
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    num_beams: int = 1
    num_return_sequences: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False


_HF_DEFAULTS = {"top_k": 50}  # the one default of transformers that is not neutral
_HF_ALWAYS = {"repetition_penalty", "no_repeat_ngram_size"}
_HF_SAMPLING = {
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
}
# Settings that change which token is chosen and have no counterpart, with their neutral values.
_HF_UNSUPPORTED: dict[str, Any] = {
    "begin_suppress_tokens": [],
    "constraints": [],
    "diversity_penalty": 0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "top_h": None,
    "watermarking_config": None,
}


def _read_config(source: Any) -> tuple[Mapping[str, Any], str]:
    """The settings in `source`, and what to call it in a message."""
    if isinstance(source, Mapping):
        return source, "the generation config"
    if hasattr(source, "to_dict"):
        return source.to_dict(), "the generation config"
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a dict, a GenerationConfig or a path, not {source!r:.80}")
    path = Path(source).expanduser()
    files = [path / "generation_config.json", path / "config.json"] if path.is_dir() else [path]
    for file in filter(Path.is_file, files):
        data = json_object(file.read_bytes(), file)
        # The config.json of a multimodal model nests the settings of its language model.
        return dict(data.get("text_config") or {}) | without_nulls(data), str(file)
    if path.is_dir():
        raise ValueError(f"{path} holds neither generation_config.json nor config.json")
    raise ValueError(
        f"{path} is not a file or a folder; for a model on the Hub, pass "
        "transformers.GenerationConfig.from_pretrained(name)"
    )


def _hf_bias(config: _GenerationConfig) -> dict[int, float] | None:
    bias = {}
    for tokens, value in dict(config.sequence_bias).items():
        if len(tokens) != 1:
            raise ValueError(f"sequence_bias is supported on single tokens, not {list(tokens)}")
        bias[tokens[0]] = value
    return bias | dict.fromkeys(config.suppress_tokens, -math.inf) or None


def _hf_lengths(config: _GenerationConfig, prompt_length: int) -> Fields:
    least, most = config.min_new_tokens, config.max_new_tokens
    if least is None:
        least = max(0, config.min_length - prompt_length)
    if most is None and config.max_length is not None:
        most = config.max_length - prompt_length
        if most < 1:
            raise ValueError(
                f"max_length={config.max_length} leaves no room after a prompt of "
                f"{prompt_length} tokens; pass max_new_tokens"
            )
    return {"min_tokens": least, "max_tokens": most}


def _hf_strategy(config: _GenerationConfig) -> Fields:
    if config.num_beams != 1:
        if config.do_sample:
            raise ValueError(f"do_sample with num_beams={config.num_beams} is not supported")
        beams = {"beam_width": config.num_beams, "n_best": config.num_return_sequences}
        return beams | config.model_dump(include={"length_penalty", "early_stopping"})
    if not config.do_sample:
        return {"temperature": 0}
    return zero_top_p_is_greedy(config.model_dump(include=_HF_SAMPLING)) | {"min_p_last": True}


def generation_config_fields(source: Any, prompt_length: int, overrides: Fields) -> Fields:
    """The fields that sample as `generate` would with this config and these arguments."""
    refuse_unknown(overrides, [*_GenerationConfig.model_fields, *_HF_UNSUPPORTED])
    if prompt_length < 0:
        raise ValueError(f"prompt_length must be at least 0, not {prompt_length}")
    stored, what = _read_config(source)
    settings = without_nulls(_HF_DEFAULTS | without_nulls(stored) | overrides)
    for name, neutral in _HF_UNSUPPORTED.items():
        if settings.get(name, neutral) != neutral:
            raise ValueError(
                f"{what} sets {name}={settings[name]!r}, which SamplingParams cannot express; "
                f"pass {name}=None to do without it"
            )
    try:
        config = _GenerationConfig.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        raise ValueError(f"{what} sets {name}={settings[name]!r}: {first['msg']}") from None

    ends = [config.eos_token_id] if isinstance(config.eos_token_id, int) else config.eos_token_id
    return {
        **config.model_dump(include=_HF_ALWAYS),
        **_hf_strategy(config),
        **_hf_lengths(config, prompt_length),
        "logit_bias": _hf_bias(config),
        "end_ids": ends,
        # transformers never lets bad_words_ids ban an end id on its own.
        "bad_words": [w for w in config.bad_words_ids if len(w) != 1 or w[0] not in ends],
    }
