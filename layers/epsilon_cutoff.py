"""Epsilon sampling: a fixed cutoff on a token's probability."""

import math

import torch
from torch import Tensor

from decoding.kernels.portable.rules import ONE, Softmax
from decoding.kernels.protocol import ROUNDING, TINY, Stage
from decoding.layers.base import BaseSamplingLayer, Values
from decoding.params import SamplingParams


def cut_(logits: Tensor, softmax: Softmax, cutoff: Tensor) -> None:
    """Mask the tokens whose probability is below `cutoff` `[n, 1]`, but for the best."""
    logits.masked_fill_(softmax.weights < (cutoff * softmax.mass).clamp_(max=ONE), -math.inf)


class EpsilonCutoffLayer(BaseSamplingLayer):
    """Keeps the tokens with a probability of at least `epsilon_cutoff`, and always the best."""

    stage = Stage.LATE_FILTER
    fields = {"cutoff": torch.float32}
    _device_header = "epsilon_cutoff.cuh"
    _needs_history = False

    def pack(self, params: SamplingParams) -> Values:
        cutoff = params.epsilon_cutoff
        return {"cutoff": max(cutoff * ROUNDING, TINY)} if cutoff else None

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        cut_(logits, Softmax(logits), self.state.cutoff[slots, None])
