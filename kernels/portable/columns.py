"""From an operator's columns to its rows' plan, filters and draw."""

import math

import torch
from torch import Tensor

from decoding.kernels.operators import (
    DEFAULTS,
    Column,
    Columns,
    Options,
    is_single,
)
from decoding.kernels.portable.choose import Logits, choose
from decoding.kernels.portable.draw import Drawn, make_certain_
from decoding.kernels.portable.random import split_seeds
from decoding.kernels.portable.rules import (
    has_top_k,
    is_greedy,
    keep_min_p,
)
from decoding.kernels.protocol import TINY, Plan
from decoding.kernels.rows import Rows, may

Cells = dict[Column, Tensor]
"""int64 or float32 tensors `[B]`. A column that is known to have its default is left out."""

_IN_PLAN = Column.SEED, Column.POSITION, Column.TOP_K, Column.TOP_P


def cell(column: Column, value: Tensor | float, logits: Tensor) -> Tensor:
    dtype, rows = torch.float32 if column >= Column.TEMPERATURE else torch.int64, len(logits)
    if isinstance(value, Tensor):
        return value.to(dtype).expand(rows)
    return torch.full((rows,), value, dtype=dtype, device=logits.device)


def cells_of(columns: Columns, logits: Tensor) -> Cells:
    return {
        column: cell(column, value, logits)
        for column, value in columns.items()
        if isinstance(value, Tensor) or value != DEFAULTS[column]
    }


def within(values: Tensor, most: float = torch.finfo(torch.float32).max) -> Tensor:
    return (values >= 0) & (values <= most)


def is_penalty(values: Tensor) -> Tensor:
    return within(values) & (values > 0)


_CHECKS = {
    Column.POSITION: lambda values: values >= 0,
    Column.TOP_K: lambda values: values >= -1,
    Column.TEMPERATURE: within,
    Column.PENALTY: is_penalty,
    Column.TOP_P: lambda values: within(values, 1),
    Column.MIN_P: lambda values: within(values, 1),
    Column.THRESHOLD: lambda values: ~values.isnan(),
}


def positive_or_one(values: Tensor) -> Tensor:
    return torch.where(values > 0, values.clamp(min=TINY), 1)


def _cuts(columns: Columns, options: Options, logits: Tensor) -> Plan:
    """The part of the plan that the temperature, k and p decide. Numbers tell what to leave out."""
    names, vocab = (Column.TEMPERATURE, Column.TOP_K, Column.TOP_P), logits.shape[1]
    given = ((name, columns.get(name, DEFAULTS[name])) for name in names)
    temperature, k, p = (cell(c, x, logits) if isinstance(x, Tensor) else x for c, x in given)
    seeds, positions = (
        cell(name, columns.get(name, 0), logits) for name in (Column.SEED, Column.POSITION)
    )
    plan = Plan(split_seeds(seeds) if is_single(columns.get(Column.SEED, 0)) else seeds, positions)
    if isinstance(p, Tensor) or 0 < p < 1:
        plan.top_p = positive_or_one(cell(Column.TOP_P, p, logits))
    greedy = is_greedy(temperature, k, p) | ((p == 0) & options.zero_p_is_greedy)
    k = k * has_top_k(k, vocab)
    if not isinstance(greedy, Tensor):
        k = 1 if greedy else k
    plan.most_k = vocab if isinstance(k, Tensor) else int(k)
    plan.all_have_k = not isinstance(k, Tensor) and k > 0
    plan.same_k = not isinstance(greedy, Tensor)
    if isinstance(greedy, Tensor):
        plan.top_k = cell(Column.TOP_K, k, logits).masked_fill(greedy, 1)
    elif plan.most_k:
        plan.top_k = cell(Column.TOP_K, k, logits)
    return plan


def plan_rows(columns: Columns, options: Options, logits: Tensor) -> tuple[Plan, Cells, Tensor]:
    """The plan, the cells that it leaves, and which rows' parameters are valid."""
    cells = cells_of({c: columns[c] for c in columns if c not in _IN_PLAN}, logits)
    valid = torch.ones(len(logits), dtype=torch.bool, device=logits.device)
    for column, check in _CHECKS.items():
        if isinstance(value := columns.get(column), Tensor):  # a bad number has been refused
            valid &= check(cell(column, value, logits))
    return _cuts(columns, options, logits), cells, valid


def _draw_above(drawn: Drawn, given: Tensor, least: Tensor, plan: Plan) -> None:
    """Draw again from the final distributions, without what is `given` as less than `least`."""
    assert drawn.final is not None
    if rows := Rows((least > 0) & (drawn.tokens >= 0)):
        given = rows.take(given)
        z = rows.take(drawn.final).masked_fill(given < rows.take(least)[:, None], -math.inf)
        if may(emptied := z.amax(1, keepdim=True) == -math.inf):
            make_certain_(z, emptied, given.argmax(1, keepdim=True))
        plain = Plan(rows.take(plan.seeds), rows.take(plan.positions))
        every = torch.ones_like(plain.seeds, dtype=torch.bool)
        rows.put_(drawn.tokens, choose(Logits(z, None), plain, every).tokens)
        rows.put_(drawn.final, z)


def filter_and_draw(
    logits: Logits, given: Tensor, cells: Cells, plan: Plan, options: Options, valid: Tensor
) -> Drawn:
    """Filter and draw from logits that have been through the temperature."""
    floors, least = cells.get(Column.MIN_P), cells.get(Column.THRESHOLD)
    if floors is not None:
        floors = torch.where(floors > 0, floors.clamp(min=TINY), 0)[:, None]
        if options.min_p_last:
            plan.late = floors[:, 0] > 0
        elif may(floors):
            keep_min_p(logits.z, floors)
    if least is not None:
        plan.late = least > 0 if plan.late is None else plan.late | (least > 0)
        plan.needs_final = least > 0 if plan.needs_final is None else plan.needs_final
    if plan.top_p is not None:
        plan.clipped = valid if options.clipped else None
        plan.joint = cells[Column.JOINT] != 0 if Column.JOINT in cells else None

    def filter_late(rows: Rows, z: Tensor) -> None:
        if floors is not None and options.min_p_last:
            keep_min_p(z, rows.take(floors))

    drawn = choose(logits, plan, valid, filter_late)
    if least is not None:
        _draw_above(drawn, given, least, plan)
    return drawn
