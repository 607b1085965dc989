"""XTC sampling, which excludes the top choices."""

import math

import torch
from torch import Tensor

from decoding.kernels.portable.rules import ONCE, Softmax, as_share, shares
from decoding.kernels.protocol import ROUNDING, Stage
from decoding.kernels.rows import may
from decoding.layers.base import BaseSamplingLayer, Values
from decoding.params import SamplingParams
from decoding.philox import Purpose


class XtcLayer(BaseSamplingLayer):
    """In a share `xtc_probability` of steps, keeps only the last token that has `xtc_threshold`.

    Less likely tokens stay. The seed and the output's length decide whether a step is affected.
    """

    stage = Stage.LATE_FILTER
    fields = {"probability": torch.float32, "threshold": torch.float32}
    _device_header = "xtc.cuh"
    _needs_history = False

    def pack(self, params: SamplingParams) -> Values:
        if not params.xtc_probability or params.xtc_threshold > 0.5:
            return None
        return {"probability": params.xtc_probability, "threshold": params.xtc_threshold * ROUNDING}

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        storage, state = self._slots.storage, self.state
        coin = shares(storage.core.seed[slots], storage.generated(slots), (Purpose.XTC, ONCE))[0]
        if not may(acts := coin < as_share(state.probability[slots, None])):
            return
        softmax = Softmax(logits)
        top = (softmax.weights >= state.threshold[slots, None] * softmax.mass) & (
            logits > -math.inf
        )
        top &= acts
        # Of equal tokens, the one with the highest id ranks last.
        last = logits.shape[1] - 1 - logits.where(top, math.inf).flip(1).argmin(1, keepdim=True)
        logits.masked_fill_(top.scatter_(1, last, False), -math.inf)
