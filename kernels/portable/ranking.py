"""A row's best tokens, with ties to the lower id: the counterpart of rank.cuh."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from decoding.kernels.portable.masses import log_probs_at
from decoding.kernels.rows import on_host

_TILE = 64  # columns that share a maximum, which rules most of them out at once


class Ranking(NamedTuple):
    """Some candidates of each row, and the best of those in order."""

    ids: Tensor | None  # ascending; None if every token is a candidate
    order: Tensor  # places among the candidates

    def narrow(self, z: Tensor) -> Tensor:
        """The candidates' columns."""
        return z if self.ids is None else z.gather(1, self.ids)

    def widen(self, candidates: Tensor, like: Tensor) -> Tensor:
        """The reverse of `narrow`, with -inf in the other columns."""
        if self.ids is None:
            return candidates
        return torch.full_like(like, -math.inf).scatter_(1, self.ids, candidates)

    def tokens(self, places: Tensor) -> Tensor:
        return places if self.ids is None else self.ids.gather(1, places)


def _order(z: Tensor) -> Tensor:
    return z.sort(dim=1, descending=True, stable=True).indices


def _maxima(z: Tensor) -> Tensor:
    """Of each whole tile. A token outside the best n tiles has a better one in each of those."""
    return z.unfold(1, _TILE, _TILE).amax(2, keepdim=True)


def _ids_in(z: Tensor, tiles: Tensor) -> Tensor:
    """The ids in these tiles `[n, m, 1]`, and then the last columns if they fill none."""
    rows, width = z.shape
    ids = torch.arange(_TILE, device=z.device).add(tiles, alpha=_TILE).flatten(1)
    if rest := width % _TILE:
        last = torch.arange(width - rest, width, device=z.device)
        ids = torch.cat((ids, last.expand(rows, -1)), 1)
    return ids


def _rank_on_host(z: Tensor, count: int, spare: int) -> Ranking:
    """By `topk` of `spare` tokens, which is quicker than a sort but picks among ties at will."""
    if 4 * spare * _TILE > z.shape[1]:
        ids = z.topk(spare, sorted=False).indices.sort().values
    else:
        ids = _ids_in(z, _maxima(z).topk(spare, 1, sorted=False).indices)
        ids = ids.gather(1, z.gather(1, ids).topk(spare, sorted=False).indices).sort().values
    values, order = z.gather(1, ids).sort(descending=True, stable=True)
    ends = values[:, count - 1 :: spare - count].tolist()
    if tied := [row for row, (cut, last) in enumerate(ends) if cut == last > -math.inf]:
        ids[tied], places = _order(z[tied])[:, :spare].sort()
        order[tied] = places.argsort()
    return Ranking(ids, order[:, :count])


def rank(z: Tensor, count: int) -> Ranking:
    """The best `count` tokens of each row. Off the host, a NaN is among the candidates."""
    if on_host(z):
        if 4 * (spare := 2 * count + 32) < z.shape[1]:
            return _rank_on_host(z, count, spare)
    elif 2 * count * _TILE <= z.shape[1]:
        maxima = _maxima(z).nan_to_num_(math.nan, math.inf, -math.inf)  # a sort may heed its sign
        ids = _ids_in(z, _order(maxima)[:, :count].sort(dim=1).values)
        return Ranking(ids, _order(z.gather(1, ids))[:, :count])
    return Ranking(None, _order(z)[:, :count])


def best_ids(z: Tensor, count: int) -> Tensor:
    ranking = rank(z, count)
    return ranking.tokens(ranking.order)


def ranks_before(z: Tensor, tokens: Tensor) -> Tensor:
    """Which tokens rank before each row's one `[n, 1]`: ties do on its left, not on its right."""
    value, left = z.gather(1, tokens), torch.arange(z.shape[1], device=z.device) < tokens
    return torch.where(left, z >= value, z > value)


def score(
    z: Tensor, tokens: Tensor, top: int, probs: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probs of `tokens` `[n]`, and the ids and log-probs of the best `top` tokens."""
    ids = best_ids(keys_of(z, probs), top) if top else tokens[:, None][:, :0]
    log_probs = log_probs_at(z, torch.cat((tokens[:, None], ids), 1))
    return log_probs[:, 0], ids.masked_fill(log_probs[:, 1:] == -math.inf, -1), log_probs[:, 1:]


def keys_of(z: Tensor, probs: Tensor | None) -> Tensor:
    """What ranks the tokens: the probabilities that `z` came from, if any, where it has kept them.

    Several probabilities may share a float32 logarithm.
    """
    return z if probs is None else probs.masked_fill(z == -math.inf, 0)
