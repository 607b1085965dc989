"""The verification of draft tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.checks import check_dtype
from decoding.kernels.protocol import Driver, Stage
from decoding.layers.base import BaseSamplingLayer, LayerFactory
from decoding.layers.core.by_layer import LayerOrder
from decoding.layers.core.inputs import BatchSlots
from decoding.layers.lineup import layers_of
from decoding.layers.speculative.drafts import DraftArguments, DraftIds, DraftParents
from decoding.layers.speculative.verification import verify
from decoding.result import VerifyResult


class SpeculativeLayer(BaseSamplingLayer):
    """Verifies drafts by itself; `DynamicDecodeLayer.verify` does so under all the layers.

    Like the top-k and top-p layers alone, it applies k, p and the stop criteria to logits that
    other layers may have edited.
    """

    stage = Stage.DRAW

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("_slots"):
            raise ValueError("a decoder needs no SpeculativeLayer; call its verify")
        super().__init__(*args, **kwargs)
        self._order = LayerOrder(self._slots, self._companions)

    def _lineup(self) -> Sequence[LayerFactory]:
        return layers_of(self.capacity, Stage.DRAW, Stage.FINISH, Stage.REPORT)

    def warmup(self, dtype: torch.dtype) -> None:
        check_dtype(dtype)
        for driver in (Driver.VERIFY, Driver.VERIFY_BLOCK):
            self._slots.backend.warmup(driver, dtype)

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
        cu_num_logits: Tensor | None = None,
        draft_logits: Tensor | None = None,
        block: bool = False,
    ) -> VerifyResult:
        """As `DynamicDecodeLayer.verify`."""
        prepare = None if self._slots.backend.fuses else self._order.prepare_draw
        drafts = DraftArguments(
            draft_ids, draft_probs, draft_parents, max_depth, cu_num_logits, draft_logits, block
        )
        return verify(self._step_checks, prepare, logits, batch_slots, drafts, None, out)
