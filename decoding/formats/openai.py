"""The bodies of requests to OpenAI, vLLM, SGLang, llama.cpp and Ollama."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from decoding.formats import settings
from decoding.formats.common import Fields, brief, json_object, warn
from decoding.formats.spellings import SPELLINGS


def openai_fields(request: Any, defaults: Fields, tokenizer: Any) -> Fields:
    """`defaults`, overridden by what a request sets."""
    if isinstance(request, str | bytes):
        request = json_object(request, "the request body")
    elif isinstance(request, BaseModel):
        request = request.model_dump(include={*SPELLINGS, *settings.SECTIONS}, exclude_unset=True)
    elif not isinstance(request, Mapping):
        raise TypeError(f"body must be a dict, JSON or a pydantic model, not {brief(request)}")
    given = settings.known_names(request)
    sent = settings.read(given)

    # SGLang and llama.cpp take a limit of 0 to read the prompt alone; OpenAI only to echo it.
    only_prompt = sent.get("echo") or "max_new_tokens" in given or "n_predict" in given
    if sent.get("max_tokens") == 0 and not only_prompt:
        raise ValueError("max_tokens must be at least 1, unless echo is true")
    order = defaults.get("temperature_last", False)
    if sent.pop("temperature_last", order) != order:
        warn("temperature_last is ignored in a request; the server's defaults set the order")
    return settings.apply(sent, defaults, tokenizer)
