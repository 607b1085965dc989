"""Block verification in torch: the counterpart of block.cuh, which explains it."""

import torch
from torch import Tensor

from decoding.kernels.portable.masses import WHOLE, probabilities, total
from decoding.kernels.portable.random import shares
from decoding.kernels.protocol import LEAST_WEIGHT, Drafts
from decoding.kernels.rows import Rows
from decoding.kernels.storage import Storage
from decoding.philox import Purpose


def draft_probs(drafts: Drafts, numbers: Tensor, depth: int, width: int) -> Tensor:
    """A copy of these rows' q at a depth. It is 0 where they have no draft."""
    assert drafts.probs is not None
    if depth == drafts.max_depth:
        return drafts.probs.new_zeros(len(numbers), width)
    q = drafts.probs[numbers, depth, :width]
    Rows(drafts.ids[numbers, depth] < 0).fill_(q, 0)
    return q if q.shape[1] == width else torch.nn.functional.pad(q, (0, width - q.shape[1]))


class Chains:
    """For each row of a batch: the weight of its drafts so far, and where it would stop."""

    def __init__(self, storage: Storage, slots: Tensor, drafts: Drafts) -> None:
        self._drafts, self._ids = drafts, torch.nn.functional.pad(drafts.ids, (0, 1), value=-1)
        streams = storage.core.seed[slots], storage.generated(slots)
        nodes = range(drafts.max_depth + 1)
        self._chances = shares(*streams, (Purpose.ACCEPT_DRAFT, nodes))[0].float() / WHOLE
        as_block = storage.running(slots) & (storage.core.reads_history[slots] == 0)
        self.weights = (as_block & (self._ids[:, 0] >= 0)).float()
        self.stops = (self.weights > 0).long() - 1
        self.stop_weights = torch.ones_like(self.weights)

    def weigh(
        self, numbers: Tensor, depth: int, z: Tensor, tokens: Tensor, had_choice: Tensor
    ) -> None:
        """Learn of these rows' distributions at a depth, which are given as to a `Redraw`."""
        weight, drafts = self.weights[numbers], self._ids[numbers, depth].long()
        p, q = probabilities(z), draft_probs(self._drafts, numbers, depth, z.shape[1])
        at = drafts.clamp(0, z.shape[1] - 1)[:, None]
        own, proposed = p.gather(1, at)[:, 0] * (drafts == at[:, 0]), q.gather(1, at)[:, 0]
        drawn, certain = had_choice & ~proposed.isnan(), ~had_choice & (tokens == drafts)
        following = torch.where(weight * own >= proposed, 1, weight * own / proposed) * (own > 0)
        following = torch.where(drawn, following, weight * certain).nan_to_num_(0) * (weight > 0)
        excess = p.mul_(weight[:, None]).sub_(q.nan_to_num_(0).clamp_(min=0)).clamp_(min=0)
        residual = torch.where(drawn, total(excess.nan_to_num_(0))[:, 0], weight * ~certain)
        chance, next_chance = self._chances[numbers, depth : depth + 2].unbind(1)
        offers = (weight == 1) | (chance * (residual + (1 - weight)) < residual)
        more = self._ids[numbers, depth + 1] >= 0
        stops = self.stops[numbers].masked_fill_(offers, depth)
        self.stops[numbers] = stops.masked_fill_(~more & (next_chance < following), depth + 1)
        self.stop_weights[numbers] = torch.where(offers, weight, self.stop_weights[numbers])
        self.weights[numbers] = following * (more & (following > LEAST_WEIGHT))

    def decided(self, numbers: Tensor, depth: int, ids: Tensor, q: Tensor) -> Tensor:
        """Change `q`, and return the drafts with which rejection sampling stops at the stop."""
        stops = self.stops[numbers]
        faulty = q.gather(1, ids.clamp(0, q.shape[1] - 1)[:, None])[:, 0].isnan()
        Rows(depth < stops).fill_(q, 0)
        q /= torch.where(stops == depth, self.stop_weights[numbers], 1)[:, None]
        return ids.masked_fill((depth == stops) & ~faulty, -1)
