"""`choose` on the CPU, which can look at each row and give it only the work that it needs.

At small batches the number of tensor operations sets the time, so scalars are handled in Python.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.portable.draw import Drawn, draw, nucleus_mass, tries_rejection
from decoding.kernels.portable.masses import Cdf, masses_of, part, scaled_weights
from decoding.kernels.portable.random import host_shares
from decoding.kernels.portable.ranking import Ranking, rank, ranks_before
from decoding.kernels.protocol import ATTEMPTS, Plan
from decoding.kernels.rows import Rows
from decoding.philox import Purpose
from decoding.result import Fault

_FEW = 1024  # rows with a k up to this are ranked apart from the others
_ROUGH = 1e-5  # more than the error of a float32 sum, as a share of it


def _weighs_less_before(z: Tensor, weights: Tensor, token: int, limit: int) -> bool:
    """Whether the mass of one row that ranks before `token` is below `limit`."""
    ahead, value = torch.empty_like(z), z[token]
    torch.ge(z[:token], value, out=ahead[:token])
    torch.gt(z[token:], value, out=ahead[token:])
    mass = float(ahead.mul_(weights).sum())
    if abs(mass - limit) <= _ROUGH * mass + len(z):
        before = ranks_before(z[None], torch.tensor([[token]], device="cpu"))[0]
        return int(weights[before].long().sum()) < limit
    return mass < limit


class _Batch:
    """The rows of one call. Methods take some of them, by their ascending numbers."""

    def __init__(self, z: Tensor, plan: Plan, filter_late: Callable[[Rows, Tensor], None]) -> None:
        self.z, self.plan, self.filter_late, self.size = z, plan, filter_late, z.shape[0]
        self.top = z.amax(1, keepdim=True)
        self.k, self.p = self._listed(plan.top_k, 0), self._listed(plan.top_p, 1)
        self.clipped, self.joint, self.late, self.needs_final = (
            self._listed(flags, False)
            for flags in (plan.clipped, plan.joint, plan.late, plan.needs_final)
        )
        self.tokens = [-1] * self.size
        self.final = None if plan.needs_final is None else torch.empty_like(z)

    def _listed(self, column: Tensor | None, off: float) -> list[Any]:
        return [off] * self.size if column is None else column.tolist()

    def take_best(self, numbers: list[int]) -> None:
        best = Rows.listed(numbers, self.size).take(self.z).argmax(1).tolist()
        for i, token in zip(numbers, best, strict=True):
            self.tokens[i] = token
            if self.final is not None and self.needs_final[i]:
                self.final[i].fill_(-math.inf)[token] = 0

    def attempt_top_p(self, numbers: list[int]) -> None:
        """The rejection attempts, with no cut. Sets the token of each row where one succeeds."""
        rows, plan = Rows.listed(numbers, self.size), self.plan
        z = rows.take(self.z)
        weights = scaled_weights(z, rows.take(self.top))
        cdf, seeds, positions = Cdf(weights.long()), plan.seeds.tolist(), plan.positions.tolist()
        left = dict(enumerate(cdf.total[:, 0].tolist()))
        for attempt in range(ATTEMPTS):
            points, chances = [[0]] * len(numbers), {}
            for place, mass in left.items():
                i = numbers[place]
                u, chances[place] = host_shares(
                    seeds[i], positions[i], Purpose.TOP_P_ATTEMPT, attempt
                )
                points[place] = [part(mass, u)]
            drawn = cdf.find(torch.tensor(points, device="cpu")).tolist()
            for place, chance in chances.items():
                i, (token,) = numbers[place], drawn[place]
                limit = nucleus_mass(left[place], self.p[i])
                if self.clipped[i]:
                    limit -= part(int(weights[place, token]), chance)
                if _weighs_less_before(z[place], weights[place], token, limit):
                    self.tokens[i] = token
                    del left[place]
            if not left:
                break

    def draw_nucleus(self, numbers: list[int]) -> None:
        """Rank more and more tokens, until they hold the nucleus."""
        rows, count = Rows.listed(numbers, self.size), 64
        whole = masses_of(rows.take(self.z), rows.take(self.top)).sum(1, keepdim=True)
        while numbers:
            rows = Rows.listed(numbers, self.size)
            z = rows.take(self.z)
            ids, order = ranking = rank(z, count)
            held = masses_of(z.gather(1, ranking.tokens(order)), rows.take(self.top)).sum(1)
            ends = [
                mass >= nucleus_mass(total, self.p[i])
                for i, mass, (total,) in zip(numbers, held.tolist(), whole.tolist(), strict=True)
            ]
            if done := [place for place, end in enumerate(ends) if end]:
                some = Rows.listed(done, len(numbers))
                ranking = Ranking(None if ids is None else some.take(ids), some.take(order))
                self.draw([numbers[place] for place in done], ranking, some.take(whole))
            left = [place for place, end in enumerate(ends) if not end]
            whole, count = Rows.listed(left, len(numbers)).take(whole), count * 16
            numbers = [numbers[place] for place in left]

    def draw(
        self, numbers: list[int], ranking: Ranking | None = None, whole: Tensor | None = None
    ) -> None:
        """For rows that all have a k, or all a ranking and a `whole` mass, or no cut at all."""
        rows, given = Rows.listed(numbers, self.size), self.plan
        z, top = rows.take(self.z), rows.take(self.top)

        def column(values: Tensor | None, used: list[Any]) -> Tensor | None:
            return (
                None if values is None or not any(used[i] for i in numbers) else rows.take(values)
            )

        plan = Plan(
            rows.take(given.seeds),
            rows.take(given.positions),
            top_k=column(given.top_k, self.k),
            top_p=column(given.top_p, [p < 1 for p in self.p]),
            clipped=column(given.clipped, self.clipped),
            late=column(given.late, self.late),
            needs_final=column(given.needs_final, self.needs_final),
            draws=given.draws,
            all_have_k=True,
        )
        if plan.top_k is not None:
            ks = {self.k[i] for i in numbers}
            ranking, plan.same_k = rank(z, max(ks)), len(ks) == 1
            if (joint := column(given.joint, self.joint)) is not None:
                plan.joint, whole = joint, masses_of(z, top).sum(1, keepdim=True)
        drawn = draw(z, top, plan, ranking, functools.partial(self.filter_late, rows), whole)
        for i, token in zip(numbers, drawn.tokens.tolist(), strict=True):
            if self.tokens[i] < 0:
                self.tokens[i] = token
        if drawn.final is not None and self.final is not None:
            if len(numbers) == self.size:
                self.final = drawn.final
            rows.put_(self.final, drawn.final)


def choose(
    z: Tensor, plan: Plan, wanted: Tensor, filter_late: Callable[[Rows, Tensor], None]
) -> Drawn:
    """Only the rows that need their final distribution have it."""
    batch = _Batch(z, plan, filter_late)
    certain, few, many, nucleus, plain = groups = [list[int]() for _ in range(5)]
    for i, ((top,), counts) in enumerate(zip(batch.top.tolist(), wanted.tolist(), strict=True)):
        k = batch.k[i]
        if not (counts and top > -math.inf):
            batch.tokens[i] = -(Fault.NO_TOKEN_LEFT if top == -math.inf else Fault.NAN_LOGITS)
        elif k == 1 or top == math.inf:
            certain.append(i)
        elif k:
            (few if k <= _FEW else many).append(i)
        else:
            (nucleus if batch.p[i] < 1 else plain).append(i)
    if tried := [
        i for i in nucleus if plan.draws and tries_rejection(0, batch.p[i], batch.late[i])
    ]:
        batch.attempt_top_p(tried)
        nucleus[:] = [i for i in nucleus if batch.tokens[i] < 0 or batch.needs_final[i]]
    ways = batch.take_best, batch.draw, batch.draw, batch.draw_nucleus, batch.draw
    for way, numbers in zip(ways, groups, strict=True):
        if numbers:
            way(numbers)
    return Drawn(torch.tensor(batch.tokens, dtype=torch.int64, device="cpu"), batch.final)
