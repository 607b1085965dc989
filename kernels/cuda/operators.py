"""Launches the stateless operators' kernels, from any thread and stream. Nothing synchronises."""

import functools
import struct
import threading
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from decoding.kernels.cuda.backend import blocks_per_row, workspace_bytes
from decoding.kernels.cuda.operator_programs import (
    KERNELS,
    LONGEST_RUN,
    POOLED_COUNTERS,
    Cell,
    Column,
    operator_program,
)
from decoding.kernels.jit.runtime import Runtime
from decoding.kernels.protocol import LogprobsMode

Columns = Mapping[Column, Tensor | float]
"""Numbers, or 1-D tensors with one cell for each row or one for all. `DEFAULTS` has the rest."""

DEFAULTS: dict[Column, float] = dict.fromkeys(Column, 0) | {
    Column.BANNED_ID: -1,
    Column.TEMPERATURE: 1.0,
    Column.TOP_P: 1.0,
    Column.PENALTY: 1.0,
}
CELLS = {
    torch.int32: Cell.INT32,
    torch.int64: Cell.INT64,
    torch.float32: Cell.FLOAT32,
    torch.float16: Cell.FLOAT16,
    torch.bfloat16: Cell.BFLOAT16,
}
_TABLE_UNIT = 2048  # vocabularies of about the same size share their compiled kernels


class Options(NamedTuple):
    """What all the rows of a draw have in common."""

    from_probs: bool = False
    clipped: bool = False
    min_p_last: bool = False
    zero_p_is_greedy: bool = False  # even beside a top-k
    logprobs: int = -1  # -1 is off
    logprobs_mode: int = int(LogprobsMode.RAW)


class Outputs(NamedTuple):
    """Contiguous tensors to fill, or None for what is not wanted."""

    token_ids: Tensor
    valid: Tensor
    log_probs: Tensor | None
    top_ids: Tensor | None
    top_log_probs: Tensor | None
    probs: Tensor | None


class History(NamedTuple):
    """Each row's tokens so far: the first `lengths` of `ids`."""

    ids: Tensor
    lengths: Tensor | int


def is_single(seed: Tensor | float) -> bool:
    """Whether one seed serves the whole batch, so that each row takes a stream of it."""
    return not isinstance(seed, Tensor) or seed.shape[0] == 1


class Counters:
    """Lends out a program's arrival counters, which every launch finds at 0 and leaves at 0.

    Launches that might overlap must not share any. Those of one stream cannot overlap, so a stream
    keeps its counters. A graph can be replayed on any stream, so each captured launch gets its own.
    """

    def __init__(self, size: int) -> None:
        self._size, self._lent = size, 0
        self._of_stream: dict[int, tuple[int, int]] = {}

    def _take(self, count: int) -> int | None:
        if self._lent + count > self._size:
            return None
        self._lent += count
        return self._lent - count

    def lend(self, rows: int, stream: int | None) -> int | None:
        """The first of `rows` counters, or None if too few are left. A capture has no stream."""
        if stream is None:
            return self._take(rows)
        start, count = self._of_stream.get(stream, (0, 0))
        if count >= rows:
            return start
        count = max(rows, 2 * count)
        if (fresh := self._take(count)) is not None:
            self._of_stream[stream] = fresh, count
        return fresh


class _Kernel:
    def __init__(
        self, runtime: Runtime, name: str, width: int, dtype: torch.dtype, from_probs: bool
    ) -> None:
        program = operator_program(name, width, dtype, from_probs)
        self.launch = runtime.launcher(program, name, KERNELS[name][1])
        self.counters = Counters(POOLED_COUNTERS)
        self.lock = threading.Lock()  # for both of the above


_kernels: dict[tuple[Runtime, str, int, torch.dtype, bool], _Kernel] = {}
_loading = threading.Lock()


def _kernel(
    runtime: Runtime, name: str, width: int, dtype: torch.dtype, from_probs: bool = False
) -> _Kernel:
    """Each is made once, since two would lend out the same counters."""
    key = runtime, name, width, dtype, from_probs
    if key not in _kernels:
        with _loading:
            if key not in _kernels:
                _kernels[key] = _Kernel(*key)
    return _kernels[key]


def _table_width(vocab: int) -> int:
    return -(-vocab // _TABLE_UNIT) * _TABLE_UNIT


@functools.lru_cache(maxsize=1024)
def _constant(column: Column, value: float) -> int:
    if column < Column.TEMPERATURE:
        return int(value) % 2**64
    return int.from_bytes(struct.pack("<f", value), "little")


_DEFAULT_FIELDS = [_constant(c, DEFAULTS[c]) for c in Column] + [0] * (2 * len(Column))


def _column_fields(columns: Columns) -> list[int]:
    """The arrays at the head of `ColumnArgs`."""
    fields, count = _DEFAULT_FIELDS.copy(), len(DEFAULTS)
    for column, value in columns.items():
        if isinstance(value, (int, float)):
            fields[column] = _constant(column, value)
        else:
            fields[column] = value.data_ptr()
            fields[count + column] = value.stride(0) * value.itemsize if value.shape[0] > 1 else 0
            fields[2 * count + column] = CELLS[value.dtype]
    return fields


def _adjacent(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _scan(
    runtime: Runtime, name: str, from_probs: bool, logits: Tensor, columns: Columns, *fields: int
) -> None:
    """Launch a kernel that takes `ScanArgs`. `fields` are its arguments from `logprobs` on."""
    logits = _adjacent(logits)
    rows, vocab = logits.shape
    width = _table_width(vocab)
    kernel = _kernel(runtime, name, width, logits.dtype, from_probs)
    blocks = blocks_per_row(rows, vocab, logits.itemsize, runtime.multiprocessors)
    workspace = logits.new_empty(workspace_bytes(rows, width), dtype=torch.uint8)
    head = *_column_fields(columns), logits.data_ptr(), logits.stride(0), vocab, blocks
    with kernel.lock:
        first, counters = 0, None
        if blocks > 1:
            stream = (
                torch._C._cuda_getCurrentRawStream(logits.get_device()) if logits.is_cuda else 0
            )
            lent = kernel.counters.lend(rows, None if runtime.capturing() else stream)
            if lent is None:
                counters = logits.new_zeros(rows, dtype=torch.int32)
            first = lent or 0
        kernel.launch(
            rows * blocks, *head, workspace.data_ptr(), _address(counters), first, *fields
        )


def _history_fields(ids: Tensor) -> tuple[int, ...]:
    return ids.data_ptr(), ids.stride(0) * ids.itemsize, ids.shape[1], ids.itemsize == 8


def _mark_seen(runtime: Runtime, history: History, logits: Tensor) -> Tensor:
    rows, width, ids = logits.shape[0], _table_width(logits.shape[1]), _adjacent(history.ids)
    seen = logits.new_empty((rows, width // 32), dtype=torch.int32)
    head = *_column_fields({Column.POSITION: history.lengths}), 0, 0, width, 1
    kernel = _kernel(runtime, "mark_seen", _TABLE_UNIT, logits.dtype)
    with kernel.lock:
        kernel.launch(rows, *head, seen.data_ptr(), *_history_fields(ids), 0)
    return seen


def sample(
    runtime: Runtime,
    logits: Tensor,
    columns: Columns,
    options: Options,
    out: Outputs,
    history: History | None = None,
) -> None:
    seen = None if history is None else _mark_seen(runtime, history, logits)
    _scan(
        runtime,
        "sample",
        options.from_probs,
        logits,
        columns,
        options.logprobs,
        *map(_address, (out.log_probs, out.top_ids, out.top_log_probs)),
        *map(_address, (out.token_ids, out.valid, out.probs, seen)),
        is_single(columns.get(Column.SEED, 0)),
        options.clipped,
        options.min_p_last,
        options.zero_p_is_greedy,
        options.logprobs_mode,
    )


def score(runtime: Runtime, logits: Tensor, columns: Columns, out: tuple[Tensor, ...]) -> None:
    """Fill `out`: log-probs, ranks, and the best tokens' ids and log-probs."""
    log_probs, ranks, top_ids, top_log_probs = out
    addresses = map(_address, (log_probs, top_ids, top_log_probs, ranks))
    _scan(runtime, "score", False, logits, columns, top_ids.shape[1], *addresses)


def penalize_once(
    runtime: Runtime, ids: Tensor, logits: Tensor, penalty: Tensor | float, out: Tensor
) -> None:
    ids, logits = _adjacent(ids), _adjacent(logits)
    rows, vocab = logits.shape
    reach = vocab + 7  # a row's first run starts up to 7 tokens before it, to align the output
    blocks = blocks_per_row(rows, vocab, logits.itemsize, runtime.multiprocessors)
    blocks = max(blocks, -(-reach // LONGEST_RUN))
    run = -(-reach // (blocks * 256)) * 256
    head = *_column_fields({Column.PENALTY: penalty}), logits.data_ptr(), logits.stride(0), vocab
    kernel = _kernel(runtime, "penalize_once", _TABLE_UNIT, logits.dtype)
    with kernel.lock:
        kernel.launch(rows * blocks, *head, blocks, out.data_ptr(), *_history_fields(ids), run)
