"""The back end that runs layers as torch operations, on any device."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from decoding.kernels.portable.draw import (
    choose,
    put_,
    require_float64,
    row_numbers,
    score,
    take,
    weights,
)
from decoding.kernels.protocol import (
    REWIND_WINDOW,
    DrawOptions,
    LogprobsMode,
    PackedRequest,
    Part,
    Plan,
    Route,
    Stage,
    TokenRows,
)
from decoding.kernels.storage import Storage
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
        require_float64(storage.device)
        self.storage, self._core = storage, storage.core
        self._layers = sorted(layers, key=lambda layer: layer.stage)
        self._vocab = storage.capacity.vocab_size
        self._top_k = sum(layer._bit for layer in layers if layer._name == "top_k")
        self._stages = {s: sum(x._bit for x in layers if x.stage == s) for s in Stage}

    def _tensor(self, values: Sequence[float], dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.storage.device)

    def _index(self, slots: list[int]) -> Tensor:
        """`Storage.index`, from the host."""
        spare = self.storage.spare
        return self._tensor([slot if 0 <= slot < spare else spare for slot in slots])

    def _users(self, layers: int, slots: Tensor) -> Iterator[tuple[Part, list[int]]]:
        """Each layer with one of these bits that some of the slots use, and their row numbers."""
        uses = self._core.uses.index_select(0, slots).tolist()
        for layer in self._layers:
            if (bit := layers & layer._bit) and (
                rows := [i for i, u in enumerate(uses) if u & bit]
            ):
                yield layer, rows

    def capturing(self) -> bool:
        return False

    def warmup(self, dtype: torch.dtype, draws: bool, edits: bool) -> None:
        """There is nothing to compile."""

    def slot_tensor(self, slots: list[int]) -> Tensor:
        return self._tensor(slots)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.storage.device)

    def admit(self, slots: list[int], requests: list[PackedRequest], prompts: TokenRows) -> None:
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
        for layer, rows in self._users(self._stages[Stage.FINISH], slots):
            if (reasons := layer._finish(take(slots, rows), take(lengths, rows))) is not None:
                known = take(first, rows)
                earlier = (reasons > 0) & ((known == 0) | (reasons < known))
                put_(first, rows, torch.where(earlier, reasons, known))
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

    def _advance(self, slots: Tensor, tokens: Tensor) -> None:
        """`_extend` by one valid token each. `_score` has kept the sums of the log-probs."""
        core, tokens = self._core, tokens.int()
        lengths = core.length.index_select(0, slots)
        self.storage.tokens.index_put_((slots, lengths), tokens)
        core.last_token.index_copy_(0, slots, tokens)
        core.length.index_copy_(0, slots, lengths.add_(1))
        full = max(lengths.tolist()) >= self.storage.capacity.max_seq_len
        if full or any(self._users(self._stages[Stage.FINISH], slots)):
            core.finish[slots] = self._finish_reasons(slots, lengths[:, None])[:, 0].int()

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
        for layer, rows in self._users(layers, slots):
            part = take(z, rows)
            if layer._name == "token_bitmask" and bitmask is not None:
                apply_bitmask(part, take(bitmask, rows))
            else:
                layer.edit(part, take(slots, rows))
            put_(z, rows, part)

    def edit(self, layers: int, logits: Tensor, slots: Tensor, bitmask: Tensor | None) -> None:
        slots, logits = self._index(slots.tolist()), logits[:, : self._vocab]
        states = self.storage.read_core(slots)
        if rows := [i for i, s in enumerate(states) if s.live > s.finish and s.uses & layers]:
            z, masks = take(logits, rows).float(), None if bitmask is None else take(bitmask, rows)
            self._apply(layers, z, take(slots, rows), masks)
            put_(logits, rows, z)

    def plan(self, layers: int, slots: Tensor, wants_probs: bool = False) -> Plan:
        """The plan of these slots' next step."""
        states = self.storage.read_core(slots)
        plan = Plan([s.seed for s in states], [s.length - s.prompt_length for s in states])
        plan.turn_off(slots.device)
        for layer in self._layers:
            if (bit := layers & layer._bit) and any(s.uses & bit for s in states):
                layer._configure(plan, slots)
        late_layers = self._late(layers)
        if any(late := [bool(s.uses & late_layers) for s in states]):
            plan.late = self._tensor(late, torch.bool)
        sampled = [s.logprobs >= 0 and s.logprobs_mode == LogprobsMode.SAMPLED for s in states]
        if wants_probs or any(sampled):
            plan.needs_final = self._tensor(sampled, torch.bool) | wants_probs
        return plan

    def _late(self, layers: int) -> int:
        return layers & self._stages[Stage.LATE_FILTER]

    def choose(self, layers: int, z: Tensor, slots: Tensor, plan: Plan) -> Tensor:
        """`torch_draw.choose`, with these slots' late filters."""
        late = self._late(layers)
        return choose(z, plan, lambda values, rows: self._apply(late, values, slots[rows]))

    def draw(
        self,
        draw: DrawOptions,
        logits: Tensor,
        slots: Tensor,
        result: DecodeResult,
        bitmask: Tensor | None = None,
        reference: Tensor | None = None,
    ) -> None:
        slots = self._index(given := slots.tolist())
        states = self.storage.read_core(slots)
        foreign = [bool(s.live) and not self._serves(draw, s.uses) for s in states]
        shown = [i for i, other in enumerate(foreign) if not (other and draw.keep_foreign)]
        if not shown:
            return
        put_(result.num_tokens, shown, 0)
        put_(result.log_probs, shown, 0)
        put_(result.top_ids, shown, -1)
        put_(result.top_log_probs, shown, -math.inf)
        if result.probs is not None:
            put_(result.probs, shown, 0)

        if rows := [i for i, s in enumerate(states) if s.live > s.finish and not foreign[i]]:
            source = take(logits[:, : self._vocab], rows)
            # Distinct float32 probabilities may share a float32 logarithm.
            z = source.double().log_() if draw.from_probs else source.float()
            if reference is None:
                reference, z = z, z.clone()
            else:
                reference = take(reference, rows)
            self._draw_rows(
                draw.layers, z, reference, take(slots, rows), self._tensor(rows), result
            )
            states = self.storage.read_core(slots)

        def outcome(row: int) -> tuple[int, int, float]:
            if (s := states[row]).live and not foreign[row]:
                return s.last_token * (s.length > s.prompt_length), s.finish, s.cum_log_prob
            return 0, 0 if foreign[row] or given[row] == -1 else FinishReason.ERROR, 0

        targets = result.token_ids, result.finish_reasons, result.cum_log_probs
        for target, values in zip(targets, zip(*map(outcome, shown), strict=True), strict=True):
            put_(target, shown, self._tensor(values, target.dtype))

    def _serves(self, draw: DrawOptions, uses: int) -> bool:
        """Whether a request that uses the layers with these bits is on the draw's route."""
        own = Route.TOP_K_ROWS if uses & draw.layers & self._top_k else Route.OTHER_ROWS
        return draw.route in (own, Route.EVERY_ROW)

    def _draw_rows(
        self,
        layers: int,
        z: Tensor,
        reference: Tensor,
        slots: Tensor,
        rows: Tensor,
        result: DecodeResult,
    ) -> None:
        tokens = self.choose(layers, z, slots, self.plan(layers, slots, result.probs is not None))
        drew = [i for i, token in enumerate(tokens.tolist()) if token >= 0]
        if len(drew) < slots.shape[0]:
            self._core.finish[slots[tokens < 0]] = FinishReason.ERROR
        if not drew:
            return
        z, reference, slots, rows, tokens = (
            take(x, drew) for x in (z, reference, slots, rows, tokens)
        )
        result.num_tokens.index_fill_(0, rows, 1)
        if result.probs is not None:
            weight = weights(z)
            mass = weight.sum(1, keepdim=True, dtype=torch.float64)
            put_(result.probs, rows, weight.div_(mass.to(weight.dtype)))
        wanted = self._core.logprobs.index_select(0, slots).tolist()
        if scored := [i for i, count in enumerate(wanted) if count >= 0]:
            self._score(result, *(take(x, scored) for x in (z, reference, slots, rows, tokens)))
        self._advance(slots, tokens)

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
        core, states = self._core, self.storage.read_core(slots)
        if any(sampled := [s.logprobs_mode == LogprobsMode.SAMPLED for s in states]):
            reference = torch.where(self._tensor(sampled, torch.bool)[:, None], z, reference)
        wanted = [s.logprobs for s in states]
        log_probs, ids, best = score(reference.to(z.dtype), tokens, max(wanted))
        unused = torch.arange(ids.shape[1], device=z.device) >= self._tensor(wanted)[:, None]
        put_(result.log_probs, rows, log_probs)
        put_(result.top_ids[:, : ids.shape[1]], rows, ids.masked_fill(unused, -1))
        put_(result.top_log_probs[:, : ids.shape[1]], rows, best.masked_fill(unused, -math.inf))
        position, before = self.storage.generated(slots), core.cum_log_prob[slots]
        core.sums[slots, position % REWIND_WINDOW] = before
        core.sums_from[slots] = core.sums_from[slots].clamp(min=position + (1 - REWIND_WINDOW))
        core.cum_log_prob[slots] = before + log_probs
