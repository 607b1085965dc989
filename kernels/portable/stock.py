"""The random numbers of the slots' next draws, made ahead of time."""

import torch
from torch import Tensor

from decoding.kernels.portable.random import ONCE, shares
from decoding.kernels.storage import Storage
from decoding.philox import Purpose

_STEPS = 32


class Stock:
    """On an accelerator, Philox takes a quarter of a step's launches, for one number or for many.

    So every slot gets those of its next `_STEPS` positions at once. The host counts the steps.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage, self._left, self._in_a_graph = storage, 0, False
        with torch.inference_mode(False):
            self._ring = storage.states.new_empty((storage.spare + 1, _STEPS), dtype=torch.int64)
        self.nbytes = self._ring.nbytes

    def use_up(self, steps: int = _STEPS) -> None:
        """Slots have gained up to so many tokens; by default, they have changed in any way."""
        self._left -= steps
        self._in_a_graph |= not self._storage.seen.knows()  # whose replays nobody counts

    def take(self, slots: Tensor, positions: Tensor) -> Tensor | None:
        """`[n, 1]`: the share of each slot's draw at its present position, if that is at hand."""
        if self._in_a_graph or not self._storage.seen.knows():
            return None
        if self._left <= 0:
            core, places = self._storage.core, torch.arange(_STEPS, device=slots.device)
            first = (core.length - core.prompt_length)[:, None]
            ahead = (first + (places - first) % _STEPS).flatten()
            seeds = core.seed[:, None].expand_as(self._ring).flatten()
            self._ring.view(-1).copy_(shares(seeds, ahead, (Purpose.DRAW, ONCE))[0, :, 0])
            self._left = _STEPS
        return self._ring[slots, positions % _STEPS][:, None]
