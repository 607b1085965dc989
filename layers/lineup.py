"""The layers of a default decoder."""

from decoding.capacity import Capacity
from decoding.kernels.protocol import Stage
from decoding.layers.allowed_ids import AllowedIdsLayer
from decoding.layers.bad_words import BadWordsLayer
from decoding.layers.base import LayerFactory
from decoding.layers.bias import LateLogitBiasLayer, bias_layers
from decoding.layers.dry import DryLayer
from decoding.layers.dynamic_temperature import DynamicTemperatureLayer, LateTemperatureLayer
from decoding.layers.epsilon_cutoff import EpsilonCutoffLayer
from decoding.layers.eta_cutoff import EtaCutoffLayer
from decoding.layers.fallback import FallbackLayer
from decoding.layers.forced_tokens import ForcedTokensLayer
from decoding.layers.min_p import LateMinPLayer, MinPLayer
from decoding.layers.min_tokens import MinTokensLayer
from decoding.layers.no_repeat_ngram import NoRepeatNgramLayer
from decoding.layers.penalty import PenaltyLayer
from decoding.layers.scores import ScoresLayer
from decoding.layers.stop_criteria import StopCriteriaLayer
from decoding.layers.stop_words import StopWordsLayer
from decoding.layers.temperature import TemperatureLayer
from decoding.layers.thinking_budget import ThinkingBudgetLayer
from decoding.layers.token_bitmask import TokenBitmaskLayer
from decoding.layers.top_h import TopHLayer
from decoding.layers.top_k import TopKSamplingLayer
from decoding.layers.top_n_sigma import TopNSigmaLayer
from decoding.layers.top_p import TopPSamplingLayer
from decoding.layers.typical import TypicalLayer
from decoding.layers.xtc import XtcLayer


def default_layers(capacity: Capacity) -> list[LayerFactory]:
    """In the order in which they act. Users' layers come between the penalties and the masks."""
    return [
        *bias_layers(capacity),
        PenaltyLayer,
        LateLogitBiasLayer,
        DryLayer,
        MinTokensLayer,
        BadWordsLayer,
        NoRepeatNgramLayer,
        AllowedIdsLayer,
        TokenBitmaskLayer,
        ThinkingBudgetLayer,
        ForcedTokensLayer,
        TemperatureLayer,
        TopNSigmaLayer,
        DynamicTemperatureLayer,
        TopHLayer,
        MinPLayer,
        TopKSamplingLayer,
        TopPSamplingLayer,
        LateMinPLayer,
        TypicalLayer,
        EpsilonCutoffLayer,
        EtaCutoffLayer,
        XtcLayer,
        LateTemperatureLayer,
        StopCriteriaLayer,
        StopWordsLayer,
        FallbackLayer,
        ScoresLayer,
    ]


def layers_of(capacity: Capacity, *stages: Stage) -> list[LayerFactory]:
    """The default layers of some stages."""
    return [layer for layer in default_layers(capacity) if getattr(layer, "stage", None) in stages]
