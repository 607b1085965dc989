"""A fixed set of tokens to choose from."""

import torch
from torch import Tensor

from decoding.kernels.portable.rules import apply_bitmask
from decoding.kernels.protocol import Stage
from decoding.layers.base import BaseSamplingLayer, Tables, Values
from decoding.params import SamplingParams


class AllowedIdsLayer(BaseSamplingLayer):
    """Masks every token that is not among the `allowed_ids`, of which there may be any number."""

    stage = Stage.MASK
    fields = {"count": torch.int32}  # of words in `bits`
    _device_header = "allowed_ids.cuh"
    _needs_history = False
    _shardable = True

    def tables(self) -> Tables:
        return {"bits": (torch.int32, self.capacity.table_width // 32)}

    def pack(self, params: SamplingParams) -> Values:
        if (ids := params.allowed_ids) is None:
            return None
        self.capacity.require_id(highest := max(ids), "allowed_ids")
        count = highest // 32 + 1
        bits = bytearray(4 * count)
        for token in ids:
            bits[token >> 3] |= 1 << (token & 7)
        return {"count": count, "bits": bits}

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        counts = self.state.count[slots, None]
        bits = self.state.bits[slots, : self._most("count", self.capacity.table_width // 32)]
        apply_bitmask(logits, bits * (torch.arange(bits.shape[1], device=self.device) < counts))
