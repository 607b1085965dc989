"""The back end that runs layers as CUDA kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from decoding.capacity import Capacity
from decoding.kernels.cuda.beams import BEAMS, CudaBeams
from decoding.kernels.cuda.sequences import CudaSequences
from decoding.kernels.cuda.slot_kernels import (
    RESULT_ARGS,
    ROW_ARGS,
    Prepared,
    SlotKernels,
    result_args,
)
from decoding.kernels.cuda.verify import VERIFY, VERIFY_BLOCK, CudaVerifier
from decoding.kernels.interfaces import Sequences
from decoding.kernels.jit.program import KernelFile
from decoding.kernels.jit.runtime import Runtime
from decoding.kernels.layout import Layout, Struct
from decoding.kernels.protocol import DrawOptions, Driver, LayerSpec, Step
from decoding.kernels.storage import Storage
from decoding.result import DecodeResult

_STEP_ARGS = Struct(
    "StepArgs",
    ROW_ARGS,
    route="i",
    keep_foreign="i",
    probs="P",
    result=RESULT_ARGS,
    forced="P",
    forced_stride="q",
    wide_forced="i",
)
STEP = KernelFile("step.cu", {"step": _STEP_ARGS})
REWRITE = KernelFile("rewrite.cu", {"rewrite": ROW_ARGS})
_FILES = {
    Driver.DRAW: STEP,
    Driver.EDIT: REWRITE,
    Driver.VERIFY: VERIFY,
    Driver.VERIFY_BLOCK: VERIFY_BLOCK,
    Driver.BEAMS: BEAMS,
}

PreparedDraw = Callable[[Step[DecodeResult]], None]


class CudaBackend:
    """Implements `Backend`. Nothing here synchronises."""

    fuses = never_waits = True

    def __init__(
        self,
        runtime: Runtime,
        capacity: Capacity,
        layout: Layout,
        device: torch.device,
        layers: Sequence[LayerSpec],
    ) -> None:
        self.storage = Storage(
            capacity, layout, device, spare_tables=not all(x.built_in for x in layers)
        )
        self.kernels = SlotKernels(runtime, self.storage, layers)
        self.sequences: Sequences = CudaSequences(self.kernels)
        self.verify = CudaVerifier(self.kernels).verify
        beams = CudaBeams(self.kernels)
        self.set_beams_aside, self.beam_step = beams.set_aside, beams.step
        self.name, self.capturing = runtime.name, runtime.capturing
        self.rows_at_once = capacity.max_rows
        self.workspace_size = self.kernels.workspace_size
        self._prepared = Prepared()

    def warmup(self, driver: Driver, dtype: torch.dtype) -> None:
        for kernel in _FILES[driver].kernels:
            self.kernels.launcher(_FILES[driver], kernel, dtype)

    def edit(self, step: Step[Any]) -> None:
        arguments = ROW_ARGS.bind(**self.kernels.row_fields(step))
        launch = self.kernels.launcher(REWRITE, "rewrite", step.logits.dtype)
        launch(step.slots.shape[0] * arguments.blocks, arguments)

    def draw(self, step: Step[DecodeResult], options: DrawOptions) -> None:
        key = step.layout, options
        run = self._prepared.get(key) or self._prepared.keep(
            step, key, self._prepare_draw(step, options)
        )
        run(step)

    def _prepare_draw(self, first: Step[DecodeResult], options: DrawOptions) -> PreparedDraw:
        """The launch of any step that is laid out like `first`. It sets only the addresses."""
        arguments = _STEP_ARGS.bind(
            **self.kernels.row_fields(first),
            route=options.route,
            keep_foreign=options.keep_foreign,
            result=result_args(first.result),
        )
        launch = self.kernels.launcher(STEP, "step", first.logits.dtype, options.from_probs)
        blocks, target = first.slots.shape[0] * arguments.blocks, arguments.result

        def run(step: Step[DecodeResult]) -> None:
            result = step.result
            arguments.slots = step.slots.data_ptr()
            arguments.logits = arguments.reference = step.logits.data_ptr()
            if step.reference is not None:
                arguments.reference = step.reference.data_ptr()
            if step.token_bitmask is not None:
                arguments.bitmask = step.token_bitmask.data_ptr()
            arguments.probs = 0 if result.probs is None else result.probs.data_ptr()
            target.start = result._buffer.data_ptr()
            if (forced := step.forced_ids) is None:
                launch(blocks, arguments)
                return
            own = _STEP_ARGS.bind.from_buffer_copy(arguments)
            own.forced, own.wide_forced = forced.data_ptr(), forced.itemsize == 8
            own.forced_stride = forced.stride(0) * forced.itemsize
            launch(blocks, own)

        return run
