"""A step in torch: the counterpart of step.cu and rewrite.cu."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.portable.choose import Logits, choose, to_logits
from decoding.kernels.portable.masses import probabilities
from decoding.kernels.portable.ranking import score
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
from decoding.kernels.rows import EVERY_ROW, Rows, may, on_host
from decoding.result import DecodeResult, Fault

Redraw = Callable[[Tensor, Plan, Tensor, Tensor], Tensor]
"""Draws in its own way, and gives each row's token, or minus a `Fault`.

Its arguments are the logits of the final distributions, the plan, some tokens, and which rows have
a choice. The other rows keep those tokens.
"""

_OUTCOME = {"token_ids": "last_token", "finish_reasons": "finish", "cum_log_probs": "cum_log_prob"}
BLANK = {"log_probs": 0, "ranks": 0, "top_ids": -1, "top_log_probs": -math.inf}
BLANK |= {"entropy": 0, "num_kept": 0, "kept_ids": -1}


def _is_sampled(mode: Any) -> Any:
    return mode == LogprobsMode.SAMPLED


def _force(tokens: Tensor, forced: Tensor, vocab: int) -> Tensor:
    """A row that has failed stays so."""
    tokens = torch.where((tokens >= 0) & (forced >= 0), forced, tokens)
    return tokens.masked_fill_(forced >= vocab, -Fault.UNKNOWN_ID)


def _had_choice(logits: Logits, plan: Plan, tokens: Tensor) -> Tensor:
    had_choice = (tokens >= 0) & (logits.z.amax(1) < math.inf)
    return had_choice if plan.top_k is None else had_choice & (plan.top_k != 1)


class TorchStep:
    """Leaves out what no request in the slots needs; see `Seen`."""

    def __init__(self, sequences: TorchSequences) -> None:
        self._sequences, self.storage = sequences, sequences.storage
        self._core, self._seen = self.storage.core, self.storage.seen
        self._vocab, self._spare = self.storage.capacity.vocab_size, self.storage.spare
        specs = [layer.spec for layer in sequences.layers]
        self._top_k = sum(spec.bit for spec in specs if spec.route is Route.TOP_K_ROWS)
        self._reporting = sum(spec.bit for spec in specs if spec.stage is Stage.REPORT)
        self._late = sum(spec.bit for spec in specs if spec.stage is Stage.LATE_FILTER)
        self._rescuing = sum(spec.bit for spec in specs if spec.rescues)
        self._cleared: tuple[object, Tensor] = None, self.storage.states[:0]

    def _apply(
        self, step: Step[Any], layers: int, z: Tensor, slots: Tensor, among: Tensor | None = None
    ) -> None:
        """Apply the layers with these bits to `z`, in the rows `among` those that use them."""
        for layer, rows in self._sequences.users(layers, slots, among):
            name = layer.spec.step_input
            inputs = [rows.take(getattr(step, name))] if name else []
            part = rows.take(z) if layer.spec.ignores_spare else rows.to_edit(z)
            layer.edit(part, rows.slots(slots, self._spare), *inputs)
            rows.put_(z, part)

    def edit(self, step: Step[Any]) -> None:
        slots, logits = self.storage.index(step.slots), step.logits[:, : self._vocab]
        running = self.storage.running(slots)
        if logits.dtype is torch.float32:
            self._apply(step, step.layers, logits, slots, running)
        elif rows := Rows(running & self.storage.using(slots, step.layers)):
            mask = step.token_bitmask
            step = step.but(token_bitmask=None if mask is None else rows.take(mask))
            z = rows.take(logits).float()
            self._apply(step, step.layers, z, rows.take(slots))
            rows.put_(logits, z)

    def _kinds(self, layers: int, route: Route) -> tuple[list[int], bool]:
        """The sets of these layers that rows on a route may use, and whether any may be off it."""
        seen = self._seen.values("core", "uses")
        every = [layers, layers & ~self._top_k] if seen is None else [x & layers for x in seen]
        if route is Route.EVERY_ROW:
            return every, False
        own = [x for x in every if bool(x & self._top_k) == (route is Route.TOP_K_ROWS)]
        return own, len(own) < len(every)

    def _plan(self, kinds: list[int], slots: Tensor, needs_final: Tensor | None) -> Plan:
        """The plan of these slots' next step."""
        core, used = self._core, functools.reduce(operator.or_, kinds)
        plan = Plan(core.seed.index_select(0, slots), self.storage.generated(slots))
        plan.all_have_k = all(kind & self._top_k for kind in kinds)
        plan.needs_final = needs_final
        for layer in self._sequences.layers:
            if used & layer.spec.bit:
                layer.configure(plan, slots)
        if used & self._late:
            plan.late = self.storage.using(slots, used & self._late)
        if stock := self._sequences.stock:
            plan.stocked = functools.partial(stock.take, slots, plan.positions)
        return plan

    def _clear(self, step: Step[DecodeResult], rows: Rows) -> None:
        """Blank these rows' reports. A whole result gets one copy of an earlier blank one."""
        result = step.result  # whose tokens may be the forced ids, which are yet to be read
        whole = rows is EVERY_ROW and result._whole and step.forced_ids is None
        whole = whole and self._seen.knows()  # a graph would hold the address of that copy
        if whole and self._cleared[0] == result._shape:
            result._buffer.copy_(self._cleared[1])
            return
        for name, blank in BLANK.items():
            rows.fill_(getattr(result, name), blank)
        if whole:
            self._cleared = result._shape, result._buffer.clone()

    def draw(
        self, step: Step[DecodeResult], options: DrawOptions, redraw: Redraw | None = None
    ) -> None:
        """`Backend.draw`. Of the step's layers, it applies those from `Stage.DRAW` on."""
        storage, result, given = self.storage, step.result, step.slots
        slots, shown = storage.index(given), EVERY_ROW
        running = storage.running(slots)
        kinds, mixed = self._kinds(step.layers, options.route)
        if mixed:
            has_k = storage.using(slots, step.layers & self._top_k)
            live = self._core.live.index_select(0, slots) > 0
            foreign = live & (has_k if options.route is Route.OTHER_ROWS else ~has_k)
            running &= ~foreign
            given = given.masked_fill(foreign, -1)
            if options.keep_foreign and not (shown := Rows(~foreign)):
                return
        self._clear(step, shown)
        if result.probs is not None:
            shown.fill_(result.probs, 0)
        if kinds and may(running):
            logits = to_logits(step.logits[:, : self._vocab], options.from_probs)
            gained = self._draw_rows(step, logits, kinds, slots, running, redraw)
            shown.put_(result.num_tokens, shown.take(gained))
            if on_host(gained) and all(gained.tolist()):  # then the outcome is what the slots hold
                for name, field in _OUTCOME.items():
                    getattr(result, name).copy_(getattr(self._core, field).index_select(0, slots))
                return
        else:
            shown.fill_(result.num_tokens, 0)
        outcome = storage.outcome(shown.take(given), None if mixed else slots)
        for name, values in outcome._asdict().items():
            shown.put_(getattr(result, name), values)

    def _choose(
        self, step: Step[Any], logits: Logits, plan: Plan, slots: Tensor, running: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        def filter_late(rows: Rows, z: Tensor) -> None:
            self._apply(step, step.layers & self._late, z, rows.take(slots))

        return choose(logits, plan, running, filter_late)

    def look(self, step: Step[Any]) -> tuple[Tensor, Tensor, Tensor]:
        """The tensors that a `Redraw` would get in this step. No slot changes."""
        slots, logits = self.storage.index(step.slots), to_logits(step.logits, False)
        running = self.storage.running(slots)
        plan = self._plan(self._kinds(step.layers, Route.EVERY_ROW)[0] or [0], slots, running)
        plan.draws = False
        tokens, final = self._choose(step, logits, plan, slots, running)
        assert final is not None
        return final, tokens, _had_choice(logits, plan, tokens)

    def _draw_rows(
        self,
        step: Step[DecodeResult],
        logits: Logits,
        kinds: list[int],
        slots: Tensor,
        running: Tensor,
        redraw: Redraw | None,
    ) -> Tensor:
        """Draw for the running rows, and return which have gained a token."""
        result, core, scored, sampled = step.result, self._core, None, None
        if self._seen.any("core", "logprobs", lambda count: count >= 0):
            scored = core.logprobs.index_select(0, slots) >= 0
        viewed = scored  # the rows that report on the distribution which `logprobs_mode` names
        if any(kind & self._reporting for kind in kinds):
            viewed = self.storage.using(slots, self._reporting)
            viewed = viewed if scored is None else viewed | scored
        if viewed is not None and self._seen.any("core", "logprobs_mode", _is_sampled):
            sampled = viewed & _is_sampled(core.logprobs_mode[slots])
            sampled = sampled if may(sampled) else None
        plan = self._plan(kinds, slots, running if result.probs is not None or redraw else sampled)
        plan.draws = redraw is None
        tokens, final = self._choose(step, logits, plan, slots, running)
        if redraw and final is not None:
            tokens = redraw(final, plan, tokens, _had_choice(logits, plan, tokens))
        if step.forced_ids is not None:
            tokens = _force(tokens, step.forced_ids, self._vocab)
        gained = drew = tokens >= 0
        if result.probs is not None and final is not None and (rows := Rows(drew)):
            rows.put_(result.probs, probabilities(rows.take(final)))
        if viewed is not None and may(drew & viewed):
            values = logits.z if step.reference is None else step.reference
            if sampled is not None and final is not None:
                values = torch.where(sampled[:, None], final, values)
            if scored is not None and may(reported := drew & scored):
                self._score(result, Logits(values, logits.probs), slots, tokens, reported)
            for layer, users in self._sequences.users(self._reporting, slots, drew):
                own = (
                    users.slots(slots, self._spare),
                    users.take(values),
                    users.take(tokens).clamp(min=0),
                )
                layer.report(
                    Scored(*own, users, None if final is None else users.take(final)), result
                )
        if may(failed := running > drew):
            if self._sequences.in_use(self._rescuing):
                failed &= tokens != -Fault.UNKNOWN_ID
                tokens = self._rescue(result, slots, tokens, failed, scored)
                failed = running > (gained := tokens >= 0)
            self.storage.fail(slots, -tokens, failed)
        self._sequences.advance(slots, tokens, gained)
        return gained

    def _rescue(
        self,
        result: DecodeResult,
        slots: Tensor,
        tokens: Tensor,
        failed: Tensor,
        scored: Tensor | None,
    ) -> Tensor:
        """The tokens, with those that layers give to rows that have failed."""
        for layer, rows in self._sequences.users(self._rescuing, slots, failed):
            if (given := layer.rescue(rows.slots(slots, self._spare))) is not None:
                rows.put_(tokens, given)
        if scored is not None and (rows := Rows(failed & scored & (tokens >= 0))):
            rows.fill_(result.log_probs, math.nan)
            self._add_to_sums(rows.slots(slots, self._spare), math.nan)
        return tokens

    def _add_to_sums(self, slots: Tensor, log_probs: Tensor | float) -> None:
        """Count the log-probs of tokens that are about to be added."""
        core = self._core
        position, before = self.storage.generated(slots), core.cum_log_prob[slots]
        core.sums[slots, position % REWIND_WINDOW] = before
        core.sums_from[slots] = core.sums_from[slots].clamp(min=position + (1 - REWIND_WINDOW))
        core.cum_log_prob[slots] = before + log_probs

    def _score(
        self, result: DecodeResult, logits: Logits, slots: Tensor, tokens: Tensor, scored: Tensor
    ) -> None:
        """Report and sum the log-probs of the `scored` rows, whose tokens are about to be added."""
        rows, tokens, z = Rows(scored), tokens.clamp(min=0), logits.z
        own = rows.slots(slots, self._spare)
        wanted = self._core.logprobs.index_select(0, own)
        if on_host(wanted):
            most = max(wanted.tolist())
        else:
            most = self._seen.most("core", "logprobs", self.storage.capacity.max_logprobs)
        log_probs, ids, best = score(rows.take(z), rows.take(tokens), most, logits.probs)
        rows.put_(result.log_probs, log_probs)
        if count := ids.shape[1]:
            unused = torch.arange(count, device=z.device) >= wanted[:, None]
            rows.put_(result.top_ids[:, :count], ids.masked_fill(unused, -1))
            rows.put_(result.top_log_probs[:, :count], best.masked_fill(unused, -math.inf))
        self._add_to_sums(own, log_probs)
