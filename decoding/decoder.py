"""The layer that runs all the others."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.protocol import Draw, LogprobsMode, Stage
from decoding.layers import _inputs as inputs
from decoding.layers._inputs import BatchSlots
from decoding.layers.base import BaseSamplingLayer, LayerFactory
from decoding.layers.drawing import DrawingLayer
from decoding.layers.lineup import default_layers
from decoding.layers.token_bitmask import TokenBitmaskLayer
from decoding.result import DecodeResult

_CHUNK = 1 << 21  # logits that the torch back end takes at once, so that they stay in the cache


class DynamicDecodeLayer(BaseSamplingLayer):
    """Turns logits into tokens for a batch of requests, each with its own parameters.

    Call `setup` once per request and `forward` once per step. The arguments are those of
    `BaseSamplingLayer`, and:

    Args:
        fuse: On an NVIDIA GPU, run all the layers in one kernel that reads the logits once.
            Otherwise each layer's `forward` runs in turn, on a copy.
        layers: Your own layers, as classes or other callables that take a layer's arguments.
    """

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
        **capacity: Any,
    ) -> None:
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
        self._masked_step, self._step = Draw(self._bits), Draw(self._bits & ~masks)
        self._drawing = [layer for layer in self.layers if isinstance(layer, DrawingLayer)]

    def _lineup(self) -> Sequence[LayerFactory]:
        return *default_layers(self.capacity), *self._added

    def warmup(self, dtype: torch.dtype) -> None:
        inputs.check_dtype(dtype)
        if self._fuses:
            self._slots.backend.warmup(dtype, draws=True, edits=False)
        if self._unfusable or not self._fuses:
            self._slots.backend.warmup(torch.float32, draws=True, edits=True)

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
        slots = shared.batch(logits, batch_slots)
        rows = slots.shape[0]
        if token_bitmask is not None:
            token_bitmask = inputs.check_bitmask(token_bitmask, rows, self.device)
        result = shared.result(rows, return_probs, out)
        if not rows:
            return result
        if self._fuses and not (self._unfusable and self._unfusable & shared.wanted()):
            step = self._step if token_bitmask is None else self._masked_step
            adjacent = logits if logits.stride(1) == 1 else logits.contiguous()
            shared.draw(step, adjacent, slots, result, token_bitmask)
            return result
        chunk = rows if self.backend == "cuda" else max(_CHUNK // self.capacity.vocab_size, 1)
        with torch.inference_mode():
            for start in range(0, rows, chunk):
                part = slice(start, start + chunk)
                bitmask = None if token_bitmask is None else token_bitmask[part]
                target = result._rows(part) if chunk < rows else result
                self._step_by_layer(logits[part], slots[part], bitmask, target)
        return result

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

    def _step_by_layer(
        self, logits: Tensor, slots: Tensor, bitmask: Tensor | None, result: DecodeResult
    ) -> None:
        storage = self._slots.storage
        logits = logits[:, : self.capacity.vocab_size]
        scratch = torch.empty(logits.shape, dtype=torch.float32, device=self.device).copy_(logits)
        self._run_stages(Stage.PENALTY, Stage.TEMPERATURE, scratch, slots, bitmask)
        index, reference = storage.index(slots), scratch
        if self.backend == "cuda" or (storage.core.logprobs[index] >= 0).any():
            processed = storage.core.logprobs_mode[index, None] == LogprobsMode.PROCESSED
            reference = torch.empty_like(scratch)
            torch.where(processed, scratch, logits, out=reference)
        self._run_stages(Stage.EARLY_FILTER, Stage.EARLY_FILTER, scratch, slots, None)
        top_k, top_p = self._drawing
        has_k = bool(top_k._bit & self._slots.wanted())
        if has_k:
            top_k._draw(scratch, slots, result, False, reference=reference)
        top_p._draw(scratch, slots, result, has_k, reference=reference)
