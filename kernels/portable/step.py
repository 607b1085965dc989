"""A step in torch: the counterpart of step.cu and rewrite.cu."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.portable.draw import choose, probabilities, put_, score, take, to_logits
from decoding.kernels.portable.sequences import TorchSequences
from decoding.kernels.protocol import (
    REWIND_WINDOW,
    DrawOptions,
    LogprobsMode,
    Plan,
    Route,
    Scored,
    Stage,
    Step,
)
from decoding.result import DecodeResult, Fault

Redraw = Callable[[Tensor, Plan, Tensor], None]
"""Replaces the drawn tokens in place, given the logits of their final distributions."""


class TorchStep:
    """Decides on the host which rows take which path."""

    def __init__(self, sequences: TorchSequences) -> None:
        self._sequences, self.storage, self._core = (
            sequences,
            sequences.storage,
            sequences.storage.core,
        )
        self._vocab = self.storage.capacity.vocab_size
        specs = [layer.spec for layer in sequences.layers]
        self._top_k = sum(spec.bit for spec in specs if spec.route is Route.TOP_K_ROWS)
        self._reporting = sum(spec.bit for spec in specs if spec.stage is Stage.REPORT)
        self._late = sum(spec.bit for spec in specs if spec.stage is Stage.LATE_FILTER)

    def _tensor(self, values: Sequence[float], dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.storage.device)

    def _index(self, slots: list[int]) -> Tensor:
        """`Storage.index`, from the host."""
        spare = self.storage.spare
        return self._tensor([slot if 0 <= slot < spare else spare for slot in slots])

    def _apply(
        self, step: Step[Any], layers: int, z: Tensor, slots: Tensor, rows: list[int]
    ) -> None:
        """Apply the layers with these bits to `z`, which holds some running rows of a step."""
        for layer, own in self._sequences.users(layers, slots):
            part, inputs = take(z, own), []
            if name := layer.spec.step_input:
                inputs.append(take(take(getattr(step, name), rows), own))
            layer.edit(part, take(slots, own), *inputs)
            put_(z, own, part)

    def edit(self, step: Step[Any]) -> None:
        slots, logits = self._index(step.slots.tolist()), step.logits[:, : self._vocab]
        states = self.storage.read_core(slots)
        if rows := [i for i, s in enumerate(states) if s.live > s.finish and s.uses & step.layers]:
            z = take(logits, rows).float()
            self._apply(step, step.layers, z, take(slots, rows), rows)
            put_(logits, rows, z)

    def _plan(self, layers: int, slots: Tensor, needs_final: bool) -> Plan:
        """The plan of these slots' next step."""
        states = self.storage.read_core(slots)
        plan = Plan([s.seed for s in states], [s.length - s.prompt_length for s in states])
        plan.turn_off(slots.device)
        for layer in self._sequences.layers:
            if (bit := layers & layer.spec.bit) and any(s.uses & bit for s in states):
                layer.configure(plan, slots)
        if any(late := [bool(s.uses & layers & self._late) for s in states]):
            plan.late = self._tensor(late, torch.bool)
        sampled = [s.logprobs >= 0 and s.logprobs_mode == LogprobsMode.SAMPLED for s in states]
        if needs_final or any(sampled):
            plan.needs_final = self._tensor(sampled, torch.bool) | needs_final
        return plan

    def draw(
        self, step: Step[DecodeResult], options: DrawOptions, redraw: Redraw | None = None
    ) -> None:
        """`Backend.draw`. Of the step's layers, it applies those from `Stage.DRAW` on."""
        result, slots = step.result, self._index(step.slots.tolist())
        states = self.storage.read_core(slots)

        def is_foreign(state: Any) -> bool:
            own = Route.TOP_K_ROWS if state.uses & step.layers & self._top_k else Route.OTHER_ROWS
            return bool(state.live) and options.route not in (own, Route.EVERY_ROW)

        foreign = list(map(is_foreign, states))
        shown = [i for i, other in enumerate(foreign) if not (other and options.keep_foreign)]
        if not shown:
            return
        put_(result.num_tokens, shown, 0)
        put_(result.log_probs, shown, 0)
        put_(result.ranks, shown, 0)
        put_(result.top_ids, shown, -1)
        put_(result.top_log_probs, shown, -math.inf)
        if result.probs is not None:
            put_(result.probs, shown, 0)

        if rows := [i for i, s in enumerate(states) if s.live > s.finish and not foreign[i]]:
            z = to_logits(take(step.logits[:, : self._vocab], rows), options.from_probs)
            if step.reference is None:
                reference, z = z, z.clone()
            else:
                reference = take(step.reference, rows)
            self._draw_rows(step, z, reference, take(slots, rows), rows, redraw)

        given = step.slots
        if any(foreign):
            given = given.masked_fill(self._tensor(foreign, torch.bool), -1)
        for name, values in self.storage.outcome(take(given, shown))._asdict().items():
            put_(getattr(result, name), shown, values)

    def _draw_rows(
        self,
        step: Step[DecodeResult],
        z: Tensor,
        reference: Tensor,
        slots: Tensor,
        numbers: list[int],
        redraw: Redraw | None,
    ) -> None:
        result, late = step.result, step.layers & self._late
        plan = self._plan(step.layers, slots, result.probs is not None or redraw is not None)

        def filter_late(values: Tensor, some: Tensor) -> None:
            self._apply(step, late, values, slots[some], [numbers[i] for i in some.tolist()])

        tokens = choose(z, plan, filter_late)
        if redraw:
            redraw(z, plan, tokens)
        drew = [i for i, token in enumerate(tokens.tolist()) if token >= 0]
        if len(drew) < slots.shape[0]:
            failed = tokens < 0
            self._fail(z[failed], slots[failed], self._tensor(numbers)[failed], result)
        if not drew:
            return
        z, reference, slots, rows, tokens = (
            take(x, drew) for x in (z, reference, slots, self._tensor(numbers), tokens)
        )
        result.num_tokens.index_fill_(0, rows, 1)
        if result.probs is not None:
            put_(result.probs, rows, probabilities(z))
        wanted = self._core.logprobs.index_select(0, slots).tolist()
        if scored := [i for i, count in enumerate(wanted) if count >= 0]:
            self._score(result, *(take(x, scored) for x in (z, reference, slots, rows, tokens)))
        self._sequences.advance(slots, tokens)

    def _fail(self, z: Tensor, slots: Tensor, rows: Tensor, result: DecodeResult) -> None:
        """End the requests of rows that have drawn nothing, but for those that a layer rescues."""
        tokens = torch.full_like(slots, -1)
        for layer, own in self._sequences.users(-1, slots):
            if (given := layer.rescue(slots[own])) is not None:
                tokens[own] = given.long()
        top, failed = z.amax(1), tokens < 0
        self.storage.fail(slots[failed & top.isnan()], Fault.NAN_LOGITS)
        self.storage.fail(slots[failed & (top == -math.inf)], Fault.NO_TOKEN_LEFT)
        # With a token left, only a redraw can fail.
        self.storage.fail(slots[failed & (top > -math.inf)], Fault.NAN_DRAFT)
        if (rescued := tokens >= 0).any():
            scored = rescued & (self._core.logprobs[slots] >= 0)
            result.num_tokens[rows[rescued]], result.log_probs[rows[scored]] = 1, math.nan
            self._add_to_sums(slots[scored], math.nan)
            self._sequences.advance(slots[rescued], tokens[rescued])

    def _add_to_sums(self, slots: Tensor, log_probs: Tensor | float) -> None:
        """Count the log-probs of tokens that are about to be added."""
        core = self._core
        position, before = self.storage.generated(slots), core.cum_log_prob[slots]
        core.sums[slots, position % REWIND_WINDOW] = before
        core.sums_from[slots] = core.sums_from[slots].clamp(min=position + (1 - REWIND_WINDOW))
        core.cum_log_prob[slots] = before + log_probs

    def _score(
        self,
        result: DecodeResult,
        z: Tensor,
        reference: Tensor,
        slots: Tensor,
        rows: Tensor,
        tokens: Tensor,
    ) -> None:
        """Report and sum the log-probs of tokens that are about to be added."""
        states = self.storage.read_core(slots)
        if any(sampled := [s.logprobs_mode == LogprobsMode.SAMPLED for s in states]):
            reference = torch.where(self._tensor(sampled, torch.bool)[:, None], z, reference)
        wanted = [s.logprobs for s in states]
        log_probs, ids, best = score(reference.to(z.dtype), tokens, max(wanted))
        unused = torch.arange(ids.shape[1], device=z.device) >= self._tensor(wanted)[:, None]
        put_(result.log_probs, rows, log_probs)
        put_(result.top_ids[:, : ids.shape[1]], rows, ids.masked_fill(unused, -1))
        put_(result.top_log_probs[:, : ids.shape[1]], rows, best.masked_fill(unused, -math.inf))
        for layer, own in self._sequences.users(self._reporting, slots):
            layer.report(Scored(*(take(x, own) for x in (slots, reference, tokens, rows))), result)
        self._add_to_sums(slots, log_probs)
