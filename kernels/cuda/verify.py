"""Launches the kernel of verify.cu, once for each depth of the drafts."""

import torch

from decoding.kernels.cuda.grid import workspace_bytes
from decoding.kernels.cuda.slot_kernels import RESULT_ARGS, ROW_ARGS, Fields, SlotKernels
from decoding.kernels.jit.program import KernelFile
from decoding.kernels.layout import Struct
from decoding.kernels.protocol import RESIDUAL_ATTEMPTS, Changing, Drafts, PrepareDraw, Step
from decoding.result import RESULT_FIELDS, VerifyResult

MAX_AHEAD = 512
"""A batch with at most this many positions in all is scanned in one launch, where it can be."""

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
    wide_starts="i",
    starts="P",  # null, or where each row's positions start among those of flat logits
    num_logits="q",
    path="P",
    result=RESULT_ARGS,
)
VERIFY = KernelFile(
    "verify.cu", {"verify": _VERIFY_ARGS}, constants={"kResidualAttempts": RESIDUAL_ATTEMPTS}
)


class CudaVerifier:
    """Nothing here synchronises."""

    def __init__(self, kernels: SlotKernels) -> None:
        self._kernels, self._capacity = kernels, kernels.storage.capacity
        self._counters = kernels.scratch(MAX_AHEAD, torch.int32)
        self._sequential = sum(layer.bit for layer in kernels.layers if layer.needs_history)
        self._refused = sum(layer.bit for layer in kernels.layers if layer.steps_apart)

    def verify(
        self,
        step: Step[VerifyResult],
        drafts: Drafts,
        prepare: PrepareDraw | None,
        changing: Changing,
    ) -> None:
        nodes = torch.empty_like(
            step.slots, dtype=torch.int64, memory_format=torch.contiguous_format
        )
        walk = self._walk_fields(drafts, step.result) | {
            "nodes": nodes.data_ptr(),
            "num_logits": len(step.logits),
        }
        if prepare is None:
            self._walk_fused(step, drafts, walk, changing)
            return
        rows = torch.arange(len(nodes), device=nodes.device)
        nodes.zero_()
        for depth in range(drafts.max_depth + 1):
            at, masks = (rows, nodes.clamp(min=0)), step.token_bitmask
            edited = prepare(
                step.but(
                    logits=drafts.at(step.logits, *at),
                    slots=step.slots.masked_fill(nodes < 0, -1),
                    token_bitmask=None if masks is None else drafts.at(masks, *at),
                )
            )
            fields = self._kernels.row_fields(edited.but(slots=step.slots))
            arguments = _VERIFY_ARGS.bind(**fields, **walk, depth=depth, reach=1)
            with changing(step.slots, 1):
                launch = self._kernels.launcher(VERIFY, "verify", edited.logits.dtype)
                launch(len(nodes) * arguments.blocks, arguments)

    def _walk_fields(self, drafts: Drafts, result: VerifyResult) -> Fields:
        """What all the launches of one verification share."""
        ids, probs, parents = drafts.ids, drafts.probs, drafts.parents
        addresses = {name: getattr(result, name).data_ptr() for name in RESULT_FIELDS}
        fields = {
            "rows": ids.shape[0],
            "drafts": ids.shape[1],
            "max_depth": drafts.max_depth,
            "sequential": self._sequential,
            "refused": self._refused,
            "ahead_counters": self._counters.data_ptr(),
            "wide_ids": ids.itemsize == 8,
            "ids": ids.data_ptr(),
            "path": result.path.data_ptr(),
            "result": RESULT_ARGS.bind(max_logprobs=self._capacity.max_logprobs, **addresses),
        }
        if drafts.starts is not None:
            fields.update(starts=drafts.starts.data_ptr(), wide_starts=drafts.starts.itemsize == 8)
        if parents is not None:
            fields.update(
                wide_parents=parents.itemsize == 8,
                parents=parents.data_ptr(),
                parent_stride=parents.stride(0),
            )
        if probs is not None:
            fields.update(
                probs=probs.data_ptr(),
                probs_stride=probs.stride(0),
                probs_node_stride=probs.stride(1),
                probs_width=probs.shape[2],
            )
        return fields

    def _walk_fused(
        self, step: Step[VerifyResult], drafts: Drafts, walk: Fields, changing: Changing
    ) -> None:
        rows, depths, masks = step.slots.shape[0], drafts.max_depth + 1, step.token_bitmask
        launch = self._kernels.launcher(VERIFY, "verify", step.logits.dtype)
        walk["node_stride"] = step.logits.stride(-2)
        walk["bitmask_node_stride"] = 0 if masks is None else masks.stride(-2)
        if drafts.starts is not None:  # the kernel finds each row by its start
            walk.update(row_stride=0, bitmask_stride=0)
        first = 0
        if depths > 1 and drafts.parents is None and rows * depths <= MAX_AHEAD:
            size = workspace_bytes(rows * (depths - 1), self._capacity.table_width)
            workspace = torch.empty(size, dtype=torch.uint8, device=step.slots.device)
            fields = self._kernels.row_fields(step, scans=rows * depths)
            ahead = _VERIFY_ARGS.bind(
                **fields | walk, ahead_workspace=workspace.data_ptr(), reach=depths
            )
            with changing(step.slots, 1):  # layers that observe in torch never look ahead
                launch(rows * depths * ahead.blocks, ahead)
            if not step.layers & self._sequential:
                return
            first = 1
        arguments = _VERIFY_ARGS.bind(**self._kernels.row_fields(step) | walk, reach=1)
        for depth in range(first, depths):
            arguments.depth = depth
            with changing(step.slots, 1):
                launch(rows * arguments.blocks, arguments)
