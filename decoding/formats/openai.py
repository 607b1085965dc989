"""The bodies of OpenAI's chat and completions requests."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, StrictBool

from decoding.formats.common import Fields, json_object, without_nulls, zero_top_p_is_greedy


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
        request = json_object(request, "the request body")
    elif isinstance(request, BaseModel):
        request = request.model_dump(exclude_unset=True)
    elif not isinstance(request, Mapping):
        raise TypeError(f"body must be a dict, JSON or a pydantic model, not {request!r:.80}")
    body = _OpenAIBody.model_validate(without_nulls(request))

    same = body.model_dump(include=set(_SameNames.model_fields), exclude_none=True)
    fields = defaults | zero_top_p_is_greedy(same) | _openai_logprobs(body)
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    numbers = {
        "max_tokens": limit,
        "seed": body.seed,
        "thinking_budget": body.thinking_token_budget,
    }
    fields |= {name: None if n == -1 else n for name, n in without_nulls(numbers).items()}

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
