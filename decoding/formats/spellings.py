"""Every name under which other systems send a sampling setting: the one table of them.

To serve a sampler that is `Lacking`, make its row `Served` with the new field of `SamplingParams`.
Checked against vLLM 0.35, SGLang 1.0, transformers 5.27, llama.cpp's server and Ollama's `Options`;
names that their earlier releases took are kept, since clients still send them.
"""

from collections.abc import Callable, Mapping
from enum import Flag, auto
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, StrictBool

from decoding.formats.common import DICT, LIST

MAX_CHOICES = 2**14


class Sender(Flag):
    VLLM = auto()  # with OpenAI's own fields
    SGLANG = auto()
    LLAMA = auto()
    OLLAMA = auto()
    HF = auto()
    OTHER = auto()  # chat front ends, which send theirs to any server


VLLM, SGLANG, LLAMA, OLLAMA, HF, OTHER = Sender
OPENAI = VLLM | SGLANG | LLAMA | OLLAMA

UNSET: Any = object()
"""What a value means if its sender falls back on the default."""


class Served(NamedTuple):
    """A setting that is applied."""

    senders: Sender
    setting: str  # a field of `SamplingParams`, or else a name that settings.py turns into fields
    type: Any
    meaning: Callable[[Any], Any] | None = None  # translates the sender's "off" and "all"


class Lacking(NamedTuple):
    """A setting that changes the tokens, and that `SamplingParams` cannot express."""

    senders: Sender
    is_neutral: Callable[[Any], bool] = lambda value: not value
    refused_in_config: bool = False  # otherwise, as always in a request, it is a warning


def _none_for(*values: int) -> Callable[[int], int | None]:
    return lambda value: None if value in values else value


def _one_of(*neutral: Any) -> Callable[[Any], bool]:
    return lambda value: value in neutral


def _listed(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return [value] if isinstance(value, int | float | str) else value


def _is_negative(value: Any) -> bool:
    return isinstance(value, int | float) and value < 0


def _is_off_by(key: str) -> Callable[[Any], bool]:
    return lambda value: not (value.get(key, value) if isinstance(value, Mapping) else value)


def _budget_of(thinking: Any) -> Any:
    """Anthropic's messages have an object; its other forms concern the chat template."""
    budget = thinking.get("budget_tokens") if isinstance(thinking, Mapping) else None
    return UNSET if budget is None else budget


def _is_default_order(samplers: Any) -> bool:
    """llama.cpp's clients send its default order back, as names or as letters."""
    filters = ["top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
    return not samplers or samplers in (
        ["penalties", "dry", "top_n_sigma", *filters],
        ["penalties", "dry", *filters],
        "edskypmxt",
        "edkypmxt",
    )


Ids = Annotated[tuple[int, ...], LIST]
Words = Annotated[tuple[Ids, ...], LIST]
IdOrIds = Annotated[Ids, BeforeValidator(_listed)]
SequenceBias = Annotated[list[tuple[Ids, float]], LIST] | Annotated[dict[Ids, float], DICT]
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
Count = Annotated[int, Field(ge=0)]

# Of two names for one setting, the earlier wins.
SPELLINGS: dict[str, Served | Lacking] = {
    # Biases and penalties
    "logit_bias": Served(VLLM | SGLANG | LLAMA, "logit_bias", Any),
    "sequence_bias": Served(HF, "sequence_bias", SequenceBias),
    "suppress_tokens": Served(HF, "suppress_tokens", Ids),
    "repetition_penalty": Served(VLLM | SGLANG | HF, "repetition_penalty", float),
    "repeat_penalty": Served(
        LLAMA | OLLAMA, "repetition_penalty", float, lambda r: 1 if r <= 0 else r
    ),
    "presence_penalty": Served(OPENAI, "presence_penalty", float),
    "frequency_penalty": Served(OPENAI, "frequency_penalty", float),
    "repeat_last_n": Served(LLAMA | OLLAMA, "penalty_window", int, _none_for(-1)),
    "dry_multiplier": Served(LLAMA, "dry_multiplier", float),
    "dry_base": Served(LLAMA, "dry_base", float, lambda base: UNSET if base < 1 else base),
    "dry_allowed_length": Served(LLAMA, "dry_allowed_length", int),
    "dry_penalty_last_n": Served(LLAMA, "dry_window", int, _none_for(-1)),
    "dry_sequence_breakers": Served(LLAMA, "breaker_texts", Any),
    # Masks
    "min_tokens": Served(VLLM | SGLANG, "min_tokens", int),
    "min_new_tokens": Served(SGLANG | HF, "min_tokens", int),
    "min_length": Served(HF, "min_length", int),
    "begin_suppress_tokens": Served(HF, "begin_suppress_tokens", Ids),
    "bad_words": Served(VLLM, "bad_texts", Any),
    "bad_words_ids": Served(HF, "bad_words_ids", Words),
    "no_repeat_ngram_size": Served(HF, "no_repeat_ngram_size", int),
    "allowed_token_ids": Served(VLLM, "allowed_ids", Ids),
    # Forced tokens
    "forced_bos_token_id": Served(HF, "forced_bos_token_id", int),
    "forced_eos_token_id": Served(HF, "forced_eos_token_id", IdOrIds),
    "thinking_token_budget": Served(VLLM, "thinking_budget", int, _none_for(-1)),
    "thinking_budget": Served(SGLANG, "thinking_budget", int, lambda n: None if n < 0 else n),
    "reasoning_budget_tokens": Served(LLAMA, "thinking_budget", int, _none_for(-1)),
    "thinking_budget_tokens": Served(LLAMA, "thinking_budget", int, _none_for(-1)),
    "max_thinking_tokens": Served(SGLANG, "thinking_budget", int),
    "thinking": Served(VLLM | SGLANG, "thinking_budget", Any, _budget_of),
    "reasoning_budget_start_tag": Served(LLAMA, "start_tag", str),
    "reasoning_budget_end_tags": Served(LLAMA, "end_tags", Any),
    "reasoning_budget_end_tag": Served(LLAMA, "end_tags", str, lambda tag: [tag]),
    "reasoning_budget_message": Served(LLAMA, "message", str),
    # Filters
    "do_sample": Served(HF, "do_sample", bool),
    "top_n_sigma": Served(LLAMA, "top_n_sigma", float, lambda n: 0 if n < 0 else n),
    "temperature": Served(OPENAI | HF, "temperature", float),
    "dynatemp_range": Served(LLAMA, "dynatemp_range", float, lambda width: max(width, 0)),
    "dynatemp_exponent": Served(LLAMA, "dynatemp_exponent", float),
    "top_h": Served(HF, "top_h", float),
    "min_p": Served(OPENAI | HF, "min_p", float),
    "top_k": Served(OPENAI | HF, "top_k", int),
    "top_p": Served(OPENAI | HF, "top_p", float),
    "typical_p": Served(LLAMA | OLLAMA | HF, "typical_p", float, lambda p: 1 if p > 1 else p),
    "epsilon_cutoff": Served(HF, "epsilon_cutoff", float),
    "eta_cutoff": Served(HF, "eta_cutoff", float),
    "xtc_probability": Served(LLAMA, "xtc_probability", float),
    "xtc_threshold": Served(LLAMA, "xtc_threshold", float),
    # The draw. llama.cpp holds its -1 in 32 bits without a sign, and reports it so.
    "seed": Served(OPENAI, "seed", int, _none_for(-1, 2**32 - 1)),
    "sampling_seed": Served(SGLANG, "seed", int),
    # The finish. In llama.cpp and Ollama, -2 is "until the context is full".
    "eos_token_id": Served(HF, "eos_ids", IdOrIds),
    "stop_token_ids": Served(VLLM | SGLANG, "stop_ids", Ids),
    "ignore_eos": Served(VLLM | SGLANG | LLAMA, "ignore_eos", bool),
    "max_completion_tokens": Served(VLLM | SGLANG | LLAMA, "max_tokens", int, _none_for(-1)),
    "max_tokens": Served(OPENAI, "max_tokens", int, _none_for(-1)),
    "max_output_tokens": Served(VLLM | SGLANG, "max_tokens", int),
    "max_new_tokens": Served(SGLANG | HF, "max_tokens", int),
    "n_predict": Served(LLAMA, "max_tokens", int, _none_for(-1, -2)),
    "num_predict": Served(OLLAMA, "max_tokens", int, lambda n: n if n > 0 else None),
    "max_length": Served(HF, "max_length", int),
    "echo": Served(VLLM | SGLANG, "echo", bool),
    # Reports
    "logprobs": Served(OPENAI, "logprobs", StrictBool | int),
    "n_probs": Served(LLAMA, "logprobs", int, lambda n: n if n > 0 else None),
    "return_logprob": Served(SGLANG, "logprobs", bool, lambda wanted: wanted or None),
    "top_logprobs": Served(OPENAI, "top_logprobs", Annotated[int, Field(ge=-1)]),
    "top_logprobs_num": Served(SGLANG, "top_logprobs", Count),
    "logprob_token_ids": Served(VLLM, "logprob_ids", Ids),
    "token_ids_logprob": Served(SGLANG, "logprob_ids", Ids),
    "return_sampling_mask": Served(SGLANG, "return_kept", bool),
    "post_sampling_probs": Served(
        LLAMA, "logprobs_mode", bool, lambda on: "sampled" if on else "raw"
    ),
    # Beam search
    "use_beam_search": Served(VLLM, "use_beam_search", bool),
    "beam_width": Served(SGLANG, "beam_width", int),
    "num_beams": Served(HF, "beam_width", int),
    "best_of": Served(VLLM | SGLANG, "best_of", int),
    "n": Served(OPENAI, "n", Choices),
    "n_cmpl": Served(LLAMA, "n", Choices),
    "num_return_sequences": Served(HF, "n", int),
    "length_penalty": Served(VLLM | HF, "length_penalty", float),
    "early_stopping": Served(VLLM | HF, "early_stopping", bool | Literal["never"]),
    "renormalize_logits": Served(HF, "renormalize_logits", bool),
    # The order of the rules, which is the server's to set
    "samplers": Lacking(LLAMA, _is_default_order),
    "temperature_last": Served(OTHER, "temperature_last", bool),
    # Samplers that the library lacks
    "mirostat": Lacking(LLAMA | OLLAMA),
    "adaptive_target": Lacking(LLAMA, _is_negative),
    "tfs_z": Lacking(LLAMA | OLLAMA, _one_of(1)),
    "min_keep": Lacking(LLAMA, _one_of(0, 1)),
    "n_indent": Lacking(LLAMA),
    "penalize_nl": Lacking(LLAMA, bool),
    "penalize_newline": Lacking(OLLAMA, bool),
    "repetition_detection": Lacking(VLLM, _is_off_by("max_pattern_size")),
    "trace_decode_token_ids": Lacking(VLLM),
    "logits_processors": Lacking(VLLM),
    "watermarking": Lacking(VLLM),
    "watermark": Lacking(SGLANG, _is_off_by("enabled")),
    "custom_logit_processor": Lacking(SGLANG),
    "dynamic_temperature": Lacking(OTHER),
    "mirostat_mode": Lacking(OTHER),
    "tfs": Lacking(OTHER, _one_of(1)),
    "top_a": Lacking(OTHER),
    "smoothing_factor": Lacking(OTHER),
    "remove_invalid_values": Lacking(HF),
    "constraints": Lacking(HF, _one_of([]), refused_in_config=True),
    "diversity_penalty": Lacking(HF, _one_of(0), refused_in_config=True),
    "dola_layers": Lacking(HF, _one_of(), refused_in_config=True),
    "encoder_no_repeat_ngram_size": Lacking(HF, _one_of(0), refused_in_config=True),
    "encoder_repetition_penalty": Lacking(HF, _one_of(1), refused_in_config=True),
    "exponential_decay_length_penalty": Lacking(HF, _one_of(), refused_in_config=True),
    "force_words_ids": Lacking(HF, _one_of([]), refused_in_config=True),
    "guidance_scale": Lacking(HF, _one_of(1), refused_in_config=True),
    "num_beam_groups": Lacking(HF, _one_of(1), refused_in_config=True),
    "penalty_alpha": Lacking(HF, _one_of(0), refused_in_config=True),
    "watermarking_config": Lacking(HF, _one_of(), refused_in_config=True),
}
