"""The cuts of top-k and top-p across ranks in torch: the counterpart of shard_search.cuh."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from decoding.kernels.cuda.exchanges import RADIX, Ranks
from decoding.kernels.portable.draw import _SLACK, _WHOLE, row_numbers
from decoding.kernels.protocol import Plan

_FIXED_ONE = 2.0**40  # masses are summed as integers, so that all ranks get the same
_INT_MAX = 0x7FFFFFFF


class Cut(NamedTuple):
    """Keeps what lies above `value`, and the first `ties` tokens that have it. All are `[n, 1]`."""

    value: Tensor
    ties: Tensor
    clipped: Tensor  # the weight that the last token keeps, or 0 for all of it


def gather(ranks: Ranks, *tensors: Tensor) -> list[Tensor]:
    """In one collective, turn each tensor `[n, ...]` into that of all ranks, `[n, ranks, ...]`."""
    parts = [
        torch.cat([x.flatten(), x.new_empty(1)]).view(torch.uint8)[: x.nbytes] for x in tensors
    ]
    mine = torch.cat(parts)
    everyone = mine.new_empty(ranks.size, len(mine))
    ranks.gather(mine, everyone.view(-1))
    columns = everyone.split([len(part) for part in parts], 1)
    gathered = [x.new_empty(ranks.size, *x.shape) for x in tensors]
    for target, column in zip(gathered, columns, strict=True):
        if target.numel():
            target.view(ranks.size, -1).view(torch.uint8).copy_(column)
    return [target.transpose(0, 1).contiguous() for target in gathered]


def _depths(z: Tensor) -> Tensor:
    """Integers from 0 to 2^32 - 1 that rank like the float32 values, the best first."""
    bits = (z + 0).view(torch.int32)
    return _INT_MAX - (bits ^ (bits >> 31 & _INT_MAX)).long()


def _value(prefix: Tensor, rounds: int) -> Tensor:
    """The float32 whose depth starts with these bytes, and whose other bits are 0."""
    shift = 32 - 8 * rounds
    key = (_INT_MAX - (prefix << shift)).int()
    return ((key ^ (key >> 31 & _INT_MAX)) >> shift << shift).view(torch.float32)


def _histogram(depths: Tensor, amounts: Tensor, prefix: Tensor | int, done: int) -> Tensor:
    """The amounts by the next byte of the depths that start with the `done` bytes of `prefix`."""
    bins = (depths >> 24 - 8 * done) - prefix * RADIX
    sums = amounts.new_zeros(len(depths), RADIX + 2)
    return sums.scatter_add_(1, bins.clamp_(-1, RADIX) + 1, amounts)[:, 1:-1].contiguous()


def _descend(sums: Tensor, prefix: Tensor | int, target: Tensor) -> tuple[Tensor, Tensor]:
    """Choose the last bin in use whose predecessors sum to less than the target."""
    before = sums.cumsum(1) - sums
    reached = (sums > 0) & (before < target)
    index = (reached * torch.arange(RADIX, device=sums.device)).amax(1, keepdim=True)
    return prefix * RADIX + index, target - before.gather(1, index)


def first_counts(z: Tensor) -> Tensor:
    """The first histogram of top-k, which needs nothing from other ranks."""
    return _histogram(_depths(z), (z > -math.inf).int(), 0, 0)


def cut_top_k(ranks: Ranks, z: Tensor, plan: Plan, sums: Tensor, rounds: int) -> Cut:
    """`sums` are the ranks' `first_counts` for the rows that have a k."""
    none = z.new_zeros(len(z), 1)
    cut = Cut(none - math.inf, none.long(), none.double())
    if not len(rows := row_numbers(plan.top_k > 0)):
        return cut
    depths, ones = _depths(z[rows]), (z[rows] > -math.inf).int()
    target = plan.top_k[rows, None].long()
    enough = sums.sum(1, keepdim=True) >= target
    prefix, target = _descend(sums, 0, target)
    for done in range(1, rounds):
        sums = _histogram(depths, ones, prefix, done)
        ranks.add(sums.view(-1))
        enough &= sums.sum(1, keepdim=True) >= target
        prefix, target = _descend(sums, prefix, target)
    cut.value[rows] = torch.where(enough, _value(prefix, rounds), -math.inf)
    cut.ties[rows] = target * enough
    return cut


def cut_top_p(
    ranks: Ranks,
    z: Tensor,
    weights: Tensor,
    plan: Plan,
    cut: Cut,
    top: Tensor,
    level: Callable[[Tensor], Tensor],
    rounds: int,
) -> Cut:
    """Narrow the cut of top-k. Rank 0 stands in for the ties that it keeps."""
    has_p = plan.top_p[:, None] < 1
    if not len(rows := row_numbers(has_p[:, 0])):
        return cut
    tied = (level(cut.value).exp() * _FIXED_ONE).round() * cut.ties * (ranks.rank == 0)
    masses = torch.cat(((weights * (z > cut.value) * _FIXED_ONE).round(), tied), 1)[rows].long()
    depths = _depths(torch.cat((z, cut.value), 1)[rows])
    prefix = torch.zeros_like(rows[:, None])
    for done in range(rounds):
        sums = _histogram(depths, masses, prefix, done)
        ranks.add(sums.view(-1))
        if not done:
            target = plan.top_p[rows, None].double() * _SLACK * sums.sum(1, keepdim=True)
        prefix, target = _descend(sums, prefix, target)
    value = cut.value.index_copy(0, rows, _value(prefix, rounds))
    target = torch.zeros_like(cut.clipped).index_copy(0, rows, target / _FIXED_ONE)
    each = level(value).exp()
    ties = (target / each).ceil().nan_to_num().clamp(max=_INT_MAX).long()
    ties = torch.where(value == cut.value, ties.minimum(cut.ties), ties)
    rest = target - (ties - 1) * each
    is_best = (value == top) & (ties == 1)
    clipped = has_p & plan.clipped[:, None] & ~is_best & (rest < each * _WHOLE)
    return Cut(value, torch.where(has_p, ties, cut.ties), torch.where(clipped, rest, 0))
