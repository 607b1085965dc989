"""The memory of the slots. Both back ends use the same layout."""

import struct
from collections import namedtuple
from typing import Any, NamedTuple

import torch
from torch import Tensor

from decoding.capacity import Capacity
from decoding.kernels.layout import CODES, Layout, Section
from decoding.kernels.protocol import REWIND_WINDOW
from decoding.kernels.rows import Rows, on_host
from decoding.kernels.seen import Seen
from decoding.result import Fault, FinishReason

# `finish` and `length` must share 16 bytes, which are loaded and stored as one: a block that races
# on a repeated slot then never sees a full sequence as running.
_CORE_FIELDS = {
    "seed": torch.int64,
    "live": torch.int32,  # 0 in a free slot
    "uses": torch.int32,  # a bit for each layer that the request uses
    "finish": torch.int32,
    "prompt_length": torch.int32,
    "length": torch.int32,  # prompt and output
    "last_token": torch.int32,
    "logprobs": torch.int32,  # -1 is off
    "logprobs_mode": torch.uint8,
    "fault": torch.uint8,  # a `Fault`; it means something only while `finish` is ERROR
    "reads_history": torch.uint8,  # its next token depends on more than the sequence's length
    "cum_log_prob": torch.float32,
    "sums_from": torch.int32,  # the first output position whose entry in `sums` is valid
}
_CORE_TABLES = {"sums": (torch.float32, REWIND_WINDOW)}  # a ring: the sum before each token


def core_layout(layers: int) -> Layout:
    """A layout with what every slot has, to which this many layers will add their sections."""
    layout, fields = Layout(), _CORE_FIELDS
    if layers > 31:  # wider sets of layers cost the kernels registers, so only these pay for them
        fields = {"seed": torch.int64, "uses": torch.int64} | fields | {"uses": torch.int64}
    layout.add("core", fields, _CORE_TABLES)
    return layout


class Outcome(NamedTuple):
    """What some rows report of their requests: the counterpart of `row_outcome` in result.cuh."""

    token_ids: Tensor
    finish_reasons: Tensor
    cum_log_probs: Tensor


class Views:
    """One layer's fields `[slots]` and tables `[slots, length]`, as attributes."""

    def __init__(self, storage: "Storage", section: Section) -> None:
        # Not the storage itself, which has views of its own, and must not be part of a cycle.
        self._states, self._tables, self._section = storage.states, storage.tables, section

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_"):
            raise AttributeError(name)
        with torch.inference_mode(False):
            if name in self._section.fields:
                dtype, offset = self._section.fields[name]
                view = self._states.view(dtype)[:, offset // dtype.itemsize]
            elif name in self._section.tables:
                dtype, offset, length = self._section.tables[name]
                view = self._tables.view(dtype).narrow(1, offset // dtype.itemsize, length)
            else:
                raise AttributeError(f"{self._section.name} has no field or table {name!r}")
        self.__dict__[name] = view
        return view


class Reader:
    """Brings one section's fields to the host, where a scalar costs far less than a tensor."""

    def __init__(self, storage: "Storage", section: Section) -> None:
        dtypes, offsets = zip(*section.fields.values(), strict=True)
        self._unpack = struct.Struct("".join(CODES[dtype] for dtype in dtypes)).unpack_from
        self._record: Any = namedtuple("Fields", section.fields)  # type: ignore[misc]
        self._columns = slice(offsets[0], section.state_end)
        self._bytes = storage.states[:, self._columns]

    def __call__(self, slots: Tensor) -> list[Any]:
        """A named tuple for each slot. This synchronises."""
        return self._records(self._bytes.index_select(0, slots))

    def unpack(self, states: Tensor) -> list[Any]:
        """The same for copies of whole states, as bytes."""
        return self._records(states[:, self._columns])

    def _records(self, rows: Tensor) -> list[Any]:
        return [self._record._make(self._unpack(bytes(row))) for row in rows.tolist()]


class Storage:
    """The state, tables and tokens of every slot.

    One spare state follows the last slot, and is always free: rows without a valid slot read it.
    With `spare_tables`, it has tables and tokens too, which torch code may write to no effect.
    """

    def __init__(
        self, capacity: Capacity, layout: Layout, device: torch.device, spare_tables: bool
    ) -> None:
        self.capacity, self.layout, self.device = capacity, layout, device
        self.spare = capacity.max_batch_size
        slots = self.spare + spare_tables
        with torch.inference_mode(False):
            self.states = torch.zeros(
                self.spare + 1, layout.state_stride, dtype=torch.uint8, device=device
            )
            self.tables = torch.zeros(slots, layout.table_bytes, dtype=torch.uint8, device=device)
            self.tokens = torch.zeros(slots, capacity.max_seq_len, dtype=torch.int32, device=device)
        self.core = Views(self, layout.sections["core"])
        self.read_core = Reader(self, layout.sections["core"])
        self.seen = Seen(layout, self.spare)

    @property
    def nbytes(self) -> int:
        return self.states.nbytes + self.tables.nbytes + self.tokens.nbytes

    def index(self, slots: Tensor) -> Tensor:
        """The slots as int64, with the spare one for each that does not exist."""
        if on_host(slots) and all(0 <= slot <= self.spare for slot in slots.tolist()):
            return slots.long()
        return slots.long().clamp(-1, self.spare) % (self.spare + 1)

    def running(self, slots: Tensor) -> Tensor:
        """Which of these slots hold an unfinished request."""
        return (self.core.live > self.core.finish).index_select(0, slots)

    def using(self, slots: Tensor, layers: int) -> Tensor:
        """Which of these slots hold a request that uses one of the layers with these bits."""
        return self.core.uses.index_select(0, slots) & layers != 0

    def only(self, slots: Tensor, layers: int, users: bool = True) -> Tensor:
        """The users of these layers among any slots, or else the others, and -1 for the rest."""
        return slots.masked_fill(self.using(self.index(slots), layers) != users, -1)

    def generated(self, slots: Tensor) -> Tensor:
        """The lengths of these slots' outputs."""
        return (self.core.length - self.core.prompt_length).index_select(0, slots)

    def fail(self, slots: Tensor, fault: Fault | Tensor, failed: Tensor) -> None:
        """End the requests of the `failed` rows with an error. A tensor has each row's `Fault`."""
        if not (rows := Rows(failed)):
            return
        core, slots = self.core, rows.slots(slots, self.spare)
        core.finish.index_fill_(0, slots, int(FinishReason.ERROR))
        core.finish[self.spare].zero_()
        if isinstance(fault, Tensor):
            core.fault.index_copy_(0, slots, rows.take(fault).byte())
        else:
            core.fault.index_fill_(0, slots, int(fault))

    def outcome(self, slots: Tensor, index: Tensor | None = None) -> Outcome:
        """For any slots as callers give them. A free or invalid one is an error, and -1 is none.

        A caller that has their `index` saves its launches.
        """
        core, index = self.core, self.index(slots) if index is None else index
        live = core.live.index_select(0, index) > 0
        has_output = live & (core.length > core.prompt_length).index_select(0, index)
        absent = (slots != -1).int() * int(FinishReason.ERROR)
        return Outcome(
            core.last_token.index_select(0, index) * has_output,
            torch.where(live, core.finish.index_select(0, index), absent),
            torch.where(live, core.cum_log_prob.index_select(0, index), 0),
        )

    def tokens_at(self, slots: Tensor, positions: Tensor) -> Tensor:
        """int64 `[n, m]`: the tokens at `positions` `[n, m]`, and -1 where those are negative."""
        inside = positions.clamp(0, self.capacity.max_seq_len - 1).long()
        return torch.where(positions >= 0, self.tokens[slots[:, None], inside], -1).long()
