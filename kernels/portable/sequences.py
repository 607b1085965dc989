"""What happens to slots between steps, in torch: the counterpart of slots.cu.

Off the host, rows that must not change write to the spare slot, whose state is then cleared.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from decoding.kernels.interfaces import TorchRules
from decoding.kernels.portable.stock import Stock
from decoding.kernels.protocol import REWIND_WINDOW, PackedRequest, Stage, TokenRows
from decoding.kernels.rows import Rows, bound, may, on_host
from decoding.kernels.storage import Storage
from decoding.result import Fault, FinishReason

_PAST = "finish", "fault", "prompt_length", "length", "cum_log_prob", "sums_from"


def _unpadded_lengths(matrix: Tensor) -> Tensor:
    """The length of each row of at least one column, without the -1s that end it."""
    return ((matrix != -1) * torch.arange(1, matrix.shape[1] + 1, device=matrix.device)).amax(1)


class TorchSequences:
    """Implements `Sequences`."""

    def __init__(self, storage: Storage, layers: Sequence[TorchRules]) -> None:
        self.storage, self._core, self._vocab = storage, storage.core, storage.capacity.vocab_size
        self.layers = sorted(layers, key=lambda layer: layer.spec.stage)
        self._finishing = sum(
            x.spec.bit for x in layers if x.spec.stage == Stage.FINISH and not x.spec.rescues
        )
        self._spare, self._spare_state = storage.spare, storage.states[storage.spare]
        self.stock = None if on_host(storage.states) else Stock(storage)

    def in_use(self, layers: int) -> int:
        """Those of these layers' bits that some request may use."""
        seen = self.storage.seen.values("core", "uses")
        return layers if seen is None else layers & functools.reduce(operator.or_, seen, 0)

    def users(
        self, layers: int, slots: Tensor, among: Tensor | None = None
    ) -> Iterator[tuple[TorchRules, Rows]]:
        """Each layer with one of these bits that some of the slots may use, and those rows."""
        if not (layers := self.in_use(layers)):
            return
        uses = self._core.uses.index_select(0, slots)
        uses = uses if among is None else uses.mul_(among)
        listed = uses.tolist() if on_host(uses) else None
        for layer in self.layers:
            if not (bit := layers & layer.spec.bit):
                continue
            if listed is None:
                yield layer, Rows((uses & bit).bool())
            elif numbers := [i for i, own in enumerate(listed) if own & bit]:
                yield layer, Rows.listed(numbers, len(listed))

    def slot_tensor(self, slots: list[int]) -> Tensor:
        return self.upload(torch.tensor(slots, dtype=torch.int64, device="cpu"))

    def upload(self, tensor: Tensor) -> Tensor:
        device = self.storage.device
        if tensor.is_cpu and device.type in ("cuda", "xpu"):
            # A copy, as the caller may change its own. torch reuses it only after the transfer.
            staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            return staged.copy_(tensor).to(device, non_blocking=True)
        return tensor.to(device)

    def _spoil_stock(self) -> None:
        if self.stock:
            self.stock.use_up()

    def _clear_spare(self) -> None:
        if not on_host(self._spare_state):
            self._spare_state.zero_()

    def _put_cells(
        self, table: Tensor, slots: Tensor, places: Tensor, values: Tensor, mask: Tensor
    ) -> None:
        """`table[slots[i], places[i, j]] = values[i, j]` wherever `mask[i, j]`."""
        cells, owners = Rows(mask.flatten()), slots[:, None].expand_as(mask).flatten()
        places = cells.take(places.flatten()).clamp(max=table.shape[1] - 1)
        table[cells.slots(owners, self._spare), places] = cells.take(values.flatten())

    def _unpack(self, slots: list[int], requests: list[PackedRequest]) -> Tensor:
        """Store requests, which travel in one copy. Returns the slots as a tensor."""
        storage, index = self.storage, self.slot_tensor(slots)
        states = [request.state for request in requests]
        parts = [
            (slot, offset, items)
            for slot, request in zip(slots, requests, strict=True)
            for offset, items in request.tables
        ]
        joined = bytearray().join([*states, *(items for _, _, items in parts)])
        sizes = [len(items) * items.itemsize for _, _, items in parts]
        data = self.upload(torch.frombuffer(joined, dtype=torch.uint8))
        first, *rest = data.split([len(states) * len(states[0]), *sizes])
        storage.states[:, : len(states[0])].index_copy_(0, index, first.view(len(states), -1))
        for (slot, offset, _), items in zip(parts, rest, strict=True):
            storage.tables[slot, offset : offset + len(items)] = items
        for slot, state in zip(slots, states, strict=True):
            storage.seen.note(slot, state)
        return index

    def _put_tokens(self, slots: list[int], flat: Tensor, lengths: list[int]) -> None:
        for slot, sequence in zip(slots, flat.split(lengths), strict=True):
            if len(sequence):
                self.storage.tokens[slot, : len(sequence)] = sequence

    def admit(self, slots: list[int], requests: list[PackedRequest], prompts: TokenRows) -> None:
        storage, core, index = self.storage, self._core, self._unpack(slots, requests)
        if prompts.bounds[-1]:
            flat = self.upload(prompts.flat)
            unknown = flat != flat.clamp(0, self._vocab - 1)
            self._put_tokens(slots, flat.masked_fill(unknown, -1), prompts.lengths())
            if prompts.padded:
                core.prompt_length[index] = _unpadded_lengths(flat.view(len(slots), -1)).int()
            if not storage.capacity.prompt_placeholders and may(unknown):
                before = torch.nn.functional.pad(unknown.cumsum(0), (1, 0))
                starts = self.slot_tensor(prompts.bounds[:-1])
                failed = before[starts + core.prompt_length[index]] > before[starts]
                storage.fail(index, Fault.UNKNOWN_ID, failed)
        self._move_end(index, core.prompt_length.index_select(0, index))

    def restore(self, slots: list[int], requests: list[PackedRequest], tokens: TokenRows) -> None:
        index = self._unpack(slots, requests)
        self._put_tokens(slots, self.upload(tokens.flat), tokens.lengths())
        self._move_end(index, self._core.length[index])

    def update(self, slots: list[int], requests: list[PackedRequest], limits: list[int]) -> None:
        core, index = self._core, self.slot_tensor(slots)
        old = {name: getattr(core, name)[index] for name in (*_PAST, "logprobs")}
        self._unpack(slots, requests)
        n = old["length"] - old["prompt_length"]
        full = (old["finish"] == 0) & (n >= self.slot_tensor(limits))
        old["finish"].masked_fill_(full, FinishReason.LENGTH)
        # While log-probs are off, all the sums from `sums_from` on are the last one.
        was_scored, scored = old["logprobs"] >= 0, core.logprobs[index] >= 0
        old["sums_from"] = torch.where(was_scored > scored, n, old["sums_from"])
        if rows := Rows(scored > was_scored):
            core.sums[rows.slots(index, self._spare)] = rows.take(old["cum_log_prob"])[:, None]
        for name in _PAST:
            getattr(core, name)[index] = old[name]
        self._move_end(index, old["length"])

    def fork(self, sources: list[int], targets: list[int], seeds: list[int] | None) -> None:
        storage, seen = self.storage, self.storage.seen
        old, new = self.slot_tensor(sources), self.slot_tensor(targets)
        length = bound(self._core.length[old], storage.capacity.max_seq_len)
        for rows in (storage.states, storage.tokens[:, :length], self._core.sums):
            rows[new] = rows[old]
        starts = itertools.pairwise(storage.layout.table_starts)
        bounds = {1 << layer: (start, end) for layer, (start, end) in enumerate(starts)}
        for layer, users in self.users(sum(b for b, (i, j) in bounds.items() if i < j), old):
            table = storage.tables[:, slice(*bounds[layer.spec.bit])].view(torch.int64)
            table[users.take(new)] = table[users.take(old)]
        self._spoil_stock()
        if seeds is not None:
            self._core.seed[new] = self.slot_tensor(seeds)
        for source, target in zip(sources, targets, strict=True):
            seen.note(target, seen.state(source))

    def _move_end(self, slots: Tensor, lengths: Tensor) -> None:
        self._spoil_stock()
        core, last = self._core, self.storage.tokens_at(slots, lengths[:, None] - 1)
        core.length.index_copy_(0, slots, lengths.int())
        core.last_token.index_copy_(0, slots, last[:, 0].int())
        n, first = self.storage.generated(slots), core.sums_from.index_select(0, slots)
        core.sums_from.index_copy_(0, slots, first.clamp_(n - REWIND_WINDOW, n))

    def finish_reasons(self, slots: Tensor, lengths: Tensor) -> Tensor:
        """`[n, m]`: the first reason why each sequence, cut to `lengths` `[n, m]`, is finished."""
        first = (lengths >= self.storage.capacity.max_seq_len) * int(FinishReason.LENGTH)
        for layer, rows in self.users(self._finishing, slots):
            own = rows.slots(slots, self._spare)
            if (reasons := layer.finish(own, rows.take(lengths))) is not None:
                known = rows.take(first)
                earlier = (reasons > 0) & ((known == 0) | (reasons < known))
                rows.put_(first, torch.where(earlier, reasons, known))
        return first

    def _extend(self, slots: Tensor, tokens: Tensor, given: Tensor, failed: Tensor) -> None:
        """Add `given` valid tokens per row, up to the first that finishes; then fail `failed`."""
        storage, core = self.storage, self._core
        start, steps = core.length[slots], torch.arange(tokens.shape[1], device=slots.device)
        positions = start[:, None] + steps
        present = (steps < given[:, None]) & (positions < storage.capacity.max_seq_len)
        self._put_cells(storage.tokens, slots, positions, tokens.int(), present)
        reasons = self.finish_reasons(slots, positions + 1) * present
        added = present & (reasons.cumsum(1) == reasons)
        finish = (reasons * added).sum(1)
        core.finish[slots] = finish.int()
        storage.fail(slots, Fault.UNKNOWN_ID, failed & (finish == 0))
        count = added.sum(1)
        recent = added & (steps >= count[:, None] - REWIND_WINDOW)
        places = (storage.generated(slots)[:, None] + steps) % REWIND_WINDOW
        sums = core.cum_log_prob[slots, None].expand_as(places)
        self._put_cells(core.sums, slots, places, sums, recent)
        self._move_end(slots, start + count)

    def advance(self, slots: Tensor, tokens: Tensor, gains: Tensor) -> None:
        """`_extend` by one valid token where a row `gains`. The step has kept the sums."""
        if not (rows := Rows(gains)):
            return
        core, longest = self._core, self.storage.capacity.max_seq_len
        slots, tokens = rows.slots(slots, self._spare), rows.take(tokens).int()
        lengths = core.length.index_select(0, slots)
        if self.stock:
            self.stock.use_up(1)
        if not on_host(lengths):  # rows that repeat a slot may have left it full and running
            lengths.clamp_(max=longest - 1)
        self.storage.tokens.index_put_((slots, lengths), tokens)
        core.last_token.index_copy_(0, slots, tokens)
        core.length.index_copy_(0, slots, lengths.add_(1))
        if not on_host(lengths) or self.in_use(self._finishing) or longest in lengths.tolist():
            core.finish.index_copy_(
                0, slots, self.finish_reasons(slots, lengths[:, None])[:, 0].int()
            )
        self._clear_spare()

    def _matrix(self, tokens: TokenRows) -> Tensor:
        """Rows as `append` takes them in a tensor. Here a negative id is invalid."""
        marked = tokens.flat.masked_fill(tokens.flat < 0, self._vocab)
        if not (tokens.padded and tokens.bounds[-1]):
            return pad_sequence(list(marked.split(tokens.lengths())), True, -1)
        matrix = tokens.flat.view(len(tokens.bounds) - 1, -1)
        places = torch.arange(matrix.shape[1], device=matrix.device)
        return marked.view_as(matrix).masked_fill_(places >= _unpadded_lengths(matrix)[:, None], -1)

    def append(self, slots: Tensor, tokens: TokenRows | Tensor, resumes: bool = False) -> None:
        slots = self.storage.index(slots)
        if not (rows := Rows(self.storage.running(slots))):
            return
        slots = rows.slots(slots, self._spare)
        tokens = self.upload(self._matrix(tokens) if isinstance(tokens, TokenRows) else tokens)
        tokens = torch.nn.functional.pad(rows.take(tokens), (0, 1), value=-1)
        given = ((tokens < 0) | (tokens >= self._vocab)).byte().argmax(1)
        self._extend(slots, tokens, given, tokens.gather(1, given[:, None])[:, 0] >= 0)
        if resumes:
            self._core.sums_from[slots] = self.storage.generated(slots)
        self._clear_spare()

    def rewind(self, slots: Tensor, counts: Tensor) -> None:
        core, slots, counts = self._core, self.storage.index(slots), self.upload(counts)
        left = self.storage.generated(slots) - counts
        asked, possible = (core.live[slots] > 0) & (counts != 0), (counts > 0) & (left >= 0)
        self.storage.fail(slots, Fault.LONG_REWIND, asked > possible)
        rows = Rows(asked & possible)
        slots, left = rows.slots(slots, self._spare), rows.take(left)
        core.finish.index_fill_(0, slots, 0)
        oldest = self.storage.generated(slots) - REWIND_WINDOW
        core.sums_from[slots] = core.sums_from[slots].clamp(min=oldest)
        known, now = left >= core.sums_from[slots], core.cum_log_prob[slots]
        sums = torch.where(known, core.sums[slots, left % REWIND_WINDOW], math.nan)
        # Without log-probs, a sum can be left from before an update.
        changes = (core.logprobs[slots] >= 0) | (~known & (now != 0))
        core.cum_log_prob[slots] = torch.where(changes, sums.masked_fill_(left <= 0, 0), now)
        self._move_end(slots, core.prompt_length[slots] + left)
        self._clear_spare()

    def release(self, slots: Tensor) -> None:
        slots = self.storage.index(slots)
        self._core.live.index_fill_(0, slots, 0)
        self._core.uses.index_fill_(0, slots, 0)
