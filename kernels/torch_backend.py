"""The back end that runs layers as torch operations, on any device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from decoding.kernels.protocol import (
    REWIND_WINDOW,
    Draw,
    LogprobsMode,
    Part,
    Plan,
    Request,
    Route,
    Stage,
    TokenRows,
)
from decoding.kernels.storage import Storage
from decoding.kernels.torch_draw import choose, row_numbers, score, take, weights
from decoding.result import DecodeResult, FinishReason


def mask_(logits: Tensor, banned: Tensor) -> None:
    """Ban tokens in place. A NaN stays, so that its row still fails."""
    logits.masked_fill_(banned & ~logits.isnan(), -math.inf)


def ban_(logits: Tensor, rows: Tensor, ids: Tensor) -> None:
    """`mask_` for the tokens at these rows and ids."""
    logits[rows, ids] = logits[rows, ids].clamp(max=-math.inf)


def apply_bitmask(logits: Tensor, bitmask: Tensor) -> None:
    """Ban the tokens whose bit is 0, and those beyond the mask's width."""
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    banned = (bitmask[:, :, None] >> shifts & 1 == 0).flatten(1)
    mask_(logits, torch.nn.functional.pad(banned, (0, logits.shape[1] - banned.shape[1]), value=1))


class TorchBackend:
    """Implements `Backend`. It decides on the host which rows take which path."""

    name = "torch"
    workspace_size = 0

    def __init__(self, storage: Storage, layers: Sequence[Part]) -> None:
        self.storage, self._core = storage, storage.core
        self._layers = sorted(layers, key=lambda layer: layer.stage)
        self._vocab = storage.capacity.vocab_size

    def capturing(self) -> bool:
        return False

    def warmup(self, dtype: torch.dtype, draws: bool, edits: bool) -> None:
        """There is nothing to compile."""

    def slot_tensor(self, slots: list[int]) -> Tensor:
        return torch.tensor(slots, dtype=torch.int64, device=self.storage.device)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.storage.device)

    def admit(self, slots: list[int], requests: list[Request], prompts: TokenRows) -> None:
        storage = self.storage
        rows = self.upload(prompts.flat).split(prompts.lengths())
        for slot, (state, tables), prompt in zip(slots, requests, rows, strict=True):
            storage.states[slot, : len(state)] = torch.frombuffer(state, dtype=torch.uint8)
            for offset, items in tables:
                data = torch.frombuffer(items, dtype=torch.uint8)
                storage.tables[slot, offset : offset + len(data)] = data
            known = (prompt >= 0) & (prompt < self._vocab)
            storage.tokens[slot, : len(prompt)] = prompt * known
            self._core.finish[slot] = FinishReason.ERROR * ~known.all()
        index = self.slot_tensor(slots)
        self._move_end(index, self._core.prompt_length[index])

    def _move_end(self, slots: Tensor, lengths: Tensor) -> None:
        core = self._core
        core.length[slots] = lengths.int()
        core.last_token[slots] = self.storage.tokens_at(slots, lengths[:, None] - 1)[:, 0].int()
        n = self.storage.generated(slots)
        core.sums_from[slots] = core.sums_from[slots].clamp(n - REWIND_WINDOW, n)

    def _finish_reasons(self, slots: Tensor, lengths: Tensor) -> Tensor:
        """`[n, m]`: the first reason why each sequence, cut to `lengths` `[n, m]`, is finished."""
        first = (lengths >= self.storage.capacity.max_seq_len) * int(FinishReason.LENGTH)
        for layer in self._layers:
            if layer.stage != Stage.FINISH:
                continue
            rows = row_numbers(self.storage.using(slots, layer._bit))
            if len(rows) and (reasons := layer._finish(slots[rows], lengths[rows])) is not None:
                known = first[rows]
                earlier = (reasons > 0) & ((known == 0) | (reasons < known))
                first[rows] = torch.where(earlier, reasons, known)
        return first

    def _extend(self, slots: Tensor, tokens: Tensor, given: Tensor, failed: Tensor) -> None:
        """Add `given` valid tokens per row, up to the first that finishes; then fail `failed`."""
        storage, core = self.storage, self._core
        start, steps = core.length[slots], torch.arange(tokens.shape[1], device=slots.device)
        positions = start[:, None] + steps
        present = (steps < given[:, None]) & (positions < storage.capacity.max_seq_len)
        owners = slots[:, None].expand_as(tokens)
        storage.tokens[owners[present], positions[present]] = tokens[present].int()
        reasons = self._finish_reasons(slots, positions + 1) * present
        added = present & (reasons.cumsum(1) == reasons)
        finish = (reasons * added).sum(1)
        core.finish[slots] = torch.where(finish > 0, finish, failed * FinishReason.ERROR).int()
        count = added.sum(1)
        recent = added & (steps >= count[:, None] - REWIND_WINDOW)
        places = (storage.generated(slots)[:, None] + steps) % REWIND_WINDOW
        core.sums[owners[recent], places[recent]] = core.cum_log_prob[owners[recent]]
        self._move_end(slots, start + count)

    def append(self, slots: Tensor, tokens: TokenRows | Tensor, resumes: bool = False) -> None:
        if isinstance(tokens, TokenRows):  # here a negative id is invalid, and no padding
            flat = torch.where(tokens.flat < 0, self._vocab, tokens.flat)
            tokens = pad_sequence(list(flat.split(tokens.lengths())), True, -1)
        slots = self.storage.index(slots)
        rows = row_numbers(self.storage.running(slots))
        slots, tokens = (
            slots[rows],
            torch.nn.functional.pad(self.upload(tokens)[rows], (0, 1), value=-1),
        )
        given = ((tokens < 0) | (tokens >= self._vocab)).byte().argmax(1)
        self._extend(slots, tokens, given, tokens.gather(1, given[:, None])[:, 0] >= 0)
        if resumes:
            self._core.sums_from[slots] = self.storage.generated(slots)

    def rewind(self, slots: Tensor, counts: Tensor) -> None:
        core, slots, counts = self._core, self.storage.index(slots), self.upload(counts)
        left = self.storage.generated(slots) - counts
        asked, possible = (core.live[slots] > 0) & (counts != 0), (counts > 0) & (left >= 0)
        core.finish[slots[asked]] = (~possible[asked]).int() * FinishReason.ERROR
        slots, left = slots[asked & possible], left[asked & possible]
        sums = core.sums[slots, left % REWIND_WINDOW]
        sums = torch.where(left >= core.sums_from[slots], sums, math.nan)
        scored = core.logprobs[slots] >= 0
        core.cum_log_prob[slots[scored]] = torch.where(left > 0, sums, 0)[scored]
        self._move_end(slots, core.prompt_length[slots] + left)

    def release(self, slots: Tensor) -> None:
        slots = self.storage.index(slots)
        self._core.live[slots] = 0
        self._core.uses[slots] = 0

    def _apply(self, layers: int, z: Tensor, slots: Tensor, bitmask: Tensor | None = None) -> None:
        """Apply the layers with these bits to rows whose slots are all running."""
        for layer in self._layers:
            if layers & layer._bit and len(
                rows := row_numbers(self.storage.using(slots, layer._bit))
            ):
                part = take(z, rows)
                if layer._name == "token_bitmask" and bitmask is not None:
                    apply_bitmask(part, take(bitmask, rows))
                else:
                    layer.edit(part, slots[rows])
                if part is not z:
                    z[rows] = part

    def edit(self, layers: int, logits: Tensor, slots: Tensor, bitmask: Tensor | None) -> None:
        slots, logits = self.storage.index(slots), logits[:, : self._vocab]
        rows = row_numbers(self.storage.running(slots) & self.storage.using(slots, layers))
        if len(rows):
            z = take(logits, rows).float()
            self._apply(layers, z, slots[rows], None if bitmask is None else take(bitmask, rows))
            if z is not logits:
                logits[rows] = z.to(logits.dtype)

    def plan(self, layers: int, slots: Tensor, wants_probs: bool = False) -> Plan:
        """The plan of these slots' next step."""
        core, storage = self._core, self.storage
        plan = Plan(core.seed[slots].tolist(), storage.generated(slots).tolist())
        plan.turn_off(slots.device)
        for layer in self._layers:
            if layers & layer._bit:
                layer._configure(plan, slots)
        plan.late = storage.using(slots, self._late(layers))
        sampled = core.logprobs_mode[slots] == LogprobsMode.SAMPLED
        plan.needs_final = ((core.logprobs[slots] >= 0) & sampled) | wants_probs
        return plan

    def _late(self, layers: int) -> int:
        return layers & sum(x._bit for x in self._layers if x.stage == Stage.LATE_FILTER)

    def choose(self, layers: int, z: Tensor, slots: Tensor, plan: Plan) -> Tensor:
        """`torch_draw.choose`, with these slots' late filters."""
        late = self._late(layers) if plan.late.any() else 0
        return choose(z, plan, lambda values, rows: self._apply(late, values, slots[rows]))

    def draw(
        self,
        draw: Draw,
        logits: Tensor,
        slots: Tensor,
        result: DecodeResult,
        bitmask: Tensor | None = None,
        reference: Tensor | None = None,
    ) -> None:
        storage, core = self.storage, self._core
        skipped, slots = slots == -1, storage.index(slots)
        live = core.live[slots] > 0
        foreign = torch.zeros_like(live)
        if draw.route != Route.EVERY_ROW:
            has_k = self.plan(draw.layers, slots).top_k > 0
            foreign = live & (has_k != (draw.route == Route.TOP_K_ROWS))
        shown = row_numbers(~foreign) if draw.keep_foreign else slice(None)
        result.num_tokens[shown] = 0
        result.log_probs[shown] = 0
        result.top_ids[shown] = -1
        result.top_log_probs[shown] = -math.inf
        if result.probs is not None:
            result.probs[shown] = 0

        if len(rows := row_numbers(storage.running(slots) & ~foreign)):
            source = take(logits[:, : self._vocab], rows)
            # Distinct float32 probabilities may share a float32 logarithm.
            z = source.double().log_() if draw.from_probs else source.float()
            if reference is None:
                reference, z = z, z.clone()
            else:
                reference = take(reference, rows)
            self._draw_rows(draw.layers, z, reference, slots[rows], rows, result)

        live &= ~foreign
        has_output = live & (storage.generated(slots) > 0)
        result.token_ids[shown] = (core.last_token[slots] * has_output).long()[shown]
        absent = (~(skipped | foreign)).int() * FinishReason.ERROR
        result.finish_reasons[shown] = torch.where(live, core.finish[slots], absent)[shown]
        result.cum_log_probs[shown] = torch.where(live, core.cum_log_prob[slots], 0)[shown]

    def _draw_rows(
        self,
        layers: int,
        z: Tensor,
        reference: Tensor,
        slots: Tensor,
        rows: Tensor,
        result: DecodeResult,
    ) -> None:
        core = self._core
        tokens = self.choose(layers, z, slots, self.plan(layers, slots, result.probs is not None))
        drew = tokens >= 0
        result.num_tokens[rows] = drew.int()
        if result.probs is not None:
            weight = weights(z[drew])
            mass = weight.sum(1, keepdim=True, dtype=torch.float64)
            result.probs[rows[drew]] = weight.div_(mass.to(weight.dtype)).float()
        self._extend(slots, tokens[:, None], drew.long(), ~drew)
        wanted = core.logprobs[slots]
        if len(scored := row_numbers(drew & (wanted >= 0))):
            slots, rows, wanted = slots[scored], rows[scored], wanted[scored, None]
            sampled = core.logprobs_mode[slots, None] == LogprobsMode.SAMPLED
            values = torch.where(sampled, take(z, scored), take(reference, scored))
            log_probs, ids, best = score(values, tokens[scored], int(wanted.max()))
            unused = torch.arange(ids.shape[1], device=z.device) >= wanted
            result.log_probs[rows] = log_probs
            result.top_ids[rows, : ids.shape[1]] = ids.masked_fill(unused, -1)
            result.top_log_probs[rows, : ids.shape[1]] = best.masked_fill(unused, -math.inf)
            core.cum_log_prob[slots] += log_probs
