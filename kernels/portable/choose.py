"""From a plan to each row's token, by the rules of draw.py."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from decoding.kernels.portable import shortcuts
from decoding.kernels.portable.draw import Drawn, draw, make_certain_
from decoding.kernels.portable.masses import masses_of
from decoding.kernels.portable.ranking import keys_of, rank
from decoding.kernels.protocol import Plan
from decoding.kernels.rows import EVERY_ROW, Rows, on_host
from decoding.result import Fault


class Logits(NamedTuple):
    """Rows to draw from."""

    z: Tensor
    probs: Tensor | None  # what `z` is the float32 logarithm of, if anything: see `keys_of`


def to_logits(given: Tensor, from_probs: bool) -> Logits:
    if not from_probs:
        return Logits(given.float(), None)
    if on_host(given):
        return Logits(given.double().log_(), None)
    return Logits((probs := given.float()).log(), probs)


def _no_filters(rows: Rows, z: Tensor) -> None:
    pass


def choose(
    logits: Logits,
    plan: Plan,
    wanted: Tensor,
    filter_late: Callable[[Rows, Tensor], None] = _no_filters,
) -> Drawn:
    """The token of each `wanted` row, or minus its `Fault`. Any other row's is negative too.

    `filter_late` masks some rows of logits in place. Columns may have been left out.
    """
    z, probs = logits
    if on_host(z):
        return shortcuts.choose(z, plan, wanted, filter_late)
    keys, width, ranking, whole = keys_of(z, probs), z.shape[1], None, None
    greedy = plan.all_have_k and plan.most_k == 1
    if not greedy and (plan.top_k is not None or plan.top_p is not None):
        ranking = rank(keys, min(plan.most_k, width) if plan.all_have_k else width)
    top, best = (ranking.narrow(keys) if ranking else keys).max(1, keepdim=True)
    best = ranking.tokens(best) if ranking else best
    if probs is not None:
        top = z.amax(1, keepdim=True)
    if greedy:
        tokens, final = best[:, 0], None if plan.needs_final is None else torch.empty_like(z)
        certain = None if final is None else torch.ones_like(top, dtype=torch.bool)
    else:
        if plan.joint is not None:
            whole = masses_of(z, top).sum(1, keepdim=True)
        late = functools.partial(filter_late, EVERY_ROW)
        attempts = plan.draws and plan.top_p is not None and not plan.all_have_k
        tokens, final = draw(z, top, plan, ranking, late, whole, attempts)
        certain = top == math.inf  # with a k of 1, a draw has had no other token
        if not plan.draws and plan.top_k is not None:
            certain |= plan.top_k[:, None] == 1
        tokens = torch.where(certain[:, 0], best[:, 0], tokens)
    if final is not None and certain is not None:
        make_certain_(final, certain, best)
    tokens = tokens.masked_fill((top == -math.inf)[:, 0], -Fault.NO_TOKEN_LEFT)
    return Drawn(torch.where(wanted > top.isnan()[:, 0], tokens, -Fault.NAN_LOGITS), final)
