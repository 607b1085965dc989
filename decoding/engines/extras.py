"""The samplers that an engine lacks, which requests reach through its dict of extra arguments."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from decoding import SamplingParams

# Fields that an engine has itself are not here, and neither are those that end a request or shape
# a report: the engine decides on those.
_SCALARS = frozenset(
    {
        "penalize_prompt",
        "penalty_window",
        "dry_multiplier",
        "dry_base",
        "dry_allowed_length",
        "dry_window",
        "no_repeat_ngram_size",
        "thinking_budget",
        "top_n_sigma",
        "dynatemp_range",
        "dynatemp_exponent",
        "temperature_last",
        "top_h",
        "min_p_last",
        "top_p_mode",
        "top_p_decay",
        "top_p_min",
        "top_p_reset_id",
        "typical_p",
        "epsilon_cutoff",
        "eta_cutoff",
        "xtc_probability",
        "xtc_threshold",
    }
)
_LISTS = frozenset(
    {
        "sequence_bias",
        "dry_breakers",
        "begin_suppress_tokens",
        "thinking_start",
        "thinking_end",
        "thinking_message",
    }
)
EXTRA_FIELDS = _SCALARS | _LISTS

MAX_JSON_LENGTH = 1 << 16
_MAX_MESSAGE_LENGTH = 300


def read_extras(extras: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the fields of `SamplingParams` that `extras` sets, checked and hashable.

    Other keys belong to other plugins, and are left alone. A list may come as a JSON string, as
    some HTTP schemas allow no nesting. A bad value raises a `ValueError` that is fit for a client.
    """
    given = {
        name: _parsed(name, value)
        for name, value in (extras or {}).items()
        if name in EXTRA_FIELDS and value is not None
    }
    if not given:
        return {}
    try:
        params = SamplingParams(**given)
    except ValueError as error:
        raise ValueError(short_message(error)) from None
    return {name: getattr(params, name) for name in given}


def short_message(error: ValueError) -> str:
    """One line on the first thing that is wrong, however large the input was."""
    message = str(error)
    if isinstance(error, ValidationError):
        first = error.errors(include_url=False, include_input=False)[0]
        message = first["msg"].removeprefix("Value error, ")
        if first["loc"]:
            message = f"{first['loc'][0]}: {message}"
    return message[:_MAX_MESSAGE_LENGTH]


def _parsed(name: str, value: Any) -> Any:
    if name not in _LISTS or not isinstance(value, str):
        return value
    if len(value) > MAX_JSON_LENGTH:
        raise ValueError(f"{name}: JSON of more than {MAX_JSON_LENGTH} characters is refused")
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise ValueError(f"{name}: must be a list, or JSON for one, not {value!r:.40}") from None
