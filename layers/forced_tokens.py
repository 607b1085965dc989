"""The tokens with which translation and summary models must begin and end."""

import torch
from torch import Tensor

from decoding.kernels.portable.rules import ceilings
from decoding.kernels.protocol import Stage
from decoding.kernels.rows import bound, may
from decoding.layers.base import BaseSamplingLayer, Tables, Values
from decoding.params import INT32_MAX, SamplingParams


class ForcedTokensLayer(BaseSamplingLayer):
    """Leaves `forced_bos_token_id` or `forced_eos_token_id` alone in its step, at 0."""

    stage = Stage.FORCE
    fields = {"count": torch.int32, "max_tokens": torch.int32, "begins": torch.bool}
    _device_header = "forced_tokens.cuh"
    _ignores_spare = True
    _needs_history = False
    _shardable = True

    def tables(self) -> Tables:
        return {"ids": (torch.int32, 1 + self.capacity.max_end_ids)}  # the first, and `count` last

    def pack(self, params: SamplingParams) -> Values:
        first, last = params.forced_bos_token_id, set(params.forced_eos_token_id)
        if first is None and not last:
            return None
        self.capacity.require("max_end_ids", len(last), "this forced_eos_token_id")
        self.capacity.require_id(max(last, default=0), "forced_eos_token_id")
        self.capacity.require_id(first or 0, "forced_bos_token_id")
        return {
            "count": len(last),
            "max_tokens": params.max_tokens or INT32_MAX,
            "begins": first is not None,
            "ids": (first or 0, *last),
        }

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        storage, state = self._slots.storage, self.state
        lengths, generated = storage.core.length[slots, None], storage.generated(slots)[:, None]
        counts = state.count[slots, None]
        ends = generated + 1 >= state.max_tokens[slots, None]
        ends = (ends | (lengths + 1 >= self.capacity.max_seq_len)) & (counts > 0)
        forces = ends | (state.begins[slots, None] & (generated == 0) & (lengths <= 1))
        if not may(forces):
            return
        places = torch.arange(bound(counts, self.capacity.max_end_ids), device=self.device)
        ids = state.ids[slots[:, None], (places + 1).minimum(counts) * ends].long()
        z = logits.gather(1, ids)
        logits.clamp_(max=ceilings(forces))
        logits.scatter_(1, ids, z.masked_fill_(forces & ~z.isnan(), 0))
