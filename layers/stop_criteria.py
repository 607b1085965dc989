"""End ids and length limits."""

from typing import Any

import torch
from torch import Tensor

from decoding.capacity import Capacity
from decoding.kernels.protocol import Stage
from decoding.layers.base import BaseSamplingLayer, Tables, Values
from decoding.layers.core.inputs import BatchSlots
from decoding.params import INT32_MAX, SamplingParams
from decoding.result import FinishReason


def pack_end_ids(ids: set[int], field: str, capacity: Capacity) -> dict[str, Any]:
    """The field `count` and the table `end_ids`, in order."""
    capacity.require("max_end_ids", len(ids), f"this list of {field}")
    capacity.require_id(max(ids, default=0), field)
    return {"count": len(ids), "end_ids": sorted(ids)}


class StopCriteriaLayer(BaseSamplingLayer):
    """Finishes a request at one of its `end_ids`, or after `max_tokens`.

    It judges each token as that is added: by a draw, or, when it stands alone, by `append`.
    """

    stage = Stage.FINISH
    fields = {"count": torch.int32, "max_tokens": torch.int32}
    _device_header = "stop_criteria.cuh"
    _needs_history = False
    _shardable = True

    def tables(self) -> Tables:
        return {"end_ids": (torch.int32, self.capacity.max_end_ids)}

    def pack(self, params: SamplingParams) -> Values:
        if not params.end_ids and params.max_tokens is None:
            return None
        ends = pack_end_ids(set(params.end_ids), "end_ids", self.capacity)
        return {"max_tokens": INT32_MAX if params.max_tokens is None else params.max_tokens, **ends}

    def _finish_at_start(self, params: SamplingParams) -> FinishReason:
        return FinishReason.LENGTH if params.max_tokens == 0 else FinishReason.NONE

    def forward(self, logits: Tensor | None, batch_slots: BatchSlots) -> Tensor:
        """Return the int32 finish reasons of these slots. `logits` is not read."""
        return self._slots.storage.outcome(self._slots.device_slots(batch_slots)).finish_reasons

    def _finish(self, slots: Tensor, lengths: Tensor) -> Tensor:
        storage, state = self._slots.storage, self.state
        full = lengths - storage.core.prompt_length[slots, None] >= state.max_tokens[slots, None]
        reasons = full * FinishReason.LENGTH
        if most := self._most("count", self.capacity.max_end_ids):
            places = torch.arange(most, device=self.device).minimum(state.count[slots, None] - 1)
            ids = state.end_ids[slots[:, None], places].long()
            tokens = storage.tokens_at(slots, lengths - 1)
            nearest = ids.gather(1, torch.searchsorted(ids, tokens).clamp_(max=most - 1))
            reasons.masked_fill_((nearest == tokens) & (places[:, :1] == 0), FinishReason.END_ID)
        return reasons
