"""XTC sampling, which excludes the top choices."""

import math

import torch
from torch import Tensor

from decoding.kernels.protocol import ROUNDING, Stage
from decoding.layers.base import BaseSamplingLayer, Values
from decoding.params import SamplingParams
from decoding.philox import Purpose, uniforms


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
        streams = zip(
            storage.core.seed[slots].tolist(), storage.generated(slots).tolist(), strict=True
        )
        coins = [uniforms(seed, position, Purpose.XTC)[0] for seed, position in streams]
        coin = torch.tensor(coins, dtype=torch.float64, device=self.device)
        log_probs = logits.log_softmax(1, dtype=torch.float64)
        top = (log_probs >= state.threshold[slots, None].double().log()) & (logits > -math.inf)
        top &= (coin < state.probability[slots])[:, None]
        # Of equal tokens, the one with the highest id ranks last.
        last = logits.shape[1] - 1 - logits.where(top, math.inf).flip(1).argmin(1, keepdim=True)
        logits.masked_fill_(top.scatter_(1, last, False), -math.inf)
