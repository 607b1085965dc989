"""Top-h sampling."""

import math

import torch
from torch import Tensor

from decoding.kernels.protocol import ROUNDING, Stage
from decoding.layers.base import BaseSamplingLayer, Values
from decoding.params import SamplingParams

_LEADERS = 100


class TopHLayer(BaseSamplingLayer):
    """Keeps the best tokens while they hold at most the share `top_h` of the entropy.

    As in transformers, that is the entropy of the best 100 tokens by themselves.
    """

    stage = Stage.EARLY_FILTER
    fields = {"share": torch.float32}
    _device_header = "top_h.cuh"
    _needs_history = False

    def pack(self, params: SamplingParams) -> Values:
        return None if params.top_h is None else {"share": params.top_h / ROUNDING}

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        values = logits.topk(min(_LEADERS, logits.shape[1])).values
        depths = values[:, :1] - values
        weights = (-depths).exp()
        log_total = weights[:, 1:].sum(1, keepdim=True).log1p()
        terms = torch.where(weights > 0, weights * (depths + log_total), 0)
        through = terms.cumsum(1)
        within = (through <= self.state.share[slots, None] * through[:, -1:]) & (terms > 0)
        count = within.sum(1, keepdim=True).clamp(min=1)
        last = values.gather(1, count - 1)
        tied, room = logits == last, count - (values > last).sum(1, keepdim=True)
        logits.masked_fill_((logits < last) | (tied & (tied.cumsum(1) > room)), -math.inf)
