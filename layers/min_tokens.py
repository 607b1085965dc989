"""The minimum length of an output."""

import torch
from torch import Tensor

from decoding.kernels.portable.rules import ban_
from decoding.kernels.protocol import Stage
from decoding.layers.base import BaseSamplingLayer, Tables, Values
from decoding.layers.stop_criteria import pack_end_ids
from decoding.params import SamplingParams


class MinTokensLayer(BaseSamplingLayer):
    """Masks the `end_ids` and `min_tokens_ids` until `min_tokens` tokens have been generated."""

    stage = Stage.MASK
    fields = {"min_tokens": torch.int32, "count": torch.int32}
    _device_header = "min_tokens.cuh"
    _needs_history = False
    _shardable = True

    def tables(self) -> Tables:
        return {"end_ids": (torch.int32, self.capacity.max_end_ids)}

    def pack(self, params: SamplingParams) -> Values:
        if not (params.min_tokens and (params.end_ids or params.min_tokens_ids)):
            return None
        field = "end_ids and min_tokens_ids" if params.min_tokens_ids else "end_ids"
        ids = pack_end_ids({*params.end_ids, *params.min_tokens_ids}, field, self.capacity)
        return {"min_tokens": params.min_tokens, **ids}

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        short = self._slots.storage.generated(slots) < self.state.min_tokens[slots]
        places = torch.arange(self.capacity.max_end_ids, device=self.device)
        rows, places = (places < (self.state.count[slots] * short)[:, None]).nonzero(as_tuple=True)
        ban_(logits, rows, self.state.end_ids[slots[rows], places])
