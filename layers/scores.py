"""What a request may ask for beside its log-probs."""

import math

import torch
from torch import Tensor

from decoding.kernels.portable.rules import entropy_of, log_probs_at
from decoding.kernels.protocol import WEIGHTLESS, Plan, Scored, Stage
from decoding.kernels.rows import Rows
from decoding.layers.base import BaseSamplingLayer, Tables, Values
from decoding.params import FLOAT32_MAX, SamplingParams
from decoding.result import DecodeResult


class ScoresLayer(BaseSamplingLayer):
    """Reports the token's rank, the log-probs of `logprob_ids`, the entropy and the kept set."""

    stage = Stage.REPORT
    fields = {"count": torch.int32} | dict.fromkeys(("ranks", "entropy", "kept"), torch.bool)
    _device_header = "scores.cuh"
    _needs_history = False

    def tables(self) -> Tables:
        # Few distinct sizes, so few compiles.
        return {"ids": (torch.int32, 128 if self.capacity.max_logprobs <= 128 else 512)}

    def pack(self, params: SamplingParams) -> Values:
        flags = {
            "ranks": params.return_rank,
            "entropy": params.return_entropy,
            "kept": params.return_kept,
        }
        if not ((ids := params.logprob_ids) or any(flags.values())):
            return None
        if ids:
            what = f"logprobs={params.logprobs} with {len(ids)} logprob_ids"
            self.capacity.require("max_logprobs", (params.logprobs or 0) + len(ids), what)
            self.capacity.require_id(max(ids), "logprob_ids")
        return {"count": len(ids), "ids": ids} | flags

    def _configure(self, plan: Plan, slots: Tensor) -> None:
        if self._any("kept"):
            kept = self.state.kept[slots]
            plan.needs_final = kept if plan.needs_final is None else plan.needs_final | kept

    def _report_kept(self, final: Tensor, wanted: Tensor, rows: Rows, result: DecodeResult) -> None:
        floor = final.amax(1, keepdim=True) - WEIGHTLESS * math.log(2)
        through = (final >= floor.clamp(min=-FLOAT32_MAX)).cumsum(1, dtype=torch.int32)
        count, room = through[:, -1:] * wanted[:, None], self.capacity.max_kept
        places = torch.arange(room, dtype=torch.int32, device=self.device).repeat(len(final), 1)
        ids = torch.searchsorted(through, places, right=True)
        rows.put_(result.num_kept, count[:, 0])
        rows.put_(result.kept_ids, ids.masked_fill_((places >= count) | (count > room), -1))

    def _report(self, scored: Scored, result: DecodeResult) -> None:
        slots, values, tokens, rows, final = scored
        if self._any("ranks"):
            ranks = (values >= values.gather(1, tokens[:, None])).count_nonzero(1)
            rows.put_(result.ranks, ranks * self.state.ranks[slots])
        if self._any("entropy"):
            entropy = entropy_of(values)[:, 0]
            rows.put_(result.entropy, entropy.masked_fill_(~self.state.entropy[slots], 0))
        if self._any("kept") and final is not None:
            self._report_kept(final, self.state.kept[slots], rows, result)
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
