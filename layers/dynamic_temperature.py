"""A temperature that acts among the filters: by the entropy, or after them all."""

import math

import torch
from torch import Tensor

from decoding.kernels.portable.rules import Softmax, divide_
from decoding.kernels.protocol import TINY, Stage
from decoding.kernels.rows import may
from decoding.layers.base import BaseSamplingLayer, Values
from decoding.params import FLOAT32_MAX, SamplingParams


def cools_last(params: SamplingParams) -> bool:
    """Whether a temperature of 0 follows a filter that may remove the best token."""
    return (
        params.temperature_last
        and params.temperature == 0
        and (params.typical_p < 1 or params.xtc_probability > 0)
    )


class DynamicTemperatureLayer(BaseSamplingLayer):
    """Divides by a temperature within `dynatemp_range` of `temperature`, which the entropy sets.

    The definition is llama.cpp's. Requests with `temperature_last` are `LateTemperatureLayer`'s.
    """

    stage = Stage.EARLY_FILTER
    fields = {"least": torch.float32, "range": torch.float32, "exponent": torch.float32}
    _device_header = "dynamic_temperature.cuh"
    _needs_history = False

    def pack(self, params: SamplingParams) -> Values:
        temperature, spread, last = (
            params.temperature,
            params.dynatemp_range,
            params.temperature_last,
        )
        if not (spread or (last and temperature not in (0, 1)) or cools_last(params)):
            return None
        if last != (self.stage == Stage.LATE_FILTER):
            return None
        least = max(temperature - spread, TINY)
        most = min(max(temperature + spread, TINY), FLOAT32_MAX)
        return {"least": least, "range": most - least, "exponent": params.dynatemp_exponent}

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        state = self.state
        temperature, spread = state.least[slots, None], state.range[slots, None]
        if may(spread):
            entropy = Softmax(logits).entropy()
            most = (logits > -math.inf).sum(1, keepdim=True).clamp(min=2).float().log()
            share = (entropy / most).clamp(TINY, 1) ** state.exponent[slots, None]
            temperature = temperature + spread * share
        divide_(logits, temperature.nan_to_num(1))  # a row with no finite maximum has no entropy


class LateTemperatureLayer(DynamicTemperatureLayer):
    """The temperature after the filters, dynamic or not, as in llama.cpp and Ollama."""

    stage = Stage.LATE_FILTER
    _device_header = "late_temperature.cuh"
