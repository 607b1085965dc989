"""The stateless operators in torch: this module implements `Operators`."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from decoding.kernels.operators import (
    DEFAULTS,
    Column,
    Columns,
    History,
    Options,
    Outputs,
    is_single,
)
from decoding.kernels.portable import ranking
from decoding.kernels.portable.choose import Logits, choose, to_logits
from decoding.kernels.portable.draw import Drawn, make_certain_
from decoding.kernels.portable.masses import probabilities
from decoding.kernels.portable.random import split_seeds
from decoding.kernels.portable.rules import (
    divide_,
    has_top_k,
    is_greedy,
    keep_min_p,
    repeat_penalty,
    rows_at_once,
)
from decoding.kernels.protocol import TINY, LogprobsMode, Plan
from decoding.kernels.rows import Rows, may

Cells = dict[Column, Tensor]
"""int64 or float32 tensors `[B]`. A column that is known to have its default is left out."""

_IN_PLAN = Column.SEED, Column.POSITION, Column.TOP_K, Column.TOP_P


def _cell(column: Column, value: Tensor | float, logits: Tensor) -> Tensor:
    dtype, rows = torch.float32 if column >= Column.TEMPERATURE else torch.int64, len(logits)
    if isinstance(value, Tensor):
        return value.to(dtype).expand(rows)
    return torch.full((rows,), value, dtype=dtype, device=logits.device)


def _cells(columns: Columns, logits: Tensor) -> Cells:
    return {
        column: _cell(column, value, logits)
        for column, value in columns.items()
        if isinstance(value, Tensor) or value != DEFAULTS[column]
    }


def _groups(logits: Tensor) -> Iterator[slice]:
    size = rows_at_once(logits, logits.shape[1])
    return (slice(start, start + size) for start in range(0, len(logits), size))


def _within(values: Tensor, most: float = torch.finfo(torch.float32).max) -> Tensor:
    return (values >= 0) & (values <= most)


def _is_penalty(values: Tensor) -> Tensor:
    return _within(values) & (values > 0)


_CHECKS = {
    Column.POSITION: lambda values: values >= 0,
    Column.TOP_K: lambda values: values >= -1,
    Column.TEMPERATURE: _within,
    Column.PENALTY: _is_penalty,
    Column.TOP_P: lambda values: _within(values, 1),
    Column.MIN_P: lambda values: _within(values, 1),
    Column.THRESHOLD: lambda values: ~values.isnan(),
}


def _positive_or_one(values: Tensor) -> Tensor:
    return torch.where(values > 0, values.clamp(min=TINY), 1)


def _penalize_(z: Tensor, ids: Tensor, counted: Tensor, penalty: Tensor) -> None:
    """Penalise the counted ids, each once."""
    if ids.shape[1]:
        counted = counted & (ids >= 0) & (ids < z.shape[1])
        # The other places repeat one that is counted, so that all write the same.
        ids = torch.where(counted, ids, (ids * counted).amax(1, keepdim=True)).long()
        given = z.gather(1, ids)
        values = repeat_penalty(given.float(), penalty[:, None]).to(z.dtype)
        z.scatter_(1, ids, torch.where(counted.any(1, keepdim=True), values, given))


@torch.no_grad()
def penalize_once(ids: Tensor, logits: Tensor, penalty: Tensor | float, out: Tensor) -> None:
    penalty = _cell(Column.PENALTY, penalty, logits)
    penalty = torch.where(_is_penalty(penalty), penalty, math.nan)
    _penalize_(out.copy_(logits), ids, (ids < 0).cumsum(1) == 0, penalty)


def _cuts(columns: Columns, options: Options, logits: Tensor) -> Plan:
    """The part of the plan that the temperature, k and p decide. Numbers tell what to leave out."""
    names, vocab = (Column.TEMPERATURE, Column.TOP_K, Column.TOP_P), logits.shape[1]
    given = ((name, columns.get(name, DEFAULTS[name])) for name in names)
    temperature, k, p = (_cell(c, x, logits) if isinstance(x, Tensor) else x for c, x in given)
    seeds, positions = (
        _cell(name, columns.get(name, 0), logits) for name in (Column.SEED, Column.POSITION)
    )
    plan = Plan(split_seeds(seeds) if is_single(columns.get(Column.SEED, 0)) else seeds, positions)
    if isinstance(p, Tensor) or 0 < p < 1:
        plan.top_p = _positive_or_one(_cell(Column.TOP_P, p, logits))
    greedy = is_greedy(temperature, k, p) | ((p == 0) & options.zero_p_is_greedy)
    k = k * has_top_k(k, vocab)
    if not isinstance(greedy, Tensor):
        k = 1 if greedy else k
    plan.most_k = vocab if isinstance(k, Tensor) else int(k)
    plan.all_have_k = not isinstance(k, Tensor) and k > 0
    plan.same_k = not isinstance(greedy, Tensor)
    if isinstance(greedy, Tensor):
        plan.top_k = _cell(Column.TOP_K, k, logits).masked_fill(greedy, 1)
    elif plan.most_k:
        plan.top_k = _cell(Column.TOP_K, k, logits)
    return plan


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


def _choose(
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


def _edit_(z: Tensor, cells: Cells, history: tuple[Tensor, Tensor] | None) -> None:
    """Apply the penalty, the ban and the temperature."""
    if history is not None and Column.PENALTY in cells:
        _penalize_(z, *history, cells[Column.PENALTY])
    if Column.BANNED_ID in cells:
        banned = cells[Column.BANNED_ID][:, None]
        ids = banned.clamp(0, z.shape[1] - 1)
        values = z.gather(1, ids)
        z.scatter_(1, ids, torch.where(ids == banned, values.clamp(max=-math.inf), values))
    if Column.TEMPERATURE in cells:
        temperature = _positive_or_one(cells[Column.TEMPERATURE])
        if may(temperature != 1):
            divide_(z, temperature[:, None])


def _sample_rows(
    given: Tensor,
    cells: Cells,
    plan: Plan,
    options: Options,
    out: Outputs,
    valid: Tensor,
    history: tuple[Tensor, Tensor] | None,
) -> None:
    raw, probs = to_logits(given, options.from_probs)
    mode = options.logprobs_mode if options.logprobs >= 0 else None
    z = raw.clone() if raw is given or mode == LogprobsMode.RAW else raw
    _edit_(z, cells, history)
    scored = z.clone() if mode == LogprobsMode.PROCESSED else raw
    if out.probs is not None or mode == LogprobsMode.SAMPLED:
        plan.needs_final = valid
    tokens, final = _choose(Logits(z, probs), given, cells, plan, options, valid)
    torch.clamp(tokens, min=0, out=out.token_ids)
    rows = Rows(torch.ge(tokens, 0, out=out.valid))
    if rows and out.probs is not None and final is not None:
        rows.put_(out.probs, probabilities(rows.take(final)))
    if rows and out.log_probs is not None:
        scored = final if mode == LogprobsMode.SAMPLED and final is not None else scored
        log_probs, *top = ranking.score(
            rows.take(scored),
            rows.take(out.token_ids),
            options.logprobs,
            None if probs is None else rows.take(probs),
        )
        rows.put_(out.log_probs, log_probs)
        _put_top(rows, top, [out.top_ids, out.top_log_probs])


def _put_top(rows: Rows, top: list[Tensor], out: list[Tensor | None]) -> None:
    for values, target in zip(top, out, strict=True):
        if target is not None:
            rows.put_(target[:, : values.shape[1]], values)


@torch.no_grad()
def sample(
    logits: Tensor, columns: Columns, options: Options, out: Outputs, history: History | None
) -> None:
    plan = _cuts(columns, options, logits)
    cells = _cells({c: columns[c] for c in columns if c not in _IN_PLAN}, logits)
    for tensor, blank in zip(out[2:], (0, -1, -math.inf, 0), strict=True):
        if tensor is not None:
            tensor.fill_(blank)
    valid = torch.ones_like(out.valid)
    for column, check in _CHECKS.items():
        if isinstance(value := columns.get(column), Tensor):  # a bad number has been refused
            valid &= check(_cell(column, value, logits))
    for rows in _groups(logits):
        seen = None
        if history is not None:
            places = torch.arange(history.ids.shape[1], device=logits.device)
            lengths = _cell(Column.POSITION, history.lengths, logits)
            seen = history.ids[rows], places < lengths[rows, None]
        part = {column: values[rows] for column, values in cells.items()}
        own = Outputs._make(None if tensor is None else tensor[rows] for tensor in out)
        _sample_rows(logits[rows], part, plan.of(rows), options, own, valid[rows], seen)


@torch.no_grad()
def score(logits: Tensor, columns: Columns, out: tuple[Tensor, ...]) -> None:
    cells, vocab = _cells(columns, logits), logits.shape[1]
    out[0].copy_(torch.where(cells[Column.TOKEN] < 0, 0, math.nan))
    for tensor, blank in zip(out[1:], (0, -1, -math.inf), strict=True):
        tensor.fill_(blank)
    for group in _groups(logits):
        log_probs, ranks, *top = (tensor[group] for tensor in out)
        z, tokens = logits[group].to(torch.float32, copy=True), cells[Column.TOKEN][group]
        valid, ids = z.amax(1) > -math.inf, tokens.clamp(0, vocab - 1)
        before = ranking.ranks_before(z, ids[:, None]).count_nonzero(1)
        if Column.TEMPERATURE in cells:
            valid &= _within(temperature := cells[Column.TEMPERATURE][group])
            divide_(z, _positive_or_one(temperature[:, None]))
        chosen, *best = ranking.score(z, ids, top[0].shape[1])
        rows, known = Rows(valid), Rows(valid & (ids == tokens))
        _put_top(rows, [*map(rows.take, best)], [*top])
        known.put_(log_probs, known.take(chosen))
        known.put_(ranks, known.take(before) + 1)


@torch.no_grad()
def score_gradient(
    logits: Tensor, tokens: Tensor, temperature: Tensor | float, gradient: Tensor
) -> Tensor:
    """The gradient for `logits`, given that of the tokens' log-probs. It never synchronises."""
    if isinstance(temperature, Tensor):
        temperature = _positive_or_one(temperature.float()).expand(len(logits))
    else:
        temperature = gradient.new_full(gradient.shape, temperature or 1.0)
    tokens, vocab = tokens.long()[:, None], logits.shape[1]
    result = torch.empty_like(logits, memory_format=torch.contiguous_format)
    for rows in _groups(logits):
        z, ids, divisor = logits[rows].float(), tokens[rows], temperature[rows, None]
        z = (z - z.amax(1, keepdim=True)).div_(divisor).softmax(1)
        z.scatter_add_(1, ids.clamp(0, vocab - 1), -torch.ones_like(divisor))
        result[rows] = z.mul_(-gradient[rows, None] / divisor).masked_fill_(ids < 0, 0)
    return result
