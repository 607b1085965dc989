"""A token for rows that would fail."""

import torch
from torch import Tensor

from decoding.kernels.protocol import Stage
from decoding.layers.base import BaseSamplingLayer, Values
from decoding.params import SamplingParams


class FallbackLayer(BaseSamplingLayer):
    """Gives `fallback_id` to a row with a NaN or with no token left, so that its request goes on.

    It is for engines that cannot be told of a finish.
    """

    stage = Stage.FINISH
    fields = {"token": torch.int32}
    _device_header = "fallback.cuh"
    _needs_history = False

    def pack(self, params: SamplingParams) -> Values:
        if params.fallback_id is None:
            return None
        self.capacity.require_id(params.fallback_id, "fallback_id")
        return {"token": params.fallback_id}

    def _rescue(self, slots: Tensor) -> Tensor:
        return self.state.token[slots]
