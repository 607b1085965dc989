"""The temperature."""

import torch
from torch import Tensor

from decoding.kernels.portable.rules import divide_
from decoding.kernels.protocol import TINY, Stage
from decoding.layers.base import BaseSamplingLayer, Values
from decoding.params import SamplingParams


class TemperatureLayer(BaseSamplingLayer):
    """Divides by `temperature`. At 0 it changes nothing, and the top-k layer draws greedily.

    It leaves requests with `temperature_last` or `dynatemp_range` to `DynamicTemperatureLayer`.
    """

    stage = Stage.TEMPERATURE
    fields = {"temperature": torch.float32}
    _device_header = "temperature.cuh"
    _needs_history = False
    _shardable = True
    _ignores_spare = True

    def pack(self, params: SamplingParams) -> Values:
        if params.temperature in (0, 1) or params.temperature_last or params.dynatemp_range:
            return None
        return {"temperature": max(params.temperature, TINY)}

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        divide_(logits, self.state.temperature.index_select(0, slots).unsqueeze(1))
