"""The custom operators that draw or edit.

They are pure functions of their arguments: an unseeded call gets its seed from torch beforehand.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.backends import operators_for
from decoding.kernels.operators import Column, Columns, History, Options, Outputs, Repeat
from decoding.kernels.protocol import LogprobsMode
from decoding.ops.inputs import Argument
from decoding.ops.registry import Tensors, columns_of, define, is_plain
from decoding.ops.repeats import Call

SAMPLE_COLUMNS = (
    *(Column.SEED, Column.POSITION, Column.TEMPERATURE, Column.TOP_K),
    *(Column.TOP_P, Column.MIN_P, Column.THRESHOLD, Column.JOINT),
)
_STEP_COLUMNS = (*SAMPLE_COLUMNS[:5], Column.PENALTY, Column.BANNED_ID, Column.JOINT)


def _fill(
    x: Tensor, columns: Columns, options: Options, out: Outputs, history: History | None = None
) -> Repeat | None:
    if not x.shape[0]:
        return None
    return operators_for(x.device).sample(x, columns, options, out, history)


def _outputs(x: Tensor, logprobs: int, return_probs: bool) -> Outputs:
    rows, scored = x.shape[0], logprobs >= 0
    return Outputs(
        x.new_empty(rows, dtype=torch.int64),
        x.new_empty(rows, dtype=torch.bool),
        x.new_empty(rows, dtype=torch.float32) if scored else None,
        x.new_empty((rows, logprobs), dtype=torch.int64) if scored else None,
        x.new_empty((rows, logprobs), dtype=torch.float32) if scored else None,
        x.new_empty(x.shape, dtype=torch.float32) if return_probs else None,
    )


def _sample(
    x: Tensor,
    tensors: Tensors,
    numbers: Sequence[float],
    return_probs: bool,
    *options: Any,
    call: Call | None = None,
) -> list[Tensor]:
    chosen, columns = Options(*options), columns_of(SAMPLE_COLUMNS, tensors, numbers)
    out = _outputs(x, chosen.logprobs, return_probs)
    repeat = _fill(x, columns, chosen, out)
    wanted = [tensor for tensor in out if tensor is not None]
    if call:
        call.remember(repeat, columns, wanted)
    return wanted


def _fake_sample(
    x: Tensor, tensors: Tensors, numbers: Sequence[float], return_probs: bool, *options: Any
) -> list[Tensor]:
    out = _outputs(x, Options(*options).logprobs, return_probs)
    return [tensor for tensor in out if tensor is not None]


define(
    "sample(Tensor x, Tensor?[] tensors, Scalar[] numbers, bool return_probs, bool from_probs, "
    "bool clipped, bool min_p_last, bool zero_p_is_greedy, SymInt logprobs, int logprobs_mode) "
    "-> Tensor[]",
    _sample,
    _fake_sample,
)


def draw(
    x: Tensor,
    arguments: tuple[Argument, ...],
    *,
    from_probs: bool,
    return_probs: bool = False,
    clipped: bool = False,
    min_p_last: bool = False,
    joint: bool = False,
    zero_p_is_greedy: bool = False,
    logprobs: int = -1,
    mode: int = 0,
    call: Call | None = None,
) -> list[Tensor]:
    """`arguments` are the seed, position, temperature, top-k, top-p, min-p and threshold."""
    if joint:
        arguments = *arguments, (None, 1)
    tensors, numbers = [a[0] for a in arguments], [a[1] for a in arguments]
    flags = return_probs, from_probs, clipped, min_p_last, zero_p_is_greedy
    if is_plain(x):
        return _sample(x, tensors, numbers, *flags, logprobs, mode, call=call)
    out: list[Tensor] = torch.ops.decoding.sample.default(
        x, tensors, numbers, *flags, logprobs, mode
    )
    return out


def _can_fill(probs: Tensor, logits: Tensor) -> bool:
    """Whether a draw can write straight to `probs`. It cannot to the logits that it is reading."""
    apart = probs.untyped_storage().data_ptr() != logits.untyped_storage().data_ptr()
    return apart and probs.is_contiguous() and probs.shape == logits.shape


def _sample_greedy(
    logits: Tensor,
    token_ids: Tensor,
    cum_log_probs: Tensor | None,
    log_probs: Tensor | None,
    probs: Tensor | None,
    step: int,
    lengths: Tensor | None,
    tensors: Tensors,
    numbers: Sequence[float],
    clipped: bool,
) -> Tensor:
    columns = columns_of(_STEP_COLUMNS, tensors, numbers)
    penalty, history = columns[Column.PENALTY], None
    if isinstance(penalty, Tensor) or penalty != 1:
        history = History(token_ids[:, :step], step if lengths is None else lengths)
    logprobs = -1 if cum_log_probs is None and log_probs is None else 0
    direct = probs is not None and _can_fill(probs, logits)
    out = _outputs(logits, logprobs, probs is not None and not direct)
    options = Options(clipped=clipped, logprobs=logprobs, logprobs_mode=LogprobsMode.SAMPLED)
    _fill(logits, columns, options, out._replace(probs=probs) if direct else out, history)
    token_ids[:, step] = out.token_ids
    if cum_log_probs is not None and out.log_probs is not None:
        cum_log_probs += out.log_probs.view(cum_log_probs.shape)
    if log_probs is not None and out.log_probs is not None:
        log_probs.copy_(out.log_probs.view(log_probs.shape))
    if probs is not None and out.probs is not None:
        probs[:, : logits.shape[1]] = out.probs
        probs[:, logits.shape[1] :] = 0
    return out.valid


define(
    "sample_greedy(Tensor logits, Tensor(a!) token_ids, Tensor(b!)? cum_log_probs, "
    "Tensor(c!)? log_probs, Tensor(d!)? probs, SymInt step, Tensor? lengths, Tensor?[] tensors, "
    "Scalar[] numbers, bool clipped) -> Tensor",
    _sample_greedy,
    lambda logits, *_: logits.new_empty(logits.shape[0], dtype=torch.bool),
)


def _token_penalty_once(
    ids: Tensor, logits: Tensor, penalties: Tensor | None, penalty: float
) -> Tensor:
    out, either = logits.new_empty(logits.shape), penalty if penalties is None else penalties
    if logits.shape[0]:
        operators_for(logits.device).penalize_once(ids, logits, either, out)
    return out


define(
    "token_penalty_once(Tensor ids, Tensor logits, Tensor? penalties, Scalar penalty) -> Tensor",
    _token_penalty_once,
    lambda ids, logits, *_: logits.new_empty(logits.shape),
)
