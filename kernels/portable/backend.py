"""The back end that runs layers as torch operations, on any device."""

from collections.abc import Sequence

import torch

from decoding.capacity import Capacity
from decoding.kernels.interfaces import Sequences, TorchRules
from decoding.kernels.layout import Layout
from decoding.kernels.portable.beams import TorchBeams
from decoding.kernels.portable.rules import rows_at_once
from decoding.kernels.portable.sequences import TorchSequences
from decoding.kernels.portable.step import TorchStep
from decoding.kernels.portable.verify import TorchVerifier
from decoding.kernels.protocol import Driver
from decoding.kernels.rows import on_host
from decoding.kernels.storage import Storage

_GRAPHS = "cuda", "xpu"  # the kinds of device that record graphs


def _capturing(device: torch.device) -> bool:
    """Whether the device's current stream is being recorded in a graph."""
    if device.type not in _GRAPHS:
        return False
    module = torch.get_device_module(device)
    if module.current_device() == device.index:
        return bool(module.is_current_stream_capturing())
    with module.device(device):
        return bool(module.is_current_stream_capturing())


class TorchBackend:
    """Implements `Backend`, with each layer's rules in torch."""

    name = "torch"
    fuses = False

    def __init__(
        self, capacity: Capacity, layout: Layout, device: torch.device, layers: Sequence[TorchRules]
    ) -> None:
        self.never_waits = not on_host(torch.empty(0, device=device))
        self.storage = Storage(capacity, layout, device, spare_tables=self.never_waits)
        self.storage.seen.knows = (
            (lambda: not _capturing(device)) if device.type in _GRAPHS else lambda: True
        )
        self.rows_at_once = rows_at_once(self.storage.states, capacity.vocab_size)
        sequences = TorchSequences(self.storage, layers)
        self.workspace_size = sequences.stock.nbytes if sequences.stock else 0
        step, beams = TorchStep(sequences), TorchBeams(sequences)
        self.sequences: Sequences = sequences
        self.edit, self.draw = step.edit, step.draw
        self.verify = TorchVerifier(step, [layer.spec for layer in layers]).verify
        self.set_beams_aside, self.beam_step = beams.set_aside, beams.step

    def capturing(self) -> bool:
        return _capturing(self.storage.device)

    def warmup(self, driver: Driver, dtype: torch.dtype) -> None:
        """There is nothing to compile."""
