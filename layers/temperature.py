"""The temperature."""

import math

import torch
from torch import Tensor

from decoding.kernels.protocol import SHIFT_FROM, TINY, Stage
from decoding.layers.base import BaseSamplingLayer, Values
from decoding.params import SamplingParams


def divide_(logits: Tensor, temperature: Tensor) -> None:
    """Divide rows by temperatures `[n, 1]`, shifting those whose quotients would lose precision."""
    top = logits.amax(1, keepdim=True)
    pairs = zip(top.tolist(), temperature.tolist(), strict=True)
    if not all(abs(best) < SHIFT_FROM * divisor for (best,), (divisor,) in pairs):
        shifted = top.isfinite() & (temperature != 1) & (top.abs() > SHIFT_FROM * temperature)
        logits -= torch.where(shifted, top, 0)
        # Beside a +inf, which wins, no other logit may become one.
        temperature = torch.where(top == math.inf, 1, temperature)
    logits /= temperature


class TemperatureLayer(BaseSamplingLayer):
    """Divides by `temperature`. At 0 it changes nothing, and the top-k layer draws greedily."""

    stage = Stage.TEMPERATURE
    fields = {"temperature": torch.float32}
    _source = "temperature.cuh"

    def pack(self, params: SamplingParams) -> Values:
        if params.temperature in (0, 1):
            return None
        return {"temperature": max(params.temperature, TINY)}

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        divide_(logits, self.state.temperature[slots, None])
