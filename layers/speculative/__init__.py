"""The verification of draft tokens."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.cuda.backend import CudaBackend
from decoding.kernels.cuda.verify import MAX_AHEAD, CudaVerifier
from decoding.kernels.portable.draw import row_numbers
from decoding.kernels.portable.verify import Drafts, RejectionSampler
from decoding.kernels.protocol import DrawOptions, Stage
from decoding.layers.base import BaseSamplingLayer, LayerFactory, Values
from decoding.layers.core import inputs
from decoding.layers.core.inputs import BatchSlots
from decoding.layers.core.slots import Slots
from decoding.layers.lineup import default_layers
from decoding.layers.speculative.drafts import (
    DraftIds,
    DraftParents,
    adjacent,
    check_bitmasks,
    check_drafts,
)
from decoding.layers.top_k import TopKSamplingLayer
from decoding.layers.top_p import TopPSamplingLayer
from decoding.params import SamplingParams
from decoding.result import DecodeResult, FinishReason, VerifyResult

Prepare = Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]
"""From logits, slots and a bitmask to the logits to draw from, and those behind log-probs."""

# The built-in layers that need no more of a request's history than its length to decide a token.
_HISTORY_FREE = {
    *("logit_bias", "dense_bias", "min_tokens", "allowed_ids", "token_bitmask", "temperature"),
    *("top_n_sigma", "min_p", "top_k", "top_p", "late_min_p", "typical", "epsilon_cutoff"),
    *("eta_cutoff", "xtc", "stop_criteria", "stop_words"),
}


class Verifier:
    """Walks each row down its drafts, with an ordinary step at each depth.

    Requests that use one of the layers `refused` fail.
    """

    def __init__(self, shared: Slots, refused: int = 0) -> None:
        self._shared, self._refused = shared, refused
        sequential = sum(x._bit for x in shared.layers if x._name not in _HISTORY_FREE)
        # Only the device knows which top-p requests have a reset id.
        self._may_be_sequential = sequential | sum(
            x._bit for x in shared.layers if isinstance(x, TopPSamplingLayer)
        )
        self._drawing = shared.bits(Stage.DRAW, Stage.LATE_FILTER)
        self._kernels = None
        if isinstance(shared.backend, CudaBackend):
            self._kernels = CudaVerifier(shared.backend, sequential, refused)

    def load(self, dtype: torch.dtype) -> None:
        if self._kernels:
            self._kernels.load(dtype)

    def verify(
        self,
        how: DrawOptions | Prepare,
        logits: Tensor,
        batch_slots: BatchSlots,
        drafts: tuple[DraftIds, Tensor | None, DraftParents | None, int | None],
        bitmask: Tensor | None,
        out: VerifyResult | None,
    ) -> VerifyResult:
        """`how` is the step that the kernel fuses, or what applies the layers before a draw."""
        shared = self._shared
        inputs.check_tensor(logits, "logits", 3, shared.device)
        if not logits.shape[1]:
            raise ValueError(f"logits must have the shape [B, K + 1, V], not {list(logits.shape)}")
        slots = shared.batch(logits[:, 0], batch_slots)
        checked = check_drafts(shared, logits, *drafts)
        bitmask = None if bitmask is None else check_bitmasks(bitmask, logits)
        result = self._result(slots.shape[0], checked.ids.shape[1], out)
        if not slots.shape[0]:
            return result
        if isinstance(how, DrawOptions):
            self._walk_fused(how.layers, adjacent(logits), slots, checked, bitmask, result)
            return result
        walk = self._walk_by_layer if self._kernels else self._walk_in_torch
        with torch.inference_mode():
            walk(how, logits, slots, checked, bitmask, result)
        return result

    def _result(self, rows: int, count: int, out: VerifyResult | None) -> VerifyResult:
        shape, device = (rows, count + 1, self._shared.capacity.max_logprobs), self._shared.device
        if out is None:
            return VerifyResult._empty(*shape, device)
        if not isinstance(out, VerifyResult):
            raise TypeError(f"out must be the result of a verification, not {type(out).__name__}")
        if out.top_ids.shape != shape or out.top_ids.device != device:
            raise ValueError(
                f"out has (rows, positions, max_logprobs) = {tuple(out.top_ids.shape)} on "
                f"{out.top_ids.device}, but this step needs {shape} on {device}"
            )
        return out

    def _walk_fused(
        self,
        layers: int,
        logits: Tensor,
        slots: Tensor,
        drafts: Drafts,
        bitmask: Tensor | None,
        result: VerifyResult,
    ) -> None:
        shared, kernels, depths = self._shared, self._kernels, drafts.max_depth + 1
        assert kernels
        walk = kernels.begin(drafts, result)
        reach = depths if drafts.parents is None and slots.shape[0] * depths <= MAX_AHEAD else 1
        if reach > 1 and not self._may_be_sequential & shared.wanted():
            depths = 1
        for depth in range(depths):
            watch = shared.watch(slots)
            kernels.launch(walk, depth, 1 if depth else reach, layers, logits, slots, bitmask)
            if watch:
                watch.report(1)  # layers that observe in torch never look ahead

    def _walk_by_layer(
        self,
        prepare: Prepare,
        logits: Tensor,
        slots: Tensor,
        drafts: Drafts,
        bitmask: Tensor | None,
        result: VerifyResult,
    ) -> None:
        shared, kernels = self._shared, self._kernels
        assert kernels
        walk, rows = kernels.begin(drafts, result), torch.arange(len(slots), device=slots.device)
        walk.nodes.zero_()
        for depth in range(drafts.max_depth + 1):
            at = rows, walk.nodes.clamp(min=0)
            masks = None if bitmask is None else bitmask[at]
            scratch, reference = prepare(logits[at], slots.masked_fill(walk.nodes < 0, -1), masks)
            watch = shared.watch(slots)
            kernels.launch(walk, depth, 1, self._drawing, scratch, slots, reference=reference)
            if watch:
                watch.report(1)

    def _walk_in_torch(
        self,
        prepare: Prepare,
        logits: Tensor,
        slots: Tensor,
        drafts: Drafts,
        bitmask: Tensor | None,
        result: VerifyResult,
    ) -> None:
        storage, core = self._shared.storage, self._shared.storage.core
        index = storage.index(slots)
        for tensor in (result.token_ids, result.top_ids, result.path):
            tensor.fill_(-1)
        result.log_probs.zero_()
        result.top_log_probs.fill_(-math.inf)
        refused = storage.running(index) & storage.using(index, self._refused)
        core.finish[index[refused]] = int(FinishReason.ERROR)
        rows = row_numbers(storage.running(index))
        nodes = torch.zeros_like(rows)
        for depth in range(drafts.max_depth + 1):
            if not len(rows):
                break
            masks = None if bitmask is None else bitmask[rows, nodes]
            values = prepare(logits[rows, nodes], index[rows], masks)
            step = self._draw_in_torch(*values, index[rows], drafts, rows, depth)
            drew = step.num_tokens > 0
            result.token_ids[rows, depth] = torch.where(drew, step.token_ids, -1)
            for name in ("log_probs", "top_ids", "top_log_probs"):
                getattr(result, name)[rows, depth] = getattr(step, name)
            if depth < drafts.max_depth:
                children = torch.where(drew, drafts.children(rows, nodes, step.token_ids), -1)
                result.path[rows, depth] = children
                goes_on = (children >= 0) & (step.finish_reasons == 0)
                rows, nodes = rows[goes_on], children[goes_on] + 1
        live, absent = core.live[index] > 0, (slots != -1).int() * FinishReason.ERROR
        result.num_tokens.copy_((result.token_ids >= 0).sum(1))
        result.finish_reasons.copy_(torch.where(live, core.finish[index], absent))
        result.cum_log_probs.copy_(torch.where(live, core.cum_log_prob[index], 0))

    def _draw_in_torch(
        self, z: Tensor, reference: Tensor, slots: Tensor, drafts: Drafts, rows: Tensor, depth: int
    ) -> DecodeResult:
        shared = self._shared
        backend, step = shared.backend, shared.result(len(rows), False, None)
        if (probs := drafts.probs) is not None:
            ids = torch.nn.functional.pad(drafts.ids, (0, 1), value=-1)[rows, depth].tolist()
            pairs = zip(rows.tolist(), ids, strict=True)
            each = [(draft, probs[row, depth] if draft >= 0 else None) for row, draft in pairs]
            backend = RejectionSampler(shared.storage, shared.layers, each)
        watch = shared.watch(slots)
        backend.draw(DrawOptions(self._drawing), z, slots, step, reference=reference)
        if watch:
            watch.report(1)
        return step


class SpeculativeLayer(BaseSamplingLayer):
    """Verifies drafts by itself; `DynamicDecodeLayer.verify` does so under all the layers.

    Like the top-k and top-p layers alone, it applies k, p and the stop criteria to logits that
    other layers may have edited.
    """

    stage = Stage.DRAW

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self._alone:
            raise ValueError("a decoder needs no SpeculativeLayer; call its verify")
        self._verifier = Verifier(self._slots)

    def _lineup(self) -> Sequence[LayerFactory]:
        finishing = [
            x for x in default_layers(self.capacity) if getattr(x, "stage", None) == Stage.FINISH
        ]
        return type(self), TopKSamplingLayer, TopPSamplingLayer, *finishing

    def pack(self, params: SamplingParams) -> Values:
        return None

    def warmup(self, dtype: torch.dtype) -> None:
        inputs.check_dtype(dtype)
        self._verifier.load(dtype)

    def forward(  # type: ignore[override]
        self,
        logits: Tensor,
        batch_slots: BatchSlots,
        draft_ids: DraftIds,
        draft_probs: Tensor | None = None,
        *,
        draft_parents: DraftParents | None = None,
        max_depth: int | None = None,
        out: VerifyResult | None = None,
    ) -> VerifyResult:
        """As `DynamicDecodeLayer.verify`."""
        how = DrawOptions(self._bits) if self.backend == "cuda" else self._as_they_are
        drafts = draft_ids, draft_probs, draft_parents, max_depth
        return self._verifier.verify(how, logits, batch_slots, drafts, None, out)

    def _as_they_are(
        self, logits: Tensor, slots: Tensor, bitmask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        reference = logits[:, : self.capacity.vocab_size].float()
        return reference.clone(), reference
