"""What the readers of other systems' settings share."""

import difflib
import json
import reprlib
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from pydantic import Field, GetPydanticSchema

Fields = dict[str, Any]

MAX_JSON_DEPTH = 200
MAX_LIST = 2**21  # the largest vocabulary; no decoder takes a longer list
# Gives one error for a list, however many of its entries are bad.
LIST = Field(max_length=MAX_LIST, fail_fast=True)
# The same for a dict, which pydantic 2.12 can validate so, but cannot be told by a `Field`.
DICT = GetPydanticSchema(
    lambda kind, schema: {**schema(kind), "max_length": MAX_LIST, "fail_fast": True}
)


def refuse_unknown(names: Iterable[Any], known: Collection[str]) -> None:
    """Raise for the first name that is not known, and suggest the nearest one that is."""
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name)[:50], known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else "the manual lists the known ones"
            raise ValueError(f"unknown parameter {name!r:.50}; {hint}")


def brief(value: Any) -> str:
    """`repr` for a message: short, however long or deep the value is."""
    return reprlib.repr(value)[:80]


def warn(message: str) -> None:
    """Warn at the caller's own line.

    Python remembers each distinct message, so none may hold a value that a client chose.
    """
    frame, level = sys._getframe(1), 2
    while frame.f_back and frame.f_globals["__name__"].startswith("decoding."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def json_object(text: str | bytes, what: object) -> Fields:
    too_deep = f"{what} is nested more than {MAX_JSON_DEPTH} levels deep"
    try:
        data = json.loads(text)
    except RecursionError:
        raise ValueError(too_deep) from None
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise ValueError(f"{what} must hold a JSON object, not a {type(data).__name__}")
    if _is_too_deep(data):
        raise ValueError(too_deep)
    return data


def _is_too_deep(data: Fields) -> bool:
    """The parser's own limit depends on Python's version and on the caller's stack."""
    level: list[Any] = [data]
    for _ in range(MAX_JSON_DEPTH):
        members = (item.values() if type(item) is dict else item for item in level)
        level = [item for items in members for item in items if type(item) in (dict, list)]
        if not level:
            return False
    return True


def without_nulls(fields: Mapping[str, Any]) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}
