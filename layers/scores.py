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
        rows.put_(result.ranks, ranks * self.state.ranks[slots])
        if most := self._most("count", self.capacity.max_logprobs):
            ids = self.state.ids[slots, :most].long()
            places = torch.arange(self.capacity.max_logprobs, device=self.device)
            places = places - self._slots.storage.core.logprobs[slots, None]
            given = (places >= 0) & (places < self.state.count[slots, None])
            ids = ids.gather(1, places.mul_(given)) * given
            for top, new in (
                (result.top_ids, ids),
                (result.top_log_probs, log_probs_at(values, ids)),
            ):
                rows.put_(top, torch.where(given, new, rows.take(top)))
