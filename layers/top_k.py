"""Top-k sampling."""

import torch
from torch import Tensor

from decoding.kernels.portable.rules import has_top_k, is_greedy
from decoding.kernels.protocol import Plan, Route
from decoding.layers.base import Values
from decoding.layers.drawing import DrawingLayer
from decoding.layers.dynamic_temperature import cools_last
from decoding.params import SamplingParams


def top_k_of(params: SamplingParams, vocab_size: int) -> int:
    """The request's k: 1 if it is greedy, and 0 if it has none."""
    warmth = params.temperature + params.dynatemp_range or cools_last(params)
    if is_greedy(warmth, params.top_k, params.top_p):
        return 1
    return params.top_k if has_top_k(params.top_k, vocab_size) else 0


class TopKSamplingLayer(DrawingLayer):
    """Draws for the rows that have a k, applying their p too. A greedy row has k = 1."""

    fields = {"k": torch.int32}
    _device_header = "top_k.cuh"
    _needs_history = False
    _shardable = True
    _route = Route.TOP_K_ROWS

    def pack(self, params: SamplingParams) -> Values:
        k = top_k_of(params, self.capacity.vocab_size)
        return {"k": k} if k else None

    def _configure(self, plan: Plan, slots: Tensor) -> None:
        plan.top_k = self.state.k.index_select(0, slots)
        plan.most_k = most = self._most("k", self.capacity.vocab_size)
        plan.same_k = not self._any("k", lambda k: 0 < k < most)
