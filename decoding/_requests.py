"""Other systems' settings, translated into the fields of `SamplingParams`.

docs/requests.md has the tables. Ranges are left to `SamplingParams`, which checks the result.
"""

import difflib
import json
import math
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError

Fields = dict[str, Any]


def refuse_unknown(names: Iterable[Any], known: Collection[str]) -> None:
    """Raise for the first name that is not known, and suggest the nearest one that is."""
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(known)}"
            raise ValueError(f"unknown parameter {name!r}; {hint}")


def _json_object(text: str | bytes, what: object) -> Fields:
    try:
        data = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise ValueError(f"{what} must hold a JSON object, not a {type(data).__name__}")
    return data


def _without_nulls(fields: Mapping[str, Any]) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def _zero_top_p_is_greedy(fields: Fields) -> Fields:
    """Elsewhere top_p=0 keeps the best token alone; here, beside a top_k, it means "not set"."""
    return fields | {"top_k": 1} if fields.get("top_p") == 0 else fields


class _SameNames(BaseModel):
    """The fields of an OpenAI or vLLM request that `SamplingParams` takes as they are."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    length_penalty: float | None = None


class _OpenAIBody(_SameNames):
    """All of a request's sampling fields."""

    model_config = ConfigDict(title="request body")

    seed: int | None = None
    logit_bias: dict[int, StrictBool | float] = {}
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: StrictBool | int | None = None
    top_logprobs: int = Field(0, ge=0)
    n: int = Field(1, ge=1)
    use_beam_search: bool = False
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[str, ...] = ()
    thinking_token_budget: int | None = None


def _openai_logprobs(body: _OpenAIBody) -> Fields:
    if body.logprobs is False and body.top_logprobs:
        raise ValueError(f"top_logprobs={body.top_logprobs} needs logprobs to be true")
    if body.logprobs is True or body.top_logprobs:
        return {"logprobs": body.top_logprobs}
    if body.logprobs is None:
        return {}
    return {"logprobs": None if body.logprobs is False else body.logprobs}


def _spellings(words: Iterable[str], tokenizer: Any) -> list[tuple[int, ...]]:
    """The tokens of each word at the start of a text, and after a space."""
    if tokenizer is None:
        raise ValueError("bad_words holds strings, so from_openai needs its tokenizer argument")
    texts = [space + word.lstrip() for word in words if word.strip() for space in ("", " ")]
    tokens = (tuple(tokenizer.encode(text, add_special_tokens=False)) for text in texts)
    return list(dict.fromkeys(tokens))


def openai_fields(request: Any, defaults: Fields, tokenizer: Any) -> Fields:
    """`defaults`, overridden by what a chat or completions request sets."""
    if isinstance(request, str | bytes):
        request = _json_object(request, "the request body")
    elif isinstance(request, BaseModel):
        request = request.model_dump(exclude_unset=True)
    elif not isinstance(request, Mapping):
        raise TypeError(f"body must be a dict, JSON or a pydantic model, not {request!r:.80}")
    body = _OpenAIBody.model_validate(_without_nulls(request))

    same = body.model_dump(include=set(_SameNames.model_fields), exclude_none=True)
    fields = defaults | _zero_top_p_is_greedy(same) | _openai_logprobs(body)
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    numbers = {
        "max_tokens": limit,
        "seed": body.seed,
        "thinking_budget": body.thinking_token_budget,
    }
    fields |= {name: None if n == -1 else n for name, n in _without_nulls(numbers).items()}

    if bias := body.logit_bias:
        bans = {token: -math.inf for token, value in bias.items() if value is False}
        fields["logit_bias"] = (defaults.get("logit_bias") or {}) | bias | bans
    ends = () if body.ignore_eos else defaults.get("end_ids", ())
    fields["end_ids"] = tuple(dict.fromkeys((*ends, *body.stop_token_ids)))
    if body.allowed_token_ids is not None:
        fields["allowed_ids"] = body.allowed_token_ids
    if body.bad_words:
        words = _spellings(body.bad_words, tokenizer)
        fields["bad_words"] = (*defaults.get("bad_words", ()), *words)
    if body.use_beam_search:
        fields |= {"beam_width": body.n, "n_best": body.n}
    return fields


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
        data = _json_object(file.read_bytes(), file)
        # The config.json of a multimodal model nests the settings of its language model.
        return dict(data.get("text_config") or {}) | _without_nulls(data), str(file)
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
    return _zero_top_p_is_greedy(config.model_dump(include=_HF_SAMPLING)) | {"min_p_last": True}


def generation_config_fields(source: Any, prompt_length: int, overrides: Fields) -> Fields:
    """The fields that sample as `generate` would with this config and these arguments."""
    refuse_unknown(overrides, [*_GenerationConfig.model_fields, *_HF_UNSUPPORTED])
    if prompt_length < 0:
        raise ValueError(f"prompt_length must be at least 0, not {prompt_length}")
    stored, what = _read_config(source)
    settings = _without_nulls(_HF_DEFAULTS | _without_nulls(stored) | overrides)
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


class _TrtllmRequest(BaseModel):
    """One request's share of TensorRT-LLM's setup fields, with its defaults."""

    model_config = ConfigDict(title="TensorRT-LLM setup fields")

    runtime_top_k: int = Field(0, ge=0)
    runtime_top_p: float = Field(0.0, ge=0, le=1)
    random_seed: int | None = None
    top_p_decay: float = 1.0
    top_p_min: float = 1e-6
    top_p_reset_ids: int = Field(-1, ge=-1)
    normalize_log_probs: bool = False
    temperature: float = Field(1.0, ge=0)
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_length: int = Field(1, ge=0)

    def fields(self) -> Fields:
        # Its top-k layer alone normalises log-probs, and its top-p layer alone decays.
        top_p_layer = self.runtime_top_k == 0 and self.runtime_top_p > 0
        normalised = self.normalize_log_probs and not top_p_layer
        fields = {
            "top_k": self.runtime_top_k,
            "top_p": self.runtime_top_p,
            "top_p_mode": "clipped",
            "seed": self.random_seed,
            "temperature": self.temperature,
            "repetition_penalty": self.repetition_penalty,
            # It subtracts these after dividing by the temperature; we do so before.
            "presence_penalty": self.presence_penalty * self.temperature,
            "frequency_penalty": self.frequency_penalty * self.temperature,
            "penalize_prompt": True,
            "min_tokens": self.min_length,
            "logprobs_mode": "sampled" if normalised else "processed",
        }
        if top_p_layer:
            reset = None if self.top_p_reset_ids == -1 else self.top_p_reset_ids
            fields |= {"top_p_decay": self.top_p_decay, "top_p_min": self.top_p_min}
            fields |= {"top_p_reset_id": reset}
        return fields


def trtllm_fields(batch_size: int | None, setup: Fields) -> list[Fields]:
    """The fields of each request of a batch, from values of length 1 or `batch_size`."""
    refuse_unknown(setup, _TrtllmRequest.model_fields)
    columns = {}
    for name, value in _without_nulls(setup).items():
        value = value.tolist() if hasattr(value, "tolist") else value
        if column := list(value) if isinstance(value, list | tuple) else [value]:
            columns[name] = column
    size = max(map(len, columns.values()), default=1) if batch_size is None else batch_size
    if size < 0:
        raise ValueError(f"batch_size must be at least 0, not {size}")
    for name, column in columns.items():
        if len(column) not in (1, size):
            raise ValueError(
                f"{name} has {len(column)} values; it needs 1, or {size} for the batch"
            )
    rows = ({name: c[row % len(c)] for name, c in columns.items()} for row in range(size))
    return [_TrtllmRequest.model_validate(_without_nulls(row)).fields() for row in rows]
