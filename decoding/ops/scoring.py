"""The custom operators that score given tokens, and their gradient."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from decoding.kernels.backends import operators_for
from decoding.kernels.checks import adjacent
from decoding.kernels.operators import POLICY_WORDS, Column, Options, Policies
from decoding.ops.inputs import Argument
from decoding.ops.registry import columns_of, define, is_plain
from decoding.ops.repeats import Call

_TRAINING_COLUMNS = (
    *(Column.TOKEN, Column.TEMPERATURE, Column.TOP_K),
    *(Column.TOP_P, Column.MIN_P, Column.JOINT),
)


def _groups(logits: Tensor, first: int = 0) -> Iterator[tuple[slice, Tensor]]:
    """Views `[groups, rows, V]` of `[..., V]`, with the numbers of their rows. Most need one."""
    runs: list[tuple[int, int]] = []  # the size and stride of axes that act as one
    for size, stride in zip(logits.shape[:-1], logits.stride(), strict=False):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = runs[-1][0] * size, stride
        elif size != 1:
            runs.append((size, stride))
    count = math.prod(logits.shape[:-1])
    if count and len(runs) > 2:
        for place, part in enumerate(logits):
            yield from _groups(part, first + place * count // len(logits))
    elif count:
        sizes, strides = zip(*[(1, 0), (1, 0), *runs][-2:], (logits.shape[-1], 1), strict=True)
        yield slice(first, first + count), logits.as_strided(sizes, strides)


def _rows(tensor: Tensor | None, rows: slice) -> Tensor | None:
    """Some rows of a tensor, unless one value serves them all."""
    return tensor if tensor is None or len(tensor) == 1 else tensor[rows]


def _refuse_forward_mode(*tensors: Tensor | None) -> None:
    if forward_ad._current_level >= 0 and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    ):
        raise NotImplementedError("scores have no forward-mode derivative; use backward")


# The gradient.


def _write_gradient(
    logits: Tensor, kept_ids: Tensor | None, saved: Tensor, given: Sequence[Any], out: Tensor | None
) -> None:
    kept_ids = None if kept_ids is None else adjacent(kept_ids)
    given = [None if x is None else x.reshape(-1) for x in given]
    for rows, part in _groups(logits):
        target = part if out is None else out.view(len(saved), -1)[rows].view(part.shape)
        policies = Policies(part, _rows(kept_ids, rows), saved[rows])
        operators_for(logits.device).write_gradient(
            policies, _rows(given[0], rows), _rows(given[1], rows), target
        )


def _gradient(logits: Tensor, kept_ids: Tensor | None, saved: Tensor, *given: Any) -> Tensor:
    out = logits.new_empty(logits.shape)
    _write_gradient(adjacent(logits), kept_ids, saved, given, out)
    return out


def _no_second_derivative(ctx: Any, gradient: Tensor) -> None:
    raise NotImplementedError("scores have no second derivative")


_GRADIENT_INPUTS = "Tensor? kept_ids, Tensor saved, Tensor? of_log_probs, Tensor? of_entropy"
define(
    f"score_gradient(Tensor logits, {_GRADIENT_INPUTS}) -> Tensor",
    _gradient,
    lambda logits, *_: logits.new_empty(logits.shape),
    _no_second_derivative,
)
define(
    f"score_gradient_(Tensor(a!) logits, {_GRADIENT_INPUTS}) -> ()",
    lambda logits, kept_ids, saved, *given: _write_gradient(logits, kept_ids, saved, given, None),
    lambda *_: None,
)


# `ops.score`.


def _scores(logits: Tensor, top_n: int) -> tuple[Tensor, ...]:
    rows = logits.shape[0]
    return (
        logits.new_empty(rows, dtype=torch.float32),
        logits.new_empty(rows, dtype=torch.int64),
        logits.new_empty((rows, top_n), dtype=torch.int64),
        logits.new_empty((rows, top_n), dtype=torch.float32),
    )


def _room_to_save(tokens: Tensor) -> Tensor:
    return tokens.new_empty((tokens.shape[0], POLICY_WORDS), dtype=torch.float32)


def _score(
    logits: Tensor,
    tokens: Tensor,
    temperatures: Tensor | None,
    temperature: float,
    top_n: int,
    saved: Tensor | None = None,
    call: Call | None = None,
) -> tuple[Tensor, ...]:
    out = _scores(logits, top_n)
    columns = columns_of(_TRAINING_COLUMNS, (tokens, temperatures), (0, temperature))
    if logits.shape[0]:
        repeat = operators_for(logits.device).score(logits, columns, out, saved)
        if call:
            call.remember(repeat, columns, out)
    return out


def _score_and_save(logits: Tensor, tokens: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    saved = _room_to_save(tokens)
    return *_score(logits, tokens, *rest, saved=saved), saved  # type: ignore[misc]


def _save_score(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], *output[4:])
    ctx.temperature = inputs[3]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _score_backward(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if any(ctx.needs_input_grad[1:]):
        raise NotImplementedError("scores have no gradient for the temperature; detach it")
    logits, tokens, temperatures, *saved = ctx.saved_tensors
    if not saved:
        inputs = logits.detach(), tokens, temperatures, ctx.temperature
        saved = torch.ops.decoding.score_and_save(*inputs, 0)[4:]
    return torch.ops.decoding.score_gradient(logits, None, *saved, gradient, None), *[None] * 4


_SCORE_INPUTS = (
    "Tensor logits, Tensor tokens, Tensor? temperatures, Scalar temperature, SymInt top_n"
)
define(
    f"score({_SCORE_INPUTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _score,
    lambda logits, *rest: _scores(logits, rest[-1]),
    _score_backward,
    _save_score,
)
define(  # spares the backward pass a read
    f"score_and_save({_SCORE_INPUTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _score_and_save,
    lambda logits, tokens, *rest: (*_scores(logits, rest[-1]), _room_to_save(tokens)),
    _score_backward,
    _save_score,
)


def score(
    logits: Tensor, tokens: Tensor, temperature: Argument, top_n: int, call: Call
) -> tuple[Tensor, ...]:
    _refuse_forward_mode(logits, temperature[0])
    if is_plain(logits) and (temperature[0] is None or not temperature[0].requires_grad):
        return _score(logits, tokens, *temperature, top_n, call=call)
    run = torch.ops.decoding.score.default
    if logits.requires_grad and torch.is_grad_enabled():
        run = torch.ops.decoding.score_and_save.default
    out: tuple[Tensor, ...] = run(logits, tokens, *temperature, top_n)
    return out[:4]


# `ops.score_for_training`.


def _training_outputs(logits: Tensor, kept_ids: Any, tokens: Tensor, *_: Any) -> tuple[Tensor, ...]:
    log_probs, entropy = (logits.new_empty(logits.shape[:-1], dtype=torch.float32) for _ in "ab")
    return log_probs, entropy, _room_to_save(tokens)


def _score_for_training(logits: Tensor, kept_ids: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    *tensors, numbers, clipped, min_p_last, _ = rest
    log_probs, entropy, saved = out = _training_outputs(logits, kept_ids, *tensors)
    kept_ids = None if kept_ids is None else adjacent(kept_ids)
    for rows, part in _groups(adjacent(logits)):
        operators_for(logits.device).score_for_training(
            Policies(part, _rows(kept_ids, rows), saved[rows]),
            columns_of(_TRAINING_COLUMNS, [*(_rows(x, rows) for x in tensors), None], numbers),
            Options(clipped=clipped, min_p_last=min_p_last),
            log_probs.view(-1)[rows],
            entropy.view(-1)[rows],
        )
    return out


def _save_training(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:2], output[2])
    # Under hooks, as in checkpointing, torch would not notice that others need these logits too.
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    ctx.in_place = inputs[-1] and hooks is None
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _training_backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    logits, *saved = ctx.saved_tensors
    rest = *saved, *gradients[:2]
    if not ctx.in_place or torch.is_grad_enabled():
        return torch.ops.decoding.score_gradient(logits, *rest), *[None] * 10
    torch.ops.decoding.score_gradient_(logits, *rest)
    torch.autograd.graph.increment_version(logits)  # whatever else has saved them will raise
    return logits.detach(), *[None] * 10


define(
    "score_for_training(Tensor logits, Tensor? kept_ids, Tensor tokens, Tensor? temperatures, "
    "Tensor? top_ks, Tensor? top_ps, Tensor? min_ps, Scalar[] numbers, bool clipped, "
    "bool min_p_last, bool in_place) -> (Tensor, Tensor, Tensor)",
    _score_for_training,
    _training_outputs,
    _training_backward,
    _save_training,
)


def score_for_training(
    logits: Tensor,
    kept_ids: Tensor | None,
    arguments: Sequence[Argument],
    joint: bool,
    *flags: bool,
) -> tuple[Tensor, Tensor]:
    """`arguments` are the flat tokens and the four filters, and `flags` end the schema."""
    tensors, numbers = [a[0] for a in arguments], [*(a[1] for a in arguments), int(joint)]
    _refuse_forward_mode(logits, *tensors)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        raise NotImplementedError(
            "scores have no gradient for the temperature or a filter's parameter; detach it"
        )
    out = torch.ops.decoding.score_for_training.default(logits, kept_ids, *tensors, numbers, *flags)
    return out[0], out[1]
