"""The layer that runs all the others."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.checks import check_dtype
from decoding.kernels.protocol import Driver, Step
from decoding.layers.base import BaseSamplingLayer, LayerFactory
from decoding.layers.beam_search import BEAM_LAYERS, searches_among
from decoding.layers.beam_search.searches import WidthLimit
from decoding.layers.core.by_layer import LayerOrder, StepOnCopy
from decoding.layers.core.inputs import BatchSlots, resolve_device
from decoding.layers.lineup import default_layers
from decoding.layers.speculative.drafts import DraftArguments, DraftIds, DraftParents
from decoding.layers.speculative.verification import verify
from decoding.result import Beam, DecodeResult, VerifyResult
from decoding.tensor_parallel.ranks import connect, sharing_failure
from decoding.tensor_parallel.shards import Shards


class DynamicDecodeLayer(BaseSamplingLayer):
    """Turns logits into tokens for a batch of requests, each with its own parameters.

    It holds stateful layers (`layers/lineup.py` lists them) that share its batch slots, and runs
    them in order. Call `setup` once per request and `forward` once per step. The arguments are
    those of `BaseSamplingLayer`, and:

    Args:
        fuse: Run all the layers in one kernel that reads the logits once. Otherwise, and on the
            torch back end, the layers in use each run `forward` on a copy.
        layers: Your own layers, as classes or other callables that take a layer's arguments.
        process_group: The ranks among which the vocabulary is split; see docs/tensor-parallel.md.
        gather_in_graphs: With `process_group`, captured steps gather the logits, and so serve
            every sampler.
    """

    def __init__(
        self,
        max_batch_size: int,
        vocab_size: int,
        vocab_size_padded: int | None = None,
        max_seq_len: int = 8192,
        device: torch.device | str | None = None,
        *,
        backend: str | None = None,
        fuse: bool = True,
        layers: Sequence[LayerFactory] = (),
        process_group: "torch.distributed.ProcessGroup | None" = None,
        gather_in_graphs: bool = False,
        **capacity: Any,
    ) -> None:
        self._added, device = tuple(layers), resolve_device(device)
        ranks = None if process_group is None else connect(process_group)
        with sharing_failure(ranks, device):
            super().__init__(
                max_batch_size,
                vocab_size,
                vocab_size_padded,
                max_seq_len,
                device,
                backend=backend,
                **capacity,
            )
            self._shards = Shards(self._slots, ranks, fuse, gather_in_graphs) if ranks else None
        if self._shards:
            self._shards.agree()
        self._order = LayerOrder(self._slots, self._companions)
        self.layers = self._order.layers
        self._beams = searches_among(self.layers)
        if not self._beams:
            self._slots.hooks.append(WidthLimit(self.capacity))
        self._fuses = fuse and self._slots.backend.fuses
        self._torch_only = sum(x.spec.bit for x in self._slots.members if x.edits_in_torch_only)

    def _lineup(self) -> Sequence[LayerFactory]:
        beams = BEAM_LAYERS if self.capacity.max_beam_width > 1 else ()
        return *beams, *default_layers(self.capacity), *self._added

    def forward(
        self,
        logits: Tensor,
        batch_slots: BatchSlots,
        token_bitmask: Tensor | None = None,
        return_probs: bool = False,
        out: DecodeResult | None = None,
        *,
        forced_ids: Tensor | Sequence[int] | None = None,
    ) -> DecodeResult:
        """Draw one token for each row, and advance the slots.

        Args:
            logits: `[B, >= vocab_size]` in float32, float16 or bfloat16. Never written.
            batch_slots: The slot of each row, or -1 to skip it. Under graph capture, a tensor on
                the device.
            token_bitmask: int32 `[B, ceil(vocab_size / 32)]`; a bit of 1 allows its token.
            return_probs: Also return the distribution that each token was drawn from.
            out: An earlier result with as many rows, to overwrite.
            forced_ids: `[B]`: the token that each row gains as if it had drawn it, or a negative
                number for a row that draws.
        """
        if forced_ids is not None:
            self._slots.check_change(batch_slots, "forced_ids")
            forced_ids = self._step_checks.check_forced(forced_ids, len(batch_slots))
        if self._shards:
            if not return_probs and forced_ids is None and (needs := self._shards.needs()):
                return self._shards.forward(needs, logits, batch_slots, token_bitmask, out)
            logits = self._shards.gather(logits, batch_slots, token_bitmask)
        step = self._step_checks.check_draw(logits, batch_slots, token_bitmask, return_probs, out)
        step.forced_ids = forced_ids
        if self._beams and self._beams.begin(step, batch_slots):
            fused = self._can_fuse()
            self._sample(self._beams.others(step, fused))
            self._beams.advance(step, None if fused else self._order.edit_in_place)
        elif logits.shape[0]:
            self._sample(step)
        return step.result

    def _sample(self, step: Step[DecodeResult]) -> None:
        if self._can_fuse():
            self._slots.draw(step)  # the layers' device functions, in one launch
            return
        with torch.inference_mode():
            for rows in step.split(self._slots.backend.rows_at_once):
                copy = StepOnCopy(self._slots, rows)
                for layer in self._order.in_use(rows):  # penalties, masks, ..., top-k, top-p
                    copy.run(layer)

    def _can_fuse(self) -> bool:
        """Whether the layers that are in use can all run in one kernel."""
        return self._fuses and not (self._torch_only and self._torch_only & self._slots.wanted())

    def verify(
        self,
        logits: Tensor,
        batch_slots: BatchSlots,
        draft_ids: DraftIds,
        draft_probs: Tensor | None = None,
        token_bitmask: Tensor | None = None,
        *,
        draft_parents: DraftParents | None = None,
        max_depth: int | None = None,
        out: VerifyResult | None = None,
        cu_num_logits: Tensor | None = None,
        draft_logits: Tensor | None = None,
        block: bool = False,
    ) -> VerifyResult:
        """Add each row's accepted drafts and one more token, as plain decoding would draw them.

        Args:
            logits: `[B, K + 1, >= vocab_size]`. Position 0 follows the slot's last token, and
                position i + 1 follows draft i. Never written.
            batch_slots: As for `forward`.
            draft_ids: `[B, K]`, with -1 after a shorter draft; or a list for each row.
            draft_probs: `[B, K, V]`: the distributions that the drafts were drawn from,
                for rejection sampling. Without them, the tokens are those that `forward` draws.
            token_bitmask: int32 `[B, K + 1, ceil(vocab_size / 32)]`: a mask for each position.
            draft_parents: `[B, K]` or `[K]`, for a tree: the draft that each one follows, or -1.
            max_depth: The most drafts on one path of the tree. The default is K.
            out: An earlier result of the same shape, to overwrite.
            cu_num_logits: `[B + 1]`, for flat `logits` `[N, V]` and `token_bitmask`: where each
                row's positions start. A row with n positions has n - 1 drafts.
            draft_logits: In place of `draft_probs`, the logits whose softmax those are.
            block: With those, judge each row's drafts as a whole, which accepts more on average.
                The drafter must use fresh random numbers for every call.
        """
        if self._shards:
            logits = self._shards.gather_drafts(logits, flat=cu_num_logits is not None)
        prepare = None if self._can_fuse() else self._order.prepare_draw
        drafts = DraftArguments(
            draft_ids, draft_probs, draft_parents, max_depth, cu_num_logits, draft_logits, block
        )
        return verify(self._step_checks, prepare, logits, batch_slots, drafts, token_bitmask, out)

    def beams(self, slot: int) -> list[Beam]:
        """The `n_best` sequences of the beam search in this slot, best first. This synchronises."""
        if not self._beams:
            raise ValueError(f"slot {slot} holds no beam search, as max_beam_width is 1")
        return self._beams.best(slot)

    @property
    def workspace_size(self) -> int:
        return super().workspace_size + (self._shards.workspace_size if self._shards else 0)

    def warmup(self, dtype: torch.dtype) -> None:
        check_dtype(dtype)
        drivers = [Driver.DRAW]
        if self.capacity.max_draft_tokens:
            drivers += Driver.VERIFY, Driver.VERIFY_BLOCK
        if self._beams:
            drivers.append(Driver.BEAMS)
        loads = {(driver, dtype) for driver in drivers if self._fuses}
        if self._torch_only or not self._fuses:
            loads |= {(driver, torch.float32) for driver in (*drivers, Driver.EDIT)}
        with ThreadPoolExecutor() as pool:  # the kernels compile side by side
            loading = [pool.submit(self._slots.backend.warmup, *load) for load in loads]
            if self._shards:
                self._shards.warmup(dtype)
            for each in loading:
                each.result()
