"""The calls of Paddle, FastDeploy and rtp-llm, with their signatures."""

import math
from typing import Literal

import torch
from torch import Tensor

from decoding.ops.inputs import (
    MAX_TOP,
    ONE,
    TOP_P_MODES,
    ZERO,
    Argument,
    Rows,
    TopPMode,
    choice,
    whole,
)
from decoding.ops.library import draw


def token_penalty_once(pre_ids: Tensor, logits: Tensor, penalty_scores: float | Tensor) -> Tensor:
    """FastDeploy's call: new logits, in which each id of `pre_ids` `[B, L]` is penalised once.

    A negative id ends a row's history, and ids beyond the vocabulary touch nothing.
    """
    rows = Rows(logits, "logits")
    rows.ids(pre_ids, "pre_ids")
    penalty = rows.real(penalty_scores, "penalty_scores", positive=True)
    result: Tensor = torch.ops.decoding.token_penalty_once.default(pre_ids, logits, *penalty)
    return result


def _paddle_seed(rows: Rows, seed: int | Tensor) -> Argument:
    return rows.seed(None if not isinstance(seed, Tensor) and seed == -1 else seed)


def top_p_sampling_reject(
    probs: Tensor,
    top_p: float | Tensor,
    seed: int | Tensor = -1,
    top_k: int | Tensor | None = None,
    *,
    top_p_joint: bool = False,
) -> Tensor:
    """FastDeploy's call: int64 `[B, 1]`, drawn from the nucleus of `probs`, after any top-k.

    p = 0 is the arg-max. The seed -1 follows torch's generator. An invalid row gives 0; `sample`
    with `from_probs` draws the same tokens, and tells which rows those are. With `top_p_joint`, p
    is measured on the row before top-k, as FastDeploy's own kernel does.
    """
    rows = Rows(probs, "probs")
    k = ZERO if top_k is None else rows.integer(top_k, "top_k", -1)
    p = rows.real(top_p, "top_p", 1)
    arguments = _paddle_seed(rows, seed), ZERO, ONE, k, p, ZERO, ZERO
    return draw(probs, arguments, from_probs=True, joint=top_p_joint, zero_p_is_greedy=True)[0][
        :, None
    ]


def top_p_sampling(
    x: Tensor,
    ps: float | Tensor,
    threshold: float | Tensor | None = None,
    topp_seed: Tensor | None = None,
    seed: int = -1,
    k: int = 0,
    mode: Literal["truncated", "non-truncated"] = "truncated",
    return_top: bool = False,
) -> tuple[Tensor, ...]:
    """Paddle's call: the probability in `x` of each row's token, and its int64 id, both `[B, 1]`.

    With `return_top`, the `k` best probabilities and their ids follow; `k` does not filter. Tokens
    below `threshold` are never drawn, unless none is left. An invalid row gives NaN and id 0.
    """
    rows = Rows(x, "x")
    p = rows.real(ps, "ps", 1)
    least = ZERO if threshold is None else rows.real(threshold, "threshold")
    clipped = choice(mode, "mode", ("non-truncated", "truncated")) == 1
    k = whole(k, "k", 0, MAX_TOP) if return_top else -1
    seeds = _paddle_seed(rows, seed) if topp_seed is None else rows.seed(topp_seed, "topp_seed")
    arguments = seeds, ZERO, ONE, ZERO, p, ZERO, least
    out = draw(x, arguments, from_probs=True, clipped=clipped, logprobs=k)
    x, ids = x.detach(), out[0][:, None]
    chosen = torch.where(out[1][:, None], x.gather(1, ids), math.nan)
    if not return_top:
        return chosen, ids
    top_ids = out[3]
    return chosen, ids, torch.where(top_ids >= 0, x.gather(1, top_ids.clamp(min=0)), 0), top_ids


def sample_greedy(
    logits: Tensor,
    token_ids: Tensor,
    step: int,
    top_k: int | Tensor,
    top_p: float | Tensor,
    temperature: float | Tensor,
    *,
    random_seed: int | Tensor | None = None,
    repetition_penalty: float | Tensor | None = None,
    min_lengths: int | Tensor | None = None,
    eos_ids: int | Tensor | None = None,
    input_lengths: Tensor | None = None,
    sequence_lengths: Tensor | None = None,
    cum_log_probs: Tensor | None = None,
    output_log_probs: Tensor | None = None,
    output_all_probs: Tensor | None = None,
    vocab_size: int | None = None,
    top_p_mode: TopPMode = "whole",
    top_p_joint: bool = False,
) -> Tensor:
    """rtp-llm's whole step, which samples in spite of its name. Returns bool `[B]`: the valid rows.

    Writes the tokens to `token_ids[:, step]`, adds their log-probs in the final distribution to
    `cum_log_probs`, and fills the two outputs. Columns from `vocab_size` on are padding.

    A row's history, prompt included, is the start of its `token_ids`: `sequence_lengths` of them,
    or all before `step` without that argument. Rows that it does not cover are on their first
    token, and have `input_lengths`.
    """
    rows = Rows(logits, "logits")
    rows.ids(token_ids, "token_ids")
    step = whole(step, "step", 0)
    if token_ids.shape[1] <= step:
        raise ValueError(
            f"token_ids has the shape {list(token_ids.shape)}, but step={step} needs the shape "
            f"{[rows.count, step + 1]}"
        )
    if vocab_size is not None:
        logits = logits[:, : whole(vocab_size, "vocab_size", 1, logits.shape[1])]
    _check_outputs(rows, logits.shape[1], cum_log_probs, output_log_probs, output_all_probs)
    lengths, generated = _lengths(rows, step, input_lengths, sequence_lengths)
    penalty = 1.0 if repetition_penalty is None else repetition_penalty
    clipped = choice(top_p_mode, "top_p_mode", TOP_P_MODES) == 1
    checked = (
        rows.integer(generated, "step", 0),
        rows.real(temperature, "temperature"),
        rows.integer(top_k, "top_k", -1),
        rows.real(top_p, "top_p", 1),
        rows.real(penalty, "repetition_penalty", positive=True),
        _early_end(rows, logits.shape[1], generated, min_lengths, eos_ids),
        (None, int(top_p_joint)),
    )
    arguments = rows.seed(random_seed, "random_seed"), *checked
    tensors, numbers = [a[0] for a in arguments], [a[1] for a in arguments]
    outputs = cum_log_probs, output_log_probs, output_all_probs
    valid: Tensor = torch.ops.decoding.sample_greedy.default(
        logits, token_ids, *outputs, step, lengths, tensors, numbers, clipped
    )
    return valid


def _check_outputs(
    rows: Rows, vocab: int, sums: Tensor | None, log_probs: Tensor | None, probs: Tensor | None
) -> None:
    given = ("cum_log_probs", sums), ("output_log_probs", log_probs), ("output_all_probs", probs)
    for name, tensor in given:
        if tensor is None:
            continue
        rows.check(tensor, name)
        if name != "output_all_probs":
            rows.vector(tensor, name, shared=False)
        elif tensor.shape != rows.x.shape and tensor.shape != (rows.count, vocab):
            raise rows.mismatch(tensor, name, f"the same, or {[rows.count, vocab]}")
        if tensor.dtype != torch.float32:
            raise TypeError(f"{name} must be float32, not {tensor.dtype}")


def _lengths(
    rows: Rows, step: int, input_lengths: Tensor | None, sequence_lengths: Tensor | None
) -> tuple[Tensor | None, Tensor | int]:
    """How many tokens each row has (None for `step`), and how many of them it has generated.

    The second is negative, which makes the row invalid, where the lengths are impossible.
    """
    prompts = (
        None if input_lengths is None else rows.integers(input_lengths, "input_lengths", False)
    )
    if sequence_lengths is None:
        return None, step if prompts is None else torch.where(prompts >= 0, step - prompts, -1)
    rows.check(sequence_lengths, "sequence_lengths")
    if sequence_lengths.dim() != 1 or sequence_lengths.shape[0] > rows.count:
        raise rows.mismatch(sequence_lengths, "sequence_lengths", f"[at most {rows.count}]")
    decoding = sequence_lengths.shape[0]
    if prompts is None:
        if decoding < rows.count:
            wanted = f"[{rows.count}], unless input_lengths is given for the other rows"
            raise rows.mismatch(sequence_lengths, "sequence_lengths", wanted)
        prompts = torch.zeros_like(sequence_lengths)
    lengths = torch.cat((sequence_lengths, prompts[decoding:])) if decoding else prompts
    lengths = rows.integers(lengths, "sequence_lengths")
    return lengths, torch.where((prompts >= 0) & (lengths <= step), lengths - prompts, -1)


def _early_end(
    rows: Rows,
    vocab: int,
    generated: Tensor | int,
    min_lengths: int | Tensor | None,
    eos_ids: int | Tensor | None,
) -> Argument:
    """The id that each row may not draw yet, or -1."""
    if min_lengths is None:
        return None, -1
    if eos_ids is None:
        raise ValueError("min_lengths needs eos_ids, the id to hold back in each row")
    if isinstance(eos_ids, Tensor):
        eos_ids = rows.integers(eos_ids, "eos_ids")
    else:
        eos_ids = whole(eos_ids, "eos_ids", 0, vocab - 1)
    if isinstance(min_lengths, Tensor):
        early = rows.integers(min_lengths, "min_lengths") > generated
    else:
        early = generated < whole(min_lengths, "min_lengths", 0, 2**31 - 1)  # type: ignore[assignment]
    if isinstance(early, Tensor):
        return torch.where(early, eos_ids, -1), 0
    return rows.integer(eos_ids if early else -1, "eos_ids", -1)
