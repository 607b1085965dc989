"""Launches the kernels of verify.cuh, once for each depth of the drafts."""

from collections.abc import Callable
from typing import Any

import torch

from decoding.kernels.ahead import ahead
from decoding.kernels.cuda.grid import workspace_bytes
from decoding.kernels.cuda.slot_kernels import (
    RESULT_ARGS,
    ROW_ARGS,
    Fields,
    Prepared,
    SlotKernels,
    result_args,
)
from decoding.kernels.jit.program import KernelFile
from decoding.kernels.jit.runtime import Launcher
from decoding.kernels.layout import Struct
from decoding.kernels.protocol import (
    LEAST_WEIGHT,
    MAX_ASSUMED,
    RESIDUAL_ATTEMPTS,
    Changing,
    Drafts,
    PrepareDraw,
    Step,
)
from decoding.result import VerifyResult

MAX_AHEAD = 512
"""A batch with at most this many positions in all is scanned in one launch, where it can be."""

_CHAIN_BYTES = 12

_VERIFY_ARGS = Struct(
    "VerifyArgs",
    ROW_ARGS,
    node_stride="q",
    bitmask_node_stride="q",
    ahead_workspace="P",
    ahead_counters="P",
    reach="i",  # how many positions of a row this launch decides
    depth="i",
    rows="i",
    drafts="i",
    max_depth="i",
    sequential="Q",  # the layers that may need a request's history
    refused="Q",  # the layers whose requests fail
    nodes="P",  # int64 [B]: the position of each row's next logits, or -1 once it is done
    wide_ids="i",
    wide_parents="i",
    ids="P",
    parents="P",
    parent_stride="q",
    probs="P",
    probs_stride="q",
    probs_node_stride="q",
    probs_width="i",
    chains="P",  # for block verification: a `Chain` for each row
    weighs="i",  # whether this launch only weighs the drafts at `depth`
    shift="i",  # by how much that launch must lengthen the sequences
    wide_starts="i",
    starts="P",  # null, or where each row's positions start among those of flat logits
    num_logits="q",
    result=RESULT_ARGS,
)


def _file(kernel: str, by_block: bool) -> KernelFile:
    constants = {
        "kResidualAttempts": RESIDUAL_ATTEMPTS,
        "kChainBytes": _CHAIN_BYTES,
        "kLeastWeight": LEAST_WEIGHT,
        "kByBlock": by_block,
        "kAssumesDrafts": not by_block,
    }
    return KernelFile(
        f"{kernel}.cu", {kernel: _VERIFY_ARGS}, (), constants, more_shared_bytes=4 + 4 * MAX_ASSUMED
    )


VERIFY, VERIFY_BLOCK = _file("verify", False), _file("verify_block", True)


def _draft_fields(drafts: Drafts) -> Fields:
    """All but the addresses."""
    ids, probs, parents, starts = drafts.ids, drafts.probs, drafts.parents, drafts.starts
    fields = {
        "rows": ids.shape[0],
        "drafts": ids.shape[1],
        "max_depth": drafts.max_depth,
        "wide_ids": ids.itemsize == 8,
    }
    if starts is not None:
        fields.update(wide_starts=starts.itemsize == 8)
    if parents is not None:
        fields.update(wide_parents=parents.itemsize == 8, parent_stride=parents.stride(0))
    if probs is not None:
        fields.update(
            probs_stride=probs.stride(0),
            probs_node_stride=probs.stride(1),
            probs_width=probs.shape[2],
        )
    return fields


def _point_at_drafts(arguments: Any, drafts: Drafts) -> None:
    arguments.ids = drafts.ids.data_ptr()
    if drafts.starts is not None:
        arguments.starts = drafts.starts.data_ptr()
    if drafts.parents is not None:
        arguments.parents = drafts.parents.data_ptr()
    if drafts.probs is not None:
        arguments.probs = drafts.probs.data_ptr()


def _chains(drafts: Drafts) -> torch.Tensor | None:
    """The memory that a block verification needs while it runs."""
    if not drafts.block:
        return None
    return torch.empty(len(drafts.ids), _CHAIN_BYTES, dtype=torch.uint8, device=drafts.ids.device)


class CudaVerifier:
    """Nothing here synchronises."""

    def __init__(self, kernels: SlotKernels) -> None:
        self._kernels, self._capacity, self._prepared = (
            kernels,
            kernels.storage.capacity,
            Prepared(),
        )
        self._counters = kernels.scratch(MAX_AHEAD, torch.int32)
        self._nodes = kernels.scratch(self._capacity.max_rows, torch.int64)
        self._sequential = sum(layer.bit for layer in kernels.layers if layer.needs_history)
        self._refused = sum(layer.bit for layer in kernels.layers if layer.steps_apart)

    def verify(
        self,
        step: Step[VerifyResult],
        drafts: Drafts,
        prepare: PrepareDraw | None,
        changing: Changing,
    ) -> None:
        if prepare:
            self._walk_by_layer(step, drafts, prepare, changing)
            return
        key = step.layout, drafts.block
        run = self._prepared.get(key) or self._prepared.keep(
            step, key, self._prepare_walk(step, drafts)
        )
        run(step, drafts, changing)

    def _launcher(self, drafts: Drafts, dtype: torch.dtype) -> Launcher:
        file = VERIFY_BLOCK if drafts.block else VERIFY
        return self._kernels.launcher(file, next(iter(file.kernels)), dtype)

    def _walk_fields(self, step: Step[VerifyResult], drafts: Drafts) -> Fields:
        """What all the launches of one verification share."""
        return _draft_fields(drafts) | {
            "sequential": self._sequential,
            "refused": self._refused,
            "ahead_counters": self._counters.data_ptr(),
            "nodes": self._nodes.data_ptr(),
            "num_logits": len(step.logits),
            "result": result_args(step.result),
        }

    def _walk_by_layer(
        self, step: Step[VerifyResult], drafts: Drafts, prepare: PrepareDraw, changing: Changing
    ) -> None:
        walk, masks = self._walk_fields(step, drafts), step.token_bitmask
        nodes = self._nodes[: len(step.slots)].zero_()
        rows = torch.arange(len(nodes), device=nodes.device)

        def launch(slots: torch.Tensor, at: torch.Tensor, depth: int, weighs: bool) -> None:
            edited = prepare(
                step.but(
                    logits=drafts.at(step.logits, rows, at),
                    slots=slots,
                    token_bitmask=None if masks is None else drafts.at(masks, rows, at),
                )
            )
            fields = self._kernels.row_fields(edited.but(slots=step.slots))
            arguments = _VERIFY_ARGS.bind(**fields, **walk, depth=depth, reach=1, weighs=weighs)
            _point_at_drafts(arguments, drafts)
            run = self._launcher(drafts, edited.logits.dtype)
            run(len(rows) * arguments.blocks, arguments)

        if (chains := _chains(drafts)) is not None:
            walk["chains"] = chains.data_ptr()
            for depth in range(drafts.max_depth):
                with ahead(self._kernels.storage, step.slots, depth) as slots:
                    launch(slots, nodes + depth, depth, weighs=True)
        for depth in range(drafts.max_depth + 1):
            with changing(step.slots, 1):
                slots = step.slots.masked_fill(nodes < 0, -1)
                launch(slots, nodes.clamp(min=0), depth, weighs=False)

    def _prepare_walk(self, first: Step[VerifyResult], like: Drafts) -> Callable[..., None]:
        """The fused launches of any verification that is laid out like this one."""
        rows, depths, masks = first.slots.shape[0], like.max_depth + 1, first.token_bitmask
        launch, device = self._launcher(like, first.logits.dtype), first.slots.device
        walk = self._walk_fields(first, like)
        walk["node_stride"] = first.logits.stride(-2)
        walk["bitmask_node_stride"] = 0 if masks is None else masks.stride(-2)
        if like.starts is not None:  # the kernel finds each row by its start
            walk.update(row_stride=0, bitmask_stride=0)
        reach = depths if like.parents is None and rows * depths <= MAX_AHEAD else 1
        fields = self._kernels.row_fields(first, scans=rows * reach) | walk
        arguments, ahead_blocks = _VERIFY_ARGS.bind(**fields), fields["blocks"]
        blocks, target = self._kernels.row_fields(first)["blocks"], arguments.result
        ahead_bytes = workspace_bytes(rows * (reach - 1), self._capacity.table_width)

        def run(step: Step[VerifyResult], drafts: Drafts, changing: Changing) -> None:
            _point_at_drafts(arguments, drafts)
            arguments.slots, target.start = step.slots.data_ptr(), step.result._buffer.data_ptr()
            arguments.logits = arguments.reference = step.logits.data_ptr()
            if step.token_bitmask is not None:
                arguments.bitmask = step.token_bitmask.data_ptr()
            if ahead_bytes:
                workspace = torch.empty(ahead_bytes, dtype=torch.uint8, device=device)
                arguments.ahead_workspace = workspace.data_ptr()
            chains = _chains(drafts)
            arguments.chains = 0 if chains is None else chains.data_ptr()
            if chains is not None:
                arguments.reach, arguments.blocks, arguments.weighs = 1, blocks, True
                for depth in range(depths - 1):
                    arguments.depth = arguments.shift = depth
                    launch(rows * blocks, arguments)
            arguments.weighs = arguments.shift = 0
            arguments.reach, arguments.blocks = reach, ahead_blocks
            for depth in range(depths if drafts.sequential or reach == 1 else 1):
                arguments.depth = depth
                with changing(step.slots, 1):  # layers that observe in torch never look ahead
                    launch(rows * arguments.reach * arguments.blocks, arguments)
                arguments.reach, arguments.blocks = 1, blocks

        return run
