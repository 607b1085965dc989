"""Top-p sampling, and the decay of p."""

import functools
import math

import torch
from torch import Tensor

from decoding.kernels.protocol import TINY, Plan, Route
from decoding.kernels.storage import Reader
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

    @functools.cached_property
    def _read(self) -> Reader:
        return Reader(self._slots.storage, self.state._section)

    def _configure(self, plan: Plan, slots: Tensor) -> None:
        states, ps = self._read(slots), []
        for slot, state, steps in zip(slots.tolist(), states, plan.positions, strict=True):
            if state.log2_decay and state.reset_id >= 0:
                steps = self._steps_since(slot, state.reset_id)
            ps.append(max(state.p * 2 ** (steps * state.log2_decay), state.least) or 1)
        plan.top_p = torch.tensor(ps, dtype=torch.float32, device=self.device)
        if any(clipped := [state.clipped > 0 for state in states]):
            plan.clipped = torch.tensor(clipped, device=self.device)
        if any(joint := [state.joint > 0 for state in states]):
            plan.joint = torch.tensor(joint, device=self.device)

    def _steps_since(self, slot: int, token: int) -> int:
        """How many tokens of the slot's output follow the last `token`; all, if there is none."""
        storage = self._slots.storage
        output = storage.tokens[slot, storage.core.prompt_length[slot] : storage.core.length[slot]]
        places = (output == token).nonzero()
        return len(output) - (int(places[-1]) + 1 if len(places) else 0)
