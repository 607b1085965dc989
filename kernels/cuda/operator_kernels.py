"""The operators' loaded kernels, and their launches from any thread and stream."""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.cuda.grid import workspace_bytes
from decoding.kernels.cuda.operator_programs import FILES, POOLED_COUNTERS, Cell, operator_program
from decoding.kernels.jit.runtime import Runtime
from decoding.kernels.operators import DEFAULTS, Column, Columns, fresh_seed

CELLS = {
    torch.int32: Cell.INT32,
    torch.int64: Cell.INT64,
    torch.float32: Cell.FLOAT32,
    torch.float16: Cell.FLOAT16,
    torch.bfloat16: Cell.BFLOAT16,
}
TABLE_UNIT = 2048  # vocabularies of about the same size share their compiled kernels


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


class Kernel:
    def __init__(
        self, runtime: Runtime, name: str, width: int, dtype: torch.dtype, from_probs: bool
    ) -> None:
        program = operator_program(name, width, dtype, from_probs)
        self.launch = runtime.launcher(program, name)
        self.arguments = FILES[name].kernels[name]
        self.counters = Counters(POOLED_COUNTERS)
        self.lock = threading.Lock()  # for both of the above


_kernels: dict[tuple[Runtime, str, int, torch.dtype, bool], Kernel] = {}
_loading = threading.Lock()


def load_kernel(
    runtime: Runtime, name: str, width: int, dtype: torch.dtype, from_probs: bool = False
) -> Kernel:
    """Each is made once, since two would lend out the same counters."""
    key = runtime, name, width, dtype, from_probs
    if key not in _kernels:
        with _loading:
            if key not in _kernels:
                _kernels[key] = Kernel(*key)
    return _kernels[key]


def table_width(vocab: int) -> int:
    return -(-vocab // TABLE_UNIT) * TABLE_UNIT


@functools.lru_cache(maxsize=1024)
def _constant(column: Column, value: float) -> int:
    if column < Column.TEMPERATURE:
        return int(value) % 2**64
    return int.from_bytes(struct.pack("<f", value), "little")


_DEFAULT_SOURCES = (ctypes.c_uint64 * len(Column))(*(_constant(c, DEFAULTS[c]) for c in Column))


def bind(kernel: Kernel, columns: Columns, **fields: Any) -> Any:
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


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


_MAX_KEPT_BYTES = 1 << 22
_workspaces: dict[tuple[int, int], Tensor] = {}  # by device and stream, whose launches take turns


def _workspace(logits: Tensor, size: int, stream: int | None) -> Tensor:
    """Scratch memory for one launch. Given a stream, a small one stays for its next launches."""
    if stream is None or size > _MAX_KEPT_BYTES:
        return logits.new_empty(size, dtype=torch.uint8)
    kept = _workspaces.get(key := (logits.get_device(), stream))
    if kept is None or kept.nbytes < size:
        kept = _workspaces[key] = logits.new_empty(size, dtype=torch.uint8)
    return kept


class Scan:
    """A launch of a kernel that takes `ScanArgs`. It implements `Repeat`.

    `arguments` lack only the addresses of the logits, the scratch memory and the `outputs`.
    """

    def __init__(
        self, runtime: Runtime, kernel: Kernel, arguments: Any, rows: int, outputs: Sequence[str]
    ) -> None:
        self._kernel, self._arguments, self._rows, self._outputs = kernel, arguments, rows, outputs
        self._capturing, self._sources = runtime.capturing, arguments.sources
        self._bytes = workspace_bytes(rows, table_width(arguments.vocab))
        self._reads_generator, self._repeats = runtime.name == "cuda", False

    def __call__(
        self,
        logits: Tensor,
        cells: Sequence[tuple[int, int]],
        out: Sequence[Tensor],
        unseeded: bool = False,
    ) -> None:
        kernel, arguments, index = self._kernel, self._arguments, logits.get_device()
        stream: int | None = None  # a graph can be replayed on any
        if not self._capturing():
            stream = torch._C._cuda_getCurrentRawStream(index) if index >= 0 else 0
        # A first launch may be in the memory pool of a compiled graph, where nothing may stay.
        workspace = _workspace(logits, self._bytes, stream if self._repeats else None)
        self._repeats = True
        with kernel.lock:
            for column, source in cells:
                self._sources[column] = source
            if unseeded:
                _seed = self._take_seed(logits, stream is not None)
            for name, tensor in zip(self._outputs, out, strict=False):
                setattr(arguments, name, tensor.data_ptr())
            arguments.logits, arguments.workspace = logits.data_ptr(), workspace.data_ptr()
            if (blocks := arguments.blocks) > 1:
                lent = kernel.counters.lend(self._rows, stream)
                counters = logits.new_zeros(self._rows, dtype=torch.int32) if lent is None else None
                arguments.counters, arguments.first_counter = address_of(counters), lent or 0
            kernel.launch(self._rows * blocks, arguments)

    def _take_seed(self, logits: Tensor, eager: bool) -> Tensor | None:
        """Use the seed that `fresh_seed` gives. The kernel can derive it, which spares a launch."""
        arguments = self._arguments
        if not (eager and self._reads_generator and logits.is_cuda):
            seed = fresh_seed(logits.device)
            arguments.kinds[Column.SEED], arguments.generator_offset = Cell.INT64, -1
            self._sources[Column.SEED] = seed.data_ptr()
            return seed
        generator = torch.cuda.default_generators[logits.get_device()]
        offset = generator.get_offset()
        generator.set_offset(offset + 4)
        arguments.kinds[Column.SEED], arguments.generator_offset = Cell.CONSTANT, offset
        self._sources[Column.SEED] = generator.initial_seed()
        return None
