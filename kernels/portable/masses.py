"""Sums of weights in fixed point, and the probabilities that follow from them.

A sum of integers does not depend on its order, so no result depends on the batch, on the tokens'
places or on how many are -inf. It also keeps a long tail, with no need of float64.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.rows import may, on_host

ONE = 1 << 41
"""The mass of a row's best token. That of the widest row stays within 2**62."""

WHOLE = 1 << 62
"""A share is an integer that stands for itself over this."""

_LOW = (1 << 31) - 1
_TILE = 256


def total(values: Tensor) -> Tensor:
    """`[n, 1]`: the sum of each row's values, which are from 0 to 1."""
    return (values * ONE).long().sum(1, keepdim=True).to(values.dtype).div_(ONE)


def scaled_weights(z: Tensor, top: Tensor) -> Tensor:
    """The masses of logits whose maxima are `top` `[n, 1]`, before they are made integers."""
    return (z - top).exp_().mul_(ONE)


def masses_of(z: Tensor, top: Tensor) -> Tensor:
    return scaled_weights(z, top).long()


def as_share(values: Any) -> Any:
    """For a number or a tensor, from 0 to 1."""
    return (values * WHOLE).long() if isinstance(values, Tensor) else int(values * WHOLE)


def part(mass: Any, share: Any) -> Any:
    """For integers or tensors of them: a share of a mass, rounded down by less than 2."""
    high, low, upper, lower = mass >> 31, mass & _LOW, share >> 31, share & _LOW
    return high * upper + (high * lower + low * upper >> 31)


def by_cell(rule: Callable[[Any, Any], Any], masses: Tensor, others: Tensor) -> Tensor:
    """`rule` of `masses` `[n, 1]` and `others` `[n, m]`. A few integers are quicker in Python."""
    if not on_host(others) or others.numel() > 64:
        return rule(masses, others)  # type: ignore[no-any-return]
    rows = zip(masses.tolist(), others.tolist(), strict=True)
    return torch.tensor([[rule(mass, x) for x in row] for (mass,), row in rows], device="cpu")


class Cdf:
    """The running sums along rows of masses. They are slow, so wide rows go by tiles."""

    def __init__(self, masses: Tensor) -> None:
        self._masses, width = masses, masses.shape[1]
        self._tiled = width > 4096 and (not on_host(masses) or masses.numel() > 1 << 18)
        if self._tiled:
            sums = masses.unfold(1, _TILE, _TILE).sum(2)
            if rest := width % _TILE:
                sums = torch.cat((sums, masses[:, -rest:].sum(1, keepdim=True)), 1)
            self._sums = masses = sums
        self._through = masses.cumsum(1)
        self.total = self._through[:, -1:]

    def find(self, points: Tensor) -> Tensor:
        """`[n, m]`: the first column whose running sum is above each point, or else the last."""
        found, width = torch.searchsorted(self._through, points, right=True), self._masses.shape[1]
        if self._tiled:
            found.clamp_(max=self._sums.shape[1] - 1)
            rest = points - self._through.gather(1, found) + self._sums.gather(1, found)
            ids = torch.arange(_TILE, device=found.device).add(found[:, :, None], alpha=_TILE)
            tiles = self._masses.gather(1, ids.clamp_(max=width - 1).flatten(1)).view(ids.shape)
            inside = torch.searchsorted(tiles.cumsum(2), rest[:, :, None], right=True)
            found = inside[:, :, 0].add(found, alpha=_TILE)
        return found.clamp_(max=width - 1)

    def draw(self, shares: Tensor) -> Tensor:
        """The columns at these shares `[n, m]` of each row's mass."""
        return self.find(by_cell(part, self.total, shares))


def probabilities(z: Tensor) -> Tensor:
    weights = scaled_weights(z, z.amax(1, keepdim=True))
    return weights.div_(weights.long().sum(1, keepdim=True))


def log_mass(z: Tensor, top: Tensor) -> Tensor:
    """`[n, 1]`: log(sum(exp(z - top))), where `top` holds each row's maximum.

    Its bits follow from the values above -inf alone, in whatever order and however wide the row.
    """
    others = masses_of(z, top).sum(1, keepdim=True) - ONE
    return others.to(z.dtype).div_(ONE).log1p_()


def log_probs_at(z: Tensor, ids: Tensor) -> Tensor:
    """float32 `[n, m]`: each row's log-probs at `ids` `[n, m]`. The first +inf takes all."""
    top = z.amax(1, keepdim=True)
    log_probs = (z.gather(1, ids) - top - log_mass(z, top)).float()
    if may(infinite := top == math.inf):
        certain = (ids == z.argmax(1, keepdim=True)).float().log_()
        log_probs = torch.where(infinite, certain, log_probs)
    return log_probs
