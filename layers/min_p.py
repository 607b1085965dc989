"""Min-p, before top-k or after top-p."""

from collections.abc import Sequence

import torch
from torch import Tensor

from decoding.kernels.portable.rules import keep_min_p
from decoding.kernels.protocol import TINY, Stage
from decoding.layers.base import BaseSamplingLayer, LayerFactory, Values
from decoding.params import SamplingParams


class MinPLayer(BaseSamplingLayer):
    """Keeps the tokens with at least `min_p` times the best probability.

    In a decoder it leaves requests with `min_p_last` to `LateMinPLayer`.
    """

    stage = Stage.EARLY_FILTER
    fields = {"min_p": torch.float32}
    _device_header = "min_p.cuh"
    _needs_history = False
    _shardable = True
    _ignores_spare = True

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
    _device_header = "late_min_p.cuh"
