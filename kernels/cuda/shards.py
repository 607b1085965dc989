"""Launches the kernel of shard.cu, with a collective between each two launches."""

import math

import torch

from decoding.kernels.cuda import exchanges
from decoding.kernels.cuda.exchanges import RADIX, Exchange, Needs
from decoding.kernels.cuda.grid import workspace_bytes
from decoding.kernels.cuda.slot_kernels import RESULT_ARGS, ROW_ARGS, SlotKernels, result_args
from decoding.kernels.interfaces import Ranks
from decoding.kernels.jit.program import KernelFile, Program, assemble, enumerators
from decoding.kernels.jit.runtime import Launcher
from decoding.kernels.layout import Struct
from decoding.kernels.protocol import Step
from decoding.result import DecodeResult

# A rank's messages about a row. The first and the last are followed by tokens.
_SUMMARY = Struct(
    "ShardSummary",
    top="f",  # the shard's maximum
    best="i",  # the lowest id that has it, if that may decide the row
    mass="f",  # relative to `top`, if the plan's detail is `kMass`
)
_MASS = Struct(
    "ShardMass",
    uncut="f",  # the mass before top-p
    above="f",  # the final mass of the tokens above the cut's value
    ties="i",  # how many tokens have that value
)
_PICK = Struct(
    "ShardPick",
    attempt="i",  # that drew the token: `kAttempts` for the last draw, `kIntMax` if none did here
    value="f",  # of the token, in the distribution that is reported
    id="i",
    top="f",  # of the shard's part of that distribution
    mass="f",
    clipped_id="i",
)
_TOKEN_BYTES, _PROGRESS_BYTES, _SHARD_BYTES = 8, 80, 16 + 4 * exchanges.MAX_RANKS
_INBOXES = {
    Exchange.SUMMARIES: "summaries",
    Exchange.COUNTS: "counts",
    Exchange.MASSES: "masses",
    Exchange.KEPT_MASSES: "kept_masses",
    Exchange.PICKS: "picks",
}
_SUMMED = {Exchange.COUNTS: torch.int32, Exchange.MASSES: torch.int64}  # the others are gathered
_SHARD_ARGS = Struct(
    "ShardArgs",
    ROW_ARGS,
    result=RESULT_ARGS,
    **dict.fromkeys(("progress", "outbox", *_INBOXES.values()), "P"),
    **dict.fromkeys(("rank", "ranks", "first", "end", "rows", "num_top", "reported"), "i"),
    ended="i",  # the exchange before this launch
    next="i",
)
SHARD = KernelFile(
    "shard.cu",
    {"shard_step": _SHARD_ARGS},
    (_SUMMARY, _MASS, _PICK),
    constants={
        "kMaxRanks": exchanges.MAX_RANKS,
        "kRadix": RADIX,
        "kMaxShardCandidates": exchanges.MAX_SHARD_CANDIDATES,
        "kNucleusCandidates": exchanges.NUCLEUS_CANDIDATES,
        "kProgressBytes": _PROGRESS_BYTES,
        "kShardBytes": _SHARD_BYTES,
        **enumerators(Exchange),
    },
    logits_source=("shard/source.cuh", "shard_of_row"),
    more_shared_bytes=_SHARD_BYTES,
)


def _message_bytes(needs: Needs) -> dict[Exchange, int]:
    """What a rank sends for each row."""
    return {
        Exchange.SUMMARIES: _SUMMARY.size + _TOKEN_BYTES * needs.num_top,
        Exchange.COUNTS: 4 * RADIX,
        Exchange.MASSES: 8 * RADIX,
        Exchange.KEPT_MASSES: _MASS.size,
        Exchange.PICKS: _PICK.size + _TOKEN_BYTES * needs.reported,
    }


class CudaShard:
    """One rank's side of a step, with the layers that are `shardable`. Nothing synchronises."""

    def __init__(self, kernels: SlotKernels, ranks: Ranks) -> None:
        self._kernels, self._ranks = kernels, ranks
        capacity, before = kernels.storage.capacity, kernels.workspace_size
        self._ids = exchanges.owned_ids(ranks, capacity.vocab_size, capacity.vocab_size_padded)
        self._launchers: dict[torch.dtype, Launcher] = {}
        rows, most = capacity.max_rows, _message_bytes(Needs.everything(capacity.max_logprobs))
        # Not the workspace of whole rows: here other ranks' tiles must stay empty.
        self._workspace = kernels.scratch(
            workspace_bytes(rows, capacity.table_width) // 4, torch.float32
        )
        self._workspace[::2] = -math.inf
        self._progress = kernels.scratch(rows * _PROGRESS_BYTES)
        self._outbox = kernels.scratch(rows * max(most[Exchange.SUMMARIES], most[Exchange.PICKS]))
        self._inboxes = {
            exchange: kernels.scratch(rows * RADIX, _SUMMED[exchange])
            if exchange in _SUMMED
            else kernels.scratch(rows * size * ranks.size)
            for exchange, size in most.items()
        }
        self.workspace_size = kernels.workspace_size - before

    def program(self, dtype: torch.dtype) -> Program:
        storage = self._kernels.storage
        layers = [layer for layer in self._kernels.layers if layer.shardable]
        return assemble(SHARD, storage.layout, layers, storage.capacity.table_width, dtype)

    def load(self, dtype: torch.dtype) -> Launcher:
        if dtype not in self._launchers:
            self._launchers[dtype] = self._kernels.runtime.launcher(
                self.program(dtype), "shard_step"
            )
        return self._launchers[dtype]

    def _exchange(self, exchange: Exchange, size: int) -> None:
        inbox = self._inboxes[exchange]
        if exchange in _SUMMED:
            self._ranks.add(inbox[: size // inbox.itemsize])
        else:
            self._ranks.gather(self._outbox[:size], inbox[: size * self._ranks.size])

    def draw(self, step: Step[DecodeResult], needs: Needs) -> None:
        """Draw from this rank's columns and the others', fill the result and advance the slots."""
        logits, rows = step.logits, step.slots.shape[0]
        token_0 = (logits.data_ptr() - self._ids.start * logits.itemsize) % (1 << 64)  # its address
        fields = self._kernels.row_fields(step)
        fields.update(logits=token_0, reference=token_0, workspace=self._workspace.data_ptr())
        arguments = _SHARD_ARGS.bind(
            **fields,
            **{name: self._inboxes[exchange].data_ptr() for exchange, name in _INBOXES.items()},
            result=result_args(step.result),
            progress=self._progress.data_ptr(),
            outbox=self._outbox.data_ptr(),
            rank=self._ranks.rank,
            ranks=self._ranks.size,
            first=self._ids.start,
            end=self._ids.stop,
            rows=rows,
            num_top=needs.num_top,
            reported=needs.reported,
            ended=Exchange.COMMIT,
            next=Exchange.SUMMARIES,
        )
        launch, sizes, order = (
            self.load(logits.dtype),
            _message_bytes(needs),
            needs.exchanges(logits.dtype),
        )
        launch(rows * arguments.blocks, arguments)
        for ended, following in zip(order, [*order[1:], Exchange.COMMIT], strict=True):
            self._exchange(ended, rows * sizes[ended])
            arguments.ended, arguments.next = ended, following
            launch(rows, arguments)
