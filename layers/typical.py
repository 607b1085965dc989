"""Locally typical sampling."""

import math

import torch
from torch import Tensor

from decoding.kernels.portable.rules import Cdf, Softmax, as_share, by_cell, part
from decoding.kernels.protocol import ROUNDING, TINY, Stage
from decoding.kernels.rows import may, on_host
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
        softmax = Softmax(logits)
        mean, p = softmax.mean_level(), self.state.p[slots, None]
        distances, masses = softmax.levels.sub_(mean).abs_(), softmax.masses
        last = by_cell(lambda mass, p: part(mass, as_share(p)) - 1, softmax.mass, p)
        width = logits.shape[1]
        count = 64 if on_host(logits) else width  # most sets are small, and a whole sort is slow
        while True:
            nearest, ids = (
                distances.topk(count, largest=False) if count < width else distances.sort()
            )
            cdf = Cdf(masses.gather(1, ids))
            if count >= width or not may(cdf.total <= last):
                break
            count *= 16
        logits.masked_fill_(distances > nearest.gather(1, cdf.find(last)), -math.inf)
