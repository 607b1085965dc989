"""What a request may ask for beside its log-probs."""

import torch

from decoding.kernels.portable.rules import log_probs_at
from decoding.kernels.protocol import Scored, Stage
from decoding.layers.base import BaseSamplingLayer, Tables, Values
from decoding.params import SamplingParams
from decoding.result import DecodeResult


class ScoresLayer(BaseSamplingLayer):
    """Reports the drawn token's rank, and the log-probs of `logprob_ids`."""

    stage = Stage.REPORT
    fields = {"count": torch.int32, "ranks": torch.bool}
    _device_header = "scores.cuh"
    _needs_history = False

    def tables(self) -> Tables:
        # Few distinct sizes, so few compiles.
        return {"ids": (torch.int32, 128 if self.capacity.max_logprobs <= 128 else 512)}

    def pack(self, params: SamplingParams) -> Values:
        if not ((ids := params.logprob_ids) or params.return_rank):
            return None
        if ids:
            what = f"logprobs={params.logprobs} with {len(ids)} logprob_ids"
            self.capacity.require("max_logprobs", (params.logprobs or 0) + len(ids), what)
            self.capacity.require_id(max(ids), "logprob_ids")
        return {"count": len(ids), "ranks": params.return_rank, "ids": ids}

    def _report(self, scored: Scored, result: DecodeResult) -> None:
        slots, values, tokens, rows = scored
        ranks = (values >= values.gather(1, tokens[:, None])).count_nonzero(1)
        result.ranks[rows] = ranks * self.state.ranks[slots]
        counts = self.state.count[slots, None]
        if most := int(counts.max()):
            given = torch.arange(most, device=self.device) < counts
            ids = self.state.ids[slots, :most].long() * given
            row, place = given.nonzero(as_tuple=True)
            at = rows[row], self._slots.storage.core.logprobs[slots[row]] + place
            result.top_ids[at], result.top_log_probs[at] = (
                ids[given],
                log_probs_at(values, ids)[given],
            )
