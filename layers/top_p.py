"""Top-p sampling, and the decay of p."""

import math
import operator

import torch
from torch import Tensor

from decoding.kernels.protocol import TINY, Plan, Route
from decoding.kernels.rows import bound
from decoding.layers.base import Values
from decoding.layers.drawing import DrawingLayer
from decoding.layers.top_k import top_k_of
from decoding.params import SamplingParams


def has_top_p(params: SamplingParams) -> bool:
    """Whether the request's top-p is, or will decay to, one that removes tokens."""
    return params.top_p > 0 and (params.top_p < 1 or params.top_p_decay < 1)


class TopPSamplingLayer(DrawingLayer):
    """Draws for the rows that have no k: from the nucleus, or from all tokens."""

    fields = {
        "p": torch.float32,
        "clipped": torch.bool,
        "joint": torch.bool,
        "log2_decay": torch.float32,
        "least": torch.float32,
        "reset_id": torch.int32,
        "decays_from": torch.int32,  # kept by the kernels only: see top_p.cuh
    }
    _device_header = "top_p.cuh"
    _shardable = True
    _route = Route.OTHER_ROWS

    def pack(self, params: SamplingParams) -> Values:
        reset_id, decays = params.top_p_reset_id, params.top_p_decay < 1
        if reset_id is not None:
            self.capacity.require_id(reset_id, "top_p_reset_id")
        if not has_top_p(params):
            return None
        return {
            "p": max(params.top_p, TINY),
            "clipped": params.top_p_mode == "clipped",
            "joint": params.top_p_joint and top_k_of(params, self.capacity.vocab_size) > 1,
            "log2_decay": math.log2(params.top_p_decay),
            "least": max(min(params.top_p, params.top_p_min), TINY),
            "reset_id": reset_id if decays and reset_id is not None else -1,
        }

    def _reads_history(self, params: SamplingParams) -> bool:
        return params.top_p_decay < 1 and params.top_p_reset_id is not None

    def _configure(self, plan: Plan, slots: Tensor) -> None:
        state = self.state
        p = state.p.index_select(0, slots)
        if self._any("log2_decay"):
            steps = plan.positions
            if self._any("reset_id", lambda token: token >= 0):
                steps = steps.minimum(self._steps_since_reset(slots))
            p = (p * (steps * state.log2_decay[slots]).exp2_()).maximum(state.least[slots])
        plan.top_p = p.masked_fill_(p == 0, 1) if self._any("p", operator.not_) else p
        if self._any("clipped"):
            plan.clipped = state.clipped.index_select(0, slots)
        if plan.top_k is not None and self._any("joint"):
            plan.joint = state.joint.index_select(0, slots)

    def _steps_since_reset(self, slots: Tensor) -> Tensor:
        """How many tokens of each sequence follow the last reset id; all, if there is none."""
        storage, wanted = self._slots.storage, self.state.reset_id[slots, None]
        lengths = storage.core.length[slots]
        width = bound(lengths, self.capacity.max_seq_len)
        ends = torch.arange(1, width + 1, dtype=torch.int32, device=self.device)
        tokens = storage.tokens[slots.clamp(max=storage.spare - 1), :width]  # the spare has none
        resets = (tokens == wanted) & (ends <= lengths[:, None])
        return lengths - (ends * resets).amax(1)
