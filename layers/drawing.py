"""What the two layers that draw have in common."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from decoding.kernels.protocol import DrawOptions, Route, Stage
from decoding.layers.base import BaseSamplingLayer, LayerFactory
from decoding.layers.core.inputs import BatchSlots
from decoding.layers.stop_criteria import StopCriteriaLayer
from decoding.result import DecodeResult


class DrawingLayer(BaseSamplingLayer):
    """Draws for its own rows, with both k and p, and advances their slots."""

    stage = Stage.DRAW
    _route: ClassVar[Route]

    def _lineup(self) -> Sequence[LayerFactory]:
        from decoding.layers import TopKSamplingLayer, TopPSamplingLayer

        return TopKSamplingLayer, TopPSamplingLayer, StopCriteriaLayer

    def forward(
        self,
        logits: Tensor,
        batch_slots: BatchSlots,
        return_probs: bool = False,
        out: DecodeResult | None = None,
        from_probs: bool = False,
    ) -> DecodeResult:
        """Draw from `logits`, or with `from_probs` from probabilities, which are not changed.

        Rows of the other drawing layer count as skipped, or stay as they are in `out`.
        """
        slots = self._slots.batch(logits, batch_slots)
        had_probs = getattr(out, "probs", None) is not None
        result = self._slots.result(len(slots), return_probs, out)
        with torch.inference_mode():
            if out is not None and result.probs is not None and not had_probs:
                result.probs.zero_()
            if len(slots):
                adjacent = logits if logits.stride(1) == 1 else logits.contiguous()
                self._draw(adjacent, slots, result, out is not None, from_probs)
        return result

    def _draw(
        self,
        logits: Tensor,
        slots: Tensor,
        result: DecodeResult,
        keep_foreign: bool,
        from_probs: bool = False,
        reference: Tensor | None = None,
    ) -> None:
        layers = self._slots.bits(Stage.DRAW, Stage.LATE_FILTER)
        draw = DrawOptions(layers, self._route, keep_foreign, from_probs)
        self._slots.draw(draw, logits, slots, result, reference=reference)
