"""What happens to slots between steps, in torch: the counterpart of slots.cu."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from decoding.kernels.interfaces import TorchRules
from decoding.kernels.portable.draw import put_, row_numbers, take
from decoding.kernels.protocol import REWIND_WINDOW, PackedRequest, Stage, TokenRows
from decoding.kernels.storage import Storage
from decoding.result import Fault, FinishReason

_PAST = "finish", "fault", "prompt_length", "length", "cum_log_prob", "sums_from"


class TorchSequences:
    """Implements `Sequences`."""

    def __init__(self, storage: Storage, layers: Sequence[TorchRules]) -> None:
        self.storage, self._core, self._vocab = storage, storage.core, storage.capacity.vocab_size
        self.layers = sorted(layers, key=lambda layer: layer.spec.stage)
        self._finishing = sum(x.spec.bit for x in layers if x.spec.stage == Stage.FINISH)

    def users(self, layers: int, slots: Tensor) -> Iterator[tuple[TorchRules, list[int]]]:
        """Each layer with one of these bits that some of the slots use, and their row numbers."""
        uses = self._core.uses.index_select(0, slots).tolist()
        for layer in self.layers:
            if (bit := layers & layer.spec.bit) and (
                rows := [i for i, u in enumerate(uses) if u & bit]
            ):
                yield layer, rows

    def slot_tensor(self, slots: list[int]) -> Tensor:
        return torch.tensor(slots, dtype=torch.int64, device=self.storage.device)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.storage.device)

    def _unpack(self, slots: list[int], requests: list[PackedRequest]) -> None:
        storage = self.storage
        for slot, (state, tables) in zip(slots, requests, strict=True):
            storage.states[slot, : len(state)] = torch.frombuffer(state, dtype=torch.uint8)
            for offset, items in tables:
                data = torch.frombuffer(items, dtype=torch.uint8)
                storage.tables[slot, offset : offset + len(data)] = data

    def admit(self, slots: list[int], requests: list[PackedRequest], prompts: TokenRows) -> None:
        storage, prompts = self.storage, prompts.trimmed()
        self._unpack(slots, requests)
        rows = self.upload(prompts.flat).split(prompts.lengths())
        for slot, prompt in zip(slots, rows, strict=True):
            known = (prompt >= 0) & (prompt < self._vocab)
            storage.tokens[slot, : len(prompt)] = torch.where(known, prompt, -1)
            self._core.prompt_length[slot] = len(prompt)
            if not (storage.capacity.prompt_placeholders or known.all()):
                storage.fail(self.slot_tensor([slot]), Fault.UNKNOWN_ID)
        index = self.slot_tensor(slots)
        self._move_end(index, self._core.prompt_length[index])

    def restore(self, slots: list[int], requests: list[PackedRequest], tokens: TokenRows) -> None:
        self._unpack(slots, requests)
        rows = self.upload(tokens.flat).split(tokens.lengths())
        for slot, sequence in zip(slots, rows, strict=True):
            self.storage.tokens[slot, : len(sequence)] = sequence
        index = self.slot_tensor(slots)
        self._move_end(index, self._core.length[index])

    def update(self, slots: list[int], requests: list[PackedRequest], limits: list[int]) -> None:
        core, index = self._core, self.slot_tensor(slots)
        before = self.storage.read_core(index)
        self._unpack(slots, requests)
        for slot, old, limit in zip(slots, before, limits, strict=True):
            for name in _PAST:
                getattr(core, name)[slot] = getattr(old, name)
            n, scored = old.length - old.prompt_length, core.logprobs[slot] >= 0
            if not old.finish and n >= limit:
                core.finish[slot] = FinishReason.LENGTH
            # While log-probs are off, all the sums from `sums_from` on are the last one.
            if old.logprobs >= 0 and not scored:
                core.sums_from[slot] = n
            if old.logprobs < 0 and scored:
                core.sums[slot] = old.cum_log_prob
        self._move_end(index, core.length[index])

    def fork(self, sources: list[int], targets: list[int], seeds: list[int] | None) -> None:
        storage, starts = self.storage, self.storage.layout.table_starts
        states = storage.read_core(self.slot_tensor(sources))
        for source, target, state in zip(sources, targets, states, strict=True):
            storage.states[target] = storage.states[source]
            storage.tokens[target, : state.length] = storage.tokens[source, : state.length]
            self._core.sums[target] = self._core.sums[source]
            for layer, (start, end) in enumerate(itertools.pairwise(starts)):
                if state.uses >> layer & 1:
                    storage.tables[target, start:end] = storage.tables[source, start:end]
        if seeds is not None:
            self._core.seed[targets] = torch.tensor(seeds, device=storage.device)

    def _move_end(self, slots: Tensor, lengths: Tensor) -> None:
        core = self._core
        core.length[slots] = lengths.int()
        core.last_token[slots] = self.storage.tokens_at(slots, lengths[:, None] - 1)[:, 0].int()
        n = self.storage.generated(slots)
        core.sums_from[slots] = core.sums_from[slots].clamp(n - REWIND_WINDOW, n)

    def finish_reasons(self, slots: Tensor, lengths: Tensor) -> Tensor:
        """`[n, m]`: the first reason why each sequence, cut to `lengths` `[n, m]`, is finished."""
        first = (lengths >= self.storage.capacity.max_seq_len) * int(FinishReason.LENGTH)
        for layer, rows in self.users(self._finishing, slots):
            if (reasons := layer.finish(take(slots, rows), take(lengths, rows))) is not None:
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
        reasons = self.finish_reasons(slots, positions + 1) * present
        added = present & (reasons.cumsum(1) == reasons)
        finish = (reasons * added).sum(1)
        core.finish[slots] = finish.int()
        storage.fail(slots[failed & (finish == 0)], Fault.UNKNOWN_ID)
        count = added.sum(1)
        recent = added & (steps >= count[:, None] - REWIND_WINDOW)
        places = (storage.generated(slots)[:, None] + steps) % REWIND_WINDOW
        core.sums[owners[recent], places[recent]] = core.cum_log_prob[owners[recent]]
        self._move_end(slots, start + count)

    def advance(self, slots: Tensor, tokens: Tensor) -> None:
        """`_extend` by one valid token each. The step has kept the sums of the log-probs."""
        core, tokens = self._core, tokens.int()
        lengths = core.length.index_select(0, slots)
        self.storage.tokens.index_put_((slots, lengths), tokens)
        core.last_token.index_copy_(0, slots, tokens)
        core.length.index_copy_(0, slots, lengths.add_(1))
        full = max(lengths.tolist()) >= self.storage.capacity.max_seq_len
        if full or any(self.users(self._finishing, slots)):
            core.finish[slots] = self.finish_reasons(slots, lengths[:, None])[:, 0].int()

    def append(self, slots: Tensor, tokens: TokenRows | Tensor, resumes: bool = False) -> None:
        if isinstance(tokens, TokenRows):  # here a negative id is invalid, and no padding
            tokens = tokens.trimmed()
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
        self.storage.fail(slots[asked & ~possible], Fault.LONG_REWIND)
        slots, left = slots[asked & possible], left[asked & possible]
        core.finish[slots] = 0
        oldest = self.storage.generated(slots) - REWIND_WINDOW
        core.sums_from[slots] = core.sums_from[slots].clamp(min=oldest)
        known = left >= core.sums_from[slots]
        sums = torch.where(known, core.sums[slots, left % REWIND_WINDOW], math.nan)
        # Without log-probs, a sum can be left from before an update.
        changes = (core.logprobs[slots] >= 0) | (~known & (core.cum_log_prob[slots] != 0))
        core.cum_log_prob[slots[changes]] = torch.where(left > 0, sums, 0)[changes]
        self._move_end(slots, core.prompt_length[slots] + left)

    def release(self, slots: Tensor) -> None:
        slots = self.storage.index(slots)
        self._core.live[slots] = 0
        self._core.uses[slots] = 0
