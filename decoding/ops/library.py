"""The custom operators behind `decoding.ops`, whose functions have checked their arguments.

They are pure functions of their arguments: an unseeded call gets its seed from torch beforehand.
A parameter that may be a number or a tensor travels as both, and the tensor wins if there is one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from decoding.kernels.backends import operators_for
from decoding.kernels.operators import Column, Columns, History, Options, Outputs
from decoding.kernels.portable.operators import score_gradient
from decoding.kernels.protocol import LogprobsMode
from decoding.ops.inputs import Argument

_LIBRARY = torch.library.Library("decoding", "FRAGMENT")
_SAMPLE_COLUMNS = (
    *(Column.SEED, Column.POSITION, Column.TEMPERATURE, Column.TOP_K),
    *(Column.TOP_P, Column.MIN_P, Column.THRESHOLD, Column.JOINT),
)
_STEP_COLUMNS = (*_SAMPLE_COLUMNS[:5], Column.PENALTY, Column.BANNED_ID, Column.JOINT)

Tensors = Sequence[Tensor | None]


def _define(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any], differentiable: bool = False
) -> None:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"decoding::{name}", fake, lib=_LIBRARY)
    if not differentiable:
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")


def _is_plain(x: Tensor) -> bool:
    """Whether nothing needs to see a call on `x`, so that it may skip the slow dispatcher."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and not x.is_meta
        and not (x.requires_grad or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())
        and not (
            torch._C._are_functorch_transforms_active() or torch._C._len_torch_function_stack()
        )
    )


def _columns(names: Sequence[Column], tensors: Tensors, numbers: Sequence[float]) -> Columns:
    both = zip(names, tensors, numbers, strict=False)  # columns that are left out keep defaults
    return {name: number if tensor is None else tensor for name, tensor, number in both}


def _fill(
    x: Tensor, columns: Columns, options: Options, out: Outputs, history: History | None = None
) -> None:
    if x.shape[0]:
        operators_for(x.device).sample(x, columns, options, out, history)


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
    x: Tensor, tensors: Tensors, numbers: Sequence[float], return_probs: bool, *options: Any
) -> list[Tensor]:
    chosen = Options(*options)
    out = _outputs(x, chosen.logprobs, return_probs)
    _fill(x, _columns(_SAMPLE_COLUMNS, tensors, numbers), chosen, out)
    return [tensor for tensor in out if tensor is not None]


def _fake_sample(
    x: Tensor, tensors: Tensors, numbers: Sequence[float], return_probs: bool, *options: Any
) -> list[Tensor]:
    out = _outputs(x, Options(*options).logprobs, return_probs)
    return [tensor for tensor in out if tensor is not None]


_define(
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
) -> list[Tensor]:
    """`arguments` are the seed, position, temperature, top-k, top-p, min-p and threshold."""
    if joint:
        arguments = *arguments, (None, 1)
    tensors, numbers = [a[0] for a in arguments], [a[1] for a in arguments]
    flags = return_probs, from_probs, clipped, min_p_last, zero_p_is_greedy
    run: Any = _sample if _is_plain(x) else torch.ops.decoding.sample.default
    out: list[Tensor] = run(x, tensors, numbers, *flags, logprobs, mode)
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
    columns = _columns(_STEP_COLUMNS, tensors, numbers)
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


_define(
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


_define(
    "token_penalty_once(Tensor ids, Tensor logits, Tensor? penalties, Scalar penalty) -> Tensor",
    _token_penalty_once,
    lambda ids, logits, *_: logits.new_empty(logits.shape),
)


def _scores(logits: Tensor, top_n: int) -> tuple[Tensor, ...]:
    rows = logits.shape[0]
    return (
        logits.new_empty(rows, dtype=torch.float32),
        logits.new_empty(rows, dtype=torch.int64),
        logits.new_empty((rows, top_n), dtype=torch.int64),
        logits.new_empty((rows, top_n), dtype=torch.float32),
    )


def _score(
    logits: Tensor, tokens: Tensor, temperatures: Tensor | None, temperature: float, top_n: int
) -> tuple[Tensor, ...]:
    out = _scores(logits, top_n)
    columns = _columns((Column.TOKEN, Column.TEMPERATURE), (tokens, temperatures), (0, temperature))
    if logits.shape[0]:
        operators_for(logits.device).score(logits, columns, out)
    return out


def score(logits: Tensor, tokens: Tensor, temperature: Argument, top_n: int) -> tuple[Tensor, ...]:
    run: Any = _score if _is_plain(logits) else torch.ops.decoding.score.default
    out: tuple[Tensor, ...] = run(logits, tokens, *temperature, top_n)
    return out


def _save_score(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.temperature = inputs[3]
    ctx.mark_non_differentiable(*output[1:])


def _score_backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    result = torch.ops.decoding.score_backward(*ctx.saved_tensors, ctx.temperature, gradient)
    return result, None, None, None, None


def _score_gradient(
    logits: Tensor, tokens: Tensor, temperatures: Tensor | None, temperature: float, grad: Tensor
) -> Tensor:
    either = temperature if temperatures is None else temperatures
    return score_gradient(logits, tokens, either, grad)


_SCORE_INPUTS = "Tensor logits, Tensor tokens, Tensor? temperatures, Scalar temperature"
_define(
    f"score({_SCORE_INPUTS}, SymInt top_n) -> (Tensor, Tensor, Tensor, Tensor)",
    _score,
    lambda logits, tokens, temperatures, temperature, top_n: _scores(logits, top_n),
    differentiable=True,
)
_define(
    f"score_backward({_SCORE_INPUTS}, Tensor gradient) -> Tensor",
    _score_gradient,
    lambda logits, *_: logits.new_empty(logits.shape),
)
torch.library.register_autograd(
    "decoding::score", _score_backward, setup_context=_save_score, lib=_LIBRARY
)
