"""Settings that come as text, turned into tokens."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import accumulate
from typing import Any

from pydantic import StrictBool, TypeAdapter, ValidationError

from decoding.formats.common import MAX_LIST, brief, warn

Word = tuple[int, ...]

MAX_TEXTS = 10_000
MAX_CHARACTERS = 100_000
MAX_BREAKERS = 64
MAX_BREAKER_CHARACTERS = 40
MAX_BREAKER_WORDS = 2**16

_ID = TypeAdapter(int)
_BIAS: TypeAdapter[bool | float] = TypeAdapter(StrictBool | float)


def texts_of(value: Any, name: str) -> list[str]:
    """The distinct strings of a list that is short enough to tokenise, less the empty one."""
    if not isinstance(value, list | tuple | set | frozenset):
        raise ValueError(f"{name} must be a list of strings, not {brief(value)}")
    if len(value) > MAX_TEXTS:
        raise ValueError(f"{name} holds more than {MAX_TEXTS:,} strings")
    for text in value:
        if not isinstance(text, str):
            raise ValueError(f"{name} must hold strings, not {brief(text)}")
    if sum(map(len, value)) > MAX_CHARACTERS:
        raise ValueError(f"{name} holds more than {MAX_CHARACTERS:,} characters")
    if any("\ud800" <= character <= "\udfff" for text in value for character in text):
        raise ValueError(f"{name} holds half of a surrogate pair, which is not a character")
    return [text for text in dict.fromkeys(value) if text]


def encode(tokenizer: Any, text: str) -> Word:
    tokens = tokenizer.encode(text, add_special_tokens=False)
    return tuple(getattr(tokens, "ids", tokens))  # the tokenizers library wraps them


def encode_inside(tokenizer: Any, text: str) -> Word:
    """The tokens of `text` without the space that SentencePiece puts before a whole text."""
    line, both = encode(tokenizer, "\n"), encode(tokenizer, "\n" + text)
    return both[len(line) :] if both[: len(line)] == line else encode(tokenizer, text)


def bad_words(value: Any, tokenizer: Any) -> list[Word]:
    """The tokens of each word at the start of a text, after a space, and after a line."""
    words: dict[Word, None] = {}
    for text in texts_of(value, "bad_words"):
        if tokenizer is None:
            raise ValueError("bad_words holds strings, which need from_openai's tokenizer argument")
        bare = text.lstrip(" ") or text
        forms = (
            encode(tokenizer, bare),
            encode(tokenizer, " " + bare),
            encode_inside(tokenizer, bare),
        )
        if not any(forms):
            warn("bad_words holds a string for which the tokenizer has no token; it is ignored")
        words |= dict.fromkeys(filter(None, forms))
    return list(words)


def logit_bias(value: Any, tokenizer: Any) -> dict[int, float]:
    """Read OpenAI's object, or llama.cpp's pairs. In both, a text stands for all its tokens."""
    if not isinstance(value, Mapping | list | tuple):
        raise ValueError(f"logit_bias must be an object or a list of pairs, not {brief(value)}")
    if len(value) > MAX_LIST:
        raise ValueError(f"logit_bias holds more than {MAX_LIST:,} entries")
    biases: dict[int, float] = {}
    texts: list[tuple[str, float]] = []
    for key, bias in _bias_entries(value):
        if isinstance(key, int):
            biases[key] = biases.get(key, 0) + bias
        elif tokenizer is None:
            raise ValueError(
                f"logit_bias.{key[:40]} is not a token id; a text needs from_openai's tokenizer"
            )
        elif len(texts) <= MAX_TEXTS:
            texts.append((key, bias))
        else:
            break  # and be refused below
    texts_of([text for text, _ in texts], "logit_bias")
    for text, bias in texts:
        for token in encode(tokenizer, text):
            biases[token] = biases.get(token, 0) + bias
    return biases


def _bias_entries(value: Any) -> Iterator[tuple[int | str, float]]:
    is_object = isinstance(value, Mapping)
    for entry in value.items() if is_object else value:
        try:
            if not isinstance(entry, list | tuple):
                raise ValueError
            key, bias = entry
            # JSON writes an object's ids as strings. In a pair, a string is always text.
            if is_object or not isinstance(key, str):
                key = _id_or_text(key)
            bias = _BIAS.validate_python(bias)
            if bias is True or not bias < math.inf:
                raise ValueError
        except ValueError:
            raise ValueError(
                f"logit_bias needs a token id or a text, and a number or false; not {brief(entry)}"
            ) from None
        yield key, -math.inf if bias is False else bias


def _id_or_text(key: Any) -> int | str:
    try:
        token = _ID.validate_python(key)
    except ValidationError:
        if isinstance(key, str):
            return key
        raise
    if token < 0:
        raise ValueError
    return token


class _Vocabulary:
    """The texts of all tokens in one string, which `str.find` searches quickly."""

    END = "\uffff"  # after each text; Unicode keeps it for such uses

    def __init__(self, tokenizer: Any) -> None:
        # Behind another token, since SentencePiece drops a text's first space.
        first = list(encode(tokenizer, "a"))
        skip = len(tokenizer.decode(first, skip_special_tokens=False))
        self._ids = sorted(tokenizer.get_vocab().values())
        texts = [
            tokenizer.decode([*first, token], skip_special_tokens=False)[skip:] + self.END
            for token in self._ids
        ]
        self._text = "".join(texts)
        self._ends = list(accumulate(map(len, texts)))

    def containing(self, part: str) -> Iterator[int]:
        at = self._text.find(part)
        while at >= 0:
            index = bisect_right(self._ends, at)
            yield self._ids[index]
            at = self._text.find(part, self._ends[index])


_vocabulary = lru_cache(maxsize=4)(_Vocabulary)


@lru_cache(maxsize=16)  # a client sends the same ones with every request
def dry_breakers(texts: tuple[str, ...], tokenizer: Any) -> tuple[Word, ...]:
    """As in llama.cpp: each token that contains a text, or ends in its start, with the rest."""
    if len(texts) > MAX_BREAKERS or any(len(text) > MAX_BREAKER_CHARACTERS for text in texts):
        raise ValueError(
            f"dry_sequence_breakers takes at most {MAX_BREAKERS} strings "
            f"of {MAX_BREAKER_CHARACTERS} characters"
        )
    words = dict.fromkeys(filter(None, (encode_inside(tokenizer, text) for text in texts)))
    if not hasattr(tokenizer, "get_vocab"):
        return tuple(words)
    vocabulary = _vocabulary(tokenizer)
    for text in texts:
        words |= dict.fromkeys((token,) for token in vocabulary.containing(text))
        for cut in range(1, len(text)):
            if heads := list(vocabulary.containing(text[:cut] + vocabulary.END)):
                rest = encode_inside(tokenizer, text[cut:])
                words |= dict.fromkeys((head, *rest) for head in heads)
        if len(words) > MAX_BREAKER_WORDS:
            raise ValueError(f"dry_sequence_breakers match over {MAX_BREAKER_WORDS:,} tokens")
    return tuple(words)
