"""Launches the kernel of verify.cu."""

from typing import NamedTuple

import torch
from torch import Tensor

from decoding.kernels.cuda.backend import ROW_ARGS, CudaBackend, blocks_per_row, workspace_bytes
from decoding.kernels.jit.program import Program
from decoding.kernels.jit.runtime import Launcher
from decoding.kernels.layout import Struct
from decoding.kernels.portable.verify import RESIDUAL_ATTEMPTS, Drafts
from decoding.result import VERIFY_FIELDS, VerifyResult

MAX_AHEAD = 512
"""A batch with at most this many positions in all is scanned in one launch, where it can be."""

_VERIFY_ARGS = Struct(
    "VerifyArgs",
    ROW_ARGS,
    node_stride="q",
    bitmask_node_stride="q",
    ahead_workspace="P",
    reach="i",  # how many positions of a row this launch decides
    depth="i",
    rows="i",
    drafts="i",
    max_depth="i",
    max_logprobs="i",
    sequential="I",
    refused="I",
    ahead_counters="P",
    nodes="P",
    wide_ids="i",
    wide_parents="i",
    ids="P",
    parents="P",
    parent_stride="q",
    probs="P",
    probs_stride="q",
    probs_node_stride="q",
    **dict.fromkeys(VERIFY_FIELDS, "P"),
)
_CONSTANTS = f"constexpr int kResidualAttempts = {RESIDUAL_ATTEMPTS};\n"


class Walk(NamedTuple):
    """What the launches of one verification share."""

    nodes: Tensor  # int64 [B]: the position of each row's next logits, or -1 once it is done
    arguments: tuple[int, ...]


class CudaVerifier:
    """Nothing here synchronises.

    Requests that use one of the layers `sequential` never look ahead; those that use one of
    `refused` fail.
    """

    def __init__(self, backend: CudaBackend, sequential: int, refused: int) -> None:
        self._backend, self._layers = backend, (sequential, refused)
        self._capacity, self._device = backend.storage.capacity, backend.storage.device
        with torch.inference_mode(False):
            self._counters = torch.zeros(MAX_AHEAD, dtype=torch.int32, device=self._device)
        backend.workspace_size += self._counters.nbytes
        self._loaded: dict[torch.dtype, Launcher] = {}

    def program(self, dtype: torch.dtype) -> Program:
        program = self._backend.program("verify.cu", [_VERIFY_ARGS], dtype)
        return program._replace(source=_CONSTANTS + program.source)

    def load(self, dtype: torch.dtype) -> Launcher:
        if dtype not in self._loaded:
            launcher = self._backend.runtime.launcher
            self._loaded[dtype] = launcher(self.program(dtype), "verify", _VERIFY_ARGS)
        return self._loaded[dtype]

    def begin(self, drafts: Drafts, result: VerifyResult) -> Walk:
        ids, probs, parents, max_depth = drafts
        nodes = torch.empty(ids.shape[0], dtype=torch.int64, device=self._device)
        arguments = (
            *(*ids.shape, max_depth, self._capacity.max_logprobs, *self._layers),
            *(self._counters.data_ptr(), nodes.data_ptr()),
            *(ids.itemsize == 8, parents is not None and parents.itemsize == 8, ids.data_ptr()),
            *((0, 0) if parents is None else (parents.data_ptr(), parents.stride(0))),
            *((0, 0, 0) if probs is None else (probs.data_ptr(), *probs.stride()[:2])),
            *(getattr(result, name).data_ptr() for name in VERIFY_FIELDS),
        )
        return Walk(nodes, arguments)

    def launch(
        self,
        walk: Walk,
        depth: int,
        reach: int,
        layers: int,
        logits: Tensor,
        slots: Tensor,
        bitmask: Tensor | None = None,
        reference: Tensor | None = None,
    ) -> None:
        """Decide `reach` positions from `depth` on.

        `logits` is `[B, K + 1, V]`, or `[B, V]` with just those of each row's node.
        """
        backend, rows, capacity = self._backend, slots.shape[0], self._capacity
        masks = None if bitmask is None else bitmask[:, 0]
        blocks, arguments = backend.row_args(layers, logits, slots, masks, reference)
        workspace = None
        if reach > 1:
            size = workspace_bytes(rows * (reach - 1), capacity.table_width)
            workspace = torch.empty(size, dtype=torch.uint8, device=self._device)
            each = blocks_per_row(
                rows * reach, capacity.vocab_size, logits.itemsize, backend.runtime.multiprocessors
            )
            blocks, arguments = rows * reach * each, (*arguments[:-1], each)
        self.load(logits.dtype)(
            blocks,
            *arguments,
            logits.stride(1) if logits.dim() == 3 else 0,
            0 if bitmask is None else bitmask.stride(1),
            0 if workspace is None else workspace.data_ptr(),
            reach,
            depth,
            *walk.arguments,
        )
