"""Selection and drawing in torch: the counterpart of rank.cuh and draw.cuh.

Everything here works on a float32 or float64 matrix `z` of logits that have been through the
temperature, and makes the same draws as the kernels.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from decoding.kernels.protocol import ATTEMPTS, REJECT_FROM, Plan
from decoding.philox import Purpose, uniforms

LateFilters = Callable[[Tensor, Tensor], None]
"""Masks some rows of logits in place, given their row numbers. Columns may have been left out."""

_FEW = 1024  # rows with a k up to this are ranked apart from the others
_SLACK = 1 - 2.0**-23  # see `top_p_share` in draw.cuh


def take(z: Tensor, rows: Tensor) -> Tensor:
    """`z[rows]` for ascending rows, without a copy if those are all of them."""
    return z if len(rows) == len(z) else z[rows]


def row_numbers(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]


def ranked(z: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The values and ids of each row's best `count` tokens in rank order, ties to the lower id."""
    spare = 2 * count + 32
    if 4 * spare >= z.shape[1]:
        values, ids = z.sort(descending=True, stable=True)
        return values[:, :count], ids[:, :count]
    ids = z.topk(spare, sorted=False).indices.sort().values
    values, order = z.gather(1, ids).sort(descending=True, stable=True)
    ids, last = ids.gather(1, order), values[:, count - 1]
    # topk picks among ties as it likes, so those at the cut must all have been candidates.
    tied = row_numbers((values[:, -1] == last) & (last > -math.inf))
    if len(tied):
        ids[tied] = z[tied].sort(descending=True, stable=True).indices[:, :spare]
    return values[:, :count], ids[:, :count]


def weights(z: Tensor) -> Tensor:
    """Unnormalised probabilities, the largest of each row being 1."""
    return (z - z.amax(1, keepdim=True)).exp_()


def _random(plan: Plan, rows: Tensor, purpose: Purpose, attempt: int = 0) -> Tensor:
    pairs = [uniforms(plan.seeds[r], plan.positions[r], purpose, attempt) for r in rows.tolist()]
    return torch.tensor(pairs, dtype=torch.float64, device=rows.device)


def _invert(cdf: Tensor, u: Tensor) -> Tensor:
    """`[n, 1]`: the first column at which each cumulative sum passes the share `u` of its total."""
    return torch.searchsorted(cdf, u[:, None] * cdf[:, -1:], right=True)


def _draw(z: Tensor, plan: Plan, rows: Tensor, filter_late: LateFilters) -> Tensor:
    """Apply the late filters in place, and draw a column."""
    filter_late(z, rows)
    cdf = weights(z).cumsum(1, dtype=torch.float64)
    return _invert(cdf, _random(plan, rows, Purpose.DRAW)[:, 0])


def _attempt_top_p(z: Tensor, plan: Plan, rows: Tensor) -> Tensor:
    """The rejection attempts of top-p: each row's token, or -1 where all fail."""
    weight = weights(z)
    cdf = weight.cumsum(1, dtype=torch.float64)
    target = plan.top_p[rows].double() * _SLACK * cdf[:, -1]
    tokens = torch.full_like(rows, -1)
    left = torch.arange(len(rows), device=z.device)
    for attempt in range(ATTEMPTS):
        u = _random(plan, rows[left], Purpose.TOP_P_ATTEMPT, attempt)
        drawn = _invert(take(cdf, left), u[:, 0])[:, 0]
        limit = target[left] - u[:, 1] * weight[left, drawn] * plan.clipped[rows[left]]
        before = torch.stack(
            [
                _mass_before(z[row], weight[row], token)
                for row, token in zip(left.tolist(), drawn.tolist(), strict=True)
            ]
        )
        accepted = before < limit
        tokens[left[accepted]] = drawn[accepted]
        left = left[~accepted]
        if not len(left):
            break
    return tokens


def _mass_before(z: Tensor, weight: Tensor, token: int) -> Tensor:
    """The mass of one row that ranks before `token`: ties count on its left, not on its right."""
    ahead = torch.empty_like(z)
    torch.ge(z[:token], z[token], out=ahead[:token])
    torch.gt(z[token:], z[token], out=ahead[token:])
    return ahead.mul_(weight).sum()


def _cut_top_p(values: Tensor, plan: Plan, rows: Tensor, mass: Tensor | None = None) -> Tensor:
    """Apply top-p to ranked float64 values whose first is 0. `mass` defaults to their own."""
    weight = values.exp()
    through = weight.cumsum(1)
    p = plan.top_p[rows, None].double()
    rest = p * _SLACK * (through[:, -1:] if mass is None else mass) - (through - weight)
    rest[:, 0] = math.inf
    clipped = plan.clipped[rows, None] & (rest < weight)
    cut = torch.where(clipped, rest.log(), values).masked_fill_(rest <= 0, -math.inf)
    return torch.where(p < 1, cut, values)


Candidates = tuple[Tensor, Tensor, Tensor]
"""Row numbers, and the values and ids of those rows' kept tokens; other values are -inf."""


def _top_k_candidates(z: Tensor, plan: Plan, rows: Tensor) -> Iterator[Candidates]:
    few = plan.top_k[rows] <= _FEW
    for group in (rows[few], rows[~few]):
        if len(group):
            k = plan.top_k[group, None]
            values, ids = ranked(take(z, group), int(k.max()))
            values = values.double() - values[:, :1]
            values.masked_fill_(torch.arange(values.shape[1], device=z.device) >= k, -math.inf)
            yield group, _cut_top_p(values, plan, group), ids


def _top_p_candidates(z: Tensor, plan: Plan, rows: Tensor) -> Iterator[Candidates]:
    mass = weights(take(z, rows)).sum(1, keepdim=True, dtype=torch.float64)
    count = 64
    while len(rows):
        values, ids = ranked(take(z, rows), count)
        values = _cut_top_p(values.double() - values[:, :1], plan, rows, mass)
        done = (values[:, -1] == -math.inf) | (count >= z.shape[1])
        if done.any():
            yield rows[done], values[done], ids[done]
        rows, mass, count = rows[~done], mass[~done], count * 16


def _draw_candidates(
    z: Tensor, candidates: Candidates, plan: Plan, filter_late: LateFilters, tokens: Tensor
) -> None:
    rows, values, ids = candidates
    ids, order = ids.sort()
    values = values.gather(1, order)
    drawn, accepted = ids.gather(1, _draw(values, plan, rows, filter_late))[:, 0], tokens[rows]
    tokens[rows] = drawn = torch.where(accepted < 0, drawn, accepted)
    final = row_numbers(plan.needs_final[rows])
    if len(final):
        rows, drawn = rows[final], drawn[final]
        uncut = z[rows, drawn] - z[rows].amax(1)
        z[rows] = -math.inf
        z[rows[:, None], ids[final]] = values[final].to(z.dtype)
        # A token accepted by rejection stays in, whatever the rounding at the cut.
        z[rows, drawn] = torch.where(z[rows, drawn] > -math.inf, z[rows, drawn], uncut)


def make_certain(z: Tensor, rows: Tensor, tokens: Tensor) -> None:
    """Put all the mass of these rows on one token each."""
    z[rows] = -math.inf
    z[rows, tokens] = 0


def choose(z: Tensor, plan: Plan, filter_late: LateFilters = lambda z, rows: None) -> Tensor:
    """Each row's token, or -1 if it has a NaN or no token left.

    Rows that need their final distribution are left in `z` as its logits; others may be changed.
    """
    top = z.amax(1)
    tokens = torch.full((len(z),), -1, dtype=torch.int64, device=z.device)
    healthy = top > -math.inf
    certain = healthy & ((plan.top_k == 1) | (top == math.inf))
    if len(rows := row_numbers(certain)):
        tokens[rows] = take(z, rows).argmax(1)
        rows = rows[plan.needs_final[rows]]
        make_certain(z, rows, tokens[rows])
    open_rows, has_k, has_p = healthy & ~certain, plan.top_k > 0, plan.top_p < 1
    nucleus = open_rows & ~has_k & has_p
    if len(rows := row_numbers(nucleus & ~plan.late & (plan.top_p >= REJECT_FROM))):
        tokens[rows] = _attempt_top_p(take(z, rows), plan, rows)
    candidates: list[Candidates] = []
    if len(rows := row_numbers(nucleus & ((tokens < 0) | plan.needs_final))):
        candidates += _top_p_candidates(z, plan, rows)
    if len(rows := row_numbers(open_rows & has_k)):
        candidates += _top_k_candidates(z, plan, rows)
    for group in candidates:
        _draw_candidates(z, group, plan, filter_late, tokens)
    if len(rows := row_numbers(open_rows & ~has_k & ~has_p)):
        part = take(z, rows)
        tokens[rows] = _draw(part, plan, rows, filter_late)[:, 0]
        if part is not z:
            z[rows] = part
    return tokens


def score(z: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probs of `tokens` `[n]`, and the ids and log-probs of the best `top` tokens."""
    if len(rows := row_numbers(z.amax(1) == math.inf)):
        z = z.clone()
        make_certain(z, rows, z[rows].argmax(1))
    best = z.amax(1, keepdim=True)
    log_mass = (z - best).exp_().sum(1, keepdim=True, dtype=torch.float64).log()
    values, ids = ranked(z, top) if top else (z[:, :0], tokens[:, None][:, :0])
    log_probs = (torch.cat((z.gather(1, tokens[:, None]), values), 1) - best - log_mass).float()
    return log_probs[:, 0], ids.masked_fill(log_probs[:, 1:] == -math.inf, -1), log_probs[:, 1:]
