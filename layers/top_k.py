"""Top-k sampling."""

import torch
from torch import Tensor

from decoding.kernels.protocol import Plan, Route
from decoding.layers.base import Values
from decoding.layers.drawing import DrawingLayer
from decoding.params import SamplingParams


class TopKSamplingLayer(DrawingLayer):
    """Draws for the rows that have a k, applying their p too. A greedy row has k = 1."""

    fields = {"k": torch.int32}
    _source = "top_k.cuh"
    _route = Route.TOP_K_ROWS

    def pack(self, params: SamplingParams) -> Values:
        if params.temperature == 0 or (params.top_p == 0 and params.top_k <= 0):
            return {"k": 1}
        return {"k": params.top_k} if 0 < params.top_k < self.capacity.vocab_size else None

    def _configure(self, plan: Plan, slots: Tensor) -> None:
        plan.top_k = self.state.k.index_select(0, slots)
