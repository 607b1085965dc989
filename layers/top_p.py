"""Top-p sampling, and the decay of p."""

import math

import torch
from torch import Tensor

from decoding.kernels.protocol import TINY, Plan, Route, TokenChange
from decoding.layers.base import Values
from decoding.layers.drawing import DrawingLayer
from decoding.params import SamplingParams


class TopPSamplingLayer(DrawingLayer):
    """Draws for the rows that have no k: from the nucleus, or from all tokens."""

    fields = {
        "p": torch.float32,
        "clipped": torch.int32,
        "log2_decay": torch.float32,
        "least": torch.float32,
        "reset_id": torch.int32,
        "decays_from": torch.int32,  # see top_p.cuh
    }
    _source = "top_p.cuh"
    _route = Route.OTHER_ROWS

    def pack(self, params: SamplingParams) -> Values:
        reset_id, decays = params.top_p_reset_id, params.top_p_decay < 1
        if reset_id is not None:
            self.capacity.require_id(reset_id, "top_p_reset_id")
        if params.top_p == 0 or (params.top_p == 1 and not decays):
            return None
        return {
            "p": max(params.top_p, TINY),
            "clipped": params.top_p_mode == "clipped",
            "log2_decay": math.log2(params.top_p_decay),
            "least": max(min(params.top_p, params.top_p_min), TINY),
            "reset_id": reset_id if decays and reset_id is not None else -1,
        }

    def _configure(self, plan: Plan, slots: Tensor) -> None:
        state = self.state
        steps = self._slots.storage.generated(slots) - state.decays_from[slots]
        p = (state.p[slots] * (steps * state.log2_decay[slots]).exp2()).maximum(state.least[slots])
        plan.top_p, plan.clipped = torch.where(p > 0, p, 1), state.clipped[slots] > 0

    def observe(self, change: TokenChange) -> None:
        state, storage = self.state, self._slots.storage
        reset_ids = state.reset_id[change.slots, None]
        if change.prompt or not (reset_ids >= 0).any():
            return
        for slot in change.slots[((change.tokens == reset_ids) & (reset_ids >= 0)).any(1)]:
            core = storage.core
            output = storage.tokens[slot, core.prompt_length[slot] : core.length[slot]]
            resets = (output == state.reset_id[slot]).nonzero()
            state.decays_from[slot] = resets[-1, 0] + 1 if len(resets) else 0
