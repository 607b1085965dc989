"""What the two layers that draw have in common."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from decoding.kernels.checks import check_dtype
from decoding.kernels.protocol import DRAWING, DrawOptions, Driver, Route, Stage, Step
from decoding.layers.base import BaseSamplingLayer, LayerFactory
from decoding.layers.core.inputs import BatchSlots
from decoding.layers.fallback import FallbackLayer
from decoding.layers.scores import ScoresLayer
from decoding.layers.stop_criteria import StopCriteriaLayer
from decoding.result import DecodeResult

_BY_ROUTE: dict[Route, LayerFactory] = {}  # each layer needs the other, so neither imports it


class DrawingLayer(BaseSamplingLayer):
    """Draws for its own rows, with both k and p, and advances their slots.

    In a decoder, its `forward` also does the work of the late filters, which come between the cut
    and the draw, and of the layers that judge the token or report on it.
    """

    stage = Stage.DRAW
    _route: ClassVar[Route]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _BY_ROUTE.setdefault(cls._route, cls)

    def _lineup(self) -> Sequence[LayerFactory]:
        return (
            _BY_ROUTE[Route.TOP_K_ROWS],
            _BY_ROUTE[Route.OTHER_ROWS],
            StopCriteriaLayer,
            FallbackLayer,
            ScoresLayer,
        )

    def warmup(self, dtype: torch.dtype) -> None:
        check_dtype(dtype)
        self._slots.backend.warmup(Driver.DRAW, dtype)

    def forward(
        self,
        logits: Tensor,
        batch_slots: BatchSlots,
        return_probs: bool = False,
        out: DecodeResult | None = None,
        from_probs: bool = False,
        *,
        forced_ids: Tensor | Sequence[int] | None = None,
        _reference: Tensor | None = None,
    ) -> DecodeResult:
        """Draw from `logits`, or with `from_probs` from probabilities, which are not changed.

        Rows of the other drawing layer count as skipped, or stay as they are in `out`.
        """
        had_probs = getattr(out, "probs", None) is not None
        step = self._step_checks.check_draw(logits, batch_slots, None, return_probs, out)
        step.reference = _reference
        if forced_ids is not None:
            step.forced_ids = self._step_checks.check_forced(forced_ids, len(logits))
        with torch.inference_mode():
            if out is not None and out.probs is not None and not had_probs:
                out.probs.zero_()
            if len(logits):
                self._slots.draw(step, DrawOptions(self._route, out is not None, from_probs))
        return step.result

    def _applied_layers(self) -> int:
        return self._slots.bits(*DRAWING)

    @functools.cached_property
    def _top_k_bit(self) -> int:
        specs = (member.spec for member in self._slots.members)
        return sum(spec.bit for spec in specs if spec.route is Route.TOP_K_ROWS)

    def _has_work(self, wanted: int) -> bool:
        has_k = {bool(uses & self._top_k_bit) for uses in self._slots.uses()}
        return (self._route is Route.TOP_K_ROWS) in has_k

    def _forward_in_step(self, step: Step[DecodeResult]) -> None:
        wants_probs = step.result.probs is not None
        self.forward(
            step.logits,
            step.slots,
            wants_probs,
            step.result,
            forced_ids=step.forced_ids,
            _reference=step.reference,
        )
