"""Stateless operators, for engines that keep their own state. See docs/operators.md.

A per-row parameter is a number, or a tensor on the logits' device: `[B]`, `[B, 1]`, or one value.
A bad number raises. A bad value in a tensor makes its row invalid, and touches no other.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from decoding.kernels.operators import Column
from decoding.ops import library, scoring
from decoding.ops.compat import (
    sample_greedy,
    token_penalty_once,
    top_p_sampling,
    top_p_sampling_reject,
)
from decoding.ops.inputs import (
    MAX_TOP,
    TOP_P_MODES,
    ZERO,
    Positions,
    Rows,
    TopPMode,
    check_overwritable,
    choice,
    whole,
)
from decoding.ops.repeats import Call

__all__ = [
    "Samples",
    "Scores",
    "TrainingScores",
    "filtered_probs",
    "sample",
    "sample_greedy",
    "score",
    "score_for_training",
    "token_penalty_once",
    "top_p_sampling",
    "top_p_sampling_reject",
]

_SAMPLE_COLUMNS, _SCORE_COLUMNS = library.SAMPLE_COLUMNS[:6], (Column.TOKEN, Column.TEMPERATURE)
_LOGPROBS_MODES = "raw", "processed", "sampled"


class Samples(NamedTuple):
    """What `sample` returns. What was not asked for is None."""

    token_ids: Tensor
    """int64 `[B]`; 0 in an invalid row."""
    valid: Tensor
    """bool `[B]`: False for a row with a NaN, with no token left, or with a bad parameter."""
    log_probs: Tensor | None = None
    """float32 `[B]`."""
    top_ids: Tensor | None = None
    """int64 `[B, logprobs]`, best first; -1 for tokens of probability 0."""
    top_log_probs: Tensor | None = None
    """float32 `[B, logprobs]`."""
    probs: Tensor | None = None
    """float32 `[B, V]`: the distribution of the draw."""


class Scores(NamedTuple):
    """What `score` returns."""

    log_probs: Tensor
    """float32 `[N]`: 0 for a negative id, and NaN where there is no answer."""
    ranks: Tensor
    """int64 `[N]`: 1 for the best token, ties to the lower id; 0 in the two cases above."""
    top_ids: Tensor
    """int64 `[N, top_n]`, best first; -1 for tokens of probability 0."""
    top_log_probs: Tensor
    """float32 `[N, top_n]`."""


class TrainingScores(NamedTuple):
    """What `score_for_training` returns: 0 for a negative id, and NaN where there is no answer."""

    log_probs: Tensor
    """float32 `[...]`; -inf, with no gradient, for a token outside the kept set."""
    entropy: Tensor
    """float32 `[...]`: that of the kept set's distribution, in nats."""


def _samples(out: list[Tensor], with_probs: bool) -> Samples:
    return Samples(*out[:-1], probs=out[-1]) if with_probs else Samples(*out)  # type: ignore[misc]


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    seed: int | Tensor | None = None,
    position: int | Tensor = 0,
    top_p_mode: TopPMode = "whole",
    top_p_joint: bool = False,
    min_p_last: bool = False,
    logprobs: int | None = None,
    logprobs_mode: Literal["raw", "processed", "sampled"] = "raw",
    return_probs: bool = False,
    from_probs: bool = False,
) -> Samples:
    """Draw one token per row of `logits` `[B, V]`, or with `from_probs` of probabilities.

    The parameters are those of `SamplingParams`, and the token is the one that a decoder draws for
    the same seed after `position` tokens of output. A single seed gives each row the stream
    `split(B)[row]`. Without a seed, the draw follows torch's generator.
    """
    call = Call(
        logits,
        _SAMPLE_COLUMNS,
        (seed, position, temperature, top_k, top_p, min_p),
        (top_p_mode, top_p_joint, min_p_last, logprobs, logprobs_mode, return_probs, from_probs),
    )
    if out := call.repeat():
        return _samples(out, return_probs)
    rows = Rows(logits, "logits")
    filters = (
        rows.integer(position, "position", 0),
        rows.real(temperature, "temperature"),
        rows.integer(top_k, "top_k", -1),
        rows.real(top_p, "top_p", 1),
        rows.real(min_p, "min_p", 1),
    )
    wanted = -1 if logprobs is None else whole(logprobs, "logprobs", 0, MAX_TOP)
    clipped = choice(top_p_mode, "top_p_mode", TOP_P_MODES) == 1
    mode = choice(logprobs_mode, "logprobs_mode", _LOGPROBS_MODES)
    out = library.draw(
        logits,
        (rows.seed(seed), *filters, ZERO),
        from_probs=from_probs,
        return_probs=return_probs,
        clipped=clipped,
        joint=top_p_joint,
        min_p_last=min_p_last,
        logprobs=wanted,
        mode=mode,
        call=call,
    )
    return _samples(out, return_probs)


def filtered_probs(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    top_p_mode: TopPMode = "whole",
    top_p_joint: bool = False,
    min_p_last: bool = False,
    from_probs: bool = False,
) -> Tensor:
    """float32 `[B, V]`: the distribution that `sample` draws from; all 0 in an invalid row."""
    probs = sample(
        logits,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=0,
        top_p_mode=top_p_mode,
        top_p_joint=top_p_joint,
        min_p_last=min_p_last,
        return_probs=True,
        from_probs=from_probs,
    ).probs
    assert probs is not None
    return probs


def score(
    logits: Tensor, token_ids: Tensor, *, top_n: int = 0, temperature: float | Tensor = 1.0
) -> Scores:
    """The log-probs and ranks of `token_ids` `[N]` under `logits` `[N, V]`, and the best `top_n`.

    A negative id is padding. A temperature of 0 counts as 1, as in a greedy request's "processed"
    log-probs. Gradients flow from `log_probs` to `logits`.
    """
    call = Call(logits, _SCORE_COLUMNS, (token_ids, temperature), (top_n,))
    if out := call.repeat():
        return Scores(*out)
    rows = Rows(logits, "logits")
    tokens = rows.integers(token_ids, "token_ids", shared=False)
    divisor, top_n = rows.real(temperature, "temperature"), whole(top_n, "top_n", 0, MAX_TOP)
    return Scores(*scoring.score(logits, tokens, divisor, top_n, call))


def score_for_training(
    logits: Tensor,
    token_ids: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    kept_ids: Tensor | None = None,
    top_p_mode: TopPMode = "whole",
    top_p_joint: bool = False,
    min_p_last: bool = False,
    inplace_backward: bool = False,
) -> TrainingScores:
    """The "sampled" log-probs of `token_ids` `[...]` under `logits` `[..., V]`, and the entropy.

    Both have gradients. The filters are those of `sample`. See docs/training.md.

    Args:
        kept_ids: `[..., K]`: each position's set, in any order and with -1 in unused places. It
            stands for the filters, except at a position whose ids are all -1.
        inplace_backward: Write the gradient over `logits`, which nothing else may need by then.
            Under `torch.compile`, which plans the memory itself, this has no effect.
    """
    rows = Positions(logits, "logits")
    arguments = (
        (rows.integers(token_ids, "token_ids", shared=False), 0),
        rows.real(temperature, "temperature"),
        rows.integer(top_k, "top_k", -1),
        rows.real(top_p, "top_p", 1),
        rows.real(min_p, "min_p", 1),
    )
    lists = None if kept_ids is None else rows.lists(kept_ids, "kept_ids")
    clipped = choice(top_p_mode, "top_p_mode", TOP_P_MODES) == 1
    if in_place := inplace_backward and not torch.compiler.is_compiling():
        check_overwritable(logits, "logits")
    flags = bool(top_p_joint), clipped, bool(min_p_last), bool(in_place)
    return TrainingScores(*scoring.score_for_training(logits, lists, arguments, *flags))
