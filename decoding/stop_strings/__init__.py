"""Stop strings: turn one request's tokens into text that is safe to stream."""

import copy
import io
import operator
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from decoding.stop_strings.detokenizer import Detokenizer, Tokenizer
from decoding.stop_strings.matcher import START, Matcher

__all__ = ["StopStrings"]

MAX_STOP_CHARACTERS = 100_000


def _ints(tokens: Any) -> list[int]:
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    return [tokens] if isinstance(tokens, int) else list(map(operator.index, tokens))


def _checked(stop: str | Iterable[str] | None) -> list[str]:
    stops, characters = [], 0
    for string in [stop] if isinstance(stop, str) else stop or ():
        if not isinstance(string, str):
            raise TypeError(f"stop must hold strings, not {type(string).__name__}")
        if not string:
            raise ValueError("stop holds an empty string, which would match at once")
        characters += len(string)
        if characters > MAX_STOP_CHARACTERS:
            raise ValueError(f"stop holds more than {MAX_STOP_CHARACTERS:,} characters")
        stops.append(string)
    return stops


class _Thinking:
    """Follows the tokens into and out of blocks of thinking."""

    def __init__(self, start: list[int], end: list[int]) -> None:
        self._start, self._end = Matcher([start]), Matcher([end])
        self._state = START
        self._inside = False
        self.undecided: deque[int] = deque()
        """The last tokens, while they may be the beginning of the start."""

    def push(self, token: int) -> tuple[list[int], bool]:
        """The tokens that this one decides, and whether they lie in a block or in its markers."""
        awaited = self._end if self._inside else self._start
        self._state = awaited.step(self._state, token)
        self.undecided.append(token)
        thought = self._inside or bool(awaited.found[self._state])
        keep = 0 if thought else awaited.partial[self._state]
        if awaited.found[self._state]:
            self._state, self._inside = START, not self._inside
        return [self.undecided.popleft() for _ in range(len(self.undecided) - keep)], thought

    def __copy__(self) -> Self:
        fork = object.__new__(type(self))
        vars(fork).update(vars(self), undecided=self.undecided.copy())
        return fork


class _Progress(NamedTuple):
    """Where the output stood after one of its tokens."""

    characters: int
    settled: int  # tokens that have given all their text
    pushed: int


class StopStrings:
    """Decodes a request's output as it grows, and ends it where a stop string first appears.

    A match may begin or end inside a token, and must lie wholly in the output. Text that could
    still become a match, or that ends in part of a character, is held back until that is settled.
    `copy.copy` gives an independent stream with the same tokenizer.

    Args:
        tokenizer: A tokenizer of transformers or tokenizers, or anything with their `decode`.
        stop: One string, several, or None.
        prompt: The prompt's tokens, since the output's text depends on how they end.
        include_stop: Whether the stop string itself is part of the text.
        skip_special_tokens: Whether special tokens are left out of the text. One that a stop
            string spells out is matched all the same.
        min_tokens: No stop string ends an output of this many tokens or fewer.
        thinking_start, thinking_end: The tokens that open and close a block of thinking, in which
            no stop string counts. The prompt may open it.
    """

    matched: str | None
    """The stop string that ended the text, if one has."""
    num_tokens: int
    """How many of the output's tokens `text` covers; after a match, also one that it cuts."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: str | Iterable[str] | None = None,
        prompt: Sequence[int] = (),
        *,
        include_stop: bool = False,
        skip_special_tokens: bool = True,
        min_tokens: int = 0,
        thinking_start: int | Sequence[int] = (),
        thinking_end: int | Sequence[int] = (),
    ) -> None:
        self._stops = _checked(stop)
        if min_tokens < 0:
            raise ValueError(f"min_tokens must be at least 0, not {min_tokens}")
        prompt, start, end = _ints(prompt), _ints(thinking_start), _ints(thinking_end)
        if bool(start) != bool(end):
            raise ValueError("give the tokens of both thinking_start and thinking_end, or neither")
        self._include_stop = include_stop
        self._min_tokens = min_tokens
        self._detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens)
        self._matcher, self._state = Matcher(self._stops), START
        self._spelt_out: dict[str, bool] = {}  # for each special token seen: is it in a stop?
        self._thinking: _Thinking | None = None
        if start and self._stops:
            self._thinking = _Thinking(start, end)
            for token in prompt:
                self._thinking.push(token)
            self._thinking.undecided.clear()

        self._may_stop = False
        self._held: deque[str] = deque()  # characters; "" for those of a skipped token's name
        self._progress: deque[_Progress] = deque()  # of the tokens whose text is held
        self._last_shown = _Progress(0, 0, 0)  # of the last token before those that gave text
        self._decoded = 0
        self._text = io.StringIO()
        self.matched = None
        self.num_tokens = 0

    @property
    def text(self) -> str:
        """All that `push` and `flush` have returned."""
        return self._text.getvalue()

    def push(self, tokens: int | Iterable[int]) -> str:
        """Add tokens and return the text that may now be shown; after a match, nothing."""
        ids = _ints(tokens)
        if min(ids, default=0) < 0:
            raise ValueError(f"tokens must be at least 0, not {min(ids)}; leave out the padding")
        if not self._thinking:
            return self._take(ids)
        return "".join([self._take(*self._thinking.push(token)) for token in ids])

    def flush(self) -> str:
        """Return what is held back. Call this when the request has ended for another reason."""
        text = ""
        if self._thinking:
            text = self._take(self._thinking.undecided)
            self._thinking.undecided.clear()
        if self.matched is not None:
            return text
        return text + self._read(self._detokenizer.flush(), hold=False)

    def __copy__(self) -> Self:
        fork = object.__new__(type(self))
        fork.__dict__.update(self.__dict__)
        for name in "_detokenizer", "_thinking", "_held", "_progress", "_text":
            setattr(fork, name, copy.copy(getattr(self, name)))
        return fork

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)

    def _take(self, tokens: Iterable[int], thought: bool = False) -> str:
        chunks = []
        for token in tokens:
            if self.matched is not None:
                break
            text, skipped = self._detokenizer.push(token)
            self._may_stop = not thought and self._detokenizer.pushed > self._min_tokens
            chunks.append(self._read(text, hold=False) if thought else self._read(text, skipped))
        return "".join(chunks)

    def _read(self, text: str, skipped: str = "", hold: bool = True) -> str:
        """Match a token's text, or the name of one that is skipped; return what may be shown."""
        self._decoded += len(text)
        detokenizer = self._detokenizer
        self._progress.append(_Progress(self._decoded, detokenizer.settled, detokenizer.pushed))
        if not self._stops:
            return self._show(text)

        # The match that ends first wins, so the result does not depend on how text is tokenised.
        for character in text:
            self._held.append(character)
            self._state = self._matcher.step(self._state, character)
            if self._may_stop and (stop := self._matcher.found[self._state]):
                return self._stop_at(stop)
        if skipped and self._is_spelt_out(skipped):
            for character in skipped:
                self._held.append("")
                self._state = self._matcher.step(self._state, character)
            if self._may_stop and (stop := self._matcher.found[self._state]):
                return self._stop_at(stop)
        if not hold:
            self._state = START
        return self._show(self._release(keep=self._matcher.partial[self._state]))

    def _is_spelt_out(self, name: str) -> bool:
        """Other special tokens stay out of the matching, or "end" would hit "<|im_end|>"."""
        if name not in self._spelt_out:
            self._spelt_out[name] = any(name in stop for stop in self._stops)
        return self._spelt_out[name]

    def _release(self, keep: int) -> str:
        return "".join([self._held.popleft() for _ in range(len(self._held) - keep)])

    def _show(self, text: str) -> str:
        self._text.write(text)
        while self._progress and self._progress[0].characters <= self._text.tell():
            step = self._progress.popleft()
            self.num_tokens = step.settled
            if step.characters > self._last_shown.characters:
                self._last_shown = step
        return text

    def _stop_at(self, stop: str) -> str:
        self.matched = stop
        text = self._release(keep=len(stop))
        if self._include_stop:
            self._text.write(text + stop)
            self.num_tokens = self._detokenizer.pushed
            return text + stop
        self._text.write(text)
        # Count up to the token that gave the last character, even if the match cuts it.
        steps = (self._last_shown, *self._progress)
        last = next(step for step in steps if step.characters >= self._text.tell())
        self.num_tokens = max(self.num_tokens, last.pushed)
        return text
