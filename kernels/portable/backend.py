"""The back end that runs layers as torch operations, on any device."""

from collections.abc import Sequence

import torch

from decoding.capacity import Capacity
from decoding.kernels.interfaces import Sequences, TorchRules
from decoding.kernels.layout import Layout
from decoding.kernels.portable.beams import TorchBeams
from decoding.kernels.portable.draw import require_float64
from decoding.kernels.portable.sequences import TorchSequences
from decoding.kernels.portable.step import TorchStep
from decoding.kernels.portable.verify import TorchVerifier
from decoding.kernels.protocol import Driver
from decoding.kernels.storage import Storage

_LOGITS_AT_ONCE = 1 << 21  # so that they stay in the cache from one layer to the next


class TorchBackend:
    """Implements `Backend`, with each layer's rules in torch."""

    name = "torch"
    workspace_size = 0
    fuses = never_waits = False

    def __init__(
        self, capacity: Capacity, layout: Layout, device: torch.device, layers: Sequence[TorchRules]
    ) -> None:
        require_float64(device)
        self.storage = Storage(capacity, layout, device, spare_tables=False)
        self.rows_at_once = max(_LOGITS_AT_ONCE // capacity.vocab_size, 1)
        sequences = TorchSequences(self.storage, layers)
        step, beams = TorchStep(sequences), TorchBeams(sequences)
        self.sequences: Sequences = sequences
        self.edit, self.draw = step.edit, step.draw
        self.verify = TorchVerifier(step, [layer.spec for layer in layers]).verify
        self.set_beams_aside, self.beam_step = beams.set_aside, beams.step

    def capturing(self) -> bool:
        return False

    def warmup(self, driver: Driver, dtype: torch.dtype) -> None:
        """There is nothing to compile."""
