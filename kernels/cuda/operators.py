"""Launches the stateless operators' kernels, from any thread and stream. Nothing synchronises."""

import ctypes
import functools
import struct
import threading
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.checks import adjacent
from decoding.kernels.cuda.grid import blocks_per_row, workspace_bytes
from decoding.kernels.cuda.operator_programs import (
    FILES,
    LONGEST_RUN,
    POOLED_COUNTERS,
    Cell,
    operator_program,
)
from decoding.kernels.jit.runtime import Runtime
from decoding.kernels.operators import (
    DEFAULTS,
    Column,
    Columns,
    History,
    Options,
    Outputs,
    is_single,
)

CELLS = {
    torch.int32: Cell.INT32,
    torch.int64: Cell.INT64,
    torch.float32: Cell.FLOAT32,
    torch.float16: Cell.FLOAT16,
    torch.bfloat16: Cell.BFLOAT16,
}
_TABLE_UNIT = 2048  # vocabularies of about the same size share their compiled kernels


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
        self.launch = runtime.launcher(program, name)
        self.arguments = FILES[name].kernels[name]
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


_DEFAULT_SOURCES = (ctypes.c_uint64 * len(Column))(*(_constant(c, DEFAULTS[c]) for c in Column))


def _bind(kernel: _Kernel, columns: Columns, **fields: int) -> Any:
    """A kernel's arguments, with these columns and further fields."""
    arguments = kernel.arguments.bind(sources=_DEFAULT_SOURCES, **fields)
    sources = arguments.sources
    for column, value in columns.items():
        if isinstance(value, (int, float)):
            if value != DEFAULTS[column]:
                sources[column] = _constant(column, value)
        else:
            sources[column], arguments.kinds[column] = value.data_ptr(), CELLS[value.dtype]
            if value.shape[0] > 1:
                arguments.strides[column] = value.stride(0) * value.itemsize
    return arguments


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _history_fields(ids: Tensor) -> dict[str, int]:
    return {
        "history": ids.data_ptr(),
        "history_stride": ids.stride(0) * ids.itemsize,
        "history_width": ids.shape[1],
        "wide_ids": ids.itemsize == 8,
    }


class CudaOperators:
    """Implements `Operators`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def _scan(self, kernel: _Kernel, arguments: Any, logits: Tensor) -> None:
        """Launch a kernel that takes `ScanArgs`, which this completes."""
        runtime, logits = self._runtime, adjacent(logits)
        rows, vocab = logits.shape
        blocks = blocks_per_row(rows, vocab, logits.itemsize, runtime.multiprocessors)
        workspace = logits.new_empty(workspace_bytes(rows, _table_width(vocab)), dtype=torch.uint8)
        arguments.logits, arguments.row_stride = logits.data_ptr(), logits.stride(0)
        arguments.vocab, arguments.blocks, arguments.workspace = vocab, blocks, workspace.data_ptr()
        with kernel.lock:
            if blocks > 1:
                stream = (
                    torch._C._cuda_getCurrentRawStream(logits.get_device()) if logits.is_cuda else 0
                )
                lent = kernel.counters.lend(rows, None if runtime.capturing() else stream)
                if lent is None:
                    counters = logits.new_zeros(rows, dtype=torch.int32)
                    arguments.counters = counters.data_ptr()
                arguments.first_counter = lent or 0
            kernel.launch(rows * blocks, arguments)

    def _mark_seen(self, history: History, logits: Tensor) -> Tensor:
        rows, width, ids = logits.shape[0], _table_width(logits.shape[1]), adjacent(history.ids)
        seen = logits.new_empty((rows, width // 32), dtype=torch.int32)
        kernel = _kernel(self._runtime, "mark_seen", _TABLE_UNIT, logits.dtype)
        lengths = {Column.POSITION: history.lengths}
        arguments = _bind(
            kernel, lengths, vocab=width, blocks=1, output=seen.data_ptr(), **_history_fields(ids)
        )
        with kernel.lock:
            kernel.launch(rows, arguments)
        return seen

    def sample(
        self,
        logits: Tensor,
        columns: Columns,
        options: Options,
        out: Outputs,
        history: History | None,
    ) -> None:
        seen = None if history is None else self._mark_seen(history, logits)
        width = _table_width(logits.shape[1])
        kernel = _kernel(self._runtime, "sample", width, logits.dtype, options.from_probs)
        arguments = _bind(kernel, columns)
        arguments.token_ids, arguments.valid = out.token_ids.data_ptr(), out.valid.data_ptr()
        arguments.probs, arguments.seen = _address(out.probs), _address(seen)
        arguments.splits_seed = is_single(columns.get(Column.SEED, 0))
        arguments.clipped, arguments.min_p_last = options.clipped, options.min_p_last
        arguments.zero_p_is_greedy, arguments.logprobs = options.zero_p_is_greedy, options.logprobs
        if out.log_probs is not None:
            arguments.logprobs_mode, arguments.log_probs = (
                options.logprobs_mode,
                out.log_probs.data_ptr(),
            )
            arguments.top_ids, arguments.top_log_probs = (
                _address(out.top_ids),
                _address(out.top_log_probs),
            )
        self._scan(kernel, arguments, logits)

    def score(self, logits: Tensor, columns: Columns, out: tuple[Tensor, ...]) -> None:
        kernel = _kernel(self._runtime, "score", _table_width(logits.shape[1]), logits.dtype)
        arguments = _bind(kernel, columns, logprobs=out[2].shape[1])
        arguments.log_probs, arguments.ranks, arguments.top_ids, arguments.top_log_probs = map(
            _address, out
        )
        self._scan(kernel, arguments, logits)

    def penalize_once(
        self, ids: Tensor, logits: Tensor, penalty: Tensor | float, out: Tensor
    ) -> None:
        ids, logits = adjacent(ids), adjacent(logits)
        rows, vocab = logits.shape
        reach = vocab + 7  # a row's first run starts up to 7 tokens before it, to align the output
        blocks = blocks_per_row(rows, vocab, logits.itemsize, self._runtime.multiprocessors)
        blocks = max(blocks, -(-reach // LONGEST_RUN))
        kernel = _kernel(self._runtime, "penalize_once", _TABLE_UNIT, logits.dtype)
        arguments = _bind(
            kernel,
            {Column.PENALTY: penalty},
            logits=logits.data_ptr(),
            row_stride=logits.stride(0),
            vocab=vocab,
            blocks=blocks,
            output=out.data_ptr(),
            run=-(-reach // (blocks * 256)) * 256,
            **_history_fields(ids),
        )
        with kernel.lock:
            kernel.launch(rows * blocks, arguments)
