"""A grammar's mask for one step."""

from torch import Tensor

from decoding.kernels.protocol import Stage
from decoding.layers.base import BaseSamplingLayer
from decoding.layers.core import inputs
from decoding.layers.core.inputs import BatchSlots


class TokenBitmaskLayer(BaseSamplingLayer):
    """Applies the masks of xgrammar and llguidance. Its input comes with each step."""

    stage = Stage.MASK
    _source = "token_bitmask.cuh"

    def forward(
        self, logits: Tensor, batch_slots: BatchSlots, token_bitmask: Tensor | None = None
    ) -> Tensor:
        """Mask `logits` in place. Bit t % 32 of word t // 32 of an int32 row allows token t."""
        if token_bitmask is None:
            return logits
        bitmask = inputs.check_bitmask(token_bitmask, len(batch_slots), self.device)
        return self._edit_in_place(logits, batch_slots, bitmask)
