"""The layers of a default decoder."""

from decoding.capacity import Capacity
from decoding.layers.base import LayerFactory
from decoding.layers.bias import DenseBiasLayer, LogitBiasLayer
from decoding.layers.min_p import LateMinPLayer, MinPLayer
from decoding.layers.min_tokens import MinTokensLayer
from decoding.layers.penalty import PenaltyLayer
from decoding.layers.stop_criteria import StopCriteriaLayer
from decoding.layers.temperature import TemperatureLayer
from decoding.layers.token_bitmask import TokenBitmaskLayer
from decoding.layers.top_k import TopKSamplingLayer
from decoding.layers.top_p import TopPSamplingLayer


def default_layers(capacity: Capacity) -> list[LayerFactory]:
    """In the order in which they act. Users' layers come between the penalties and the masks."""
    return [
        LogitBiasLayer,
        *[DenseBiasLayer] * capacity.dense_bias,
        PenaltyLayer,
        MinTokensLayer,
        TokenBitmaskLayer,
        TemperatureLayer,
        MinPLayer,
        TopKSamplingLayer,
        TopPSamplingLayer,
        LateMinPLayer,
        StopCriteriaLayer,
    ]
