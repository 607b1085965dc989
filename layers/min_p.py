"""Min-p, before top-k or after top-p."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from decoding.kernels.protocol import TINY, Stage
from decoding.layers.base import BaseSamplingLayer, LayerFactory, Values
from decoding.params import SamplingParams


def keep_min_p(logits: Tensor, min_p: Tensor) -> None:
    """Mask the tokens whose probability is below `min_p` `[n, 1]` times the best one's."""
    floor = logits.amax(1, keepdim=True) + min_p.to(logits.dtype).log()
    logits.masked_fill_(logits < floor, -math.inf)


class MinPLayer(BaseSamplingLayer):
    """Keeps the tokens with at least `min_p` times the best probability.

    In a decoder it leaves requests with `min_p_last` to `LateMinPLayer`.
    """

    stage = Stage.EARLY_FILTER
    fields = {"min_p": torch.float32}
    _source = "min_p.cuh"

    def _lineup(self) -> Sequence[LayerFactory]:
        return MinPLayer, LateMinPLayer

    def pack(self, params: SamplingParams) -> Values:
        if params.min_p and params.min_p_last == (self.stage == Stage.LATE_FILTER):
            return {"min_p": max(params.min_p, TINY)}
        return None

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        keep_min_p(logits, self.state.min_p[slots, None])


class LateMinPLayer(MinPLayer):
    """Min-p after top-p, as in transformers and llama.cpp."""

    stage = Stage.LATE_FILTER
    _source = "late_min_p.cuh"
