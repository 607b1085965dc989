"""The back end that runs layers as CUDA kernels."""

import ctypes
import functools
import struct
from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from decoding.kernels.jit import program
from decoding.kernels.jit.program import TILE, Program, assemble
from decoding.kernels.jit.runtime import Launcher, Runtime
from decoding.kernels.layout import Struct
from decoding.kernels.protocol import Change, DrawOptions, PackedRequest, Part, TokenRows
from decoding.kernels.storage import Storage
from decoding.result import RESULT_FIELDS, DecodeResult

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
    bitmask_words="i",
    layers="I",
    blocks="i",  # per row
)
_STEP_ARGS = Struct(
    "StepArgs",
    ROW_ARGS,
    route="i",
    keep_foreign="i",
    max_logprobs="i",
    probs="P",
    **dict.fromkeys(RESULT_FIELDS, "P"),
)
_CHANGE_ARGS = Struct("ChangeArgs", SLOT_ARGS, change="i", payload="P", new_tokens="P", width="q")
_ADMISSION = Struct("Admission", state="q", first_part="q", parts="q", prompt="q")
_TABLE_PART = Struct("TablePart", source="q", target="q", bytes="q")
_PUT_MOST = 256
_PUT_ARGS = Struct("PutArgs", target="P", count="q", values=f"{4 * _PUT_MOST}s")

_ADMIN_KERNELS = {
    "change_slots": _CHANGE_ARGS,
    "release": SLOT_ARGS,
    "put_slots": _PUT_ARGS,
}
PreparedDraw = Callable[[Tensor, Tensor, DecodeResult], None]
_NO_BITMASK = 0, 0, 0


@functools.lru_cache(maxsize=4096)
def blocks_per_row(rows: int, vocab: int, itemsize: int, multiprocessors: int) -> int:
    """How many blocks share a row's scan: the number with which the last wave ends soonest."""
    rounds = -(-vocab // (TILE * program.THREADS // 32))  # a tile for each warp of a block
    resident = multiprocessors * program.RESIDENT_BLOCKS

    def time(blocks: int) -> float:  # in the time that a block takes for one round
        waves, work = -(-rows * blocks // resident), -(-rounds // blocks) * itemsize / 2
        return waves * (work * (1 if rows * blocks > multiprocessors else 0.6) + 4)

    # Over several waves of whole rows, all blocks would select at once and leave the memory idle.
    # With two blocks to a long row, half of each wave goes straight on to scan.
    least = 2 if rows > 2 * resident and rounds * itemsize >= 64 else 1
    return min(range(least, rounds + 1), key=time)


def workspace_bytes(rows: int, table_width: int) -> int:
    """The size of the kernels' `Workspace` for this many rows."""
    return rows * 2 * (table_width // TILE) * 8


class CudaBackend:
    """Implements `Backend`. Nothing here synchronises."""

    name = "cuda"

    def __init__(self, runtime: Runtime, storage: Storage, layers: Sequence[Part]) -> None:
        self.runtime, self.storage, self._layers = runtime, storage, layers
        capacity, device = storage.capacity, storage.device
        rows = max(capacity.max_rows, capacity.max_batch_size)
        size = workspace_bytes(capacity.max_rows, capacity.table_width)
        with torch.inference_mode(False):
            self._workspace = torch.zeros(size, dtype=torch.uint8, device=device)
            self._counters = torch.zeros(capacity.max_rows, dtype=torch.int32, device=device)
            self._slot_buffer = torch.zeros(rows, dtype=torch.int32, device=device)
        self.workspace_size = size + self._counters.nbytes + self._slot_buffer.nbytes
        self._vocab = capacity.vocab_size
        self._slot_args = (
            *(tensor.data_ptr() for tensor in (storage.states, storage.tables, storage.tokens)),
            *(capacity.max_batch_size, capacity.max_seq_len, capacity.vocab_size),
        )
        self._scratch_args = self._workspace.data_ptr(), self._counters.data_ptr()
        self._steps: dict[tuple[torch.dtype, bool], Launcher] = {}
        self._slot_views: dict[int, Tensor] = {}
        self._rewrites: dict[torch.dtype, Launcher] = {}
        admin = self.admin_program()
        self._admin = {
            name: runtime.launcher(admin, name, arguments)
            for name, arguments in _ADMIN_KERNELS.items()
        }

    def program(
        self,
        kernels: str,
        structs: Sequence[Struct],
        dtype: torch.dtype,
        from_probs: bool = False,
    ) -> Program:
        """The program of kernels that work on these slots and layers."""
        return assemble(
            kernels,
            dict.fromkeys((SLOT_ARGS, ROW_ARGS, *structs)),
            self.storage.layout,
            self._layers,
            self.storage.capacity.table_width,
            dtype,
            from_probs,
        )

    def admin_program(self) -> Program:
        structs = (_ADMISSION, _TABLE_PART, *_ADMIN_KERNELS.values())
        return self.program("slots.cu", structs, torch.float32)

    def _step(self, dtype: torch.dtype, from_probs: bool) -> Launcher:
        if (dtype, from_probs) not in self._steps:
            step = self.program("step.cu", [_STEP_ARGS], dtype, from_probs)
            self._steps[dtype, from_probs] = self.runtime.launcher(step, "step", _STEP_ARGS)
        return self._steps[dtype, from_probs]

    def _rewrite(self, dtype: torch.dtype) -> Launcher:
        if dtype not in self._rewrites:
            rewrite = self.program("rewrite.cu", [], dtype)
            self._rewrites[dtype] = self.runtime.launcher(rewrite, "rewrite", ROW_ARGS)
        return self._rewrites[dtype]

    def warmup(self, dtype: torch.dtype, draws: bool, edits: bool) -> None:
        if draws:
            self._step(dtype, False)
        if edits:
            self._rewrite(dtype)

    def capturing(self) -> bool:
        return self.runtime.capturing()

    def slot_args(self, slots: Tensor) -> tuple[int, ...]:
        """The fields of `SlotArgs`."""
        size = slots.itemsize
        return *self._slot_args, size == 8, slots.data_ptr(), slots.stride(0) * size

    def row_args(
        self,
        layers: int,
        logits: Tensor,
        slots: Tensor,
        bitmask: Tensor | None,
        reference: Tensor | None = None,
    ) -> tuple[int, tuple[int, ...]]:
        """The number of blocks to launch, and the fields of `RowArgs`."""
        rows, address = logits.shape[0], logits.data_ptr()
        blocks = blocks_per_row(rows, self._vocab, logits.itemsize, self.runtime.multiprocessors)
        mask = (
            _NO_BITMASK
            if bitmask is None
            else (bitmask.data_ptr(), bitmask.stride(0), bitmask.shape[1])
        )
        return rows * blocks, (
            *self.slot_args(slots),
            *self._scratch_args,
            address,
            address if reference is None else reference.data_ptr(),
            logits.stride(0),
            *mask,
            layers,
            blocks,
        )

    def slot_tensor(self, slots: list[int]) -> Tensor:
        count = len(slots)
        values = struct.pack(f"{count}i", *slots)
        for start in range(0, count, _PUT_MOST):
            target, part = self._slot_buffer.data_ptr() + 4 * start, min(count - start, _PUT_MOST)
            self._admin["put_slots"](1, target, part, values[4 * start : 4 * (start + part)])
        if count not in self._slot_views:
            self._slot_views[count] = self._slot_buffer[:count]
        return self._slot_views[count]

    def _send(self, head: bytearray, tail: Tensor | None = None) -> Tensor:
        """Copy `head` and then a contiguous host tensor to the device, in one transfer."""
        tail_bytes = 0 if tail is None else tail.nbytes
        staging = self.runtime.staging(len(head) + tail_bytes)
        ctypes.memmove(staging.data_ptr(), bytes(head), len(head))
        if tail is not None:
            ctypes.memmove(staging.data_ptr() + len(head), tail.data_ptr(), tail_bytes)
        return staging.to(self.storage.device, non_blocking=True)

    def _send_with(self, head: bytearray, tokens: Tensor) -> tuple[Tensor, int]:
        """Send `head`, with `tokens` if they are on the host; return it and their address."""
        if tokens.device == self.storage.device:
            return self._send(head), tokens.data_ptr()
        head += bytes(-len(head) % 8)
        payload = self._send(head, tokens)
        return payload, payload.data_ptr() + len(head)

    def upload(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.storage.device:
            return tensor
        return self._send(bytearray(), tensor.contiguous()).view(tensor.dtype).view(tensor.shape)

    def admit(self, slots: list[int], requests: list[PackedRequest], prompts: TokenRows) -> None:
        head = bytearray(_ADMISSION.size * len(slots))
        slots_at = len(head)
        head += array("q", slots)
        for row, (state, tables) in enumerate(requests):
            parts = bytearray()
            for target, items in tables:
                parts += _TABLE_PART.pack(len(head), target, len(items) * items.itemsize)
                head += items
            head += bytes(-len(head) % 8)
            fields = len(head), len(head) + len(state), len(tables), prompts.bounds[row]
            _ADMISSION.pack_into(head, row * _ADMISSION.size, *fields)
            head += state + parts
        payload, tokens = self._send_with(head, prompts.flat)
        base = payload.data_ptr()
        where = *self._slot_args, True, base + slots_at, 8
        self._admin["change_slots"](len(slots), *where, Change.ADMIT, base, tokens, 0)

    def append(self, slots: Tensor, tokens: TokenRows | Tensor, resumes: bool = False) -> None:
        if isinstance(tokens, Tensor):
            payload = self.upload(tokens).contiguous()
            source = 0, payload.data_ptr(), tokens.shape[1]
        else:
            payload, address = self._send_with(bytearray(array("q", tokens.bounds)), tokens.flat)
            source = payload.data_ptr(), address, 0
        change = Change.RESUME if resumes else Change.APPEND
        self._admin["change_slots"](len(slots), *self.slot_args(slots), change, *source)

    def rewind(self, slots: Tensor, counts: Tensor) -> None:
        counts = self.upload(counts).contiguous()
        change = Change.REWIND, counts.data_ptr(), 0, 0
        self._admin["change_slots"](len(slots), *self.slot_args(slots), *change)

    def release(self, slots: Tensor) -> None:
        self._admin["release"](len(slots), *self.slot_args(slots))

    def edit(self, layers: int, logits: Tensor, slots: Tensor, bitmask: Tensor | None) -> None:
        blocks, arguments = self.row_args(layers, logits, slots, bitmask)
        self._rewrite(logits.dtype)(blocks, *arguments)

    def prepare_draw(
        self,
        draw: DrawOptions,
        logits: Tensor,
        slots: Tensor,
        bitmask: Tensor | None = None,
        reference: Tensor | None = None,
    ) -> PreparedDraw:
        """`draw`, for any logits and slots that are laid out like these."""
        blocks, fields = self.row_args(draw.layers, logits, slots, bitmask, reference)
        values = [*fields, draw.route, draw.keep_foreign]
        values.append(self.storage.capacity.max_logprobs)
        launch = self._step(logits.dtype, draw.from_probs)
        slots_at, logits_at = ROW_ARGS.fields.index("slots"), ROW_ARGS.fields.index("logits")
        reference_at = logits_at if reference is not None else ROW_ARGS.fields.index("reference")

        def run(logits: Tensor, slots: Tensor, result: DecodeResult) -> None:
            values[slots_at] = slots.data_ptr()
            values[logits_at] = values[reference_at] = logits.data_ptr()
            probs = 0 if result.probs is None else result.probs.data_ptr()
            launch(blocks, *values, probs, *map(result._buffer.data_ptr().__add__, result._starts))

        return run

    def draw(
        self,
        draw: DrawOptions,
        logits: Tensor,
        slots: Tensor,
        result: DecodeResult,
        bitmask: Tensor | None = None,
        reference: Tensor | None = None,
    ) -> None:
        self.prepare_draw(draw, logits, slots, bitmask, reference)(logits, slots, result)
