"""A grammar's mask for one step."""

from torch import Tensor

from decoding.kernels.portable.rules import apply_bitmask
from decoding.kernels.protocol import Stage
from decoding.layers.base import BaseSamplingLayer
from decoding.layers.core.inputs import BatchSlots


class TokenBitmaskLayer(BaseSamplingLayer):
    """Applies the masks of xgrammar and llguidance. Its input comes with each step."""

    stage = Stage.MASK
    _device_header = "token_bitmask.cuh"
    _needs_history = False
    _shardable = True
    _step_input = "token_bitmask"

    def forward(
        self, logits: Tensor, batch_slots: BatchSlots, token_bitmask: Tensor | None = None
    ) -> Tensor:
        """Mask `logits` in place. Bit t % 32 of word t // 32 of an int32 row allows token t."""
        if token_bitmask is None:
            return logits
        return self._edit_in_place(logits, batch_slots, token_bitmask)

    def edit(self, logits: Tensor, slots: Tensor, token_bitmask: Tensor | None = None) -> None:
        if token_bitmask is not None:
            apply_bitmask(logits, token_bitmask)
