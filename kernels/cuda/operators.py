"""Launches the stateless operators' kernels. Nothing synchronises."""

from typing import Any

import torch
from torch import Tensor

from decoding.kernels.checks import adjacent
from decoding.kernels.cuda.grid import blocks_per_row
from decoding.kernels.cuda.operator_kernels import (
    TABLE_UNIT,
    Scan,
    address_of,
    bind,
    load_kernel,
    table_width,
)
from decoding.kernels.cuda.operator_programs import (
    GROUPS,
    LISTS,
    LONGEST_RUN,
    MAX_LISTED,
)
from decoding.kernels.jit.runtime import Runtime
from decoding.kernels.operators import (
    Column,
    Columns,
    History,
    Options,
    Outputs,
    Policies,
    Repeat,
    is_single,
)
from decoding.kernels.protocol import LogprobsMode


def _history_fields(ids: Tensor) -> dict[str, int]:
    return {
        "history": ids.data_ptr(),
        "history_stride": ids.stride(0) * ids.itemsize,
        "history_width": ids.shape[1],
        "wide_ids": ids.itemsize == 8,
    }


class CudaOperators:
    """Implements `Operators`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def _shape_fields(self, logits: Tensor) -> dict[str, int]:
        """The fields that follow from logits `[..., rows, V]`."""
        *_, vocab = shape = logits.shape
        rows, multiprocessors = shape[:-1].numel(), self._runtime.multiprocessors
        return {
            "vocab": vocab,
            "blocks": blocks_per_row(rows, vocab, logits.itemsize, multiprocessors),
        }

    def _mark_seen(self, history: History, logits: Tensor) -> Tensor:
        rows, width, ids = len(history.ids), table_width(logits.shape[-1]), adjacent(history.ids)
        seen = logits.new_empty((rows, width // 32), dtype=torch.int32)
        kernel = load_kernel(self._runtime, "mark_seen", TABLE_UNIT, logits.dtype)
        lengths = {Column.POSITION: history.lengths}
        arguments = bind(
            kernel, lengths, vocab=width, blocks=1, output=seen.data_ptr(), **_history_fields(ids)
        )
        with kernel.lock:
            kernel.launch(rows, arguments)
        return seen

    def sample(
        self,
        logits: Tensor,
        columns: Columns,
        options: Options,
        out: Outputs,
        history: History | None,
    ) -> Repeat | None:
        seen = None if history is None else self._mark_seen(history, logits)
        width, logits = table_width(logits.shape[1]), adjacent(logits)
        kernel = load_kernel(self._runtime, "sample", width, logits.dtype, options.from_probs)
        arguments = bind(
            kernel,
            columns,
            **self._shape_fields(logits),
            row_stride=logits.stride(0),
            generator_offset=-1,
            seen=address_of(seen),
            splits_seed=is_single(columns.get(Column.SEED, 0)),
            clipped=options.clipped,
            min_p_last=options.min_p_last,
            zero_p_is_greedy=options.zero_p_is_greedy,
            logprobs=options.logprobs,
            logprobs_mode=options.logprobs_mode,
        )
        wanted = {name: x for name, x in zip(out._fields, out, strict=True) if x is not None}
        scan = Scan(self._runtime, kernel, arguments, len(logits), list(wanted))
        scan(logits, (), list(wanted.values()))
        return scan

    def score(
        self, logits: Tensor, columns: Columns, out: tuple[Tensor, ...], saved: Tensor | None
    ) -> Repeat | None:
        logits = adjacent(logits)
        kernel = load_kernel(self._runtime, "score", table_width(logits.shape[1]), logits.dtype)
        arguments = bind(
            kernel,
            columns,
            **self._shape_fields(logits),
            row_stride=logits.stride(0),
            logprobs=out[2].shape[1],
            policies=address_of(saved),
        )
        names = "log_probs", "ranks", "top_ids", "top_log_probs"
        scan = Scan(self._runtime, kernel, arguments, len(logits), names)
        scan(logits, (), out)
        return scan

    def _policy_fields(self, policies: Policies) -> tuple[dict[str, Any], Tensor | None]:
        """The fields of both training kernels, and a tensor that must outlive the launch."""
        logits, ids, saved = policies
        groups = GROUPS.bind(
            stride=logits.stride(0), row_stride=logits.stride(1), size=logits.shape[1]
        )
        lists, masks = LISTS.bind(), None
        if ids is not None:
            if (width := ids.shape[1]) > MAX_LISTED:
                masks = self._mark_seen(History(ids, width), logits)
            lists.ids, lists.stride = ids.data_ptr(), ids.stride(0) * ids.itemsize
            lists.width, lists.wide, lists.masks = width, ids.itemsize == 8, address_of(masks)
        return {"groups": groups, "lists": lists, "policies": saved.data_ptr()}, masks

    def score_for_training(
        self,
        policies: Policies,
        columns: Columns,
        options: Options,
        log_probs: Tensor,
        entropy: Tensor,
    ) -> None:
        logits, rows, vocab = policies.logits, len(log_probs), policies.logits.shape[-1]
        kernel = load_kernel(self._runtime, "score_for_training", table_width(vocab), logits.dtype)
        fields, masks = self._policy_fields(policies)
        arguments = bind(
            kernel, columns, generator_offset=-1, **self._shape_fields(logits), **fields
        )
        arguments.clipped, arguments.min_p_last = options.clipped, options.min_p_last
        arguments.logprobs_mode = LogprobsMode.SAMPLED
        if policies.kept_ids is not None and masks is None and rows > self._runtime.multiprocessors:
            arguments.blocks = 1  # a listed row has work for no more
        scan = Scan(self._runtime, kernel, arguments, rows, ("log_probs", "entropy"))
        scan(logits, (), (log_probs, entropy))

    def _runs(self, logits: Tensor, longest: int = 1 << 30) -> dict[str, int]:
        """How the blocks of a kernel that copies rows share them: see `Run` in vectors.cuh."""
        fields = self._shape_fields(logits)
        reach = fields["vocab"] + 7  # a first run starts up to 7 tokens early, to align the output
        blocks = max(fields["blocks"], -(-reach // longest))
        return fields | {"blocks": blocks, "run": -(-reach // (blocks * 256)) * 256}

    def write_gradient(
        self,
        policies: Policies,
        of_log_probs: Tensor | None,
        of_entropy: Tensor | None,
        out: Tensor,
    ) -> None:
        logits, rows = policies.logits, len(policies.saved)
        kernel = load_kernel(self._runtime, "write_gradient", TABLE_UNIT, logits.dtype)
        fields, masks = self._policy_fields(policies)
        arguments = kernel.arguments.bind(
            logits=logits.data_ptr(),
            output=0 if out is logits else out.data_ptr(),
            mask_words=0 if masks is None else masks.shape[1],
            **self._runs(logits),
            **fields,
        )
        if of_log_probs is not None:
            arguments.of_log_probs = of_log_probs.data_ptr()
            arguments.log_probs_stride = of_log_probs.stride(0)
        if of_entropy is not None:
            arguments.of_entropy = of_entropy.data_ptr()
            arguments.entropy_stride = of_entropy.stride(0)
        with kernel.lock:
            kernel.launch(rows * arguments.blocks, arguments)

    def penalize_once(
        self, ids: Tensor, logits: Tensor, penalty: Tensor | float, out: Tensor
    ) -> None:
        ids, logits = adjacent(ids), adjacent(logits)
        kernel = load_kernel(self._runtime, "penalize_once", TABLE_UNIT, logits.dtype)
        arguments = bind(
            kernel,
            {Column.PENALTY: penalty},
            logits=logits.data_ptr(),
            row_stride=logits.stride(0),
            output=out.data_ptr(),
            **self._runs(logits, LONGEST_RUN),
            **_history_fields(ids),
        )
        with kernel.lock:
            kernel.launch(len(logits) * arguments.blocks, arguments)
