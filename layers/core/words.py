"""Tables of words, which are lists of tokens: the counterpart of words.cuh."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.capacity import Capacity
from decoding.kernels.rows import bound
from decoding.kernels.storage import Storage, Views
from decoding.layers.core.substrings import begins_a_word

FEW = 8
"""At so many places, comparing with every word is quicker than sorting."""


def check_words(words: Sequence[Sequence[int]], field: str, capacity: Capacity) -> None:
    """Refuse words that have too many tokens, or one outside the vocabulary."""
    tokens = sum(map(len, words))
    capacity.require("max_word_tokens", tokens, f"{field} with {tokens} tokens in all")
    capacity.require_id(max(map(max, words), default=0), field)


def table_of(words: Iterable[Sequence[int]]) -> list[int]:
    """Each word backwards, with its head, the last token t, as ~t."""
    return [entry for word in words for entry in (~word[-1], *word[-2::-1])]


def pack_words(words: Sequence[tuple[int, ...]], field: str, capacity: Capacity) -> dict[str, Any]:
    """The field `count` and the table `words`, in the order of length that sieve.cuh likes."""
    distinct = sorted(dict.fromkeys(words), key=len)
    check_words(distinct, field, capacity)
    table = table_of(distinct)
    return {"count": len(table), "words": table}


class Words:
    """The words of some slots: the first `counts` `[n, 1]` of the `entries` `[n, w]` of a table.

    The attributes have a column for each entry. What is said of a word stands at its `tails`.
    """

    def __init__(self, storage: Storage, slots: Tensor, entries: Tensor, counts: Tensor) -> None:
        self._storage, self._slots = storage, slots
        self._places = places = torch.arange(entries.shape[1], device=slots.device)
        used = places < counts
        entries = torch.where(used, entries, -1).long()
        self.tokens = entries.maximum(~entries)
        self.tails = used & (entries.roll(-1, 1) < 0)
        self.heads = ((entries < 0) * places).cummax(1).values
        self.depths = places - self.heads
        self._first = used & (entries < 0)

    @classmethod
    def of(cls, storage: Storage, state: Views, slots: Tensor) -> "Words":
        """Those that `pack_words` has stored."""
        counts = state.count[slots, None]
        return cls(
            storage, slots, state.words[slots, : bound(counts, state.words.shape[1])], counts
        )

    @property
    def last(self) -> Tensor:
        """The last token of each entry's word."""
        return self.tokens.gather(1, self.heads)

    def _left(self) -> Tensor:
        """How many entries of its word follow each one."""
        tails = torch.where(self.tails, self._places, len(self._places))
        return tails.flip(1).cummin(1).values.flip(1) - self._places

    def _stand_at(self, positions: Tensor, first: Tensor, but_last: bool = False) -> Tensor:
        """`[n, m, w]`: the words whose entries are the tokens at `positions`, from `first` on."""
        found = self._storage.tokens_at(self._slots, positions.flatten(1)).view_as(positions)
        wrong = (found != self.tokens[:, None]) | (positions < first[:, :, None])
        if but_last:
            wrong &= self.depths[:, None] > 0
        latest = torch.where(wrong, self._places, -1).cummax(2).values
        return self.tails[:, None] & (latest < self.heads[:, None])

    def led_up_to(self, first: Tensor) -> Tensor:
        """`[n, w]`: the words whose other tokens end the sequence, from `first` `[n, 1]` on."""
        positions = self._storage.core.length[self._slots, None] - self.depths
        return self._stand_at(positions[:, None], first, but_last=True)[:, 0]

    def end_at(self, ends: Tensor, first: Tensor) -> Tensor:
        """Whether a word lies between `first` `[n, 1]` and each of `ends` `[n, m]`, and ends there.

        The ends of a row are consecutive.
        """
        if (count := ends.shape[1]) <= FEW:
            return self._stand_at(ends[:, :, None] - 1 - self.depths[:, None], first).any(2)
        reach = count + bound(self.depths * self.tails, len(self._places))
        positions = ends[:, -1:] - 1 - torch.arange(reach, device=ends.device)
        text = self._storage.tokens_at(self._slots, positions.masked_fill(positions < first, -1))
        return begins_a_word(text, self.tokens, self._left() + 1, self._first)[:, :count].flip(1)

    def latest(self, first: Tensor, end: Tensor, count: int) -> Tensor:
        """`[n, 1]`: start * 2^32 + end of the word that starts last, the longest of several, or 0.

        It lies between `first` and `end` `[n, 1]`. With a `count` of at most `FEW`, it ends among
        the last so many tokens. Otherwise it starts among them.
        """
        steps = torch.arange(count, device=end.device)
        if count <= FEW:
            ends = (end - steps)[:, :, None]
            positions = ends - 1 - self.depths[:, None]
            spans = ((positions << 32) + ends) * self._stand_at(positions, first)
            return spans.flatten(1).amax(1, keepdim=True)
        positions = end - count + steps
        text = self._storage.tokens_at(self._slots, positions.masked_fill(positions < first, -1))
        forwards = (x.flip(1) for x in (self.tokens, self.depths + 1, self.tails))
        start = (positions * begins_a_word(text, *forwards)).amax(1, keepdim=True)
        ends = start + self.depths + 1
        found = self._stand_at((start + self._left())[:, None], first)[:, 0] & (ends <= end)
        return (((start << 32) + ends) * found).amax(1, keepdim=True)
