"""The ban on repeated n-grams."""

import torch
from torch import Tensor

from decoding.kernels.portable.rules import ban_, distinct_placeholders
from decoding.kernels.protocol import Stage
from decoding.layers.base import BaseSamplingLayer, Tables, Values
from decoding.params import SamplingParams


class NoRepeatNgramLayer(BaseSamplingLayer):
    """Masks each token that would complete an n-gram which the prompt or the output has already."""

    stage = Stage.MASK
    fields = {"size": torch.int32, "marks": torch.int32}
    _device_header = "no_repeat_ngram.cuh"
    _shardable = True

    def tables(self) -> Tables:
        return {"bits": (torch.int32, self.capacity.table_width // 32)}

    def pack(self, params: SamplingParams) -> Values:
        if not params.no_repeat_ngram_size:
            return None
        # With every mark set, the kernel starts by clearing all of the last request's bans.
        return {"size": params.no_repeat_ngram_size, "marks": -1}

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        storage = self._slots.storage
        lengths, context = storage.core.length[slots], self.state.size[slots] - 1
        tokens = distinct_placeholders(storage.tokens[slots, : int(lengths.max())])
        steps = torch.arange(tokens.shape[1], device=self.device)
        candidates = (steps >= context[:, None]) & (steps < lengths[:, None]) & (tokens >= 0)
        follows_last = tokens.roll(1, 1) == storage.core.last_token[slots, None]
        rows, places = (candidates & (follows_last | (context[:, None] == 0))).nonzero().unbind(1)
        back = 1
        while len(rows):
            done = context[rows] <= back
            ban_(logits, rows[done], tokens[rows[done], places[done]])
            rows, places, back = rows[~done], places[~done], back + 1
            same = tokens[rows, places - back] == tokens[rows, lengths[rows] - back]
            rows, places = rows[same], places[same]
