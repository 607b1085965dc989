"""Turns tokens into text one at a time, with nothing but a tokenizer's `decode`.

`decode` hides two things. A token's text depends on its neighbour: SentencePiece drops the space
that begins a text. So new tokens are decoded behind a *context*, the last that gave whole text.
And bytes that are not yet a character come out as U+FFFD, just like bytes that never will be. So
tokens stay *pending* while their text ends in that mark, but only the last three, since a character
has at most four bytes. Each call of `decode` thus gets a few tokens, however long the text.
"""

from collections.abc import Sequence
from typing import Any, Protocol

_MARK = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_BYTES = 4


class Tokenizer(Protocol):
    def decode(self, ids: list[int], /, *, skip_special_tokens: bool) -> Any: ...


def _marks_at_end(text: str) -> int:
    return len(text) - len(text.rstrip(_MARK))


class Detokenizer:
    """The text that follows a prompt. No list is changed in place, so `copy.copy` is a fork."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._context: list[int] = []
        self._context_text = ""
        self._pending: list[int] = []
        self._places: list[int] = []  # of the pending tokens in the output, from 0
        self._taken = 0  # characters of their text that have been returned
        self._prompt_marks = 0  # marks that are held back for bytes of the prompt
        self.pushed = 0
        self._read_prompt(prompt)

    @property
    def settled(self) -> int:
        """How many of the first tokens have had all their text returned."""
        return self._places[0] if self._places else self.pushed

    def push(self, token: int) -> tuple[str, str]:
        """Return the text that the token settles, and its own name if `decode` skips it."""
        alone = self._decode([token])
        if not alone and self._is_skipped(token):
            self.pushed += 1
            return "", str(self._tokenizer.decode([token], skip_special_tokens=False))
        tokens = [*self._pending, token]
        if self._pending:
            alone = self._decode(tokens)
        text = self._after_context(tokens, alone)
        self._pending, self._places = tokens, [*self._places, self.pushed]
        self.pushed += 1
        if not text and self._context:  # a tokenizer that strips spaces shows this one later
            return "", ""
        if not text.endswith(_MARK):
            return self._settle(text, tokens, alone), ""
        if (start := self._last_character()) is not None:
            return self._settle_strays(start), ""
        return self._hold(text), ""

    def flush(self) -> str:
        """Return the marks for an unfinished character."""
        if not self._pending:
            return ""
        alone = self._decode(self._pending)
        return self._settle(self._after_context(self._pending, alone), self._pending, alone)

    def _read_prompt(self, prompt: Sequence[int]) -> None:
        """Push the prompt from its last few tokens that have text on, and forget what it gives."""
        tail: list[int] = []
        with_text = 0
        for token in reversed(prompt):
            if with_text == _CHARACTER_BYTES:
                break
            if token >= 0:  # a negative id stands for an image, or is padding
                tail.append(token)
                with_text += bool(self._decode([token]))
        for token in reversed(tail):
            self.push(token)
        text = self._after_context(self._pending, self._decode(self._pending))
        self._prompt_marks = len(text) - self._taken
        self._places, self.pushed = [0] * len(self._places), 0

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=self._skip_special))

    def _is_skipped(self, token: int) -> bool:
        """Whether a token that gives no text alone gives none beside others either.

        A space shows after another token or, if the tokenizer strips both ends, between two.
        """
        side = self._context or [token]
        after = self._decode([*side, token]) != self._decode(side)
        return not after and self._decode([*side, token, *side]) == self._decode([*side, *side])

    def _after_context(self, tokens: list[int], alone: str) -> str:
        if not self._context:
            return alone
        both = self._decode([*self._context, *tokens])
        text = both[len(self._context_text) :]
        # Byte fallback turns a whole run of bytes into marks if one is bad, the context's too.
        intact = both.startswith(self._context_text) and text.count(_MARK) == alone.count(_MARK)
        return text if intact else alone

    def _last_character(self) -> int | None:
        """Where a whole character starts among the pending tokens, though their text hides it.

        With byte fallback, stray bytes before it turn it into marks; or it is itself the mark,
        which shows in its last byte making the text shorter.
        """
        tokens = self._pending
        for start in range(max(0, len(tokens) - _CHARACTER_BYTES), len(tokens)):
            text = self._decode(tokens[start:])
            if not text.endswith(_MARK) or len(text) < len(self._decode(tokens[start:-1])):
                return start
        return None

    def _settle_strays(self, start: int) -> str:
        """Settle the pending tokens before `start` apart from the character that starts there."""
        strays, character = self._pending[:start], self._pending[start:]
        text = self._after_context(strays, self._decode(strays))
        marks = self._take(text[self._taken :])
        self._taken = max(0, self._taken - len(text))
        alone = self._decode(character)
        if strays and not self._context:  # the text has begun, so a space must not be dropped
            self._context, self._context_text = character, alone
        return marks + self._settle(self._after_context(character, alone), character, alone)

    def _settle(self, text: str, tokens: list[int], alone: str) -> str:
        new = self._take(text[self._taken :])
        self._context, self._context_text = tokens, alone
        self._pending, self._places, self._taken, self._prompt_marks = [], [], 0, 0
        return new

    def _hold(self, text: str) -> str:
        """Return all of the new text but the marks that further bytes could still change."""
        new = text[self._taken :]
        # If a whole character has ended in the last token, any unfinished one began there too.
        keep = 1 if new.rstrip(_MARK) else _CHARACTER_BYTES - 1
        if len(self._pending) > keep:
            self._pending, self._places = self._pending[-keep:], self._places[-keep:]
            text = self._after_context(self._pending, self._decode(self._pending))
        held = min(_marks_at_end(new), _marks_at_end(text))
        self._taken = len(text) - held
        return self._take(new[: len(new) - held])

    def _take(self, new: str) -> str:
        """Leave out the marks that stand for the prompt's stray bytes."""
        if not self._prompt_marks:
            return new
        marks = min(self._prompt_marks, len(new) - len(new.lstrip(_MARK)))
        self._prompt_marks = self._prompt_marks - marks if marks == len(new) else 0
        return new[marks:]
