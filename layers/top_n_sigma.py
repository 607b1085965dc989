"""Top-n-sigma sampling."""

import math

import torch
from torch import Tensor

from decoding.kernels.protocol import Stage
from decoding.layers.base import BaseSamplingLayer, Values
from decoding.params import SamplingParams


class TopNSigmaLayer(BaseSamplingLayer):
    """Keeps the logits within `top_n_sigma` standard deviations of the best.

    The deviation is that of the logits above -inf, so the temperature does not change the set.
    """

    stage = Stage.EARLY_FILTER
    fields = {"n": torch.float32}
    _device_header = "top_n_sigma.cuh"
    _needs_history = False

    def pack(self, params: SamplingParams) -> Values:
        return {"n": params.top_n_sigma} if params.top_n_sigma else None

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        top, masked = logits.amax(1, keepdim=True).double(), logits == -math.inf
        depths = (top - logits).masked_fill_(masked, 0)
        count = (~masked).sum(1, keepdim=True)
        mean = depths.sum(1, keepdim=True) / count
        variance = depths.square_().sum(1, keepdim=True) / count - mean.square()
        floor = top - self.state.n[slots, None] * variance.clamp(min=0).sqrt()
        logits.masked_fill_(logits < floor.to(logits.dtype), -math.inf)
