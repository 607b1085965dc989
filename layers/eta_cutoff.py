"""Eta sampling: a cutoff that falls as the entropy rises."""

import math

import torch
from torch import Tensor

from decoding.kernels.portable.rules import Softmax
from decoding.kernels.protocol import ROUNDING, TINY, Stage
from decoding.layers.base import BaseSamplingLayer, Values
from decoding.layers.epsilon_cutoff import cut_
from decoding.params import SamplingParams


class EtaCutoffLayer(BaseSamplingLayer):
    """Keeps the best tokens, and those that reach min(eta, sqrt(eta) * exp(-entropy))."""

    stage = Stage.LATE_FILTER
    fields = {"cutoff": torch.float32, "root": torch.float32}
    _device_header = "eta_cutoff.cuh"
    _needs_history = False

    def pack(self, params: SamplingParams) -> Values:
        if not (eta := params.eta_cutoff):
            return None
        return {"cutoff": max(eta * ROUNDING, TINY), "root": math.sqrt(eta)}

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        softmax = Softmax(logits)
        adaptive = self.state.root[slots, None] * softmax.entropy().neg_().exp_()
        cut_(logits, softmax, adaptive.minimum(self.state.cutoff[slots, None]))
