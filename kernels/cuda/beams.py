"""Launches the kernels of beam_search.cu."""

from typing import NamedTuple

import torch
from torch import Tensor

from decoding.kernels.cuda.backend import ROW_ARGS, SLOT_ARGS, CudaBackend
from decoding.kernels.jit.program import Program
from decoding.kernels.jit.runtime import Launcher
from decoding.kernels.layout import Struct
from decoding.result import RESULT_FIELDS, DecodeResult

_SCAN_ARGS = Struct("ScanBeamsArgs", ROW_ARGS, others="P", edits="I", second="i")
_SELECT_ARGS = Struct("SelectBeamsArgs", SLOT_ARGS, rows="i")
_MOVE_ARGS = Struct(
    "MoveBeamsArgs",
    SLOT_ARGS,
    rows="i",
    rewinds="i",
    extends="i",
    parents="P",
    **dict.fromkeys(RESULT_FIELDS, "P"),
)
_KERNELS = {"scan_beams": _SCAN_ARGS, "select_beams": _SELECT_ARGS, "move_beams": _MOVE_ARGS}


class _Kernels(NamedTuple):
    scan: Launcher
    select: Launcher
    move: Launcher


class CudaBeams:
    """The parts of a beam step, in the order in which they are called. Nothing synchronises."""

    def __init__(self, backend: CudaBackend) -> None:
        self._backend = backend
        self._loaded: dict[torch.dtype, _Kernels] = {}

    def program(self, dtype: torch.dtype) -> Program:
        return self._backend.program("beam_search.cu", list(_KERNELS.values()), dtype)

    def load(self, dtype: torch.dtype) -> _Kernels:
        if dtype not in self._loaded:
            program, launcher = self.program(dtype), self._backend.runtime.launcher
            self._loaded[dtype] = _Kernels(*(launcher(program, *k) for k in _KERNELS.items()))
        return self._loaded[dtype]

    def scan(self, logits: Tensor, slots: Tensor, edits: int) -> Tensor:
        """Find each beam's normaliser, and the offers of those that use none of these layers.

        Returns the slots, with -1 in place of every beam.
        """
        others = torch.empty(slots.shape, dtype=torch.int64, device=slots.device)
        blocks, arguments = self._backend.row_args(0, logits, slots, None)
        self.load(logits.dtype).scan(blocks, *arguments, others.data_ptr(), edits, False)
        return others

    def scan_edited(
        self, layers: int, logits: Tensor, slots: Tensor, bitmask: Tensor | None, edits: int
    ) -> None:
        """Find the offers of the remaining beams, whose logits `layers` turn into log-probs."""
        blocks, arguments = self._backend.row_args(layers, logits, slots, bitmask)
        self.load(logits.dtype).scan(blocks, *arguments, 0, edits, True)

    def select(self, dtype: torch.dtype, slots: Tensor) -> None:
        rows = slots.shape[0]
        self.load(dtype).select(rows, *self._backend.slot_args(slots), rows)

    def move(
        self, dtype: torch.dtype, slots: Tensor, result: DecodeResult, rewinds: bool, extends: bool
    ) -> None:
        assert result.parents is not None
        rows, base = slots.shape[0], result._buffer.data_ptr()
        self.load(dtype).move(
            rows,
            *self._backend.slot_args(slots),
            *(rows, rewinds, extends, result.parents.data_ptr()),
            *[base + start for start in result._starts],
        )
