"""What the launchers of all kernels that work on slots have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.cuda.grid import blocks_per_row, workspace_bytes
from decoding.kernels.jit.program import KernelFile, Program, assemble
from decoding.kernels.jit.runtime import Launcher, Runtime
from decoding.kernels.layout import Struct
from decoding.kernels.protocol import LayerSpec, Step
from decoding.kernels.storage import Storage
from decoding.result import VERIFY_FIELDS, DecodeResult, VerifyResult, places

SLOT_ARGS = Struct(
    "SlotArgs",
    states="P",
    tables="P",
    tokens="P",
    max_batch_size="i",
    max_seq_len="i",
    vocab="i",
    wide_slots="i",
    slots="P",
    slot_stride="q",  # bytes
)
ROW_ARGS = Struct(
    "RowArgs",
    SLOT_ARGS,
    workspace="P",
    counters="P",
    logits="P",
    reference="P",
    row_stride="q",
    bitmask="P",
    bitmask_stride="q",
    layers="Q",
    bitmask_words="i",
    blocks="i",  # per row
)
# Each field lies this many bytes after `start`, so that a new result changes one argument.
RESULT_ARGS = Struct(
    "ResultArgs", start="Q", **dict.fromkeys(VERIFY_FIELDS, "Q"), max_logprobs="i", max_kept="i"
)

_MAX_PREPARED = 4096

Fields = dict[str, Any]


def result_args(result: DecodeResult | VerifyResult) -> Any:
    offsets = {name: place.start for name, place in places(*result._shape)[0].items()}
    return RESULT_ARGS.bind(
        start=result._buffer.data_ptr(),
        max_logprobs=result._shape[-2],
        max_kept=result._shape[-1],
        **offsets,
    )


class Prepared(dict[object, Callable[..., None]]):
    """Launches whose arguments are bound but for their addresses, by the layout of their step."""

    def keep(self, step: Step[Any], key: object, run: Callable[..., None]) -> Callable[..., None]:
        if step.layout:
            if len(self) == _MAX_PREPARED:
                self.clear()
            self[key] = run
        return run


class SlotKernels:
    """Compiles kernels for some slots and their layers, and gives the arguments that all take."""

    def __init__(self, runtime: Runtime, storage: Storage, layers: Sequence[LayerSpec]) -> None:
        self.runtime, self.storage, self.layers = runtime, storage, layers
        self.workspace_size = 0
        capacity = storage.capacity
        self._workspace = self.scratch(workspace_bytes(capacity.max_rows, capacity.table_width))
        self._counters = self.scratch(capacity.max_rows, torch.int32)
        self._launchers: dict[tuple[str, torch.dtype, bool], Launcher] = {}
        self.storage_fields: Fields = {
            "states": storage.states.data_ptr(),
            "tables": storage.tables.data_ptr(),
            "tokens": storage.tokens.data_ptr(),
            "max_batch_size": capacity.max_batch_size,
            "max_seq_len": capacity.max_seq_len,
            "vocab": capacity.vocab_size,
        }

    def scratch(self, length: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        """Zeros that last as long as the slots, and count towards `workspace_size`."""
        self.workspace_size += length * dtype.itemsize
        with torch.inference_mode(False):
            return torch.zeros(length, dtype=dtype, device=self.storage.device)

    def program(self, file: KernelFile, dtype: torch.dtype, from_probs: bool = False) -> Program:
        storage = self.storage
        return assemble(
            file, storage.layout, self.layers, storage.capacity.table_width, dtype, from_probs
        )

    def launcher(
        self, file: KernelFile, kernel: str, dtype: torch.dtype, from_probs: bool = False
    ) -> Launcher:
        """Compiles and loads the kernel on the first call."""
        key = kernel, dtype, from_probs
        if key not in self._launchers:
            self._launchers[key] = self.runtime.launcher(
                self.program(file, dtype, from_probs), kernel
            )
        return self._launchers[key]

    def slot_fields(self, slots: Tensor) -> Fields:
        """The fields of `SlotArgs`."""
        return self.storage_fields | {
            "wide_slots": slots.itemsize == 8,
            "slots": slots.data_ptr(),
            "slot_stride": slots.stride(0) * slots.itemsize,
        }

    def row_fields(self, step: Step[Any], scans: int = 0) -> Fields:
        """The fields of `RowArgs`, for a launch that reads this many rows, or one for each slot."""
        logits, mask, rows = step.logits, step.token_bitmask, scans or step.slots.shape[0]
        columns = min(logits.shape[-1], self.storage.capacity.vocab_size)
        fields = self.slot_fields(step.slots) | {
            "workspace": self._workspace.data_ptr(),
            "counters": self._counters.data_ptr(),
            "logits": logits.data_ptr(),
            "reference": (logits if step.reference is None else step.reference).data_ptr(),
            "row_stride": logits.stride(0),
            "layers": step.layers,
            "blocks": blocks_per_row(rows, columns, logits.itemsize, self.runtime.multiprocessors),
        }
        if mask is not None:
            fields.update(
                bitmask=mask.data_ptr(), bitmask_stride=mask.stride(0), bitmask_words=mask.shape[-1]
            )
        return fields
