"""Turns an LLM's logits into tokens: exact, repeatable, and in one read of the logits."""

from decoding.decoder import DynamicDecodeLayer
from decoding.params import SamplingParams
from decoding.result import Beam, DecodeResult, FinishReason, VerifyResult

__all__ = [
    "Beam",
    "DecodeResult",
    "DynamicDecodeLayer",
    "FinishReason",
    "SamplingParams",
    "VerifyResult",
]
