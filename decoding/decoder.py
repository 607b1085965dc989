"""The layer that runs all the others."""

import functools
import importlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.cuda.backend import CudaBackend, PreparedDraw
from decoding.kernels.protocol import DrawOptions, LogprobsMode, Stage
from decoding.layers.base import BaseSamplingLayer, LayerFactory
from decoding.layers.beam_search import BeamLogProbsLayer, BeamSearchLayer, refuse_beams
from decoding.layers.core import inputs
from decoding.layers.core.inputs import BatchSlots, TokenLists
from decoding.layers.drawing import DrawingLayer
from decoding.layers.lineup import default_layers
from decoding.layers.speculative import Verifier
from decoding.layers.speculative.drafts import DraftIds, DraftParents
from decoding.layers.token_bitmask import TokenBitmaskLayer
from decoding.params import SamplingParams
from decoding.result import Beam, DecodeResult, VerifyResult

_MOST_LAYOUTS = 4096  # of batches, whose checked launches a decoder remembers
_CHUNK = 1 << 21  # logits that the torch back end takes at once, so that they stay in the cache


class DynamicDecodeLayer(BaseSamplingLayer):
    """Turns logits into tokens for a batch of requests, each with its own parameters.

    Call `setup` once per request and `forward` once per step. The arguments are those of
    `BaseSamplingLayer`, and:

    Args:
        fuse: On an NVIDIA GPU, run all the layers in one kernel that reads the logits once.
            Otherwise each layer's `forward` runs in turn, on a copy.
        layers: Your own layers, as classes or other callables that take a layer's arguments.
        process_group: The ranks among which the vocabulary is split; see docs/tensor-parallel.md.
        gather_in_graphs: With `process_group`, captured steps gather the logits, and so serve
            every sampler.
    """

    def __new__(cls, *args: Any, process_group: Any = None, **kwargs: Any) -> "DynamicDecodeLayer":
        if process_group is None or cls is not DynamicDecodeLayer:
            return super().__new__(cls)
        sharded: type[DynamicDecodeLayer] = importlib.import_module(
            "decoding.tensor_parallel.shards"
        ).ShardedDecodeLayer
        return super().__new__(sharded)

    def __init__(
        self,
        max_batch_size: int,
        vocab_size: int,
        vocab_size_padded: int | None = None,
        max_seq_len: int = 8192,
        device: torch.device | str | None = None,
        *,
        fuse: bool = True,
        layers: Sequence[LayerFactory] = (),
        process_group: "torch.distributed.ProcessGroup | None" = None,
        gather_in_graphs: bool = False,
        **capacity: Any,
    ) -> None:
        if process_group is not None:
            raise TypeError("a subclass of DynamicDecodeLayer cannot take process_group")
        self._added = tuple(layers)
        super().__init__(
            max_batch_size, vocab_size, vocab_size_padded, max_seq_len, device, **capacity
        )
        self.layers = tuple(sorted(self._slots.layers, key=lambda layer: layer.stage))
        self._fuses = fuse and self.backend == "cuda"
        self._unfusable = sum(
            layer._bit
            for layer in self.layers
            if (layer._defines("edit") or layer._defines("forward")) and not layer._device_code()
        )
        masks = sum(x._bit for x in self.layers if isinstance(x, TokenBitmaskLayer))
        self._masked_step, self._step = DrawOptions(self._bits), DrawOptions(self._bits & ~masks)
        self._drawing = [layer for layer in self.layers if isinstance(layer, DrawingLayer)]
        self._any_draw = DrawOptions(self._slots.bits(Stage.DRAW, Stage.LATE_FILTER))
        self._search = next((x for x in self.layers if isinstance(x, BeamSearchLayer)), None)
        self._requests = self._search or self._slots
        one_launch = self._fuses and not (self._unfusable or self._search or self._slots.observed)
        self._prepared: dict[object, PreparedDraw] | None = {} if one_launch else None
        self._verifier = Verifier(self._slots, refused=self._search._bit if self._search else 0)

    def _lineup(self) -> Sequence[LayerFactory]:
        beams = [BeamLogProbsLayer, BeamSearchLayer] * (self.capacity.max_beam_width > 1)
        return *beams, *default_layers(self.capacity), *self._added

    def setup(
        self,
        batch_slots: BatchSlots,
        params: SamplingParams | Sequence[SamplingParams],
        prompts: TokenLists | None = None,
        outputs: TokenLists | None = None,
        cum_log_probs: Sequence[float] | Tensor | None = None,
    ) -> None:
        """As `BaseSamplingLayer.setup`. A beam search takes `beam_width` adjacent entries."""
        if self._search is None:
            refuse_beams(params, self.capacity)
        self._requests.setup(batch_slots, params, prompts, outputs, cum_log_probs)

    def append(
        self, batch_slots: BatchSlots, tokens: Sequence[int | Sequence[int]] | TokenLists
    ) -> None:
        self._requests.append(batch_slots, tokens)

    def rewind(self, batch_slots: BatchSlots, n: int | Sequence[int] | Tensor) -> None:
        self._requests.rewind(batch_slots, n)

    def release(self, batch_slots: BatchSlots) -> None:
        self._requests.release(batch_slots)

    def output_ids(self, slot: int) -> list[int]:
        return self._requests.output_ids(slot)

    def beams(self, slot: int) -> list[Beam]:
        """The `n_best` sequences of the beam search in this slot, best first. This synchronises."""
        if self._search is None:
            raise ValueError(f"slot {slot} holds no beam search, as max_beam_width is 1")
        return self._search.beams(slot)

    def warmup(self, dtype: torch.dtype) -> None:
        inputs.check_dtype(dtype)
        by_layer = bool(self._unfusable or not self._fuses)
        backend = self._slots.backend
        loads: list[Callable[[], object]] = []
        for each in dict.fromkeys([dtype] * self._fuses + [torch.float32] * by_layer):
            edits = by_layer and each == torch.float32
            loads.append(functools.partial(backend.warmup, each, draws=True, edits=edits))
            if self.capacity.max_draft_tokens:
                loads.append(functools.partial(self._verifier.load, each))
            if self._search:
                loads.append(functools.partial(self._search._load, each))
        with ThreadPoolExecutor() as pool:  # the kernels compile side by side
            for loading in [pool.submit(load) for load in loads]:
                loading.result()

    def forward(
        self,
        logits: Tensor,
        batch_slots: BatchSlots,
        token_bitmask: Tensor | None = None,
        return_probs: bool = False,
        out: DecodeResult | None = None,
    ) -> DecodeResult:
        """Draw one token for each row, and advance the slots.

        Args:
            logits: `[B, >= vocab_size]` in float32, float16 or bfloat16. Never written.
            batch_slots: The slot of each row, or -1 to skip it. Under graph capture, a tensor on
                the device.
            token_bitmask: int32 `[B, ceil(vocab_size / 32)]`; a bit of 1 allows its token.
            return_probs: Also return the distribution that each token was drawn from.
            out: An earlier result with as many rows, to overwrite.
        """
        shared = self._slots
        if self._prepared is not None and token_bitmask is None and isinstance(logits, Tensor):
            on_gpu = isinstance(batch_slots, Tensor) and batch_slots.is_cuda
            slots: Any = batch_slots if on_gpu else shared.device_slots(batch_slots)
            shape = logits.shape
            layout = (
                (shape, logits.stride(), logits.dtype, logits.device),
                (slots.shape, slots.stride(), slots.dtype, slots.device),
            )
            if run := self._prepared.get(layout) or self._prepare(layout, logits, slots):
                result = shared.result(shape[0], return_probs, out)
                run(logits, slots, result)
                return result
        slots = shared.batch(logits, batch_slots)
        rows = slots.shape[0]
        if token_bitmask is not None:
            token_bitmask = inputs.check_bitmask(token_bitmask, rows, self.device)
        result = shared.result(rows, return_probs, out)
        if self._search:
            self._step_with_beams(self._search, logits, batch_slots, slots, token_bitmask, result)
        elif rows:
            self._sample(logits, slots, token_bitmask, result)
        return result

    def _prepare(self, layout: object, logits: Tensor, slots: Tensor) -> PreparedDraw | None:
        """Check a batch, and remember its one launch, if it has one, for all with its layout."""
        backend = self._slots.backend
        assert self._prepared is not None and isinstance(backend, CudaBackend)
        if self._slots.batch(logits, slots) is not slots or not len(slots) or logits.stride(1) != 1:
            return None
        if len(self._prepared) == _MOST_LAYOUTS:
            self._prepared.clear()
        run = self._prepared[layout] = backend.prepare_draw(self._step, logits, slots)
        return run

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
    ) -> VerifyResult:
        """Add each row's accepted drafts and one more token, as plain decoding would draw them.

        Args:
            logits: `[B, K + 1, >= vocab_size]`. Position 0 follows the slot's last token, and
                position i + 1 follows draft i. Never written.
            batch_slots: As for `forward`.
            draft_ids: `[B, K]`, with -1 after a shorter draft; or a list for each row.
            draft_probs: `[B, K, >= vocab_size]`: the distributions that the drafts were drawn from,
                for rejection sampling. Without them, the tokens are those that `forward` draws.
            token_bitmask: int32 `[B, K + 1, ceil(vocab_size / 32)]`: a mask for each position.
            draft_parents: `[B, K]` or `[K]`, for a tree: the draft that each one follows, or -1.
            max_depth: The most drafts on one path of the tree. The default is K.
            out: An earlier result of the same shape, to overwrite.
        """
        if self._search:
            self._search._groups.refuse(batch_slots, "verify")
        step = self._step if token_bitmask is None else self._masked_step
        how = step if self._is_fused() else self._edit_by_layer
        drafts = draft_ids, draft_probs, draft_parents, max_depth
        return self._verifier.verify(how, logits, batch_slots, drafts, token_bitmask, out)

    def _is_fused(self) -> bool:
        """Whether the layers that are in use can all run in one kernel."""
        return self._fuses and not (self._unfusable and self._unfusable & self._slots.wanted())

    def _sample(
        self, logits: Tensor, slots: Tensor, bitmask: Tensor | None, result: DecodeResult
    ) -> None:
        if self._is_fused():
            step = self._step if bitmask is None else self._masked_step
            adjacent = logits if logits.stride(1) == 1 else logits.contiguous()
            self._slots.draw(step, adjacent, slots, result, bitmask)
            return
        rows = len(slots)
        chunk = rows if self.backend == "cuda" else max(_CHUNK // self.capacity.vocab_size, 1)
        with torch.inference_mode():
            for start in range(0, rows, chunk):
                part = slice(start, start + chunk)
                masks = None if bitmask is None else bitmask[part]
                target = result._rows(part) if chunk < rows else result
                self._step_by_layer(logits[part], slots[part], masks, target)

    def _step_with_beams(
        self,
        search: BeamSearchLayer,
        logits: Tensor,
        batch_slots: BatchSlots,
        slots: Tensor,
        bitmask: Tensor | None,
        result: DecodeResult,
    ) -> None:
        def sample(others: Tensor) -> None:
            self._sample(logits, others, bitmask, result)

        def edit(scratch: Tensor, beams: Tensor) -> None:
            self._run_stages(Stage.PENALTY, Stage.MASK, scratch, beams, bitmask)

        search._check_batch(batch_slots)
        search._step(logits, slots, bitmask, result, sample, None if self._is_fused() else edit)

    def _run_stages(
        self, first: Stage, last: Stage, scratch: Tensor, slots: Tensor, bitmask: Tensor | None
    ) -> None:
        """Call `forward` on the layers of these stages that some request uses."""
        wanted = self._slots.wanted()
        for layer in self.layers:
            if isinstance(layer, TokenBitmaskLayer):
                if first <= layer.stage <= last:
                    layer.forward(scratch, slots, bitmask)
            elif first <= layer.stage <= last and layer._bit & wanted:
                layer.forward(scratch, slots)

    def _edit_by_layer(
        self, logits: Tensor, slots: Tensor, bitmask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Run the layers before the draw on a copy; return it, and the rows behind log-probs."""
        storage = self._slots.storage
        logits = logits[:, : self.capacity.vocab_size]
        scratch = torch.empty(logits.shape, dtype=torch.float32, device=self.device).copy_(logits)
        self._run_stages(Stage.PENALTY, Stage.TEMPERATURE, scratch, slots, bitmask)
        index, reference = storage.index(slots), scratch
        if self.backend == "cuda" or any(s.logprobs >= 0 for s in storage.read_core(index)):
            processed = storage.core.logprobs_mode[index, None] == LogprobsMode.PROCESSED
            reference = torch.empty_like(scratch)
            torch.where(processed, scratch, logits, out=reference)
        self._run_stages(Stage.EARLY_FILTER, Stage.EARLY_FILTER, scratch, slots, None)
        return scratch, reference

    def _step_by_layer(
        self, logits: Tensor, slots: Tensor, bitmask: Tensor | None, result: DecodeResult
    ) -> None:
        scratch, reference = self._edit_by_layer(logits, slots, bitmask)
        if self.backend == "torch":  # one pass serves the rows of both drawing layers
            self._slots.draw(self._any_draw, scratch, slots, result, reference=reference)
            return
        top_k, top_p = self._drawing
        has_k = bool(top_k._bit & self._slots.wanted())
        if has_k:
            top_k._draw(scratch, slots, result, False, reference=reference)
        top_p._draw(scratch, slots, result, has_k, reference=reference)
