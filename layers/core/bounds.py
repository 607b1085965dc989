"""Shortcuts for rules in torch, which may read a tensor only on the CPU, where that is free.

Elsewhere they assume the worst, so that no shape depends on a value and nothing waits.
"""

from collections.abc import Callable

from torch import Tensor

from decoding.layers.core.slots import Slots
from decoding.params import SamplingParams


def on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def bound(values: Tensor, limit: int) -> int:
    """A number from 1 to `limit` that none of the values exceeds, unless it exceeds `limit`."""
    return max(min(int(values.max()), limit) if on_host(values) else limit, 1)


def may(condition: Tensor) -> bool:
    """False only if the condition holds nowhere."""
    return not on_host(condition) or bool(condition.any())


def largest(slots: Slots, size: Callable[[SamplingParams], int], limit: int) -> int:
    """A `limit` for `bound`, from the parameters of the requests that a step may serve."""
    if on_host(slots.storage.states) or slots.backend.capturing():
        return limit
    return min(max((size(each.params) for each in slots.requests.values()), default=1), limit)
