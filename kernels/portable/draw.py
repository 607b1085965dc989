"""Selection and drawing in torch: the counterpart of rank.cuh and draw.cuh.

Everything here works on a float32 or float64 matrix `z` of logits that have been through the
temperature, and makes the same draws as the kernels. At small batches the number of tensor
operations sets the time, so each row's scalars are handled in Python.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from decoding.kernels.protocol import ATTEMPTS, REJECT_FROM, Plan
from decoding.philox import Purpose, uniforms

LateFilters = Callable[[Tensor, Tensor], None]
"""Masks some rows of logits in place, given their row numbers. Columns may have been left out."""

_FEW = 1024  # rows with a k up to this are ranked apart from the others
_TILE = 64  # columns that share a maximum, which rules most of them out at once
_SLACK = 1 - 2.0**-23  # see `top_p_share` in draw.cuh
_WHOLE = 1 - 2.0**-14  # see `clipped_weight` there


class _Row(NamedTuple):
    """One row of a plan."""

    number: int
    seed: int
    position: int
    k: int
    p: float
    clipped: bool
    joint: bool
    late: bool
    needs_final: bool

    def random(self, purpose: Purpose, attempt: int = 0) -> tuple[float, float]:
        return uniforms(self.seed, self.position, purpose, attempt)


@functools.cache
def require_float64(device: torch.device) -> None:
    """Refuse a device, such as Apple's MPS, on which the sums behind a draw cannot be exact."""
    try:
        torch.ones(1, dtype=torch.float64, device=device).exp_()
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"sampling needs float64, which fails on the device {device} ({error}); "
            'sample with device="cpu", and pass logits.cpu()'
        ) from error


def take(z: Tensor, rows: Tensor | list[int]) -> Tensor:
    """`z[rows]` for ascending rows, without a copy if those are all of them."""
    if len(rows) == z.shape[0]:
        return z
    return z.index_select(0, torch.as_tensor(rows, dtype=torch.int64, device=z.device))


def put_(z: Tensor, rows: Tensor | list[int], values: Tensor | float) -> None:
    """`z[rows] = values` for ascending rows: the reverse of `take`."""
    if len(rows) < z.shape[0]:
        z[rows] = values.to(z.dtype) if isinstance(values, Tensor) else values
    elif not isinstance(values, Tensor):
        z.fill_(values)
    elif values is not z:
        z.copy_(values)


def _numbers(rows: list[_Row]) -> list[int]:
    return [row.number for row in rows]


def _column(values: list[float], like: Tensor) -> Tensor:
    return torch.tensor([[value] for value in values], dtype=torch.float64, device=like.device)


def row_numbers(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]


def _best_ids(z: Tensor, count: int) -> Tensor:
    """The ids of each row's best `count` tokens, in any order and with any of the last's ties."""
    rows, width = z.shape
    if 4 * count * _TILE > width:
        return z.topk(count, sorted=False).indices
    tiles = z.unfold(1, _TILE, _TILE).amax(2, keepdim=True).topk(count, 1, sorted=False).indices
    ids = torch.arange(_TILE, device=z.device).add(tiles, alpha=_TILE).flatten(1)
    if rest := width % _TILE:
        ids = torch.cat(
            (ids, torch.arange(width - rest, width, device=z.device).expand(rows, -1)), 1
        )
    return ids.gather(1, z.gather(1, ids).topk(count, sorted=False).indices)


def ranked(z: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The values and ids of each row's best `count` tokens in rank order, ties to the lower id."""
    spare = 2 * count + 32
    if 4 * spare >= z.shape[1]:
        values, ids = z.sort(descending=True, stable=True)
        return values[:, :count], ids[:, :count]
    ids = _best_ids(z, spare).sort().values
    values, order = z.gather(1, ids).sort(descending=True, stable=True)
    ids, ends = ids.gather(1, order), values[:, count - 1 :: spare - count].tolist()
    # topk picks among ties as it likes, so those at the cut must all have been candidates.
    if tied := [row for row, (cut, last) in enumerate(ends) if cut == last > -math.inf]:
        ids[tied] = z[tied].sort(descending=True, stable=True).indices[:, :spare]
    return values[:, :count], ids[:, :count]


def weights(z: Tensor) -> Tensor:
    """Unnormalised probabilities, the largest of each row being 1."""
    return (z - z.amax(1, keepdim=True)).exp_()


def probabilities(z: Tensor) -> Tensor:
    weight = weights(z)
    return weight.div_(weight.sum(1, keepdim=True, dtype=torch.float64).to(weight.dtype))


def to_logits(given: Tensor, from_probs: bool) -> Tensor:
    """In float32, or in float64 for probabilities, of which several may share a float32 log."""
    return given.double().log_() if from_probs else given.float()


def _tries_rejection(row: _Row) -> bool:
    """Whether a row with a top-p and no k starts with rejection attempts: see draw.cuh."""
    return not row.late and row.p >= REJECT_FROM


def _invert(cdf: Tensor, u: list[float]) -> Tensor:
    """`[n, 1]`: the first column at which each cumulative sum passes the share `u` of its total."""
    return torch.searchsorted(cdf, _column(u, cdf) * cdf[:, -1:], right=True)


def _draw(z: Tensor, rows: list[_Row], filter_late: LateFilters) -> Tensor:
    """Apply the late filters in place, and draw a column."""
    if any(row.late for row in rows):
        filter_late(z, torch.tensor(_numbers(rows), device=z.device))
    cdf = weights(z).double().cumsum_(1)
    return _invert(cdf, [row.random(Purpose.DRAW)[0] for row in rows])


def _attempt_top_p(z: Tensor, rows: list[_Row], tokens: list[int]) -> None:
    """The rejection attempts of top-p. They set the token of each row where one succeeds."""
    weight = weights(z)
    cdf = weight.to(torch.float64, copy=True).cumsum_(1)
    masses, left = cdf[:, -1].tolist(), list(range(len(rows)))
    for attempt in range(ATTEMPTS):
        pairs = [rows[i].random(Purpose.TOP_P_ATTEMPT, attempt) for i in left]
        drawn = _invert(take(cdf, left), [u for u, _ in pairs]).tolist()
        for i, (token,), (_, share) in zip(left, drawn, pairs, strict=True):
            limit = rows[i].p * _SLACK * masses[i]
            if rows[i].clipped:
                limit -= share * float(weight[i, token])
            if _mass_before(z[i], weight[i], token) < limit:
                tokens[rows[i].number] = token
        if not (left := [i for i in left if tokens[rows[i].number] < 0]):
            break


def _mass_before(z: Tensor, weight: Tensor, token: int) -> float:
    """The mass of one row that ranks before `token`: ties count on its left, not on its right."""
    ahead, value = torch.empty_like(z), z[token]
    torch.ge(z[:token], value, out=ahead[:token])
    torch.gt(z[token:], value, out=ahead[token:])
    return float(ahead.mul_(weight).sum())


def _cut_top_p(values: Tensor, rows: list[_Row], mass: Tensor | None = None) -> Tensor:
    """Apply top-p to ranked float64 values whose first is 0. `mass` defaults to their own."""
    if all(row.p >= 1 for row in rows):
        return values
    weight = values.exp()
    through = weight.cumsum(1)
    share = _column([row.p * _SLACK if row.p < 1 else math.inf for row in rows], values)
    rest = share * (through[:, -1:] if mass is None else mass) - (through - weight)
    rest[:, 0] = math.inf
    if any(row.clipped for row in rows):
        clipped = _column([row.clipped for row in rows], values).bool() & (rest < weight * _WHOLE)
        values = torch.where(clipped, rest.log(), values)
    return values.masked_fill_(rest <= 0, -math.inf)


Candidates = tuple[list[_Row], Tensor, Tensor]
"""Rows, and the values and ids of their kept tokens; other values are -inf."""


def _top_k_candidates(z: Tensor, rows: list[_Row]) -> Iterator[Candidates]:
    for few in (True, False):
        if group := [row for row in rows if (row.k <= _FEW) == few]:
            most = max(row.k for row in group)
            values, ids = ranked(take(z, _numbers(group)), most)
            values = values.double() - values[:, :1]
            if any(row.k < most for row in group):
                ranks = torch.arange(values.shape[1], device=z.device)
                values.masked_fill_(ranks >= _column([row.k for row in group], z), -math.inf)
            mass = None
            if joint := [i for i, row in enumerate(group) if row.joint]:
                mass, whole = (
                    values.exp().sum(1, keepdim=True),
                    take(z, [group[i].number for i in joint]),
                )
                mass[joint] = weights(whole).sum(1, keepdim=True, dtype=torch.float64)
            yield group, _cut_top_p(values, group, mass), ids


def _top_p_candidates(z: Tensor, rows: list[_Row]) -> Iterator[Candidates]:
    if not rows:
        return
    mass = weights(take(z, _numbers(rows))).sum(1, keepdim=True, dtype=torch.float64)
    count = 64
    while rows:
        values, ids = ranked(take(z, _numbers(rows)), count)
        values = _cut_top_p(values.double() - values[:, :1], rows, mass)
        ends = [last == -math.inf or count >= z.shape[1] for last in values[:, -1].tolist()]
        if done := [i for i, end in enumerate(ends) if end]:
            yield [rows[i] for i in done], take(values, done), take(ids, done)
        left = [i for i, end in enumerate(ends) if not end]
        rows, mass, count = [rows[i] for i in left], take(mass, left), count * 16


def _draw_candidates(
    z: Tensor, candidates: Candidates, filter_late: LateFilters, tokens: list[int]
) -> None:
    rows, values, ids = candidates
    ids, order = ids.sort()
    values = values.gather(1, order)
    drawn = ids.gather(1, _draw(values, rows, filter_late)).tolist()
    for row, (token,) in zip(rows, drawn, strict=True):
        if tokens[row.number] < 0:
            tokens[row.number] = token
    if final := [i for i, row in enumerate(rows) if row.needs_final]:
        places = [(rows[i].number, tokens[rows[i].number]) for i in final]
        numbers, chosen = torch.tensor(places, device=z.device).unbind(1)
        uncut = z[numbers, chosen] - take(z, numbers).amax(1)
        z[numbers] = -math.inf
        z[numbers[:, None], take(ids, final)] = take(values, final).to(z.dtype)
        # A token accepted by rejection stays in, whatever the rounding at the cut.
        z[numbers, chosen] = torch.where(z[numbers, chosen] > -math.inf, z[numbers, chosen], uncut)


def make_certain(z: Tensor, rows: Tensor | list[int], tokens: Tensor | list[int]) -> None:
    """Put all the mass of these rows on one token each."""
    z[rows] = -math.inf
    z[rows, tokens] = 0


def choose(z: Tensor, plan: Plan, filter_late: LateFilters = lambda z, rows: None) -> Tensor:
    """Each row's token, or -1 if it has a NaN or no token left.

    Rows that need their final distribution are left in `z` as its logits; others may be changed.
    """
    require_float64(z.device)
    columns = plan.top_k, plan.top_p, plan.clipped, plan.joint, plan.late, plan.needs_final
    rows = map(_Row, itertools.count(), plan.seeds, plan.positions, *(c.tolist() for c in columns))
    certain: list[_Row] = []
    with_k: list[_Row] = []
    nucleus: list[_Row] = []
    plain: list[_Row] = []
    for row, top in zip(rows, z.amax(1).tolist(), strict=True):
        if top > -math.inf:
            unsure = with_k if row.k > 0 else nucleus if row.p < 1 else plain
            (certain if row.k == 1 or top == math.inf else unsure).append(row)

    tokens = [-1] * z.shape[0]
    plan.certain = _numbers(certain)
    if numbers := plan.certain:
        for number, token in zip(numbers, take(z, numbers).argmax(1).tolist(), strict=True):
            tokens[number] = token
        if final := [row.number for row in certain if row.needs_final]:
            make_certain(z, final, [tokens[number] for number in final])
    if tried := [row for row in nucleus if _tries_rejection(row)]:
        _attempt_top_p(take(z, _numbers(tried)), tried, tokens)
    nucleus = [row for row in nucleus if tokens[row.number] < 0 or row.needs_final]
    for group in (*_top_p_candidates(z, nucleus), *_top_k_candidates(z, with_k)):
        _draw_candidates(z, group, filter_late, tokens)
    if numbers := _numbers(plain):
        part = take(z, numbers)
        for number, (token,) in zip(numbers, _draw(part, plain, filter_late).tolist(), strict=True):
            tokens[number] = token
        put_(z, numbers, part)
    return torch.tensor(tokens, dtype=torch.int64, device=z.device)


def log_probs_at(z: Tensor, ids: Tensor) -> Tensor:
    """float32 `[n, m]`: each row's log-probs at `ids` `[n, m]`."""
    require_float64(z.device)
    best = z.amax(1, keepdim=True)
    if rows := [row for row, (value,) in enumerate(best.tolist()) if value == math.inf]:
        z, best[rows] = z.clone(), 0
        make_certain(z, rows, z[rows].argmax(1))
    log_mass = (z - best).exp_().sum(1, keepdim=True, dtype=torch.float64).log()
    return (z.gather(1, ids) - best - log_mass).float()


def score(z: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probs of `tokens` `[n]`, and the ids and log-probs of the best `top` tokens."""
    ids = ranked(z, top)[1] if top else tokens[:, None][:, :0]
    log_probs = log_probs_at(z, torch.cat((tokens[:, None], ids), 1))
    return log_probs[:, 0], ids.masked_fill(log_probs[:, 1:] == -math.inf, -1), log_probs[:, 1:]
