"""Stop strings: turn one request's tokens into text that is safe to stream."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

__all__ = ["StopStrings"]

# Prompt tokens decoded before the output, since a token's text can depend on what precedes it.
_CONTEXT_TOKENS = 6
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class _Tokenizer(Protocol):
    def decode(self, ids: list[int], /, *, skip_special_tokens: bool) -> Any: ...


def _ints(tokens: Any) -> list[int]:
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    return [tokens] if isinstance(tokens, int) else list(tokens)


class StopStrings:
    """Decodes a request's output as it grows, and ends it where a stop string first appears.

    A match may begin or end inside a token, and must lie wholly in the output. Text that could
    still become a match, or that ends in part of a character, is held back until that is settled.

    Args:
        tokenizer: A tokenizer of transformers or tokenizers, or anything with their `decode`.
        stop: One string, several, or None.
        prompt: The prompt's tokens, which decide whether the output starts with a space.
        include_stop: Whether the stop string itself is part of the text.
        skip_special_tokens: Whether special tokens are left out, of the matching too.
    """

    text: str
    """All that `push` and `flush` have returned."""
    matched: str | None
    """The stop string that ended the text, if one has."""

    def __init__(
        self,
        tokenizer: _Tokenizer,
        stop: str | Iterable[str] | None = None,
        prompt: Sequence[int] = (),
        *,
        include_stop: bool = False,
        skip_special_tokens: bool = True,
    ) -> None:
        self._stops = [stop] if isinstance(stop, str) else list(stop or ())
        for string in self._stops:
            if not isinstance(string, str):
                raise TypeError(f"stop must hold strings, not {string!r}")
            if not string:
                raise ValueError("stop holds an empty string, which would match at once")
        self._tokenizer = tokenizer
        self._include_stop = include_stop
        self._skip_special = skip_special_tokens
        self._context = _ints(prompt[-_CONTEXT_TOKENS:])
        self._pending: list[int] = []  # tokens whose text is not complete yet
        self._taken = 0  # characters of that text which have been matched already
        self._held = ""
        self.text = ""
        self.matched = None

    def push(self, tokens: int | Iterable[int]) -> str:
        """Add tokens and return the text that may now be shown; after a match, nothing."""
        start = len(self.text)
        for token in _ints(tokens):
            if self.matched is None:
                self._pending.append(token)
                self._match(self._new_text(final=False), final=False)
        return self.text[start:]

    def flush(self) -> str:
        """Return what is held back. Call this when the request has ended for another reason."""
        start = len(self.text)
        if self.matched is None:
            self._match(self._new_text(final=True), final=True)
        return self.text[start:]

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=self._skip_special))

    def _new_text(self, final: bool) -> str:
        before = self._decode(self._context)
        whole = self._decode(self._context + self._pending)[len(before) :]
        complete = whole if final else whole.rstrip(_INCOMPLETE)
        new = complete[self._taken :]
        self._taken += len(new)
        if whole and complete == whole:
            self._context, self._pending, self._taken = self._pending, [], 0
        return new

    def _match(self, new: str, final: bool) -> None:
        text = self._held + new
        # The match that ends first wins, so the result does not depend on how text is tokenised.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start, self.matched = min(found)
            cut = end if self._include_stop else start
        else:
            cut = len(text) if final else self._partial_match(text)
        self.text += text[:cut]
        self._held = text[cut:]

    def _partial_match(self, text: str) -> int:
        """Where the longest ending of `text` that begins a stop string starts."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
