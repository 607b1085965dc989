"""Launches the kernels of beam_search.cu."""

import torch
from torch import Tensor

from decoding.kernels.cuda.slot_kernels import (
    RESULT_ARGS,
    ROW_ARGS,
    SLOT_ARGS,
    SlotKernels,
    result_args,
)
from decoding.kernels.interfaces import BeamLayers
from decoding.kernels.jit.program import KernelFile
from decoding.kernels.layout import Struct
from decoding.kernels.protocol import Changing, EditInPlace, Step
from decoding.result import DecodeResult

_SCAN_ARGS = Struct("ScanBeamsArgs", ROW_ARGS, others="P", edits="Q", second="i")
_SELECT_ARGS = Struct("SelectBeamsArgs", SLOT_ARGS, rows="i")
_MOVE_ARGS = Struct(
    "MoveBeamsArgs", SLOT_ARGS, rows="i", rewinds="i", extends="i", parents="P", result=RESULT_ARGS
)
BEAMS = KernelFile(
    "beam_search.cu",
    {"scan_beams": _SCAN_ARGS, "select_beams": _SELECT_ARGS, "move_beams": _MOVE_ARGS},
)


class CudaBeams:
    """Nothing here synchronises."""

    def __init__(self, kernels: SlotKernels) -> None:
        self._kernels, self._storage = kernels, kernels.storage

    def _scan(self, step: Step[DecodeResult], edits: int, **fields: int) -> None:
        """Find the normalisers, and the offers of beams that use none of `edits`.

        With `second`, find those of the others, whose logits the step's layers make log-probs.
        """
        arguments = _SCAN_ARGS.bind(**self._kernels.row_fields(step), edits=edits, **fields)
        launch = self._kernels.launcher(BEAMS, "scan_beams", step.logits.dtype)
        launch(step.slots.shape[0] * arguments.blocks, arguments)

    def set_aside(self, step: Step[DecodeResult], beams: BeamLayers, fused: bool) -> Tensor:
        if not fused:
            return self._storage.only(step.slots, beams.search, users=False)
        others = torch.empty(step.slots.shape, dtype=torch.int64, device=step.slots.device)
        self._scan(step.but(layers=0), step.layers & beams.edits, others=others.data_ptr())
        return others

    def step(
        self,
        step: Step[DecodeResult],
        beams: BeamLayers,
        edit: EditInPlace | None,
        changing: Changing,
    ) -> None:
        if edit:
            step = step.but(slots=self._storage.only(step.slots, beams.search)).on_a_copy(
                self._storage.capacity.vocab_size
            )
            self._scan(step.but(layers=0), beams.search)
            edit(step)
            self._scan(step.but(layers=0), beams.search, second=True)
        elif edits := step.layers & beams.edits:
            self._scan(step, edits, second=True)
        rows, fields = step.slots.shape[0], self._kernels.slot_fields(step.slots)
        select = self._kernels.launcher(BEAMS, "select_beams", step.logits.dtype)
        select(rows, _SELECT_ARGS.bind(**fields, rows=rows))
        self._move(step, changing)

    def _move(self, step: Step[DecodeResult], changing: Changing) -> None:
        assert step.result.parents is not None
        rows, longest = step.slots.shape[0], self._storage.capacity.max_seq_len
        move = self._kernels.launcher(BEAMS, "move_beams", step.logits.dtype)
        arguments = _MOVE_ARGS.bind(
            **self._kernels.slot_fields(step.slots),
            rows=rows,
            rewinds=True,
            parents=step.result.parents.data_ptr(),
            result=result_args(step.result),
        )
        with changing(step.slots, longest, taken_back=True) as observed:
            arguments.extends = not observed  # an observer must see each half by itself
            move(rows, arguments)
        if observed:
            arguments.rewinds, arguments.extends = False, True
            with changing(step.slots, longest):
                move(rows, arguments)
