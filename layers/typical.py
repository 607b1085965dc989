"""Locally typical sampling."""

import math

import torch
from torch import Tensor

from decoding.kernels.protocol import ROUNDING, TINY, Stage
from decoding.layers.base import BaseSamplingLayer, Values
from decoding.params import SamplingParams


class TypicalLayer(BaseSamplingLayer):
    """Keeps the tokens whose surprise is closest to the entropy, until they hold `typical_p`.

    Tokens as close as the last of those are kept too, as in transformers.
    """

    stage = Stage.LATE_FILTER
    fields = {"p": torch.float32}
    _device_header = "typical.cuh"
    _needs_history = False

    def pack(self, params: SamplingParams) -> Values:
        return {"p": max(params.typical_p * ROUNDING, TINY)} if params.typical_p < 1 else None

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        p = self.state.p[slots, None].double()
        log_probs = logits.log_softmax(1, dtype=torch.float64)
        probs = log_probs.exp()
        distances = (log_probs - (probs * log_probs).nansum(1, keepdim=True)).abs_()
        count = 64  # most sets are small, and a sort of the whole row is slow
        while True:
            nearest, ids = distances.topk(min(count, logits.shape[1]), largest=False)
            short = probs.gather(1, ids).cumsum(1) < p
            if count >= logits.shape[1] or not short[:, -1].any():
                break
            count *= 16
        radius = nearest.gather(1, short[:, :-1].sum(1, keepdim=True))
        logits.masked_fill_(distances > radius, -math.inf)
