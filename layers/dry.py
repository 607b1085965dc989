"""DRY, the penalty on repeating earlier text."""

import math

import torch
from torch import Tensor

from decoding.kernels.protocol import TILE, Stage, TokenChange
from decoding.kernels.rows import bound, may, on_host
from decoding.layers.base import BaseSamplingLayer, Tables, Values
from decoding.layers.core.substrings import repeats
from decoding.layers.core.words import FEW, Words, pack_words
from decoding.params import FLOAT32_MAX, SamplingParams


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
    _ignores_spare = True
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

    def _backwards(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Where each window starts, and its tokens from the last to the first, followed by -1."""
        storage = self._slots.storage
        lengths = storage.core.length[slots, None]
        sizes = lengths.minimum(self.state.window[slots, None])
        steps = torch.arange(bound(sizes, self.capacity.max_dry_window), device=self.device)
        positions = torch.where(steps < sizes, lengths - 1 - steps, -1)
        return lengths - sizes, storage.tokens_at(slots, positions)

    def observe(self, change: TokenChange) -> None:
        """Keep `runs` and `breaker` as dry.cuh does."""
        storage, state, slots = self._slots.storage, self.state, change.slots
        first, backwards = self._backwards(slots)
        lengths, longest = storage.core.length[slots, None].long(), state.longest[slots, None]
        added, width = change.tokens.shape[1], backwards.shape[1]
        afresh = change.prompt or change.taken_back or added > FEW
        if change.prompt or change.taken_back or added != 1:
            runs = repeats(backwards, longest, width)
        else:
            steps = torch.arange(width, device=self.device)
            before = self._runs(slots, width) * (steps < change.start[:, None])
            after = ((before + 1) * (backwards == backwards[:, :1])).minimum(longest)
            runs = torch.where(change.tokens >= 0, after.minimum(lengths - first - steps), before)
        state.runs[slots, :width] = runs.to(state.runs.dtype)
        if may(state.count[slots]):
            breakers = Words.of(storage, state, slots)
            latest = breakers.latest(first, lengths, max(width, FEW + 1) if afresh else added or 1)
            state.breaker[slots] = latest[:, 0].maximum(state.breaker[slots] * (not afresh))

    def _runs(self, slots: Tensor, width: int) -> Tensor:
        runs = self.state.runs[slots, :width]
        return runs.int() & 0xFFFF if runs.dtype is torch.int16 else runs

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        storage, state = self._slots.storage, self.state
        first, backwards = self._backwards(slots)
        breaker, lengths = state.breaker[slots, None], storage.core.length[slots, None]
        limit = lengths - (breaker & 0xFFFFFFFF) * (breaker >> 32 >= first)
        steps = self._runs(slots, backwards.shape[1]).minimum(limit) - state.allowed[slots, None]
        # The run at distance d would be extended by the token at distance d - 1.
        tokens, steps = backwards[:, :-1], steps[:, 1:]
        extends = (steps >= 0) & (tokens >= 0) & (backwards[:, 1:] >= 0)
        if not may(extends):
            return
        base = state.base[slots, None].to(torch.float64 if on_host(logits) else torch.float32)
        fines = state.multiplier[slots, None] * (base ** steps.clamp(min=0)).clamp(max=FLOAT32_MAX)
        fines, tokens = (fines.clamp(max=FLOAT32_MAX) * extends).float(), tokens.clamp(min=0)
        breakers = Words.of(storage, state, slots)
        spared = breakers.tails & (breakers.depths == 0)
        floors = logits.gather(1, breakers.tokens).masked_fill_(~spared, -math.inf)
        logits.scatter_reduce_(1, tokens, logits.gather(1, tokens) - fines, "amin")
        logits.scatter_reduce_(1, breakers.tokens, floors, "amax")
