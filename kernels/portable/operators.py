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
from decoding.kernels.portable import draw
from decoding.kernels.portable.draw import (
    choose,
    make_certain,
    probabilities,
    row_numbers,
    take,
    to_logits,
)
from decoding.kernels.portable.rules import (
    ban_,
    divide_,
    has_top_k,
    is_greedy,
    keep_min_p,
    repeat_penalty,
)
from decoding.kernels.protocol import TINY, LogprobsMode, Plan
from decoding.philox import signed, split_seed

_LOGITS_AT_ONCE = 1 << 21  # bounds the temporaries

Cells = dict[Column, Tensor]


def _cells(columns: Columns, logits: Tensor) -> Cells:
    """Every column as an int64 or float32 tensor `[B]`."""
    cells = {}
    for column, value in {**DEFAULTS, **columns}.items():
        dtype = torch.float32 if column >= Column.TEMPERATURE else torch.int64
        cells[column] = torch.as_tensor(value, dtype=dtype, device=logits.device).expand(
            len(logits)
        )
    return cells


def _groups(wanted: Tensor, vocab: int) -> Iterator[Tensor]:
    """The numbers of the wanted rows, a few at a time."""
    if len(rows := row_numbers(wanted)):
        yield from rows.split(max(1, _LOGITS_AT_ONCE // vocab))


def _within(values: Tensor, most: float = torch.finfo(torch.float32).max) -> Tensor:
    return (values >= 0) & (values <= most)


def _is_penalty(values: Tensor) -> Tensor:
    return _within(values) & (values > 0)


def _positive_or_one(values: Tensor) -> Tensor:
    return torch.where(values > 0, values.clamp(min=TINY), 1)


def _penalize_(z: Tensor, source: Tensor, ids: Tensor, counted: Tensor, penalty: Tensor) -> None:
    """Give the counted ids in `z` the penalised values of `source`, so each counts once."""
    rows, places = (counted & (ids >= 0) & (ids < z.shape[1])).nonzero(as_tuple=True)
    ids = ids[rows, places].long()
    z[rows, ids] = repeat_penalty(source[rows, ids].float(), penalty[rows]).to(z.dtype)


@torch.no_grad()
def penalize_once(ids: Tensor, logits: Tensor, penalty: Tensor | float, out: Tensor) -> None:
    penalty = _cells({Column.PENALTY: penalty}, logits)[Column.PENALTY]
    penalty = torch.where(_is_penalty(penalty), penalty, math.nan)
    _penalize_(out.copy_(logits), logits, ids, (ids < 0).cumsum(1) == 0, penalty)


def _plan(cells: Cells, vocab: int, options: Options) -> Plan:
    k, p = cells[Column.TOP_K], cells[Column.TOP_P]
    plan = Plan(cells[Column.SEED].tolist(), cells[Column.POSITION].tolist()).turn_off(k.device)
    greedy = is_greedy(cells[Column.TEMPERATURE], k, p) | ((p == 0) & options.zero_p_is_greedy)
    plan.top_k = torch.where(greedy, 1, k * has_top_k(k, vocab)).int()
    plan.top_p = _positive_or_one(p)
    plan.clipped = plan.clipped | options.clipped
    plan.joint = cells[Column.JOINT] != 0
    plan.late = (cells[Column.THRESHOLD] > 0) | ((cells[Column.MIN_P] > 0) & options.min_p_last)
    return plan


def _draw_above(z: Tensor, given: Tensor, least: Tensor, plan: Plan, tokens: Tensor) -> None:
    """Draw again from the final distributions `z`, without what is `given` as less than `least`."""
    if len(rows := row_numbers((least > 0) & (tokens >= 0))):
        given, picks = given[rows], rows.tolist()
        part = z[rows].masked_fill_(given < least[rows, None], -math.inf)
        emptied = row_numbers(part.amax(1) == -math.inf)
        make_certain(part, emptied, given[emptied].argmax(1))
        plain = Plan([plan.seeds[r] for r in picks], [plan.positions[r] for r in picks])
        tokens[rows] = choose(part, plain.turn_off(z.device))
        z[rows] = part


def _choose(z: Tensor, given: Tensor, cells: Cells, options: Options, needs_final: bool) -> Tensor:
    """Filter and draw from logits that have been through the temperature."""
    plan = _plan(cells, z.shape[1], options)
    plan.needs_final = (cells[Column.THRESHOLD] > 0) | needs_final
    min_p = cells[Column.MIN_P]
    floors = torch.where(min_p > 0, min_p.clamp(min=TINY), 0)[:, None]
    if min_p.any() and options.min_p_last:
        tokens = choose(z, plan, lambda values, rows: keep_min_p(values, floors[rows]))
    else:
        if min_p.any():
            keep_min_p(z, floors)
        tokens = choose(z, plan)
    _draw_above(z, given, cells[Column.THRESHOLD], plan, tokens)
    return tokens


def _put_top(ids: Tensor, best: Tensor, rows: Tensor, out_ids: Tensor, out_best: Tensor) -> None:
    out_ids[rows, : ids.shape[1]] = ids
    out_best[rows, : ids.shape[1]] = best


def _sample_rows(
    given: Tensor,
    cells: Cells,
    options: Options,
    out: Outputs,
    rows: Tensor,
    history: tuple[Tensor, Tensor] | None,
) -> None:
    raw = to_logits(given, options.from_probs)
    z, mode = raw.clone(), options.logprobs_mode if options.logprobs >= 0 else None
    if history is not None:
        _penalize_(z, raw, *history, cells[Column.PENALTY])
    banned = cells[Column.BANNED_ID]
    banning = row_numbers((banned >= 0) & (banned < z.shape[1]))
    ban_(z, banning, banned[banning])
    if ((temperature := _positive_or_one(cells[Column.TEMPERATURE])) != 1).any():
        divide_(z, temperature[:, None])
    scored = z.clone() if mode == LogprobsMode.PROCESSED else raw if mode == LogprobsMode.RAW else z
    needs_final = out.probs is not None or mode == LogprobsMode.SAMPLED
    tokens = _choose(z, given, cells, options, needs_final)
    if not len(drew := row_numbers(tokens >= 0)):
        return
    rows, tokens = rows[drew], tokens[drew]
    out.token_ids[rows], out.valid[rows] = tokens, True
    if out.probs is not None:
        out.probs[rows] = probabilities(take(z, drew)).float()
    if out.log_probs is not None:
        out.log_probs[rows], *top = draw.score(take(scored, drew), tokens, options.logprobs)
        if out.top_ids is not None and out.top_log_probs is not None:
            _put_top(top[0], top[1], rows, out.top_ids, out.top_log_probs)


@torch.no_grad()
def sample(
    logits: Tensor, columns: Columns, options: Options, out: Outputs, history: History | None
) -> None:
    cells = _cells(columns, logits)
    if is_single(columns.get(Column.SEED, 0)):
        seed = int(cells[Column.SEED][0])
        streams = [signed(split_seed(seed, row)) for row in range(len(logits))]
        cells[Column.SEED] = torch.tensor(streams, device=logits.device)
    for tensor, blank in zip(out, (0, False, 0, -1, -math.inf, 0), strict=True):
        if tensor is not None:
            tensor.fill_(blank)
    valid = (cells[Column.POSITION] >= 0) & (cells[Column.TOP_K] >= -1)
    valid &= _within(cells[Column.TEMPERATURE]) & _is_penalty(cells[Column.PENALTY])
    valid &= _within(cells[Column.TOP_P], 1) & _within(cells[Column.MIN_P], 1)
    valid &= ~cells[Column.THRESHOLD].isnan()
    for rows in _groups(valid, logits.shape[1]):
        seen = None
        if history is not None:
            lengths = torch.as_tensor(history.lengths, device=rows.device).expand(len(logits))
            places = torch.arange(history.ids.shape[1], device=rows.device)
            seen = history.ids[rows], places < lengths[rows, None]
        part = {column: values[rows] for column, values in cells.items()}
        _sample_rows(take(logits, rows), part, options, out, rows, seen)


@torch.no_grad()
def score(logits: Tensor, columns: Columns, out: tuple[Tensor, ...]) -> None:
    log_probs, ranks, top_ids, top_log_probs = out
    cells, vocab = _cells(columns, logits), logits.shape[1]
    tokens, temperature = cells[Column.TOKEN], cells[Column.TEMPERATURE]
    log_probs.copy_(torch.where(tokens < 0, 0, math.nan))
    for tensor, blank in ((ranks, 0), (top_ids, -1), (top_log_probs, -math.inf)):
        tensor.fill_(blank)
    for rows in _groups(_within(temperature) & (logits.amax(1) > -math.inf), vocab):
        z, ids = logits[rows].float(), tokens[rows].clamp(0, vocab - 1)
        value, ahead = (
            z.gather(1, ids[:, None]),
            torch.arange(vocab, device=z.device) < ids[:, None],
        )
        before = torch.where(ahead, z >= value, z > value).count_nonzero(1)
        divide_(z, _positive_or_one(temperature[rows, None]))
        chosen, *top = draw.score(z, ids, top_ids.shape[1])
        _put_top(top[0], top[1], rows, top_ids, top_log_probs)
        known = ids == tokens[rows]
        log_probs[rows[known]], ranks[rows[known]] = chosen[known], before[known] + 1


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
    size = max(1, (_LOGITS_AT_ONCE if logits.is_cpu else 16 * _LOGITS_AT_ONCE) // vocab)
    for start in range(0, len(logits), size):
        rows = slice(start, start + size)
        z, ids, divisor = logits[rows].float(), tokens[rows], temperature[rows, None]
        z = (z - z.amax(1, keepdim=True)).div_(divisor).softmax(1)
        z.scatter_add_(1, ids.clamp(0, vocab - 1), -torch.ones_like(divisor))
        result[rows] = z.mul_(-gradient[rows, None] / divisor).masked_fill_(ids < 0, 0)
    return result
