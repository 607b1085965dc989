"""DRY, the penalty on repeating earlier text."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from decoding.kernels.portable.rules import distinct_placeholders
from decoding.kernels.protocol import TILE, Stage
from decoding.layers.base import BaseSamplingLayer, Tables, Values
from decoding.layers.core.words import WordTables, pack_words
from decoding.params import FLOAT32_MAX, SamplingParams


def _runs(backwards: Tensor) -> Iterator[tuple[int, int]]:
    """Each distance d > 0 at which the tokens start to repeat, and how many equal those d later.

    This takes linear time: inside a known repeat, the runs are those at the start again.
    """
    tokens, runs = backwards.tolist(), [0] * len(backwards)
    left = right = 0  # of the repeat that reaches furthest
    for d in (backwards == backwards[0]).nonzero()[1:, 0].tolist():
        run = min(runs[d - left], right - d) if d < right else 0
        while d + run < len(tokens) and tokens[run] == tokens[d + run]:
            run += 1
        if d + run > right:
            left, right = d, d + run
        runs[d] = run
        yield d, run


class DryLayer(BaseSamplingLayer):
    """Penalises a token by `dry_multiplier * dry_base ** (n - dry_allowed_length)`.

    n is the length of the longest repeat that it would extend. The definition is llama.cpp's.
    """

    stage = Stage.PENALTY
    fields = {
        "breaker": torch.int64,  # see dry.cuh
        "multiplier": torch.float32,
        "base": torch.float32,
        "allowed": torch.int32,
        "longest": torch.int32,  # the penalty grows no further with longer repeats
        "window": torch.int32,
        "count": torch.int32,  # of the breakers' tokens
        "filled": torch.int32,  # the hash table has entries
    }
    _device_header = "dry.cuh"
    _shardable = True

    def tables(self) -> Tables:
        window, width = self.capacity.max_dry_window, self.capacity.table_width
        entry = torch.int32 if (width + 1) * window <= 1 << 32 else torch.int64
        return {
            "words": (torch.int32, self.capacity.max_word_tokens),
            "runs": (torch.int16 if window <= 1 << 16 else torch.int32, window),
            # Penalised tokens follow a copy of the last one, so there are at most window / 2 + 1.
            "entries": (entry, window * 3 // 4 + 4),
            "marks": (torch.int32, width // TILE),
        }

    def pack(self, params: SamplingParams) -> Values:
        capacity, window = self.capacity, params.dry_window
        if not params.dry_multiplier or window == 0:
            return None
        window = min(window or capacity.max_dry_window, capacity.max_seq_len)
        capacity.require("max_dry_window", window, f"dry_window={params.dry_window}")
        allowed, base = params.dry_allowed_length, params.dry_base
        most_steps = int(math.log(FLOAT32_MAX, base)) if base > 1 else 0
        return {
            "multiplier": params.dry_multiplier,
            "base": base,
            "allowed": allowed,
            "longest": min(allowed + most_steps, window),
            "window": window,
            "filled": True,  # by the slot's last request
            **pack_words(params.dry_breakers, "dry_breakers", capacity),
        }

    def _repeats(self, slot: Tensor) -> dict[int, int]:
        """For one slot `[1]`: each token to penalise, and the length of the repeat before it."""
        state, storage = self.state, self._slots.storage
        length, allowed = int(storage.core.length[slot]), int(state.allowed[slot])
        first, limit = max(length - int(state.window[slot]), 0), int(state.longest[slot])
        spared = set()
        if state.count[slot]:
            breakers = WordTables(storage, state, slot)
            ends = torch.arange(first + 1, length + 1, device=self.device)
            _, columns, starts = breakers.find(ends[None])
            if len(starts) and (latest := starts.max()) >= first:
                limit = min(limit, length - int(ends[columns[starts == latest].max()]))
            spared = set(breakers.last[breakers.lengths == 1].tolist())
        repeats: dict[int, int] = {}
        if length and limit >= allowed:
            backwards = distinct_placeholders(storage.tokens[int(slot), first:length].flip(0))
            tokens = backwards.tolist()
            for distance, run in _runs(backwards):
                if run >= allowed and (token := tokens[distance - 1]) >= 0 and token not in spared:
                    repeats[token] = max(repeats.get(token, 0), min(run, limit))
        return repeats

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        state = self.state
        for row, slot in zip(logits, slots.split(1), strict=True):
            if repeats := self._repeats(slot):
                ids, lengths = torch.tensor(list(repeats.items()), device=self.device).unbind(1)
                growth = state.base[slot].double() ** (lengths - state.allowed[slot])
                row[ids] -= (state.multiplier[slot] * growth).clamp(max=FLOAT32_MAX).float()
