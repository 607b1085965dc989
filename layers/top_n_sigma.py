"""Top-n-sigma sampling."""

import math

import torch
from torch import Tensor

from decoding.kernels.portable.rules import total
from decoding.kernels.protocol import TINY, Stage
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
        half = logits.amax(1, keepdim=True).mul_(0.5)
        present = torch.ne(logits, -math.inf, out=torch.empty_like(logits))
        # Halves cannot overflow, and shares of the greatest can be summed exactly.
        depths = torch.sub(half, logits, alpha=0.5).nan_to_num_(0, 0)
        unit, count = depths.amax(1, keepdim=True).clamp_(min=TINY), present.sum(1, keepdim=True)
        mean = total(depths.div_(unit)) / count
        variance = total(depths.sub_(mean).mul_(present).square_()) / count
        floor = half.sub_(variance.sqrt_().mul_(self.state.n[slots, None]).mul_(unit)).mul_(2)
        logits.masked_fill_(logits < floor.nan_to_num_(-math.inf, -math.inf, -math.inf), -math.inf)
