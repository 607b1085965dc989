"""Finds words in a stream of characters or tokens: the automaton of Aho and Corasick.

A state is the longest ending of the stream that begins a word. Building takes time in proportion
to the words' total length, and reading in proportion to the stream's, however many words there are.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

Word = TypeVar("Word", bound=Sequence[object])
START = 0


class Matcher(Generic[Word]):
    """Immutable: the caller keeps the state, which begins as `START`."""

    found: list[Word | None]
    """For each state, the longest word that the stream ends in."""
    partial: list[int]
    """For each state, how many of the stream's last symbols could still grow into a word."""

    def __init__(self, words: Iterable[Word]) -> None:
        self._children: list[dict[object, int]] = [{}]
        self.found, self.partial = [None], [0]
        for word in words:
            self._add(word)

        # Where to go on from when no child fits: the next shorter ending that begins a word.
        self._shorter = [START] * len(self._children)
        queue = deque([START])
        while queue:
            state = queue.popleft()
            for symbol, child in self._children[state].items():
                shorter = START if state == START else self.step(self._shorter[state], symbol)
                self._shorter[child] = shorter
                self.found[child] = self.found[child] or self.found[shorter]
                if not self._children[child]:
                    self.partial[child] = self.partial[shorter]
                queue.append(child)

    def _add(self, word: Word) -> None:
        state = START
        for length, symbol in enumerate(word, 1):
            state = self._children[state].setdefault(symbol, len(self._children))
            if state == len(self._children):
                self._children.append({})
                self.found.append(None)
                self.partial.append(length)
        self.found[state] = word

    def step(self, state: int, symbol: object) -> int:
        """Return the state after one more symbol."""
        while state != START and symbol not in self._children[state]:
            state = self._shorter[state]
        return self._children[state].get(symbol, START)
