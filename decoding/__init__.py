"""Turns an LLM's logits into tokens: exact, repeatable, and in one read of the logits."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from decoding.decoder import DynamicDecodeLayer
from decoding.params import SamplingParams
from decoding.request_state import RequestState
from decoding.result import Beam, DecodeResult, FinishReason, VerifyResult
from decoding.stop_strings import StopStrings

__all__ = [
    "Beam",
    "DecodeResult",
    "DynamicDecodeLayer",
    "FinishReason",
    "RequestState",
    "SamplingParams",
    "StopStrings",
    "VerifyResult",
    "hf",
    "ops",
]

if TYPE_CHECKING:
    from decoding import hf, ops
else:

    def __getattr__(name: str) -> ModuleType:
        """Import `hf` and `ops` when they are first used."""
        if name in ("hf", "ops"):
            return importlib.import_module(f"decoding.{name}")
        raise AttributeError(f"module 'decoding' has no attribute {name!r}")
