"""The stateless operators in torch: this module implements `Operators`."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from decoding.kernels.operators import (
    Column,
    Columns,
    History,
    Options,
    Outputs,
)
from decoding.kernels.portable import ranking
from decoding.kernels.portable.choose import Logits, to_logits
from decoding.kernels.portable.columns import (
    Cells,
    cell,
    cells_of,
    filter_and_draw,
    is_penalty,
    plan_rows,
    positive_or_one,
    within,
)
from decoding.kernels.portable.masses import probabilities
from decoding.kernels.portable.rules import (
    divide_,
    repeat_penalty,
    rows_at_once,
)
from decoding.kernels.portable.training import save_unfiltered
from decoding.kernels.portable.training import score_for_training as score_for_training
from decoding.kernels.portable.training import write_gradient as write_gradient
from decoding.kernels.protocol import LogprobsMode, Plan
from decoding.kernels.rows import Rows, may


def _groups(logits: Tensor) -> Iterator[slice]:
    size = rows_at_once(logits, logits.shape[1])
    return (slice(start, start + size) for start in range(0, len(logits), size))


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
    penalty = cell(Column.PENALTY, penalty, logits)
    penalty = torch.where(is_penalty(penalty), penalty, math.nan)
    _penalize_(out.copy_(logits), ids, (ids < 0).cumsum(1) == 0, penalty)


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
        temperature = positive_or_one(cells[Column.TEMPERATURE])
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
    tokens, final = filter_and_draw(Logits(z, probs), given, cells, plan, options, valid)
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
    plan, cells, valid = plan_rows(columns, options, logits)
    for tensor, blank in zip(out[2:], (0, -1, -math.inf, 0), strict=True):
        if tensor is not None:
            tensor.fill_(blank)
    for rows in _groups(logits):
        seen = None
        if history is not None:
            places = torch.arange(history.ids.shape[1], device=logits.device)
            lengths = cell(Column.POSITION, history.lengths, logits)
            seen = history.ids[rows], places < lengths[rows, None]
        part = {column: values[rows] for column, values in cells.items()}
        own = Outputs._make(None if tensor is None else tensor[rows] for tensor in out)
        _sample_rows(logits[rows], part, plan.of(rows), options, own, valid[rows], seen)


@torch.no_grad()
def score(logits: Tensor, columns: Columns, out: tuple[Tensor, ...], saved: Tensor | None) -> None:
    cells, vocab = cells_of(columns, logits), logits.shape[1]
    out[0].copy_(torch.where(cells[Column.TOKEN] < 0, 0, math.nan))
    for tensor, blank in zip(out[1:], (0, -1, -math.inf), strict=True):
        tensor.fill_(blank)
    for group in _groups(logits):
        log_probs, ranks, *top = (tensor[group] for tensor in out)
        z, tokens = logits[group].to(torch.float32, copy=True), cells[Column.TOKEN][group]
        valid, ids = z.amax(1) > -math.inf, tokens.clamp(0, vocab - 1)
        before = ranking.ranks_before(z, ids[:, None]).count_nonzero(1)
        if Column.TEMPERATURE in cells:
            valid &= within(temperature := cells[Column.TEMPERATURE][group])
            divide_(z, positive_or_one(temperature[:, None]))
        chosen, *best = ranking.score(z, ids, top[0].shape[1])
        rows, known = Rows(valid), Rows(valid & (ids == tokens))
        _put_top(rows, [*map(rows.take, best)], [*top])
        known.put_(log_probs, known.take(chosen))
        known.put_(ranks, known.take(before) + 1)
        if saved is not None:
            divisors = positive_or_one(
                cell(Column.TEMPERATURE, columns[Column.TEMPERATURE], logits)
            )
            save_unfiltered(saved[group], divisors[group, None], z, log_probs, tokens[:, None])
