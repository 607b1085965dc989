"""The step on a vocabulary shard as CUDA kernels, with a collective between each two."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from decoding.kernels.cuda import exchanges as shards
from decoding.kernels.cuda.backend import ROW_ARGS, SLOT_ARGS, CudaBackend, blocks_per_row
from decoding.kernels.cuda.exchanges import MAX_SHARD_CANDIDATES, RADIX, Exchange, Needs, Ranks
from decoding.kernels.jit import program
from decoding.kernels.jit.program import TILE, Program
from decoding.kernels.jit.runtime import Launcher
from decoding.kernels.layout import Struct
from decoding.kernels.protocol import Part
from decoding.result import RESULT_FIELDS, DecodeResult

_BUFFERS = "progress", "outbox", "summaries", "counts", "masses", "kept_masses", "picks"
_SHARD_ARGS = Struct(
    "ShardArgs",
    ROW_ARGS,
    **dict.fromkeys((*_BUFFERS, *RESULT_FIELDS), "P"),
    **dict.fromkeys(("rank", "ranks", "first", "end", "rows", "max_logprobs"), "i"),
    **dict.fromkeys(("num_top", "reported", "ended", "next"), "i"),
)
_OPENING, _PORTION, _PICK, _TOKEN, _PROGRESS = 16, 16, 24, 8, 80  # bytes; see shard_mail.cuh
_SHARD = 16 + 4 * shards.MAX_RANKS
_CONSTANTS = {
    "kMaxRanks": shards.MAX_RANKS,
    "kRadix": RADIX,
    "kMaxShardCandidates": MAX_SHARD_CANDIDATES,
    "kNucleusCandidates": shards.NUCLEUS_CANDIDATES,
    "kOpeningBytes": _OPENING,
    "kPortionBytes": _PORTION,
    "kPickBytes": _PICK,
    "kProgressBytes": _PROGRESS,
    "kShardBytes": _SHARD,
    **{f"k{exchange.name.title().replace('_', '')}": exchange.value for exchange in Exchange},
}


def _message_bytes(needs: Needs) -> dict[Exchange, int]:
    """What a rank sends for each row."""
    return {
        Exchange.SUMMARIES: _OPENING + _TOKEN * needs.num_top,
        Exchange.COUNTS: 4 * RADIX,
        Exchange.MASSES: 8 * RADIX,
        Exchange.KEPT_MASSES: _PORTION,
        Exchange.PICKS: _PICK + _TOKEN * needs.reported,
    }


class CudaShard:
    """One rank's side of a step, on the slots of `backend`. Nothing here synchronises."""

    def __init__(self, backend: CudaBackend, layers: Sequence[Part], ranks: Ranks) -> None:
        self._backend, self._layers, self._ranks = backend, layers, ranks
        capacity, device = backend.storage.capacity, backend.storage.device
        self._ids = shards.owned_ids(ranks, capacity.vocab_size, capacity.vocab_size_padded)
        self._kernels: dict[torch.dtype, Launcher] = {}
        rows, most = capacity.max_rows, _message_bytes(Needs.everything(capacity.max_logprobs))

        def buffer(size: int, dtype: torch.dtype = torch.uint8) -> Tensor:
            return torch.zeros(rows * size // dtype.itemsize, dtype=dtype, device=device)

        with torch.inference_mode(False):
            # Not the back end's workspace: here other ranks' tiles must stay empty.
            self._workspace = buffer(2 * capacity.table_width // TILE * 8, torch.float32)
            self._workspace[::2] = -math.inf
            self._counters = buffer(4, torch.int32)
            self._progress = buffer(_PROGRESS)
            self._outbox = buffer(max(most[Exchange.SUMMARIES], most[Exchange.PICKS]))
            sums = {Exchange.COUNTS: torch.int32, Exchange.MASSES: torch.int64}
            self._inboxes = {
                exchange: buffer(size, sums[exchange])
                if exchange in sums
                else buffer(size * ranks.size)
                for exchange, size in most.items()
            }
        buffers = self._progress, self._outbox, *self._inboxes.values()
        self._buffer_args = [tensor.data_ptr() for tensor in buffers]
        self.workspace_size = sum(x.nbytes for x in (self._workspace, self._counters, *buffers))

    def program(self, dtype: torch.dtype) -> Program:
        """The usual program, with the functions that read logits wrapped."""
        storage = self._backend.storage
        source, shared_bytes, _ = program.assemble(
            "shard.cu",
            (SLOT_ARGS, ROW_ARGS, _SHARD_ARGS),
            storage.layout,
            self._layers,
            storage.capacity.table_width,
            dtype,
            source=program.LogitsSource("shard/source.cuh", "shard_of_row"),
        )
        head = "".join(f"constexpr int {name} = {value};\n" for name, value in _CONSTANTS.items())
        return Program(head + source, shared_bytes + _SHARD)

    def warmup(self, dtype: torch.dtype) -> None:
        if dtype not in self._kernels:
            code = self.program(dtype)
            self._kernels[dtype] = self._backend.runtime.launcher(code, "shard_step", _SHARD_ARGS)

    def _row_args(
        self, layers: int, logits: Tensor, slots: Tensor, bitmask: Tensor | None, blocks: int
    ) -> tuple[int, ...]:
        """The fields of `RowArgs`, with the address that token 0 would have."""
        address = (logits.data_ptr() - self._ids.start * logits.itemsize) % (1 << 64)
        mask = (0, 0, 0)
        if bitmask is not None:
            mask = bitmask.data_ptr(), bitmask.stride(0), bitmask.shape[1]
        scratch = self._workspace.data_ptr(), self._counters.data_ptr()
        source = address, address, logits.stride(0)
        return *self._backend.slot_args(slots), *scratch, *source, *mask, layers, blocks

    def _exchange(self, exchange: Exchange, size: int) -> None:
        inbox = self._inboxes[exchange]
        if exchange in (Exchange.COUNTS, Exchange.MASSES):
            self._ranks.add(inbox[: size // inbox.itemsize])
        else:
            self._ranks.gather(self._outbox[:size], inbox[: size * self._ranks.size])

    def step(
        self,
        layers: int,
        needs: Needs,
        logits: Tensor,
        slots: Tensor,
        bitmask: Tensor | None,
        result: DecodeResult,
    ) -> None:
        """Draw from this rank's columns and the others', fill `result` and advance the slots."""
        self.warmup(logits.dtype)
        launch = self._kernels[logits.dtype]
        rows, width = logits.shape
        blocks = blocks_per_row(rows, width, logits.itemsize, self._backend.runtime.multiprocessors)
        base = result._buffer.data_ptr()
        arguments = (
            *self._row_args(layers, logits, slots, bitmask, blocks),
            *self._buffer_args,
            *[base + start for start in result._starts],
            *(self._ranks.rank, self._ranks.size, self._ids.start, self._ids.stop),
            *(rows, result._shape[1], needs.num_top, needs.reported),
        )
        exchanges, sizes = needs.exchanges(logits.dtype), _message_bytes(needs)
        launch(rows * blocks, *arguments, Exchange.COMMIT, Exchange.SUMMARIES)
        for exchange, following in zip(exchanges, [*exchanges[1:], Exchange.COMMIT], strict=True):
            self._exchange(exchange, rows * sizes[exchange])
            launch(rows, *arguments, exchange, following)
