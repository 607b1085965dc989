"""The requests and logits of the check. They are the same on every machine."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

Settings = dict[str, Any]


class Sizes(NamedTuple):
    vocab: int = 151_936
    dtype: torch.dtype = torch.bfloat16
    draws: int = 32_768
    """For each chi-square. The torch back end takes a sixteenth."""
    timed_rows: tuple[int, ...] = (1, 64)


BEST = A, B, C, D, E = 700, 7, 1999, 300, 1025
"""The likeliest tokens of every row, give or take its noise."""
PROMPT = [A, B, C, D, A, B, C, E, A, B]
STEPS = 4
_GREEDY = {"temperature": 0, "logit_bias": {A: 9}}  # gives A each time

BEAM_SEARCH: Settings = {
    "beam_width": 4,
    "n_best": 3,
    "length_penalty": 2,
    "early_stopping": True,
    "beam_diversity_rate": 1,
    "end_ids": [A, C],
    "logit_bias": {B: 0.5},
    "renormalize_logits": True,
}


def requests(vocab: int) -> list[Settings]:
    """With `BEAM_SEARCH`, these give every field of `SamplingParams` something to do.

    The last two meet a NaN.
    """
    every: list[Settings] = [
        {},
        {"temperature": 0, "logprobs": 5},
        {"temperature": 1.3, "logprobs": 2, "logprob_ids": [0, vocab - 1], "return_rank": True},
        {"top_k": 20, "top_p": 0.8, "temperature": 0.7, "logprobs": 5},
        {"top_k": 300, "logprobs": 3, "logprobs_mode": "sampled"},
        {"top_k": 1500, "top_p": 0.8, "top_p_mode": "clipped"},
        {"top_k": 30, "top_p": 0.5, "top_p_joint": True},
        {"top_p": 0.9, "logprobs_mode": "sampled", "return_entropy": True, "return_kept": True},
        {"top_p": 0.95, "temperature": 1.5},
        {"top_p": 0.3, "temperature": 1.5},
        {"top_p": 0.9, "top_p_decay": 0.5, "top_p_min": 0.6},
        {"top_p": 0.9, "top_p_decay": 0.5, "top_p_reset_id": A, "logit_bias": {A: 1.5}},
        {"min_p": 0.01, "logprobs": 2, "logprobs_mode": "processed", "temperature": 0.8},
        {"min_p": 0.05, "min_p_last": True, "top_p": 0.7},
        {"top_n_sigma": 4},
        {"dynatemp_range": 0.5, "dynatemp_exponent": 2},
        {"temperature": 0.6, "top_p": 0.8, "temperature_last": True},
        {"top_h": 0.6},
        {"typical_p": 0.8},
        {"epsilon_cutoff": 1e-3},
        {"eta_cutoff": 1e-3},
        {"xtc_probability": 0.9, "xtc_threshold": 0.03},
        {"logit_bias": {A: -math.inf, vocab - 1: 12}},
        {"sequence_bias": {(A, B, C): 2, (A, B): -1}},
        {"embedding_bias": [i % 3 / 2 for i in range(vocab)]},
        {"repetition_penalty": 1.3, "top_k": 50},
        {"repetition_penalty": 1.3, "repetition_scope": "output"},
        {"presence_penalty": 0.7, "frequency_penalty": -0.3, "penalize_prompt": True},
        {"repetition_penalty": 1.3, "logit_bias": {A: 2}, "reverse_penalties": True},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "penalty_window": 3},
        {"dry_multiplier": 0.8, "dry_base": 1.3, "dry_allowed_length": 1},
        {"dry_multiplier": 0.8, "dry_window": 4},
        {"dry_multiplier": 0.8, "dry_breakers": [[A]]},
        {"bad_words": [[B, A], [C]]},
        {"bad_words": [[B, A]], "bad_words_scope": "output"},
        {"no_repeat_ngram_size": 2},
        {"allowed_ids": [B, *range(0, vocab, 7)]},
        {"thinking_budget": 4, "thinking_start": [E], "thinking_end": [D, C]},
        {"thinking_budget": 4, "thinking_start": [E], "thinking_end": [D], "thinking_message": [C]},
        {"min_tokens": 2, "min_tokens_ids": [B]},
        {"begin_suppress_tokens": [A], "forced_bos_token_id": D},
        {"max_tokens": 3, "forced_eos_token_id": [D, E]},
        {**_GREEDY, "end_ids": [A], "min_tokens": 2},
        {**_GREEDY, "stop_words": [[A, A]]},
        {"max_tokens": 2},
        {"fallback_id": D},
        {"top_k": 5},
    ]
    return [{"seed": seed, **settings} for seed, settings in enumerate(every)]


@functools.lru_cache(maxsize=2 * STEPS)
def logits(sizes: Sizes, rows: int, step: int, narrow: bool = False) -> Tensor:
    """`[rows, vocab]` on the CPU: Zipf's law, with noise.

    A `narrow` row has 64 tokens within reach, so a draw hardly ever lies within rounding of two.
    """
    keys = torch.rand(sizes.vocab, generator=torch.Generator().manual_seed(0), device="cpu")
    keys[list(BEST)] = torch.arange(-len(BEST), 0.0, device="cpu")
    ranks = 1 + keys.argsort(stable=True).argsort()
    levels = 8 - 1.2 * ranks.log() - 40 * (narrow & (ranks > 64))
    generator = torch.Generator().manual_seed(1 + step)
    noise = torch.rand(rows, sizes.vocab, generator=generator, device="cpu")
    return noise.add_(levels).to(sizes.dtype)


def bitmask(sizes: Sizes, rows: int) -> Tensor:
    """Bans a share of the tokens, and none of the best."""
    shape, generator = (rows, -(-sizes.vocab // 32)), torch.Generator().manual_seed(0)
    words = torch.randint(-(2**31), 2**31, shape, generator=generator, device="cpu")
    words[:, [token // 32 for token in BEST]] = -1
    return words.int()
