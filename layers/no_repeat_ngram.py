"""The ban on repeated n-grams."""

import torch
from torch import Tensor

from decoding.kernels.portable.rules import ban_
from decoding.kernels.protocol import Stage
from decoding.kernels.rows import bound, by_size
from decoding.layers.base import BaseSamplingLayer, Tables, Values
from decoding.layers.core.substrings import repeats
from decoding.params import SamplingParams


class NoRepeatNgramLayer(BaseSamplingLayer):
    """Masks each token that would complete an n-gram which the prompt or the output has already."""

    stage = Stage.MASK
    fields = {"size": torch.int32, "marks": torch.int32}
    _device_header = "no_repeat_ngram.cuh"
    _ignores_spare = True
    _shardable = True

    def tables(self) -> Tables:
        return {"bits": (torch.int32, self.capacity.table_width // 32)}

    def pack(self, params: SamplingParams) -> Values:
        if not params.no_repeat_ngram_size:
            return None
        # With every mark set, the kernel starts by clearing all of the last request's bans.
        return {"size": params.no_repeat_ngram_size, "marks": -1}

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        for rows in by_size(self._slots.storage.core.length[slots]):
            own = rows.take(logits)
            self._ban(own, rows.take(slots))
            rows.put_(logits, own)

    def _ban(self, logits: Tensor, slots: Tensor) -> None:
        storage, longest = self._slots.storage, self.capacity.max_seq_len
        lengths, context = storage.core.length[slots, None], self.state.size[slots, None] - 1
        # Column d is the token d places before the last. The one after it may be banned.
        steps = torch.arange(bound(lengths, longest) + 1, device=self.device)
        backwards = storage.tokens_at(slots, lengths - 1 - steps)
        limit = min(self._most("size", longest + 1) - 1, longest)
        tokens = backwards[:, :-1]
        banned = (repeats(backwards, context, limit)[:, 1:] == context) & (tokens >= 0)
        ban_(logits, tokens.clamp(min=0), banned)
