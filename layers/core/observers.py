"""Tells the layers that keep their state in torch about new requests and changed tokens."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from decoding.kernels.protocol import TokenChange
from decoding.kernels.storage import Storage

if TYPE_CHECKING:
    from decoding.layers.base import BaseSamplingLayer


class Watch:
    """Notes the lengths of some slots before a call, to report what the call has changed.

    With `static`, no shape depends on data, so nothing synchronises: a layer gets every row, with
    the spare slot and no tokens in those that are not its own.
    """

    def __init__(
        self, storage: Storage, layers: Sequence["BaseSamplingLayer"], slots: Tensor, static: bool
    ) -> None:
        self._storage, self._layers, self._static = storage, layers, static
        self._slots = storage.index(slots)
        self._before = storage.core.length[self._slots]

    def _shares(self) -> Iterator[tuple["BaseSamplingLayer", Tensor, Tensor]]:
        """Each layer, with its slots and their lengths before the call."""
        storage = self._storage
        for layer in self._layers:
            mine = storage.using(self._slots, layer._bit)
            if self._static:
                yield layer, torch.where(mine, self._slots, storage.spare), self._before * mine
            elif mine.any():
                yield layer, self._slots[mine], self._before[mine]

    @torch.inference_mode()
    def report(self, most: int, taken_back: bool = False, prompt: bool = False) -> None:
        """Report a change of at most `most` tokens per slot; a `prompt` is a change from none."""
        storage = self._storage
        steps = torch.arange(most, device=storage.device)
        for layer, slots, before in self._shares():
            after = storage.core.length[slots]
            if prompt:
                layer.reset(slots)
                before = torch.zeros_like(before)
            start, count = torch.minimum(before, after).long(), (after - before).abs()
            positions = torch.where(steps < count[:, None], start[:, None] + steps, -1)
            tokens = storage.tokens_at(slots, positions)
            layer.observe(TokenChange(slots, tokens, start, taken_back, prompt))
