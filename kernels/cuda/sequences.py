"""Launches the kernels of slots.cu."""

import ctypes
from array import array

import torch
from torch import Tensor

from decoding.kernels.cuda.slot_kernels import SLOT_ARGS, SlotKernels
from decoding.kernels.jit.program import RESIDENT_BLOCKS, THREADS, KernelFile
from decoding.kernels.layout import Struct
from decoding.kernels.protocol import Change, PackedRequest, TokenRows

_CHANGE_ARGS = Struct(
    "ChangeArgs",
    SLOT_ARGS,
    change="i",
    padded="i",
    placeholders="i",
    payload="P",
    new_tokens="P",
    width="q",
)
_ADMISSION = Struct("Admission", state="q", first_part="q", parts="q", prompt="q")
_TABLE_PART = Struct("TablePart", source="q", target="q", bytes="q")
_MAX_PUT = 256
_PUT_ARGS = Struct("PutArgs", target="P", count="q", values=f"{_MAX_PUT}i")
_FORK_ARGS = Struct(  # a launch takes 4 KB of arguments, so a slot has only the 3 bytes it needs
    "ForkArgs",
    SLOT_ARGS,
    seeded="i",
    blocks="i",  # per pair
    table_starts="64I",  # in units of 16 bytes
    sources=f"{3 * _MAX_PUT}B",
    targets=f"{3 * _MAX_PUT}B",
    seeds=f"{_MAX_PUT}q",
)
_FORK_BYTES = 4 * 16 * THREADS  # what a block of `fork_slots` copies at once
SLOTS = KernelFile(
    "slots.cu",
    {
        "change_slots": _CHANGE_ARGS,
        "release": SLOT_ARGS,
        "fork_slots": _FORK_ARGS,
        "put_slots": _PUT_ARGS,
    },
    (_ADMISSION, _TABLE_PART),
    {"kLongChanges": True},
)


class CudaSequences:
    """Implements `Sequences`. Nothing here synchronises."""

    def __init__(self, kernels: SlotKernels) -> None:
        self._kernels, self._device = kernels, kernels.storage.device
        capacity = kernels.storage.capacity
        self._slot_buffer = kernels.scratch(
            max(capacity.max_rows, capacity.max_batch_size), torch.int32
        )
        self._slot_views: dict[int, Tensor] = {}
        self._small_payload = kernels.scratch(_MAX_PUT, torch.int32)
        self._put_args = _PUT_ARGS.bind()
        self._put_bytes = memoryview(self._put_args.values).cast("B")
        self._admit_args = _CHANGE_ARGS.bind(
            **kernels.storage_fields,
            wide_slots=True,
            slot_stride=8,
            placeholders=capacity.prompt_placeholders,
        )
        layout = kernels.storage.layout
        self._fork_args = _FORK_ARGS.bind(
            **kernels.storage_fields,
            table_starts=tuple(start // 16 for start in layout.table_starts),
        )
        self._fork_blocks = -(-max(layout.table_bytes, 4 * capacity.max_seq_len) // _FORK_BYTES)
        self._change, self._release, self._fork, self._put = (
            kernels.launcher(SLOTS, name, torch.float32) for name in SLOTS.kernels
        )

    def _store(self, address: int, words: bytes | bytearray) -> None:
        """Write up to `_MAX_PUT` words of 4 bytes. They travel as the arguments of a launch."""
        arguments = self._put_args
        arguments.target, arguments.count = address, len(words) // 4
        self._put_bytes[: len(words)] = words
        self._put(1, arguments)

    def slot_tensor(self, slots: list[int]) -> Tensor:
        count = len(slots)
        for start in range(0, count, _MAX_PUT):
            part = array("i", slots[start : start + _MAX_PUT])
            self._store(self._slot_buffer.data_ptr() + 4 * start, part.tobytes())
        if count not in self._slot_views:
            self._slot_views[count] = self._slot_buffer[:count]
        return self._slot_views[count]

    def _send(self, head: bytearray, tail: Tensor | None = None) -> Tensor:
        """Copy `head` and then a contiguous host tensor to the device, in one transfer."""
        tail_bytes = 0 if tail is None else tail.nbytes
        staging = self._kernels.runtime.staging(len(head) + tail_bytes)
        address = staging.data_ptr()
        ctypes.memmove(address, bytes(head), len(head))
        if tail is not None and tail_bytes:
            ctypes.memmove(address + len(head), tail.data_ptr(), tail_bytes)
        return staging.to(self._device, non_blocking=True)

    def _send_with(self, head: bytearray, tokens: Tensor) -> tuple[Tensor, int]:
        """Send `head`, with `tokens` if they are on the host; return it and their address."""
        if tokens.device == self._device:
            return self._send(head), tokens.data_ptr()
        head += bytes(-len(head) % 8)
        payload = self._send(head, tokens)
        return payload, payload.data_ptr() + len(head)

    def upload(self, tensor: Tensor) -> Tensor:
        if tensor.device == self._device:
            return tensor
        return self._send(bytearray(), tensor.contiguous()).view(tensor.dtype).view(tensor.shape)

    def admit(self, slots: list[int], requests: list[PackedRequest], prompts: TokenRows) -> None:
        self._start(Change.ADMIT, slots, requests, prompts)

    def restore(self, slots: list[int], requests: list[PackedRequest], tokens: TokenRows) -> None:
        self._start(Change.RESTORE, slots, requests, tokens)

    def update(self, slots: list[int], requests: list[PackedRequest], limits: list[int]) -> None:
        values = torch.frombuffer(array("q", limits), dtype=torch.int64)
        self._start(Change.UPDATE, slots, requests, TokenRows(values, [*range(len(slots) + 1)]))

    def _start(
        self, change: Change, slots: list[int], requests: list[PackedRequest], rows: TokenRows
    ) -> None:
        """Launch `start` of slots.cu, with a row of numbers for each request."""
        # The payload: an `Admission` for each request, the slots, and then what those point to.
        slots_at = _ADMISSION.size * len(slots)
        head, admissions = bytearray(slots_at) + array("q", slots), bytearray()
        for (state, tables), prompt in zip(requests, rows.bounds, strict=False):
            parts = bytearray()
            for target, items in tables:
                parts += _TABLE_PART.bind(
                    source=len(head), target=target, bytes=len(items) * items.itemsize
                )
                head += items
            head += bytes(-len(head) % 8)
            admissions += _ADMISSION.bind(
                state=len(head), first_part=len(head) + len(state), parts=len(tables), prompt=prompt
            )
            head += state + parts
        head[:slots_at] = admissions
        if len(head) <= 4 * _MAX_PUT and (not rows.bounds[-1] or rows.flat.device == self._device):
            payload, tokens = self._small_payload, rows.flat.data_ptr()
            self._store(payload.data_ptr(), head)  # a server's usual admission: one request
        else:
            payload, tokens = self._send_with(head, rows.flat)
        arguments, address = self._admit_args, payload.data_ptr()
        arguments.payload, arguments.slots = address, address + slots_at
        arguments.new_tokens, arguments.padded, arguments.change = tokens, rows.padded, change
        self._change(len(slots), arguments)

    def fork(self, sources: list[int], targets: list[int], seeds: list[int] | None) -> None:
        arguments = self._fork_args
        resident = RESIDENT_BLOCKS * self._kernels.runtime.multiprocessors
        arguments.seeded = seeds is not None
        for start in range(0, len(targets), _MAX_PUT):
            count = min(len(targets) - start, _MAX_PUT)
            for field, slots in ((arguments.sources, sources), (arguments.targets, targets)):
                part = bytearray(array("i", slots[start : start + count]))
                del part[3::4]
                ctypes.memmove(field, bytes(part), len(part))
            if seeds is not None:
                arguments.seeds[:count] = seeds[start : start + count]
            arguments.blocks = min(max(resident // count, 1), self._fork_blocks)
            self._fork(count * arguments.blocks, arguments)

    def append(self, slots: Tensor, tokens: TokenRows | Tensor, resumes: bool = False) -> None:
        change = Change.RESUME if resumes else Change.APPEND
        arguments = _CHANGE_ARGS.bind(**self._kernels.slot_fields(slots), change=change)
        if isinstance(tokens, Tensor):
            sent = self.upload(tokens).contiguous()
            arguments.new_tokens, arguments.width = sent.data_ptr(), tokens.shape[1]
        else:
            bounds = bytearray(array("q", tokens.bounds))
            sent, arguments.new_tokens = self._send_with(bounds, tokens.flat)
            arguments.payload, arguments.padded = sent.data_ptr(), tokens.padded
        self._change(len(slots), arguments)

    def rewind(self, slots: Tensor, counts: Tensor) -> None:
        counts = self.upload(counts).contiguous()
        fields = self._kernels.slot_fields(slots)
        self._change(
            len(slots), _CHANGE_ARGS.bind(**fields, change=Change.REWIND, payload=counts.data_ptr())
        )

    def release(self, slots: Tensor) -> None:
        self._release(len(slots), SLOT_ARGS.bind(**self._kernels.slot_fields(slots)))
