"""The layers. Each works alone, and `DynamicDecodeLayer` runs them all."""

from decoding.kernels.protocol import Stage, TokenChange
from decoding.layers.allowed_ids import AllowedIdsLayer
from decoding.layers.bad_words import BadWordsLayer
from decoding.layers.base import BaseSamplingLayer
from decoding.layers.beam_search import BeamSearchLayer
from decoding.layers.dry import DryLayer
from decoding.layers.epsilon_cutoff import EpsilonCutoffLayer
from decoding.layers.eta_cutoff import EtaCutoffLayer
from decoding.layers.min_p import MinPLayer
from decoding.layers.no_repeat_ngram import NoRepeatNgramLayer
from decoding.layers.penalty import PenaltyLayer
from decoding.layers.speculative import SpeculativeLayer
from decoding.layers.stop_criteria import StopCriteriaLayer
from decoding.layers.stop_words import StopWordsLayer
from decoding.layers.thinking_budget import ThinkingBudgetLayer
from decoding.layers.token_bitmask import TokenBitmaskLayer
from decoding.layers.top_h import TopHLayer
from decoding.layers.top_k import TopKSamplingLayer
from decoding.layers.top_n_sigma import TopNSigmaLayer
from decoding.layers.top_p import TopPSamplingLayer
from decoding.layers.typical import TypicalLayer
from decoding.layers.xtc import XtcLayer

__all__ = [
    "AllowedIdsLayer",
    "BadWordsLayer",
    "BaseSamplingLayer",
    "BeamSearchLayer",
    "DryLayer",
    "EpsilonCutoffLayer",
    "EtaCutoffLayer",
    "MinPLayer",
    "NoRepeatNgramLayer",
    "PenaltyLayer",
    "SpeculativeLayer",
    "Stage",
    "StopCriteriaLayer",
    "StopWordsLayer",
    "ThinkingBudgetLayer",
    "TokenBitmaskLayer",
    "TokenChange",
    "TopHLayer",
    "TopKSamplingLayer",
    "TopNSigmaLayer",
    "TopPSamplingLayer",
    "TypicalLayer",
    "XtcLayer",
]
