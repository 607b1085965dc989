"""What the readers of other systems' settings share."""

import difflib
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

Fields = dict[str, Any]


def refuse_unknown(names: Iterable[Any], known: Collection[str]) -> None:
    """Raise for the first name that is not known, and suggest the nearest one that is."""
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(known)}"
            raise ValueError(f"unknown parameter {name!r}; {hint}")


def json_object(text: str | bytes, what: object) -> Fields:
    try:
        data = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise ValueError(f"{what} must hold a JSON object, not a {type(data).__name__}")
    return data


def without_nulls(fields: Mapping[str, Any]) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def zero_top_p_is_greedy(fields: Fields) -> Fields:
    """Elsewhere top_p=0 keeps the best token alone; here, beside a top_k, it means "not set"."""
    return fields | {"top_k": 1} if fields.get("top_p") == 0 else fields
