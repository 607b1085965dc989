"""Tables of words, which are lists of tokens: the counterpart of words.cuh."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.capacity import Capacity
from decoding.kernels.storage import Storage, Views


def check_words(words: Sequence[Sequence[int]], field: str, capacity: Capacity) -> None:
    """Refuse words that have too many tokens, or one outside the vocabulary."""
    tokens = sum(map(len, words))
    capacity.require("max_word_tokens", tokens, f"{field} with {tokens} tokens in all")
    capacity.require_id(max(map(max, words), default=0), field)


def pack_words(words: Sequence[tuple[int, ...]], field: str, capacity: Capacity) -> dict[str, Any]:
    """The field `count` and the table `words`: each word backwards, its last token t as ~t."""
    distinct = list(dict.fromkeys(words))
    check_words(distinct, field, capacity)
    table = [entry for word in distinct for entry in (~word[-1], *word[-2::-1])]
    return {"count": len(table), "words": table}


class WordTables:
    """The words of some slots. Word i belongs to row `rows[i]`, and ends in the token `last[i]`."""

    def __init__(self, storage: Storage, state: Views, slots: Tensor) -> None:
        self._storage, self._slots = storage, slots
        counts = state.count[slots, None]
        table = state.words[slots, : int(counts.max())]
        used = torch.arange(table.shape[1], device=slots.device) < counts
        self._entries = table[used].long()
        self._heads = (self._entries < 0).nonzero()[:, 0]
        self.rows = used.nonzero()[self._heads, 0]
        self.last = ~self._entries[self._heads]
        self.lengths = self._heads.diff(append=self._heads.new_tensor([len(self._entries)]))

    def led_up_to(self, words: Tensor, positions: Tensor) -> Tensor:
        """Whether the tokens before each position are all but the last of the word beside it."""
        matches = torch.ones_like(words, dtype=torch.bool)
        left, back = torch.arange(len(words), device=words.device), 1
        while len(left := left[matches[left] & (self.lengths[words[left]] > back)]):
            slots = self._slots[self.rows[words[left]]]
            tokens = self._storage.tokens_at(slots, positions[left, None] - back)[:, 0]
            matches[left] = tokens == self._entries[self._heads[words[left]] + back]
            back += 1
        return matches

    def find(self, ends: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The row, column and start of each word that ends just before one of `ends` `[n, m]`."""
        tokens = self._storage.tokens_at(self._slots, ends - 1)
        present = torch.isin(self.last, tokens).nonzero()[:, 0]
        hits = tokens.int()[self.rows[present]] == self.last[present, None].int()
        words, columns = hits.nonzero(as_tuple=True)
        words = present[words]
        rows = self.rows[words]
        whole = self.led_up_to(words, ends[rows, columns] - 1)
        return rows[whole], columns[whole], (ends[rows, columns] - self.lengths[words])[whole]
