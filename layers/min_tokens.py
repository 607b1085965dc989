"""The minimum length of an output."""

import torch
from torch import Tensor

from decoding.kernels.portable.rules import ban_
from decoding.kernels.protocol import Stage
from decoding.kernels.rows import bound
from decoding.layers.base import BaseSamplingLayer, Tables, Values
from decoding.layers.stop_criteria import pack_end_ids
from decoding.params import SamplingParams


class MinTokensLayer(BaseSamplingLayer):
    """Masks the `end_ids` and `min_tokens_ids` until `min_tokens` tokens have been generated.

    It also masks the `begin_suppress_tokens` in the first step that is not forced.
    """

    stage = Stage.MASK
    fields = {
        "min_tokens": torch.int32,
        "count": torch.int32,
        "at_begin": torch.int32,  # how many ids follow those
        "forced": torch.bool,  # there is a `forced_bos_token_id`
    }
    _device_header = "min_tokens.cuh"
    _ignores_spare = True
    _needs_history = False
    _shardable = True

    def tables(self) -> Tables:
        return {"end_ids": (torch.int32, 2 * self.capacity.max_end_ids)}

    def pack(self, params: SamplingParams) -> Values:
        early = {*params.end_ids, *params.min_tokens_ids} if params.min_tokens else set()
        if not (early or params.begin_suppress_tokens):
            return None
        field = "end_ids and min_tokens_ids" if params.min_tokens_ids else "end_ids"
        ends = pack_end_ids(early, field, self.capacity)
        first = pack_end_ids(
            {*params.begin_suppress_tokens}, "begin_suppress_tokens", self.capacity
        )
        return {
            "min_tokens": params.min_tokens,
            "count": ends["count"],
            "at_begin": first["count"],
            "forced": params.forced_bos_token_id is not None,
            "end_ids": (*ends["end_ids"], *first["end_ids"]),
        }

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        state, storage = self.state, self._slots.storage
        generated, count = storage.generated(slots), state.count[slots]
        begins = generated == (state.forced[slots] & (storage.core.prompt_length[slots] <= 1))
        first = count * (generated >= state.min_tokens[slots])
        end = count + state.at_begin[slots] * begins
        places = torch.arange(bound(end, state.end_ids.shape[1]), device=self.device)
        banned = (places >= first[:, None]) & (places < end[:, None])
        ban_(logits, state.end_ids[slots, : len(places)].long(), banned)
