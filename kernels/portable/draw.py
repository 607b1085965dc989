"""Top-k, top-p and the draw in torch: the counterpart of choose.cuh, with the same draws.

Everything here works on a matrix `z` of logits that have been through the temperature, and leaves
it as it is. No shape depends on a value. A row with no finite maximum gets some column.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from decoding.kernels.portable.masses import ONE, WHOLE, Cdf, as_share, by_cell, masses_of, part
from decoding.kernels.portable.random import ONCE, Draws, shares
from decoding.kernels.portable.ranking import Ranking
from decoding.kernels.protocol import ATTEMPTS, REJECT_FROM, Plan
from decoding.philox import Purpose

_DRAW: Draws = Purpose.DRAW, ONCE
_ATTEMPTS: Draws = Purpose.TOP_P_ATTEMPT, range(ATTEMPTS)


class Drawn(NamedTuple):
    tokens: Tensor  # [n]
    final: Tensor | None  # if the plan needs them: the logits of the distribution of the draw


def nucleus_mass(mass: Any, p: Any) -> Any:
    """Top-p keeps a token while the mass before it is below this. See `top_p_share` in nucleus.cuh.

    For numbers or tensors. A p of 1 keeps even the tokens whose masses are 0.
    """
    share = as_share(p)
    return part(mass, share - (share >> 23)) | share & WHOLE


def tries_rejection(k: Any, p: Any, late: Any) -> Any:
    """For numbers or tensors: whether a row's draw starts with the attempts of top-p."""
    return (k == 0) & (p < 1) & (p >= REJECT_FROM) & (late == 0)


def make_certain_(z: Tensor, certain: Tensor, tokens: Tensor) -> None:
    """In the rows that are `certain` `[n, 1]`, put all the mass on one of `tokens` `[n, 1]`."""
    z.masked_fill_(certain, -math.inf)
    z.scatter_(1, tokens, z.gather(1, tokens).masked_fill_(certain, 0))


def _clip_(z: Tensor, top: Tensor, last: Tensor, rest: Tensor, clipped: Tensor) -> None:
    """Leave the last token of a clipped nucleus only the mass `rest`, if that is less."""
    z -= top * clipped
    value = z.gather(1, last)
    lacks = clipped & (rest < value.exp() * (ONE * (1 - 2.0**-14)))  # see `clipped_weight`
    z.scatter_(1, last, torch.where(lacks, rest.to(z.dtype).div_(ONE).log_(), value))


def _cut(
    masses: Tensor, order: Tensor, plan: Plan, whole: Tensor | None
) -> tuple[Tensor, tuple[Tensor, ...] | None]:
    """Which columns top-k and top-p remove, and the arguments of `_clip_` if a row may need it."""
    count, removed, clip = order.shape[1], None, None
    ranks = torch.arange(count, device=order.device)
    if plan.top_k is not None and not (plan.all_have_k and plan.same_k):
        k = plan.top_k if plan.all_have_k else plan.top_k.masked_fill(plan.top_k == 0, count)
        removed = ranks >= k[:, None]
    if plan.top_p is not None:
        ranked, p = masses.gather(1, order), plan.top_p[:, None]
        cdf = Cdf(ranked if removed is None else ranked.masked_fill_(removed, 0))
        mass = cdf.total
        if whole is not None:
            mass = whole if plan.joint is None else torch.where(plan.joint[:, None], whole, mass)
        limit = by_cell(nucleus_mass, mass, p)
        last = cdf.find(limit - 1)
        if plan.clipped is not None:
            rest = limit - ranked.masked_fill_(ranks >= last, 0).sum(1, keepdim=True)
            clipped = plan.clipped[:, None] & (last > 0)
            clip = order.gather(1, last), rest, clipped
        removed = ranks > last if removed is None else removed.logical_or_(ranks > last)
    columns = torch.ones_like(masses, dtype=torch.bool)
    return columns.scatter_(1, order, False if removed is None else removed), clip


def _first_accepted(
    tried: Tensor, before: Tensor, after: Tensor, chances: Tensor, plan: Plan, otherwise: Tensor
) -> Tensor:
    """Each row's first attempt that top-p has kept, given those tokens' masses around the cut."""
    assert plan.top_p is not None
    k, late = (0 if each is None else each for each in (plan.top_k, plan.late))
    accepted = after > (0 if plan.clipped is None else part(before, chances))
    accepted &= tries_rejection(k, plan.top_p, late)[:, None]
    first = accepted.byte().argmax(1, keepdim=True)
    return torch.where(accepted.gather(1, first), tried.gather(1, first), otherwise)


def _plain_share(plan: Plan) -> Tensor:
    share = plan.stocked() if plan.stocked else None
    return shares(plan.seeds, plan.positions, _DRAW)[0] if share is None else share


def draw(
    z: Tensor,
    top: Tensor,
    plan: Plan,
    ranking: Ranking | None,
    filter_late: Callable[[Tensor], None],
    whole: Tensor | None = None,
    attempts: bool = False,
) -> Drawn:
    """Filter, and draw by the inverse CDF in the order of the ids.

    Args:
        top: `[n, 1]`, each row's maximum.
        ranking: Of all that top-k and top-p may keep, or None if the plan has neither.
        filter_late: Masks logits in place. Columns may have been left out.
        whole: The mass that top-p is a share of, in joint rows, or else in all.
        attempts: Whether rows may start with rejection attempts, which need every column.
    """
    kept, removed, clip = ranking.narrow(z) if ranking else z, None, None
    if not (plan.draws or ranking or plan.late is not None):
        return Drawn(torch.zeros_like(plan.seeds), z.clone())
    masses = masses_of(kept, top)
    if attempts:
        numbers = shares(plan.seeds, plan.positions, _DRAW, _ATTEMPTS)
        tried = Cdf(masses).draw(numbers[0, :, 1:])
        before = masses.gather(1, tried)
    if ranking:
        removed, clip = _cut(masses, ranking.order, plan, whole)
    changes, final = clip is not None or plan.late is not None, None
    if changes or plan.needs_final is not None:
        kept = kept.clone() if removed is None else kept.masked_fill(removed, -math.inf)
        if clip:
            _clip_(kept, top, *clip)
        if plan.late is not None:
            filter_late(kept)
        if plan.needs_final is not None:
            final = ranking.widen(kept, z) if ranking else kept
    if not plan.draws:
        return Drawn(torch.zeros_like(plan.seeds), final)
    if changes:
        masses = masses_of(kept, kept.amax(1, keepdim=True))
    elif removed is not None:
        masses.masked_fill_(removed, 0)
    places = Cdf(masses).draw(numbers[0, :, :1] if attempts else _plain_share(plan))
    if attempts:
        after = masses.gather(1, tried)
        places = _first_accepted(tried, before, after, numbers[1, :, 1:], plan, places)
    return Drawn((ranking.tokens(places) if ranking else places)[:, 0], final)
