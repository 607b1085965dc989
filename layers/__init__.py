"""The layers. Each works alone, and `DynamicDecodeLayer` runs them all."""

from decoding.kernels.protocol import TokenChange
from decoding.layers.base import BaseSamplingLayer
from decoding.layers.beam_search import BeamSearchLayer
from decoding.layers.min_p import MinPLayer
from decoding.layers.penalty import PenaltyLayer
from decoding.layers.stop_criteria import StopCriteriaLayer
from decoding.layers.token_bitmask import TokenBitmaskLayer
from decoding.layers.top_k import TopKSamplingLayer
from decoding.layers.top_p import TopPSamplingLayer

__all__ = [
    "BaseSamplingLayer",
    "BeamSearchLayer",
    "MinPLayer",
    "PenaltyLayer",
    "StopCriteriaLayer",
    "TokenBitmaskLayer",
    "TokenChange",
    "TopKSamplingLayer",
    "TopPSamplingLayer",
]
